"""Which operators an edit points to, which cases go first, and which failures are the edit's."""

import pytest

from etsuite.plugin.old_faults import held_against
from etsuite.reach.aim import Aim, take_aim
from etsuite.reach.changes import Found
from etsuite.reach.edits import find_edits
from etsuite.reach.order import Prospect, most_telling_first
from etsuite.reach.store import Header, Part
from etsuite.reports.results.record import OLD_FAULT, Result

PASS = """\
def rewrite(node):
    if node.target not in TARGETS:
        return node
    if node.is_odd:
        node.pad()
    return node.lowered()
"""
OPERATORS = ["add", "relu", "gelu", "softmax", "max_pool2d", "conv2d"]


def aim_of(old, new, file="npu/rewrite.py"):
    """Only the case of gelu gets past the pass's first test, and none is odd."""
    sets = [(file, 0b1100), (file, 0b1010100)]
    part = Part(Header("f", {}, {}), {file: PASS}, sets, {op: [int(op == "gelu")] for op in OPERATORS})
    text = PASS.replace(old, new)
    edits = [Found(f"{file}:{edit.line}", file, edit, {file: edit.old_lines}) for edit in find_edits(PASS, text)]
    return take_aim(edits, [part], {file: text}, {op: [op] for op in OPERATORS})


def likeliest(aim):
    return sorted(OPERATORS, key=aim.weight_of, reverse=True)


def test_a_line_that_no_case_reaches_points_to_the_cases_that_come_nearest():
    assert likeliest(aim_of("node.pad()", "node.pad(1)"))[0] == "gelu"


def test_an_edit_that_every_case_reaches_points_to_the_operators_that_it_names():
    assert likeliest(aim_of("in TARGETS", "in (*TARGETS, edge.aten._softmax.default)"))[0] == "softmax"
    assert "max_pool2d" in likeliest(aim_of("in TARGETS", "in KINDS", "npu/op_maxpool2d.py"))[:2]


def test_the_first_cases_cover_different_operators_and_known_failures_go_last():
    prospects = [Prospect(f"{op}[{number}]", (op,)) for op in OPERATORS for number in range(3)]
    prospects.append(Prospect("abs[0]", ("abs",), verdict="mismatch"))
    order = most_telling_first(prospects, Aim())
    assert len({case.partition("[")[0] for case in order[:6]}) == 6 and order[-1] == "abs[0]"
    assert most_telling_first(prospects[::-1], Aim()) == order


def test_the_aimed_operator_goes_first_and_its_case_with_a_word_of_the_edit_before_the_others():
    prospects = [Prospect(f"{op}[{label}]", (op,)) for op in OPERATORS for label in ("approximate", "keepdim", "plain")]
    order = most_telling_first(prospects, aim_of("node.pad()", "node.pad(keepdim)"))
    assert order[:3] == ["gelu[keepdim]", "gelu[approximate]", "gelu[plain]"]


def test_a_word_of_the_edit_does_not_keep_all_other_cases_waiting():
    prospects = [Prospect(f"gelu[keepdim-{number}]", ("gelu",), seconds=1.5) for number in range(100)]
    prospects += [Prospect(f"gelu[other-{number}]", ("gelu",)) for number in range(100)]
    first = most_telling_first(prospects, aim_of("node.pad()", "node.pad(keepdim)"))[:100]
    assert "keepdim" in first[0]
    assert sum("other" in case for case in first) > 20


def test_an_edit_that_speaks_of_a_dtype_puts_the_other_dtypes_first():
    prospects = [Prospect("gelu[plain]", ("gelu",)), Prospect("gelu[half]", ("gelu",), frozenset({"float16"}))]
    assert most_telling_first(prospects, aim_of("node.pad()", "node.pad(1)"))[0] == "gelu[plain]"
    assert most_telling_first(prospects, aim_of("node.pad()", "node.pad(node.dtype)"))[0] == "gelu[half]"


def test_the_variants_of_a_case_of_several_operators_use_up_no_turns_of_one():
    several = ("asin", "acos", "atan")
    prospects = [Prospect("dense[x]", several), *(Prospect(f"dense[x+choice{at}]", several) for at in range(40))]
    prospects += [Prospect(f"{op}[form{at}]", (op,)) for op in ("asin", "acos") for at in range(20)]
    aim = Aim()
    aim.cases["dense[x]"] = 1.0
    own = [case_id[:4] for case_id in most_telling_first(prospects, aim) if not case_id.startswith("dense")]
    assert own[:10].count("asin") >= 4


def test_a_declined_case_goes_first_only_after_an_edit_to_the_partitioner():
    prospects = [Prospect("gelu[a]", ("gelu",), verdict="pass"), Prospect("gelu[b]", ("gelu",), verdict="unsupported")]
    for file, first in (("npu/rewrite.py", "gelu[a]"), ("npu/partition/rules.py", "gelu[b]")):
        assert most_telling_first(prospects, aim_of("node.pad()", "node.pad(1)", file))[0] == first


def result(verdict, program="new", **fields):
    return Result(case="c", flow="f", verdict=verdict, stage="compare", pte_sha256=program, **fields)


@pytest.mark.parametrize(
    ("old", "new", "is_blamed"),
    [
        (result("pass", "old"), result("mismatch"), True),
        (result("fallback", "old"), result("crash"), True),
        (result("pass", "old"), result("fallback"), True),
        (result("imprecise", "old"), result("mismatch"), True),
        (result("imprecise", "old", snr_db=60), result("imprecise", snr_db=45), True),
        (result("pass", evidence="reference"), result("mismatch"), True),  # the runner may be what was edited
        (result("mismatch", "old"), result("mismatch"), False),
        (result("error", None), result("mismatch"), False),
        (result("pass", evidence="runtime"), result("mismatch"), False),
    ],
)
def test_the_edit_is_blamed_only_if_the_old_text_did_better(old, new, is_blamed):
    judged = held_against(old, new, 0)
    assert (judged.fails_run, judged.known == OLD_FAULT) == (is_blamed, not is_blamed)
