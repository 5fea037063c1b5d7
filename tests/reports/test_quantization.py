"""What is left in float is no support for quantization, and losing quantization is a regression."""

import json
import tomllib

import pytest

from etsuite.cli.stored import diff_stored
from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.baseline.expect import record_expectations
from etsuite.reports.render.history import read_history
from etsuite.reports.render.tables import make_table
from etsuite.reports.results.record import ReportError

RELEASED = """\
# Ours.

# Checked on the board.
[[expect]]
flow = "npu"
verdict = "pass"
executorch = ["1.6.0"]
cases = [
    "a",  # slow
    "b",  # odd
    "c",
]  # all of them
"""


def counts(quantized, in_float):
    return {"quantized_ops": quantized, "float_ops": in_float}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "known.toml"


def entries(file):
    found = tomllib.loads(file.read_text())["expect"]
    return {(tuple(t["cases"]), *t.get("executorch", []), t.get("quantized_ops"), t.get("float_ops")) for t in found}


def test_passes_in_float_are_counted_and_marked_apart(result, store, cli):
    run = store(
        [
            result("add[a]", snr_db=40, **counts(1, 0)),
            result("add[b]", snr_db=300, **counts(0, 1)),  # as an earlier format has it: still in `credited`
            result("abs[a]", snr_db=300, credited=[], credited_in_float=["abs"], **counts(0, 1)),
            result("chain", about=["mul", "sin"], credited=["mul"], credited_in_float=["sin"], **counts(1, 1)),
            result("and[int32]", **counts(0, 0)),
            result("exp[a]", "lowered", **counts(0, 1)),
        ]
    )
    (row,) = make_table(run, "verdicts").records()
    assert (row["pass"], row["pass (in float)"], row["lowered (in float)"], "lowered" in row) == (3, 2, 1, False)
    assert dict(make_table(run, "operators").rows)["add"] == "1 pass, 1 in float"
    assert dict(make_table(run, "support").rows) == {
        "abs": "in float",
        "add": "partial: 1 of 2, 1 in float",
        "and": "yes",
        "exp": "in float",
        "mul": "yes",
        "sin": "in float",
    }
    for table, column, cases in [("accuracy", "in float", set()), ("results", "left_in_float", {"exp[a]"})]:
        rows = json.loads(cli("report", run.folder, "--table", table, "--json").stdout)
        assert {row["case"] for row in rows if row[column]} == {"add[b]", "abs[a]"} | cases
    (trend,) = read_history([run.folder]).trends.records()
    assert (trend["pass"], trend["pass (in float)"], trend["median SNR dB"]) == (3, 2, 40)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ((2, 0), (0, 2), True),
        ((2, 0), (None, None), True),
        ((3, 1), (2, 2), True),
        ((3, 1), (2, 1), False),
        ((3, 1), (3, 2), False),
        ((0, 2), (2, 0), False),
        ((0, 2), (0, 3), False),
        ((None, None), (0, 2), False),
    ],
)
@pytest.mark.parametrize("verdict", ["pass", "lowered"])
def test_lost_quantization_is_a_regression_everywhere(result, store, cli, file, verdict, old, new, lost):
    before, after = (store([result("a", verdict, **counts(*side))]) for side in (old, new))
    diff = diff_stored(before, after)
    assert (diff.regressed, bool(diff.changes["quantization_lost"])) == (lost, lost)
    record_expectations([before], file)
    for path in (before.folder, file):
        judged = load_baseline([path], "1.6.0").apply(after.results[0])
        assert (judged.fails_run, judged.lost_quantization) == (lost, lost)
    checked = cli("report", store([judged]).folder, "--check", "--json")
    assert (checked.exit_code, len(json.loads(checked.stdout)["lost"])) == (lost, lost)
    record_expectations([after], file)
    assert not load_baseline([file], "1.6.0").apply(after.results[0]).fails_run


def test_expect_adds_the_counts_to_a_released_file_and_keeps_its_comments(result, store, file):
    file.write_text(RELEASED)
    assert not load_baseline([file], "1.6.0").apply(result("a", **counts(0, 1))).fails_run
    run = store([result("a", **counts(2, 1)), result("b", **counts(0, 5)), result("c", **counts(2, 1))])
    record_expectations([run], file)
    assert entries(file) == {(("a", "c"), "1.6.0", 2, 1), (("b",), "1.6.0", 0, None)}
    text = file.read_text()
    assert all(part in text for part in ("# Ours.", "board.\n[[expect]]", '"a",  # slow', '"b",  # odd', "# all of"))
    assert text.index("float_ops") < text.index("cases")
    assert not record_expectations([run], file)[0].written


@pytest.mark.parametrize("comment", ["# Checked.\n", ""])
def test_counts_are_recorded_only_for_the_version_that_ran(result, store, file, comment):
    head = '[[expect]]\nflow = "npu"\nverdict = "pass"\n'
    file.write_text(f'{head}{comment}executorch = ["1.5.1", "1.6.0"]\ncases = ["a"]\n')
    record_expectations([store([result("a", **counts(1, 0))])], file)
    assert entries(file) == {(("a",), "1.5.1", None, None), (("a",), "1.6.0", 1, 0)}
    record_expectations([store([result("a", **counts(1, 0))], "1.5.1")], file)
    # An entry with a comment is never joined with another.
    versions = [["1.5.1"], ["1.6.0"]] if comment else [["1.5.1", "1.6.0"]]
    assert entries(file) == {(("a",), *own, 1, 0) for own in versions}
    assert comment in file.read_text()


def test_a_machine_that_only_lowers_can_record_the_counts_of_a_pass(result, store, file):
    file.write_text(RELEASED)
    record_expectations([store([result("a", "lowered", **counts(1, 0))])], file)
    entry = load_baseline([file], "1.6.0").entries["npu", "a"]
    assert (entry.verdict, entry.quantized_ops) == ("pass", 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('verdict = "pass"\nquantized_ops = -1', ">= 0"),
        ('verdict = "pass"\nfloat_ops = 1', "needs quantized_ops"),
        ('verdict = "fallback"\nquantized_ops = 1', "is for pass and lowered"),
    ],
)
def test_counts_that_make_no_sense_are_named_with_their_line(file, keys, message):
    file.write_text(f'[[expect]]\nflow = "npu"\n{keys}\ncases = ["a"]\n')
    with pytest.raises(ReportError, match=f"known.toml:4: .*{message}"):
        load_baseline([file], "1.6.0")
