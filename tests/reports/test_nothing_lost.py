"""No command, full disk or Ctrl-C costs a finished result or an entry that someone wrote."""

import contextlib
import os
import resource

import pytest

from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.baseline.expect import record_expectations
from etsuite.reports.render.documents import write_tables
from etsuite.reports.results.record import ReportError, RunInfo
from etsuite.reports.store import folder as store_module
from etsuite.reports.store.folder import RunWriter, load_run


@contextlib.contextmanager
def disk_full_at(size):
    """The system writes what fits of a file, and then refuses."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(ReportError, match="cannot be written"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def verdicts(folder):
    return {result.case: result.verdict for result in load_run(folder).results}


@pytest.fixture
def writer(tmp_path):
    return RunWriter(tmp_path / "night", RunInfo(plan={"npu": ["a", "b", "c"]}))


@pytest.mark.parametrize("command", [["report", "--json"], ["expect"]])
def test_out_never_overwrites_a_file_of_any_run(result, store, cli, tmp_path, command):
    run, other = store([result("a")]), store([])
    write_tables(other)
    tables = [*other.folder.glob("*.md"), *other.folder.glob("*.csv")]
    assert len(tables) == 9
    (other.folder / "artifacts").mkdir()
    (other.folder / "artifacts/program.pte").touch()
    (tmp_path / "link.toml").symlink_to(other.folder / "results.jsonl")
    (tmp_path / "latest").symlink_to(other.folder)
    before = contents(tmp_path)
    names = [
        "run1/run.json",
        "run1/../run2/results.jsonl",
        "link.toml",
        "latest/run.json",
        "run2/artifacts/program.pte",
    ]
    for out in [*(tmp_path / name for name in names), *tables]:
        with pytest.raises(ReportError, match="is a file of the run in"):
            cli(*command, run.folder, "--out", out)
    assert contents(tmp_path) == before


def test_a_report_may_be_kept_in_its_run_or_be_called_run_json_elsewhere(result, store, cli, tmp_path):
    run = store([result("a")])
    for out in 2 * [run.folder / "report.md", tmp_path / "run.json"]:
        assert cli("report", run.folder, "--out", out).exit_code == 0


def test_a_hard_link_to_a_run_is_not_written_through(result, store, cli, tmp_path):
    run = store([result("a")])
    os.link(run.folder / "run.json", tmp_path / "copy.json")
    cli("report", run.folder, "--out", tmp_path / "copy.json")
    assert verdicts(run.folder) == {"a": "pass"}


def test_merge_does_not_write_through_a_link_into_a_run(result, store, cli, tmp_path):
    run = store([result("a")])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/summary.md").symlink_to(run.folder / "results.jsonl")
    with pytest.raises(ReportError, match="is a file of the run in"):
        cli("merge", run.folder, "--out", tmp_path / "out")


@pytest.mark.parametrize(("command", "name"), [("expect", "known.toml"), ("report", "night.md")])
def test_writing_keeps_a_link_and_the_mode(result, store, cli, tmp_path, command, name):
    real, link = tmp_path / "real", tmp_path / name
    real.touch()
    real.chmod(0o660)
    link.symlink_to(real)
    cli(command, store([result("gelu")]).folder, "--out", link)
    assert (link.is_symlink(), "gelu" in real.read_text(), real.stat().st_mode & 0o777) == (True, True, 0o660)


@pytest.fixture
def prune(result, store, cli, tmp_path):
    """Gives the cases that pruning by these runs drops, and its warnings."""
    file, cases = tmp_path / "known.toml", {"a", "a#2", "b", "gone", "gone#2", "extra.x", "test_mine.py::test_it"}
    record_expectations([store([result(case) for case in cases])], file)

    def run(*runs):
        done = cli("expect", *(run.folder for run in runs), "--out", file, "--prune")
        return cases - {case for _, case in load_baseline([file], "1.6.0").entries}, done.stderr

    return run


@pytest.mark.parametrize(
    ("info", "why"),
    [
        ({"plan": {"npu": ["a", "b"]}}, "is incomplete"),
        ({"shard": (1, 2)}, "shard 2/2 of npu is missing"),
        ({"narrowed_by": ["operators/matmul.py"]}, "was narrowed by operators/matmul.py"),
    ],
)
def test_a_partial_run_prunes_nothing_and_says_why(result, store, prune, info, why):
    dropped, warnings = prune(store([result("a")], **info))
    assert (dropped, why in warnings) == (set(), True)


def test_prune_keeps_what_the_run_left_out_or_never_collected(result, store, prune):
    assert prune(store([result("a")], deselected=["b", "extra.*"])) == ({"gone", "gone#2"}, "")


def test_all_the_shards_together_can_prune(result, store, prune):
    shards = [store(results, shard=(n, 3)) for n, results in enumerate([[result("a")], [result("b")], []], 1)]
    assert prune(*shards) == ({"gone", "gone#2", "extra.x"}, "")


def test_a_full_disk_loses_no_result_and_spoils_no_line(writer, result):
    writer.add(result("a"))
    size = (writer.folder / "results.jsonl").stat().st_size
    with disk_full_at(size + 20):
        writer.add(result("b"))
    with disk_full_at(size + 30):
        writer.finish()
    assert verdicts(writer.folder) == {"a": "pass", "b": "not_run", "c": "not_run"}
    writer.add(result("c"))
    assert writer.finish().info.complete
    assert verdicts(writer.folder) == {"a": "pass", "b": "pass", "c": "pass"}


def test_a_merge_that_filled_the_disk_can_be_repeated(result, store, cli, tmp_path):
    command = ["merge", store([result("a", log="x" * 9000)]).folder, "--out", tmp_path / "out"]
    with disk_full_at(5000):
        cli(*command)
    assert cli(*command).exit_code == 0


def test_a_second_ctrl_c_in_finish_leaves_a_run_that_resumes(writer, result, monkeypatch):
    writer.add(result("a", "mismatch"))
    line = store_module._line

    def interrupt_at_c(result):
        if result.case == "c":
            raise KeyboardInterrupt
        return line(result)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store_module, "_line", interrupt_at_c)
        writer.finish(interrupted=True)
    assert verdicts(writer.folder) == {"a": "mismatch", "b": "not_run", "c": "not_run"}
    assert [result.case for result in RunWriter.resume(writer.folder).results] == ["a"]


def test_a_test_that_starts_again_leaves_no_result_of_its_first_try(writer, result):
    for case in ("a", "b", "b#2"):
        writer.add(result(case, "mismatch"))
    writer.forget({("npu", "b"), ("npu", "b#2")})
    writer.add(result("b"))
    assert verdicts(writer.folder) == {"a": "mismatch", "b": "pass", "c": "not_run"}
