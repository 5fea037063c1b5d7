import os
import py_compile

import pytest

from etsuite.reach.edits import find_edits
from etsuite.reach.files import drop_doubtful_bytecode

OLD = '''\
LIMIT = 3
def lower(node, scale=1):
    """Lowers a node."""
    if node.is_add:
        node.check()
        return emit(
            node.left,
            node.right,
        )
    try:
        node.fold(LIMIT)
    except KeyError:
        node.skip()
    return None
'''
# The lines that Python reports, for the import and for three calls.
TRACES = {"import": [0, 1, 2], "add": [4, 5, 6, 7, 8], "fold": [4, 10, 11, 14], "skip": [4, 10, 11, 12, 13, 14]}


@pytest.mark.parametrize(
    ("old", "new", "concerned"),
    [
        ("node.right,", "node.left,", "add"),
        ("node.right,\n", "node.right,\n            1,\n", "add"),
        ("        node.check()\n", "", "add"),
        ("        node.check()\n", "        node.first()\n        node.check()\n", "add"),
        ("node.skip()\n", "node.skip()\n        node.last()\n", "skip"),
        ("    try:", "    node.before()\n    try:", "fold skip"),
        ("    except KeyError:", "    except OSError:\n        pass\n    except KeyError:", "skip"),
        ("    return None", "    finally:\n        node.end()\n    return None", "fold skip"),
        ("    return None", "        return None", "fold skip"),
        ("    if node.is_add:\n        node.check()", "    node.check()\n    if node.is_add:", "add fold skip"),
        ("node.skip()", "yield node.skip()", "add fold skip"),
        ("node.skip()", "LIMIT = node.skip()", "add fold skip"),
        ("node.skip()", "unused = node.skip()", "skip"),
        ("LIMIT = 3", "LIMIT = 3.0", "import"),
        ("scale=1", "scale=2", "import add fold skip"),
        ("def lower", "@cache\ndef lower", "import add fold skip"),
        ("node.skip()", "break", "import add fold skip"),
        ("node.skip()", "node.skip(", "import add fold skip"),
        ("Lowers a node.", "Lowers\n    one node.", ""),
        ("LIMIT = 3", "# A comment.\n\nLIMIT = (3)  # and another", ""),
        ("node.left,\n            node.right,", "node.left, node.right", ""),
    ],
)
def test_an_edit_concerns_the_runs_that_come_to_it(old, new, concerned):
    assert OLD.count(old) == 1
    edits = find_edits(OLD, OLD.replace(old, new))
    found = [name for name, lines in TRACES.items() if any(e.old_lines >> line & 1 for e in edits for line in lines)]
    assert found == concerned.split()


@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("node.right,", "node.left,", []),
        ("        node.check()\n", "", []),
        ("node.check()", "if node.is_odd:\n            node.pad()", [5, 6]),
        ("node.check()", "if node.is_odd:\n            node.check()", [5]),
        ("    try:", "    if node.is_odd:\n        why = 'odd'\n        raise TypeError(why)\n    try:", [10]),
        ("    return None", "    except OSError:\n        node.log()\n    return None", [15]),
        ("LIMIT = 3", "LIMIT = 3\ndef pad(node):\n    'Pads.'\n    node.pad()", [2, 4]),
        ("LIMIT = 3", "LIMIT = 3\nif TYPE_CHECKING:\n    import torch", [2]),
    ],
)
def test_an_edit_lists_the_new_statements_that_a_case_must_run(old, new, added):
    edits = find_edits(OLD, OLD.replace(old, new))
    assert [statement.line for edit in edits for statement in edit.added] == added


def test_the_first_statement_of_an_empty_file_concerns_its_import():
    assert [edit.old_lines & 1 for edit in find_edits("", "import os\n")] == [1]


def test_bytecode_is_dropped_only_if_a_save_could_have_gone_unseen(tmp_path):
    source = tmp_path / "module.py"
    source.write_text("x = 1\n")
    compiled = py_compile.compile(str(source))
    os.utime(compiled, (0, source.stat().st_ctime + 60))
    drop_doubtful_bytecode([source])
    assert os.path.exists(compiled)
    os.utime(compiled, (0, source.stat().st_ctime + 0.5))
    drop_doubtful_bytecode([source])
    assert not os.path.exists(compiled)
