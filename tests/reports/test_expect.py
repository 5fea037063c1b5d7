import json
import tempfile
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.baseline.expect import record_expectations
from etsuite.reports.results.record import ReportError, Result, RunInfo
from etsuite.reports.store.folder import Run

BY_HAND = """\
# Our known failures.

# Reported upstream in March.
[[expect]]
flow = "npu"
verdict = "Mismatch"  # by 3%
stage = "compare"
evidence = "runtime"
reason = "The tanh approximation is ignored"
executorch = ["1.5.1"]
cases = [
    "gelu[a]",  # the worst one
    # only with long rows
    "gelu[b]",
]

# ---- errors ----

# Needs a new compiler.
[[expect]]
flow = "npu"
verdict = "error"
stage = "lower"
reason = "No rank 6"
cases = ['add[rank6]']
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "known.toml"


def entries(path):
    tables = tomllib.loads(path.read_text())["expect"]
    return sorted((t["verdict"].lower(), t.get("executorch", []), t["cases"]) for t in tables)


def test_a_new_file_has_one_entry_per_cause(result, store, file):
    run = store(
        [
            result("add[a]", "error", message="rank 6 is too high in /home/ada/lib/check.py"),
            result("mul[a]", "error", message="rank 7 is too high in /home/ada/lib/check.py"),
            result("gelu[a]", "mismatch"),
            result("relu[a]"),
            result("sort[a]", "fallback"),
        ],
        executorch="1.6.0+cpu",
    )
    record_expectations([run], file)
    assert entries(file) == [
        ("error", ["1.6.0"], ["add[a]", "mul[a]"]),
        ("fallback", ["1.6.0"], ["sort[a]"]),
        ("mismatch", ["1.6.0"], ["gelu[a]"]),
        ("pass", ["1.6.0"], ["relu[a]"]),
    ]
    assert 'reason = "backend: rank 6 is too high in check.py (add, mul)"' in file.read_text()


def test_a_folder_gets_a_file_per_flow(result, store, cli, tmp_path):
    run = store([result("add[a]"), result("add[a]", flow="../my.py:flow")])
    printed = json.loads(cli("expect", run.folder, "--out", tmp_path / "known", "--json").stdout)
    assert sorted(path.name for path in (tmp_path / "known").iterdir()) == [".._my.py_flow.toml", "npu.toml"]
    assert [row["added"] for row in printed["files"]] == [1, 1]


def test_a_run_that_agrees_leaves_the_file_as_it_is(result, store, file):
    file.write_text(BY_HAND)
    (update,) = record_expectations([store([result("gelu[a]", "mismatch")], "1.5.1")], file)
    assert file.read_text() == BY_HAND
    assert (update.written, update.unchanged) == (False, 1)


def test_a_new_case_of_a_known_cause_joins_its_entry_and_comments_stay(result, store, file):
    file.write_text(BY_HAND)
    record_expectations([store([result("gelu[a]", "mismatch"), result("gelu[c]", "mismatch")], "1.5.1")], file)
    assert file.read_text() == BY_HAND.replace('    "gelu[b]",\n', '    "gelu[b]",\n    "gelu[c]",\n')


def test_versions_that_agree_share_an_entry(result, store, file):
    file.write_text(BY_HAND)
    record_expectations([store([result("gelu[a]", "mismatch"), result("gelu[b]", "mismatch")], "1.6.0")], file)
    assert file.read_text() == BY_HAND.replace('["1.5.1"]', '["1.5.1", "1.6.0"]')


def test_a_fix_in_one_version_leaves_the_other_alone(result, store, file):
    file.write_text(BY_HAND)
    record_expectations([store([result("gelu[a]", "mismatch"), result("gelu[b]")], "1.6.0")], file)
    assert entries(file) == [
        ("error", [], ["add[rank6]"]),
        ("mismatch", ["1.5.1"], ["gelu[b]"]),
        ("mismatch", ["1.5.1", "1.6.0"], ["gelu[a]"]),
        ("pass", ["1.6.0"], ["gelu[b]"]),
    ]
    assert file.read_text().count("The tanh approximation is ignored") == 2
    assert '"gelu[a]",  # the worst one' in file.read_text()


def test_an_entry_whose_case_was_left_out_is_not_reported(result, store, file):
    failing = [result("a", "error"), result("b", "crash"), result("opinfo.add[0]", "mismatch")]
    record_expectations([store([*failing, result("c")])], file)
    (update,) = record_expectations([store([result("c")], deselected=["a", "opinfo.*"])], file)
    assert [entry.verdict for entry in update.unmatched] == ["crash"]


def test_an_entry_that_is_wholly_fixed_goes_and_is_reported(result, store, file, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    file.write_text(BY_HAND)
    printed = cli("expect", store([result("gelu[a]"), result("gelu[b]")], "1.5.1").folder, "--out", file).stdout
    removed, unmatched = printed.split("Entries removed")[1].split("match nothing")
    assert "The tanh approximation is ignored" in removed
    assert "No rank 6" in unmatched
    comments = [line for line in file.read_text().splitlines() if line.startswith("#")]
    assert comments == ["# Our known failures.", "# ---- errors ----", "# Needs a new compiler."]


def test_an_entry_for_all_versions_keeps_the_others_that_the_file_knows(result, store, file):
    file.write_text(BY_HAND)
    record_expectations([store([result("add[rank6]")], "1.6.0")], file)
    assert ("error", ["1.5.1"], ["add[rank6]"]) in entries(file)
    assert ("pass", ["1.6.0"], ["add[rank6]"]) in entries(file)


def test_results_that_say_nothing_change_nothing(result, store, file):
    record_expectations([store([result("a", "mismatch"), result("b"), result("c"), result("d")])], file)
    before = file.read_text()
    mute = [
        result("a", "lowered"),
        result("b", "lowered"),
        result("c", "not_run"),
        result("d", "error", suite_fault=True),
    ]
    record_expectations([store(mute)], file, prune=True)
    assert file.read_text() == before


def test_prune_drops_cases_that_are_gone_for_that_flow_and_version_only(result, store, file):
    both = [result("old"), result("kept"), result("old", flow="dsp")]
    record_expectations([store(both, "1.5.1"), store(both, "1.6.0")], file)
    record_expectations([store([result("kept")], "1.6.0")], file, prune=True)
    assert set(load_baseline([file], "1.6.0").entries) == {("npu", "kept"), ("dsp", "old")}
    assert len(load_baseline([file], "1.5.1").entries) == 3


def test_hostile_text_reads_back_the_same(result, store, file, hostile):
    failure = result(hostile + '"\\\n[[expect]]\n', "error", message=hostile)
    record_expectations([store([failure])], file)
    assert load_baseline([file], "1.6.0").apply(failure).expected


def test_a_malformed_file_is_not_overwritten(result, store, file):
    file.write_text("[[expect]]\nflow = npu\n")
    with pytest.raises(ReportError, match=r"known\.toml:2"):
        record_expectations([store([result("a")])], file)
    assert file.read_text() == "[[expect]]\nflow = npu\n"


OUTCOMES = st.sampled_from(
    [("pass", ""), ("fallback", ""), ("error", "lower"), ("error", "run"), ("mismatch", "compare")]
)
RUNS = st.tuples(
    st.sampled_from(["1.5.1", "1.6.0", "1.7.0"]), st.dictionaries(st.sampled_from("abcd"), OUTCOMES, min_size=1)
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(RUNS, min_size=1, max_size=6))
def test_after_any_updates_each_version_expects_what_it_last_saw(runs):
    last = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "known.toml"
        for version, outcomes in runs:
            results = [Result(case=case, flow="npu", verdict=v, stage=s) for case, (v, s) in outcomes.items()]
            record_expectations([Run(file.parent, RunInfo(packages={"executorch": version}), results)], file)
            last.setdefault(version, {}).update(outcomes)
        for version, outcomes in last.items():
            held = load_baseline([file], version).entries
            assert {case: entry.outcome for (_, case), entry in held.items()} == outcomes


@pytest.mark.parametrize(
    ("verdicts", "recorded"),
    [
        (["crash", "mismatch"], "flaky"),
        (["mismatch", "pass"], "flaky"),
        (["lowered", "error"], "flaky"),
        (["mismatch", "mismatch"], "mismatch"),
        (["mismatch", "not_run"], "mismatch"),
        (["mismatch", "lowered"], "mismatch"),
        (["pass", "fallback"], "fallback"),
    ],
)
def test_runs_that_disagree_on_a_failure_make_it_flaky(result, store, file, verdicts, recorded):
    record_expectations([store([result("add[a]", verdict)]) for verdict in verdicts], file)
    assert entries(file) == [(recorded, ["1.6.0"], ["add[a]"])]


@pytest.mark.parametrize("later", ["crash", "mismatch", "pass"])
def test_a_flaky_entry_outlives_any_one_of_its_verdicts(result, store, file, later):
    record_expectations([store([result("add[a]", verdict)]) for verdict in ("crash", "mismatch")], file)
    before = file.read_text()
    record_expectations([store([result("add[a]", later)])], file)
    assert file.read_text() == before
