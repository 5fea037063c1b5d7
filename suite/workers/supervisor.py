"""Watches one worker from outside: its stage, its time, its memory and its death."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from etsuite.flow.definition import TestFlow
from etsuite.pipeline.job import Job, Listener
from etsuite.pipeline.root_cause import logged_cause, root_cause
from etsuite.reports.record import FAILING, Result, Verdict
from etsuite.workers.log import tail
from etsuite.workers.sending import dumps

_POLL = 0.05
_START_LIMIT = 600.0
_CASES_PER_WORKER = 250  # torch's caches only grow, and a new fork costs less than one case
_GROWTH_PER_WORKER = 600 * 2**20
# Run by its path. `-m` would put frames without a file on every stack, and for each of those `inspect.stack`, which
# partitioners call, searches all loaded modules.
_ZYGOTE = Path(__file__).with_name("zygote.py")
# One thread: sums then come out the same under any -n, and the zygote is safe to fork.
_ENV = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
_ENV |= {"PYTHONHASHSEED": "0"}  # passes iterate over sets, so a program's bytes would differ from run to run
_BUILD_IT_THERE = "To fix: make that object inside the build function of a Case, which runs in the worker"


class _Ended(Exception):
    def __init__(self, verdict: Verdict, message: str) -> None:
        self.verdict, self.message = verdict, message


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the worker exited with status {code}"
    hint = ", which is how the system ends a process when memory runs out" if code == -signal.SIGKILL else ""
    return f"the worker died of {signal.Signals(-code).name}{hint}"


class Supervisor:
    """Owns one zygote and, at any time, at most one worker forked from it."""

    def __init__(
        self, flows: Sequence[TestFlow], env: Mapping[str, str], stock: bool, tick: Callable[[], None]
    ) -> None:
        """`tick` is called while waiting, and may raise to abandon the wait."""
        self._flows, self._env, self._stock, self._tick = flows, env, stock, tick
        self._preload = [flow for flow in flows if flow.preload]
        self._worker: tuple[psutil.Process, Connection] | None = None
        self._served = self._first_rss = 0
        self._broken: _Ended | None = None
        self.shortcuts: list[str] = []
        self._start()

    def _start(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="etsuite-"))
        self._log = self._scratch / "output.log"
        self._control, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        # Vela, flatc and model-converter are in the environment's bin, which need not be on PATH.
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
        with self._log.open("ab") as log:
            self._zygote = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    _ZYGOTE,
                    str(theirs.fileno()),
                    str(lifeline),
                    self._scratch,
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(theirs.fileno(), lifeline),
                env={**os.environ, **_ENV, "PATH": path, "TMPDIR": str(self._scratch), **self._env},
                start_new_session=True,  # Ctrl-C is for pytest, which then decides
            )
        theirs.close()
        os.close(lifeline)
        self._ready = False
        quantized = any(flow.quantize for flow in self._flows)
        self._control.send((sys.path, self._stock, quantized, dumps(self._preload)))

    def _await_zygote(self) -> None:
        if self._ready and self._zygote.poll() is not None:
            self.close()
            self._start()
        deadline = time.monotonic() + _START_LIMIT
        while not self._ready and not self._broken:
            self._tick()
            try:
                if self._control.poll(_POLL):
                    self.shortcuts, self._ready = self._control.recv(), True
                elif time.monotonic() > deadline:
                    raise EOFError
            except (EOFError, ConnectionError):
                if self._preload:  # start cold, so that the fault is met by a case and costs only that
                    self._preload = []
                    self.close()
                    self._start()
                    deadline = time.monotonic() + _START_LIMIT
                else:
                    self._broken = _Ended("error", f"no worker could start: {tail(self._log, 1)}")
        if self._broken:
            raise self._broken

    def _get_worker(self) -> tuple[psutil.Process, Connection]:
        self._await_zygote()
        if self._worker and not _alive(self._worker[0]):
            self.retire_worker()
        if not self._worker:
            ours, theirs = Pipe()
            self._control.send("fork")
            reduction.send_handle(self._control, theirs.fileno(), self._zygote.pid)
            theirs.close()
            self._worker = psutil.Process(self._control.recv()), ours
            self._served = self._first_rss = 0
        return self._worker

    def retire_worker(self) -> int:
        """Kill the worker and all that it started. Returns its exit code."""
        if not self._worker:
            return 0
        (process, connection), self._worker = self._worker, None
        with contextlib.suppress(psutil.Error):
            for child in process.children(recursive=True):
                child.kill()
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        connection.close()
        try:
            self._control.send(process.pid)
            return int(self._control.recv())
        except (EOFError, ConnectionError):
            return -signal.SIGKILL

    def run(self, job: Job, timeout: float, memory: int, listener: Listener | None = None) -> Result:
        listener = listener or Listener()
        result, started = job.blank_result(), time.monotonic()
        result.stage = "build"
        try:
            try:
                payload = dumps(job)
            except Exception as error:
                message = f"the case cannot be sent to a worker: {root_cause(error)}. {_BUILD_IT_THERE}"
                raise _Ended("invalid", message) from error
            process, connection = self._get_worker()
            started = time.monotonic()
            connection.send((sys.path, os.getcwd(), payload))
            kind = "stage"
            while kind != "result":
                self._wait(process, connection, started, timeout, memory)
                kind, value = connection.recv()
                if kind == "unreadable":
                    raise _Ended("invalid", f"a worker cannot load the case: {value}. {_BUILD_IT_THERE}")
                if kind == "attachment":
                    listener.attached(*pickle.loads(value))
                    continue
                result = value
                if kind == "stage":
                    listener.stage_started(result.stage)
        except _Ended as ended:
            result.verdict, result.message = ended.verdict, ended.message
        except (EOFError, ConnectionError):
            result.verdict, result.message = "crash", self._obituary()
        except BaseException:
            self.retire_worker()
            raise
        result.seconds = round(time.monotonic() - started, 4)
        self._served += 1
        if result.verdict in FAILING:
            result.log = tail(self._log)
        # A failure may have damaged the worker's memory or left a tracing mode on.
        if result.verdict in FAILING or self._is_worn():
            self.retire_worker()
        return result

    def _wait(
        self, process: psutil.Process, connection: Connection, started: float, timeout: float, memory: int
    ) -> None:
        while not connection.poll(_POLL):
            self._tick()
            if not _alive(process):  # a tool that it started may still hold the connection open
                raise EOFError
            if time.monotonic() - started > timeout:
                raise _Ended("timeout", f"no result within {timeout:g} s")
            if _rss(process) > memory:
                raise _Ended("crash", f"out of memory: the worker passed {memory / 2**30:.3g} GB")

    def _obituary(self) -> str:
        # The connection closes a moment before the process has ended. Killing it then would hide the real cause.
        deadline = time.monotonic() + 2
        while self._worker and _alive(self._worker[0]) and time.monotonic() < deadline:
            time.sleep(0.005)
        death, cause = _describe_exit(self.retire_worker()), logged_cause(tail(self._log, None))
        return f"{death}: {cause}" if cause else death

    def _is_worn(self) -> bool:
        rss = _rss(self._worker[0]) if self._worker else 0
        self._first_rss = self._first_rss or min(rss, _rss(psutil.Process(self._zygote.pid)))
        return self._served >= _CASES_PER_WORKER or rss - self._first_rss > _GROWTH_PER_WORKER

    def close(self) -> None:
        self.retire_worker()
        with contextlib.suppress(OSError):
            os.killpg(self._zygote.pid, signal.SIGKILL)
        self._zygote.wait()
        self._control.close()
        os.close(self._lifeline)
        shutil.rmtree(self._scratch, ignore_errors=True)


def _alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _rss(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0
