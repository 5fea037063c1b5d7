"""A user's factories are copied into a script that can import neither their file nor etsuite."""

import pytest

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import Registry, import_file
from etsuite.reduce.source import NoSource, Source
from etsuite.reduce.stages import flow_source
from etsuite.reports.results.record import Result

FILE = """
import dataclasses
import fractions as maths
import re
from functools import partial
from http import HTTPStatus

import torch
from etsuite import TestFlow
from etsuite.reports.results import text

LIMITS = {"rank": (4, float("inf")), "dtype": torch.int8, "op": torch.ops.aten.add.Tensor, "status": HTTPStatus.OK}
PATTERN = re.compile("a+")

@dataclasses.dataclass
class Base:
    size: int = 3

class Part(Base):
    def double(self, unused: TestFlow = None):
        return 2 * self.size

def lower(value):
    return value - 1

def plain():
    return LIMITS, maths.Fraction(1, 2), PATTERN.pattern, lower(5)

def make(size):
    return lambda: Part(size).double()

def from_etsuite():
    from etsuite.reports.results.text import count
    return count(2, "case"), text.clip("abcdefgh", 6)

closure = make(21)
bound = partial(dict, note="it's \\"quoted\\"\\n", helper=3)
first, second = lambda: 1, lambda: 2
built = (lambda thing: lambda: thing)(Part(1))
"""


@pytest.fixture
def user(tmp_path):
    (tmp_path / "mine.py").write_text(FILE)
    return import_file(tmp_path / "mine.py")


@pytest.mark.parametrize("name", ["plain", "closure", "bound", "first", "second", "from_etsuite"])
def test_the_copy_makes_what_the_factory_makes(user, name):
    source = Source({"lower"})
    source.add_factory("make", getattr(user, name))
    text, names = "\n".join(["import torch", *source.blocks, "lower = None"]), {"__name__": "builtins"}
    exec(text, names)
    assert names["make"]() == getattr(user, name)()
    assert "etsuite" not in text


def test_an_object_with_no_source_is_refused(user):
    with pytest.raises(NoSource, match="a Part that is already built"):
        Source(set()).add_factory("make", user.built)


def source_for(rest="edge = lower(program)", **options):
    result = Result(case="case", flow="npu", verdict="error", delegates=1)
    blocks, gaps = flow_source(TestFlow("npu", backend="npu", **options), result, rest, {})
    return "\n".join(blocks), gaps


def test_what_the_script_lacks_is_said(user):
    _, gaps = source_for(partitioner=user.built, stages={"lower": print, "serialize": print})
    assert gaps == [
        "The flow has its own lower stage and no recipe for it, so the script uses the usual one.",
        "The flow's partitioner cannot be written as Python, since it holds a Part that is already built. "
        "Fill in make_partitioner.",
    ]


def test_a_flow_that_quantizes_without_a_quantizer_leaves_one_to_fill_in():
    text, gaps = source_for("module = quantize(module)", stages={"quantize": print})
    assert "def make_quantizer():\n    raise NotImplementedError" in text
    assert gaps[-1].endswith("Fill in make_quantizer.")


def test_a_recipe_stands_in_for_a_stage_and_gives_only_what_is_reached(user):
    recipe = "import simulator\ndef lower(program):\n    return make_partitioner()\ndef run(*args):\n    simulator.go()"
    text, gaps = source_for(partitioner=user.second, stages={"lower": print}, recipe=lambda flow: recipe)
    exec(text, names := {})
    assert (names["lower"](None), "run" in names, gaps) == (2, False, [])


def test_every_built_in_flow_can_be_written_out_whole():
    rest = "module = quantize(module)\nedge = lower(program)\npte = serialize(edge)\nactual = run(edge)"
    result = Result(case="case", flow="any", verdict="mismatch", delegates=1)
    for flow in Registry().flows.values():
        blocks, gaps = flow_source(flow, result, rest if flow.quantize else rest.partition("\n")[2], {})
        assert (gaps, "etsuite" in "".join(blocks)) == ([], False), flow.name
