import pytest

from etsuite.reports.render.documents import write_tables
from etsuite.reports.render.terminal import terminal_summary
from etsuite.reports.results.record import ReportError, RunInfo
from etsuite.reports.store.folder import RunWriter, load_run


@pytest.fixture
def shard(result, store):
    def make(index, of=3, flow="npu", selection=None, **info):
        results = [result(f"op{n}", "mismatch" if n % 4 else "pass", flow=flow) for n in range(index - 1, 9, of)]
        return store(results, shard=(index, of), selection=selection or flow, **info).folder

    return make


@pytest.fixture
def out(tmp_path):
    return tmp_path / "merged"


def test_three_shards_make_the_whole_run(shard, cli, out):
    assert cli("merge", shard(3), shard(1), shard(2), "--out", out).exit_code == 0
    merged, whole = load_run(out), load_run(shard(1, of=1))
    assert (merged.results, merged.info.plan) == (whole.results, whole.info.plan)
    assert (merged.info.complete, merged.info.shard) == (True, None)
    assert "npu,9,3,6" in (out / "verdicts.csv").read_text()


def test_flows_with_other_tools_on_other_hosts_join(shard, cli, out):
    npu = shard(1, of=1, packages={"torch": "2", "vela": "5"}, host={"name": "a"})
    dsp = [shard(index, of=2, flow="dsp", packages={"torch": "2"}, host={"name": "b"}) for index in (1, 2)]
    cli("merge", npu, *dsp, "--out", out)
    merged = load_run(out)
    assert (len(merged.results), merged.info.host) == (18, {"name": "a, b"})
    assert merged.info.packages == {"torch": "2", "vela": "5"}


def test_a_missing_shard_is_named(shard, cli, out):
    with pytest.raises(ReportError, match="shard 2/3 of npu is missing"):
        cli("merge", shard(1), shard(3), "--out", out)
    assert not out.exists()
    assert "shard 2/3 of npu is missing" in cli("merge", shard(1), shard(3), "--allow-missing", "--out", out).stderr
    assert not load_run(out).info.complete


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"index": 2, "seed": 5}, "seed is 0 in one and 5 in the other"),
        ({"index": 2, "executorch": "1.5.1"}, "executorch is 1.6.0 in one and 1.5.1"),
        ({"index": 2, "selection": "other"}, "different selections of cases"),
        ({"index": 2, "of": 4}, "different splits, in 2 and in 4"),
        ({"index": 1}, "are both shard 1/2"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(shard, cli, out, second, message):
    with pytest.raises(ReportError, match=message):
        cli("merge", shard(1, of=2), shard(**{"of": 2} | second), "--out", out)


def test_two_results_for_one_case_are_refused(result, store, cli, out):
    with pytest.raises(ReportError, match="both hold a on npu"):
        cli("merge", store([result("a")]).folder, store([result("a")]).folder, "--out", out)


def test_a_killed_shard_makes_the_whole_incomplete(shard, cli, out):
    killed = shard(2)
    (killed / "results.jsonl").write_text("")
    assert "INCOMPLETE: 3 of 9" in cli("merge", shard(1), killed, shard(3), "--out", out).stdout


@pytest.mark.parametrize("plan", [{}, {"npu": []}])
def test_an_empty_shard_merges(result, store, cli, out, plan):
    empty = store([], plan=plan, shard=(2, 2), selection="s")
    write_tables(empty)
    assert "only shard 2/2" in terminal_summary(empty, 100)
    cli("merge", store([result("a")], shard=(1, 2), selection="s").folder, empty.folder, "--out", out)
    assert cli("report", out, "--check").exit_code == 0


def test_a_shard_that_was_killed_before_it_had_a_plan_is_the_missing_one(shard, cli, out, tmp_path):
    killed = RunWriter(tmp_path / "killed", RunInfo(shard=(2, 2))).folder
    with pytest.raises(ReportError, match=r"^shard 2/2 of npu is missing\. "):
        cli("merge", shard(1, of=2), killed, "--out", out)


def test_an_earlier_run_is_not_overwritten(shard, cli):
    folder = shard(1, of=1)
    with pytest.raises(ReportError, match="already holds a run"):
        cli("merge", folder, "--out", folder)
