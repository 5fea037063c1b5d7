import contextlib
import ctypes
import os
import time

import pytest
import torch

from etsuite import Case, Subject, TestFlow
from etsuite.pipeline.job import Job, Listener
from etsuite.workers.pool import Pool, Settings

CASE = Case("relu", lambda: Subject(torch.nn.ReLU(), [(torch.linspace(-1, 1, 5),)]))


@pytest.fixture(scope="module")
def run():
    """Runs the case on a flow whose quantize stage misbehaves."""
    with contextlib.closing(Pool([], Settings(memory=2 * 2**30))) as pool:
        yield lambda stage, **fields: pool.run(
            Job(CASE, TestFlow("odd", backend="odd", stages={"quantize": stage}, **fields))
        )


def test_an_abort_keeps_its_stage_and_the_last_output(run):
    def abort(trial):
        os.write(2, b"last words\n")
        os.abort()

    result = run(abort)
    assert (result.verdict, result.stage, result.message) == ("crash", "quantize", "the worker died of SIGABRT")
    assert "last words" in result.log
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


def test_attachments_outlive_a_crash():
    def attach_and_abort(trial):
        trial.attach("graph", {"nodes": 3})
        os.abort()

    listener, flow = Listener(), TestFlow("odd", backend="odd", stages={"build": attach_and_abort})
    with contextlib.closing(Pool([], Settings())) as pool:
        result = pool.run_once(Job(CASE, flow), listener=listener)
    assert (result.verdict, listener.attachments) == ("crash", {"graph": {"nodes": 3}})
