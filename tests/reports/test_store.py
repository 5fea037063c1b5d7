import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from etsuite.reports.results.record import QuantParams, ReportError, RunInfo
from etsuite.reports.store.folder import RunWriter, load_run

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def writer(tmp_path):
    return RunWriter(tmp_path / "new" / "run", RunInfo(plan={"npu": ["a", "b", "c"]}))


def verdicts(run):
    return {result.case: result.verdict for result in run.results}


def test_a_finished_run_reads_back_the_same(result, store):
    results = [result("a", snr_db=91.5, metrics={"vela_cycles": 12.0}, input_quant=[QuantParams(0.5, -3), None])]
    run = load_run(store(results, shard=(1, 3)).folder)
    assert (run.results, run.info.complete, run.info.shard, run.warnings) == (results, True, (1, 3), [])


def test_a_killed_run_keeps_its_results_and_accounts_for_the_rest(writer, result):
    writer.add(result("b"))
    run = load_run(writer.folder)
    assert verdicts(run) == {"b": "pass", "a": "not_run", "c": "not_run"}
    assert not run.info.complete
    assert "2 of 3 cases were not run" in run.warnings[0]


@pytest.mark.parametrize(
    ("done", "interrupted", "complete"), [("abc", False, True), ("abc", True, False), ("a", False, False)]
)
def test_complete_means_every_case_and_no_interruption(writer, result, done, interrupted, complete):
    for case in done:
        writer.add(result(case))
    writer.finish(interrupted)
    assert json.loads((writer.folder / "run.json").read_text())["complete"] is complete
    assert len((writer.folder / "results.jsonl").read_text().splitlines()) == 3


def test_lines_are_strict_json_whatever_the_result_holds(tmp_path, result):
    writer = RunWriter(tmp_path, RunInfo(plan={"npu": ["a\udc80"]}, command="\ud800"))
    metrics = {"bad": INF, "good": 2.0}
    writer.add(result("a\udc80", snr_db=NAN, seconds=INF, metrics=metrics, output_quant=[QuantParams(NAN, 0)]))
    assert writer.finish().info.complete
    line = json.loads((tmp_path / "results.jsonl").read_text(), parse_constant=pytest.fail)
    assert (line["snr_db"], line["metrics"], line["output_quant"]) == (None, {"good": 2.0}, [None])
    assert verdicts(load_run(tmp_path)) == {"a\\udc80": "pass"}


def test_threads_never_mix_their_lines(tmp_path, result):
    writer = RunWriter(tmp_path, RunInfo())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.add, [result(str(number), log="x" * 20_000) for number in range(100)]))
    assert len(load_run(tmp_path).results) == 100


def test_an_earlier_run_is_never_overwritten(writer, result):
    writer.add(result("a"))
    with pytest.raises(ReportError, match="already holds a run"):
        RunWriter(writer.folder, RunInfo())
    assert verdicts(load_run(writer.folder))["a"] == "pass"


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ReportError, match="file/run: cannot be written"):
        RunWriter(tmp_path / "file" / "run", RunInfo())


def test_a_line_cut_anywhere_costs_only_that_result(store, result):
    folder = store([result("a"), result("b", message="größer")]).folder
    first, second = (folder / "results.jsonl").read_bytes().splitlines(keepends=True)
    for length in (1, 20, second.index("ö".encode()) + 1, len(second) - 2):
        (folder / "results.jsonl").write_bytes(first + second[:length])
        run = load_run(folder)
        assert verdicts(run) == {"a": "pass", "b": "not_run"}
        assert "results.jsonl:2: the last line is cut off" in run.warnings[0]
        assert not run.info.complete


def test_resume_keeps_what_was_finished(writer, result):
    writer.add(result("a", "mismatch"))
    writer.finish(interrupted=True)
    with open(writer.folder / "results.jsonl", "a") as file:
        file.write('{"case": "b", "fl')
    resumed = RunWriter.resume(writer.folder)
    assert verdicts(resumed) == {"a": "mismatch"}
    resumed.add(result("b"))
    resumed.add(result("c"))
    resumed.finish()
    run = load_run(writer.folder)
    assert (verdicts(run), run.warnings) == ({"a": "mismatch", "b": "pass", "c": "pass"}, [])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", '{\n"format_version": 99, "plan": 1}', r"run\.json:2: this run has format 99.*Upgrade"),
        ("run.json", '{"format_version": 1,\n\n"seed": "x"}', r"run\.json:3: .*Expected `int`"),
        ("run.json", '{"format_version": 1,\n oops}', r"run\.json:2: "),
        ("run.json", '{"name": "something else"}', r"run\.json:1: not a description of a run"),
        ("run.json", "", r"run\.json:1: "),
        ("results.jsonl", '\n{"case": "a", "flow": "f", "verdict": "great"}\n', r"results\.jsonl:2: .*great"),
        ("results.jsonl", "garbage\n", r"results\.jsonl:1: not a result"),
    ],
)
def test_a_bad_file_is_named_with_its_line(writer, name, text, message):
    (writer.folder / name).write_text(text)
    with pytest.raises(ReportError, match=message):
        load_run(writer.folder)


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(ReportError, match=r"is not a run: .*run\.json"):
        load_run(tmp_path)


def test_the_store_and_expectations_import_neither_pandas_nor_torch():
    code = "import sys, etsuite.reports.baseline.accepted; print({'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
