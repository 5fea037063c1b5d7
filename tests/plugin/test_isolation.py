import os
import signal
import time
from functools import partial

import psutil
import pytest

CASES = """
    import ctypes, os, pathlib, time, torch
    from etsuite import Case, Cases, Subject

    def fine():
        return Subject(torch.nn.ReLU(), [(torch.linspace(-1, 1, 5),)])

    def deadlock():
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)  # PyDLL keeps the GIL

    def wait():
        pathlib.Path("waiting").touch()
        while not os.path.exists("go"):
            time.sleep(0.05)
        return fine()

    def named(name, count, build):
        return Cases(lambda: [Case(f"{name}[{n}]", build) for n in range(count)])

    a, b = named("before", 3, fine), named("crash", 20, lambda: ctypes.string_at(0))
    c, d, e = named("deadlock", 1, deadlock), named("wait", 1, wait), named("after", 3, fine)
"""
FLOW = "from etsuite import TestFlow\nFLOW = TestFlow('plain', backend='plain')"
ARGS = ["--flow", "flow.py:FLOW", "--et-report-dir=run", "--et-no-rerun"]
workers = pytest.mark.parametrize("parallel", [[], ["-n", "2"]], ids=["alone", "two_workers"])


@pytest.fixture(autouse=True)
def files(folder):
    folder.write("test_cases.py", CASES)
    folder.write("flow.py", FLOW)


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@workers
def test_twenty_crashes_and_a_deadlock_cost_one_case_each(folder, parallel):
    done = folder.run("pytest", *ARGS, *parallel, "--et-timeout=10", "-k", "not wait")
    verdicts = {case: result["verdict"] for case, result in folder.results().items()}
    assert verdicts == {
        **{f"{name}[{n}]": "pass" for name in ("before", "after") for n in range(3)},
        **{f"crash[{n}]": "crash" for n in range(20)},
        "deadlock[0]": "timeout",
    }
    assert done.returncode == 1 and folder.info()["complete"]


@pytest.mark.parametrize(
    ("ending", "parallel"),
    [("SIGKILL", []), ("SIGKILL", ["-n", "2"]), ("SIGTERM", []), ("SIGTERM", ["-n", "2"]), ("SIGINT", [])],
)
def test_an_ended_run_keeps_its_results_and_leaves_no_process(folder, ending, parallel):
    from etsuite.reports.store.folder import load_run

    # A shell starts its background jobs with SIGINT ignored, and their children inherit that.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    args = [*ARGS, *parallel, "--et-timeout=600", "-k", "before or wait or after"]
    process = folder.start("pytest", *args, preexec_fn=as_in_a_terminal)
    until(lambda: (folder.path / "waiting").exists() and folder.results())
    finished, family = set(folder.results()), psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, getattr(signal, ending))
    process.communicate(timeout=120)

    assert process.returncode == (-signal.SIGKILL if ending == "SIGKILL" else 2)
    assert len(family) >= 2
    _, alive = psutil.wait_procs(family, timeout=20)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    verdicts = {result.case: result.verdict for result in load_run(folder.path / "run").results}
    assert len(verdicts) == 7 and verdicts["wait[0]"] == "not_run"
    assert {verdicts[case] for case in finished} == {"pass"}
    assert folder.info()["complete"] is False


def test_a_killed_run_is_resumed_without_repeating_what_it_finished(folder):
    args = [*ARGS, "--et-timeout=600", "-k", "before or wait or after"]
    process = folder.start("pytest", *args)
    until((folder.path / "waiting").exists)
    process.kill()
    process.communicate()
    before = folder.results()
    (folder.path / "go").touch()

    assert folder.run("pytest", *args, "--et-resume", "--et-seed=1").returncode == 4
    done = folder.run("pytest", *args, "--et-resume")
    assert done.returncode == 0 and "7 passed" in done.stdout, done.stdout
    assert len(before) == 3 and before.items() <= folder.results().items()
    assert folder.info()["complete"]


def test_stopping_at_the_first_failure_leaves_the_rest_not_run(folder):
    assert folder.run("pytest", *ARGS, "-x", "-k", "crash").returncode == 1
    assert [result["verdict"] for result in folder.results().values()] == ["crash"] + ["not_run"] * 19
    assert folder.info()["complete"] is False
