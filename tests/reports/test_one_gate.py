"""A run's exit code, `etsuite diff` and the nightly agree. pytest makes the runs, with a script for a worker."""

import random
import shutil
from collections import Counter

import msgspec
import pytest

import etsuite
from etsuite.reports.store.folder import load_run
from etsuite.workers.pool import Pool

TESTS = """
from etsuite import Case
a, b, c = (Case(name, list) for name in "abc")
"""
OUTCOMES = [
    {"verdict": "pass"},
    {"verdict": "pass"},
    {"verdict": "pass", "evidence": "reference"},
    {"verdict": "fallback", "delegates": 0},
    {"verdict": "lowered", "evidence": "none", "snr_db": None},
    {"verdict": "unsupported", "skipped": True},
    {"verdict": "mismatch", "snr_db": 6.6},
    {"verdict": "mismatch", "snr_db": -300.0},
    {"verdict": "error", "message": "no padding", "snr_db": None},
    {"verdict": "error", "message": "no memory", "snr_db": None},
]
FIGURES = [
    {"snr_db": 42.0},
    {"snr_db": 40.0},
    {"snr_db": 12.0},
    {"pte_bytes": 1288},
    {"pte_bytes": 1288, "delegated_ops": {"add": 3}, "cpu_ops": {}},
    {"metrics": {"accuracy": 0.0}},
    {"metrics": {}},
]
USUAL = {
    "stage": "compare", "evidence": "runtime", "snr_db": 42.0, "pte_bytes": 1000, "metrics": {"accuracy": 0.99},
    "delegates": 1, "delegated_ops": {"add": 2}, "cpu_ops": {"add": 1},
}  # fmt: skip


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs pytest on a flow whose worker gives the results of a script. Returns the exit code."""
    tests = tmp_path / f"test_{tmp_path.name}.py"
    tests.write_text(TESTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Pool, "supervisor", lambda *args: None)

    def run(script, folder, *flags, expectations=None):
        class Flows:
            def pytest_etsuite_flows(self):
                return etsuite.TestFlow("npu", backend="npu", partitioner=list, expectations=expectations)

        def run_once(pool, job, **options):
            return msgspec.structs.replace(job.blank_result(), **USUAL | script[job.case.id])

        monkeypatch.setattr(Pool, "run_once", run_once)
        args = [tests.name, "-p", "etsuite.plugin", "-p", "no:cacheprovider", "--assert=plain", "--flow=npu", *flags]
        return pytest.main([*args, f"--et-report-dir={folder}"], plugins=[Flows()])

    return run


@pytest.mark.slow
@pytest.mark.parametrize("kept_in", ["run", "file", "flow"])
def test_they_agree_on_any_night(run, runner, cli, tmp_path, kept_in):
    draw, codes = random.Random(kept_in), Counter()
    for _ in range(3):
        before = {"a": draw.choice(OUTCOMES), "b": draw.choice(OUTCOMES), "c": OUTCOMES[0]}
        old = runner().folder / "run"
        run(before, old, "--et-baseline=none")
        file = old.with_name("known.toml")
        cli("expect", old, "--out", file)
        baseline = {"run": old, "file": file, "flow": None}[kept_in]
        for _ in range(5):
            case, machine = draw.choice("abc"), runner()
            now = before | {case: draw.choice([draw.choice(OUTCOMES), before[case] | draw.choice(FIGURES)])}
            new, flags = machine.folder / "shards/1", [f"--et-seed={draw.choice([0, 0, 1])}"]
            if baseline:
                code = run(now, new, *flags, f"--et-baseline={baseline}")
                others = [cli("diff", baseline, new), cli("report", new, "--baseline", baseline, "--check")]
            else:
                code = run(now, new, *flags, expectations=file)
                others = [cli("report", new, "--check")]
            if kept_in == "run":
                shutil.copytree(old, machine.folder / "baseline")
            night = machine.step("compare", *(["--baseline", file] if kept_in == "file" else []))
            assert {night.returncode, *(done.exit_code for done in others)} == {code}, (before, now)
            codes[code] += 1
    assert codes.keys() == {0, 1}


def test_a_run_is_red_for_a_figure_and_lists_what_got_better(run, capsys):
    fine = {"verdict": "pass"}
    assert run({"a": fine, "b": fine, "c": {"verdict": "fallback", "delegates": 0}}, "old") == 0
    assert run({"a": fine | FIGURES[4], "b": fine, "c": fine}, "gain", "--et-baseline=old") == 0
    assert "Delegation gained: 2 cases: a, c" in capsys.readouterr().out
    assert run({"a": fine | {"snr_db": 12.0}, "b": fine, "c": fine}, "loss", "--et-baseline=old") == 1
    assert "12.0 dB, and the baseline has 42.0 dB" in capsys.readouterr().out


def test_a_chain_of_green_runs_does_not_drift(run):
    def night(snr_db, folder, *flags):
        return run({case: {"verdict": "pass", "snr_db": snr_db} for case in "abc"}, folder, *flags)

    assert [night(42.0, "1"), night(40.0, "2", "--et-baseline=1"), night(38.0, "3", "--et-baseline=2")] == [0, 0, 1]


def test_a_fix_fails_a_run_whose_flow_has_expectations_that_the_user_keeps(run, cli, tmp_path, capsys):
    fixed = dict.fromkeys("abc", OUTCOMES[0])
    run(fixed | {"a": OUTCOMES[-1]}, "old")
    cli("expect", "old", "--out", "known.toml")
    assert run(fixed, "new", expectations=tmp_path / "known.toml") == 1
    assert f"--out {tmp_path / 'known.toml'}" in capsys.readouterr().out
    assert [result.case for result in load_run(tmp_path / "new").results if result.fails_run] == ["a"]
