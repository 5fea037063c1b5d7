import contextlib
import ctypes
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

from etsuite import Case, Result, Subject, TestFlow
from etsuite.pipeline.job import DEFAULT_STAGES, Job, Listener
from etsuite.workers.pool import Pool, Settings, apply_known_failures

CASE = Case("relu", lambda: Subject(torch.nn.ReLU(), [(torch.linspace(-1, 1, 5),)]))


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(Pool([], Settings(memory=2 * 2**30))) as pool:
        yield pool


@pytest.fixture
def run(pool):
    """Runs the case on a flow whose quantize stage misbehaves."""
    return lambda stage, **fields: pool.run(
        Job(CASE, TestFlow("odd", backend="odd", stages={"quantize": stage}, **fields))
    )


def test_an_abort_keeps_its_stage_and_the_last_output(run):
    def abort(trial):
        os.write(2, b"last words\n")
        os.abort()

    result = run(abort)
    assert (result.verdict, result.stage, result.message) == ("crash", "quantize", "the worker died of SIGABRT")
    assert "last words" in result.log
    assert result.signal == "SIGABRT" and result.traceback.endswith("in abort\n    os.abort()\n")
    assert (result.culprit.name, result.culprit.line) == ("abort", abort.__code__.co_firstlineno + 2)
    assert result.culprit.file.endswith("test_workers.py") and not result.culprit.confirmed
    assert run(lambda trial: None).verdict == "pass"


def test_running_out_of_memory_costs_one_case(run):
    def hoard(trial):
        held = []
        for _ in range(40):
            held.append(torch.ones(25_000_000))
        time.sleep(5)

    result = run(hoard)
    assert (result.verdict, result.message) == ("crash", "out of memory: the worker passed 2 GB")


def test_a_hang_in_native_code_is_a_timeout(run):
    result = run(lambda trial: ctypes.PyDLL(None).pause(), timeout=4)
    assert (result.verdict, result.stage) == ("timeout", "quantize")
    assert ".pause()" in result.traceback.splitlines()[-1] and not result.signal


def test_a_failure_that_does_not_repeat_is_flaky(run, tmp_path):
    def fail_once(trial):
        if not (tmp_path / "seen").exists():
            (tmp_path / "seen").touch()
            raise RuntimeError("only once")

    result = run(fail_once)
    assert (result.verdict, result.suite_fault) == ("flaky", False)
    assert "only once" in result.message


def test_a_failure_that_needs_the_shortcuts_is_a_fault_of_the_suite(run):
    def fail_if_patched(trial):
        assert not hasattr(torch.fx.GraphModule.recompile, "__wrapped__")

    result = run(fail_if_patched)
    assert result.suite_fault and result.fails_run
    assert result.message.startswith("a fault of etsuite")


def test_attachments_outlive_a_crash(pool):
    def attach_and_abort(trial):
        trial.attach("graph", {"nodes": 3})
        os.abort()

    listener, flow = Listener(), TestFlow("odd", backend="odd", stages={"build": attach_and_abort})
    result = pool.run_once(Job(CASE, flow), listener=listener)
    assert (result.verdict, listener.attachments) == ("crash", {"graph": {"nodes": 3}})


def test_the_runtime_has_one_thread(run):
    def count_threads(trial):
        from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count

        trial.result.metrics["threads"] = _threadpool_get_thread_count()

    assert run(count_threads).metrics == {"threads": 1}


def test_a_worker_is_reused_unless_it_ran_a_stage_of_the_job(pool):
    note_pid = {"quantize": lambda trial: trial.result.metrics.update(pid=os.getpid())}
    plain = Job(CASE, TestFlow("odd", backend="odd", stages=note_pid))
    own = Job(CASE, plain.flow, stages=(*DEFAULT_STAGES, ("mine", lambda trial: None)))
    first, second, third = (pool.run(job).metrics["pid"] for job in (plain, own, plain))
    assert first == second != third


def test_a_known_failure_does_not_excuse_a_fault_of_the_suite():
    flow = TestFlow("odd", backend="odd", known_failures={"relu": "it never worked"})
    results = [Result(case="relu", flow="odd", verdict="error", suite_fault=ours) for ours in (False, True)]
    assert [apply_known_failures(flow, result).expected for result in results] == [True, False]


def test_a_hung_preload_is_given_up():
    flow = TestFlow("stuck", backend="stuck", preload=lambda flow: ctypes.PyDLL(None).pause(), timeout=10)
    with contextlib.closing(Pool([flow], Settings())) as pool:
        assert pool.run(Job(CASE, flow)).verdict == "pass"
    assert pool.warnings == {"The preload of stuck hung, so its workers started without it"}


def test_a_preload_that_holds_the_gil_ends_with_a_killed_supervisor(tmp_path):
    script = """if True:
        import ctypes, time
        from etsuite import TestFlow
        from etsuite.workers.pool import Pool, Settings

        flow = TestFlow("stuck", backend="stuck", preload=lambda _: (open("stuck", "w"), ctypes.PyDLL(None).pause()))
        supervisor = Pool([flow], Settings()).supervisor(flow, True)
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as process:
        while not (tmp_path / "stuck").exists():
            assert process.poll() is None
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    left = [member for member in psutil.wait_procs(family, timeout=5)[1] if member.status() != psutil.STATUS_ZOMBIE]
    for member in left:
        member.kill()
    assert family and not left
