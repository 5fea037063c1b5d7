"""Exit 0 is a claim, which a partial run or a baseline that matches nothing cannot support."""

import json

import msgspec
import pytest

from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.baseline.expect import record_expectations
from etsuite.reports.results.record import RunInfo
from etsuite.reports.store.folder import RunWriter

PARTIAL = {
    "killed at start": "ended before its first case",
    "empty": "CHECKED NO CASE",
    "all skipped": "CHECKED NO CASE",
    "one shard": "only shard 1/2",
    "lacks a shard": "lacks a shard",
}


@pytest.fixture
def make(result, store, cli, tmp_path):
    def make(kind):
        if kind == "killed at start":
            return RunWriter(tmp_path / "killed", RunInfo()).folder
        if kind == "lacks a shard":
            cli("merge", make("one shard"), "--allow-missing", "--out", tmp_path / "merged")
            return tmp_path / "merged"
        if kind == "one shard":
            return store([result("a")], shard=(1, 2)).folder
        results = {
            "whole": [result("a"), result("b")],
            "empty": [],
            "all skipped": [result("a", "unsupported", skipped=True)],
            "other cases": [result("z")],
            "other flow": [result("a", flow="dsp")],
        }
        return store(results[kind]).folder

    return make


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize(("kind", "why"), [*PARTIAL.items(), ("other cases", "IN COMMON"), ("other flow", "IN COMMON")])
def test_diff_with_a_partial_run_exits_1_and_says_why(make, cli, kind, why, side):
    folders = [make(kind), make("whole")][:: 1 if side == "old" else -1]
    done = cli("diff", *folders)
    conclusion = done.stdout.splitlines()[-1]
    assert (done.exit_code, why in conclusion, "Nothing regressed" in conclusion) == (1, True, False)
    assert json.loads(cli("diff", *folders, "--json").stdout)["regressed"]


def test_a_shard_can_be_compared_with_the_same_shard(make, cli):
    assert cli("diff", make("one shard"), make("one shard")).exit_code == 0


@pytest.mark.parametrize(("kind", "why"), PARTIAL.items())
def test_check_of_a_partial_run_exits_1_and_says_why(make, cli, kind, why):
    done = cli("report", make(kind), "--check")
    assert (done.exit_code, why in done.stderr, why in done.stdout) == (1, True, True)


def test_check_agrees_with_a_run_whose_board_was_unplugged(result, store, cli):
    monday = store([result("a")])
    for given_by_user in (False, True):
        judged = load_baseline([monday.folder], "1.6.0", given_by_user=given_by_user).apply(result("a", "lowered"))
        done = cli("report", store([judged]).folder, "--check")
        assert (done.exit_code, "No longer executed" in done.stdout) == (given_by_user, given_by_user)


def test_a_baseline_that_matches_nothing_says_so(result, store, cli):
    folder = store([result("a")]).folder
    baseline = load_baseline([folder], "1.6.0", given_by_user=True)
    assert baseline.check_plan({"npu": ["a", "new"], "NPU": ["a"], "idle": []}) == []
    other_cases, other_flow = warnings = baseline.check_plan({"npu": ["b"], "dsp": ["a"]})
    assert other_cases.endswith("on npu, so nothing there is compared with it: it lists only other cases")
    assert other_flow.endswith("it is for npu")
    assert other_flow in cli("report", store([result("b")], warnings=warnings).folder).stdout
    assert load_baseline([folder], "1.6.0").check_plan({"dsp": ["a"]}) == []


def test_a_flow_in_another_letter_case_is_the_same_flow(result, store, tmp_path):
    known = tmp_path / "known"
    failure = result("a", "error")
    record_expectations([store([msgspec.structs.replace(failure, flow="NPU")])], known)
    assert load_baseline([known], "1.6.0").apply(failure).expected
    (update,) = record_expectations([store([result("a")])], known)
    assert (update.path.name, update.changed, update.unmatched) == ("NPU.toml", 1, [])
    assert [entry.verdict for entry in load_baseline([known], "1.6.0").entries.values()] == ["pass"]
