"""What an edit outside any function means for the lines that cases run."""

import pytest

from etsuite.reach.edits import find_edits
from etsuite.reach.readers import ConcernsAll, Readers

TABLES = """\
import math
from npu.shapes import rank

LIMIT = 4
TWICE = 2 * LIMIT
OPS = {"add"}

def pad(size, value=0):
    return math.ceil(size)

def fits(node):
    return rank(node) <= TWICE

class Config:
    padding = 1

    def check(self, node):
        return self.padding
"""
VISITORS = """\
from npu import tables
from npu.tables import OPS as SUPPORTED
from npu.registry import register

def lower(node):
    if node.op in SUPPORTED:
        return tables.LIMIT

@register
class Add:
    target = "add"
"""
REGISTRY = "ALL = {}\n\ndef register(visitor):\n    ALL[visitor.target] = visitor\n"
OLD = {
    "npu/tables.py": TABLES,
    "npu/visitors.py": VISITORS,
    "npu/registry.py": REGISTRY,
    "npu/shapes.py": "def rank(node):\n    return 1\n",
}


def lines_for(old, new, file="npu/tables.py", **added):
    assert OLD[file].count(old) == 1
    now = OLD | {file: OLD[file].replace(old, new)} | {f"npu/{name}.py": text for name, text in added.items()}
    found = set()
    for edit in find_edits(OLD[file], now[file]):
        assert edit.runs_at_import
        for name, lines in Readers(OLD, now).of_edit(file, edit).items():
            found |= {f"{name[4:-3]}:{line}" for line in range(lines.bit_length()) if lines >> line & 1}
    return " ".join(sorted(found))


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("import math\n", "import math\nimport os\n", ""),
        ("import math\nfrom npu.shapes import rank", "from npu.shapes import rank\nimport math", ""),
        ("import math", "import cmath as math", "tables:9"),
        ("import math\n", "", "tables:9"),
        ("LIMIT = 4", "LIMIT = 5", "tables:12 visitors:7"),
        ('OPS = {"add"}', 'OPS = {"add", "mul"}', "visitors:6"),
        ('OPS = {"add"}', 'OPS = {"add"}\nOPS.add("mul")', "visitors:6"),
        ("value=0", "value=1", "tables:9"),
        ("pad(size, value=0)", "pad(size: int, value: int = 0) -> int", ""),
        ("def fits", "def unused():\n    return 1\n\ndef fits", ""),
        ("def fits", "def rank(node):\n    return 2\n\ndef fits", "tables:12"),
        ("padding = 1", "padding = 2", "tables:18"),
    ],
)
def test_an_edit_concerns_the_lines_that_read_its_names(old, new, lines):
    assert lines_for(old, new) == lines


def test_an_attribute_that_a_decorator_reads_leads_to_that_line():
    assert lines_for('target = "add"', 'target = "mul"', "npu/visitors.py") == "registry:4"


@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("LIMIT = 4", "LIMIT = 4\nprint(LIMIT)", {}),
        ("LIMIT = 4", "LIMIT = 4\nmath.pi = 3", {}),
        ("LIMIT = 4", "LIMIT = pad(3)", {}),
        ("def fits", "@register\ndef fits", {}),
        ("import math", "import math\nfrom os.path import *", {}),
        ("import math", "import math\nfrom npu import extra", {"extra": "@register\nclass Mul:\n    pass\n"}),
        ("import math", "import math\nfrom . import extra", {"extra": "import npu.deep\n", "deep": "print(1)\n"}),
    ],
)
def test_an_edit_that_may_do_more_than_bind_names_concerns_all(old, new, added):
    with pytest.raises(ConcernsAll):
        lines_for(old, new, **added)


def test_a_new_file_matters_only_where_it_is_called():
    helper, listing = "def pad(size):\n    return size\n", "import pkgutil\npkgutil.iter_modules(__path__)\n"
    assert lines_for("import math", "import math\nfrom npu.extra import grow", extra=helper) == ""
    assert Readers(OLD, OLD | {"npu/extra.py": helper}).is_inert("npu/extra.py")
    assert not Readers(OLD, OLD | {"npu/extra.py": helper, "npu/__init__.py": listing}).is_inert("npu/extra.py")
    assert not Readers(OLD, OLD | {"npu/extra.py": f"@register\n{helper}"}).is_inert("npu/extra.py")
