"""Watches one worker from outside: its stage, its time, its memory and its death."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from etsuite.flow.definition import TestFlow
from etsuite.pipeline.evidence import culprit_of_frames
from etsuite.pipeline.job import OWN_WORK, SIZE, Job, Listener
from etsuite.pipeline.root_cause import logged_cause, root_cause
from etsuite.reach import REACH
from etsuite.reports.results.record import FAILING, STAGES, STRETCHES, Result, Verdict
from etsuite.shortcuts import describe_off
from etsuite.workers import processes, stack
from etsuite.workers.deadline import Deadline
from etsuite.workers.launching import Kind, launch
from etsuite.workers.log import LOG_FILE, tail
from etsuite.workers.old_text import OldText
from etsuite.workers.sending import dumps

_POLL = 0.05
_START_LIMIT = 600.0
_EXIT_LIMIT = 2.0
_CASES_PER_WORKER = 250  # torch's caches only grow, and a new fork costs less than one case
_GROWTH_PER_WORKER = 600 * 2**20
_BUILD_IT_THERE = "To fix: make that object inside the build function of a Case, or use --et-in-process"


class Imports(NamedTuple):
    """How a zygote is to treat the backend's files."""

    traced: Mapping[Path, str] | None  # the files to trace, and their names
    records: bool
    old_text: OldText


class _Ended(Exception):
    def __init__(self, verdict: Verdict, message: str) -> None:
        self.verdict, self.message = verdict, message


class _PreloadWatch:
    """Tells a hung preload from a slow one: importing a backend may well take longer than a case is allowed to."""

    _LEAST_IDLE = 5.0  # seconds
    _LEAST_BUSY = 60.0  # CPU seconds
    _IDLE_SHARE = 0.02

    def __init__(self, flow: str, zygote: psutil.Process, timeout: float) -> None:
        self.flow, self._zygote, self._timeout = flow, zygote, timeout
        self._first_cpu = self._last_cpu = processes.cpu_seconds(zygote)
        self._last_look = time.monotonic()

    def hangs(self) -> bool:
        waited = time.monotonic() - self._last_look
        if waited < max(self._timeout, self._LEAST_IDLE):
            return False
        cpu = processes.cpu_seconds(self._zygote)
        idle = cpu - self._last_cpu < self._IDLE_SHARE * waited
        self._last_cpu, self._last_look = cpu, time.monotonic()
        return idle or cpu - self._first_cpu > self._LEAST_BUSY


class Supervisor:
    """Owns one zygote and, at any time, at most one worker forked from it."""

    def __init__(
        self,
        flows: Sequence[TestFlow],
        env: Mapping[str, str],
        stock: bool,
        tick: Callable[[], None],
        imports: Imports,
    ) -> None:
        """`tick` is called while waiting, and may raise to abandon the wait."""
        self._imports = imports
        self._flows, self._env, self._stock, self._tick = flows, env, stock, tick
        self._preload = [flow for flow in flows if flow.preload]
        self._worker: tuple[psutil.Process, Connection] | None = None
        self._served = self._first_rss = 0
        self._broken: _Ended | None = None
        self.shortcuts: list[str] = []
        self.warnings: list[str] = []
        self._start()

    def _start(self) -> None:
        kind = Kind(self._env, self._stock, any(flow.quantize for flow in self._flows))
        zygote = launch(kind)
        self._zygote, self._control, self._lifeline = zygote.process, zygote.control, zygote.lifeline
        self._scratch, self._log = zygote.scratch, zygote.scratch / LOG_FILE
        self._ready = False
        self._control.send((sys.path, self._stock, kind.quantized, dumps(self._preload), *self._imports))

    def _await_zygote(self, timeout: float) -> None:
        if self._ready and self._zygote.poll() is not None:
            self.close()
            self._start()
        deadline = time.monotonic() + _START_LIMIT
        preload: _PreloadWatch | None = None
        while not self._ready and not self._broken:
            self._tick()
            try:
                if self._control.poll(_POLL):
                    kind, value = self._control.recv()
                    if kind == "ready":
                        (self.shortcuts, off), self._ready = value, True
                        self.warnings += [describe_off(off)] if off else []
                    else:
                        preload = _PreloadWatch(value, psutil.Process(self._zygote.pid), timeout)
                elif time.monotonic() > deadline or (preload and preload.hangs()):
                    raise TimeoutError
            except (EOFError, ConnectionError, TimeoutError) as error:
                if preload:
                    what = "hung" if isinstance(error, TimeoutError) else "crashed"
                    self.warnings.append(f"The preload of {preload.flow} {what}, so its workers started without it")
                if self._preload:  # start cold, so that the fault is met by a case and costs only that
                    self._preload, preload = [], None
                    self.close()
                    self._start()
                    deadline = time.monotonic() + _START_LIMIT
                else:
                    self._broken = _Ended("error", f"no worker could start: {tail(self._log, 1)}")
        if self._broken:
            raise self._broken

    def _get_worker(self, timeout: float) -> tuple[psutil.Process, Connection]:
        self._await_zygote(timeout)
        if self._worker and not processes.alive(self._worker[0]):
            self.retire_worker()
        if not self._worker:
            (self._scratch / stack.STACK_FILE).write_text("")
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
        processes.kill(processes.children(process))
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        connection.close()
        try:
            self._control.send(process.pid)
            return int(self._control.recv())
        except (EOFError, ConnectionError):
            return -signal.SIGKILL

    def run(self, job: Job, allowance: float, memory: int, listener: Listener | None = None) -> Result:
        """Run a job, with `allowance` seconds more than its time limit."""
        listener = listener or Listener()
        result, started = job.blank_result(), time.monotonic()
        result.stage, left_state = "build", False
        deadline = Deadline(job, allowance)
        try:
            try:
                payload = dumps(job)
            except Exception as error:
                message = f"the case cannot be sent to a worker: {root_cause(error)}. {_BUILD_IT_THERE}"
                raise _Ended("invalid", message) from error
            process, connection = self._get_worker(job.time_limit() + allowance)
            started, deadline = time.monotonic(), Deadline(job, allowance)
            connection.send((sys.path, os.getcwd(), job.traced, payload))
            kind = "stage"
            while kind != "result":
                self._wait(process, connection, deadline, memory)
                kind, value = connection.recv()
                if kind == "unreadable":
                    raise _Ended("invalid", f"a worker cannot load the case: {value}. {_BUILD_IT_THERE}")
                if kind == "attachment":
                    name, attached = pickle.loads(value)
                    hear = {SIZE: deadline.set_size, OWN_WORK: deadline.set_own_work}
                    hear.get(name, partial(listener.attached, name))(attached)
                    continue
                if kind == "reach":
                    listener.attached(REACH, value)
                    left_state = value.left_state
                    continue
                result = value
                if kind == "stage":
                    listener.stage_started(result.stage)
        except (_Ended, EOFError, ConnectionError) as ending:
            self._record_ending(job, result, ending, deadline)
        except BaseException:
            self.retire_worker()
            raise
        result.seconds = round(time.monotonic() - started, 4)
        self._served += 1
        if result.verdict in FAILING:
            result.log = tail(self._log)
        if left_state or self._needs_restart(job, result):
            self.retire_worker()
        return result

    def _record_ending(self, job: Job, result: Result, ending: Exception, deadline: Deadline) -> None:
        """Complete the last result that a worker sent, when it can send no more."""
        if result.verdict != "not_run":  # it died in the stretches, which are not the user's program
            result.stage = STAGES[-1]
            self.retire_worker()
        elif isinstance(ending, _Ended):
            result.verdict, result.message = ending.verdict, ending.message
            if ending.verdict == "timeout" and deadline.in_own_work:
                result.at_fault = "etsuite"
            if ending.verdict in ("timeout", "crash"):
                self._record_stack(result)
        else:
            self._record_crash(job, result)

    def _wait(self, process: psutil.Process, connection: Connection, deadline: Deadline, memory: int) -> None:
        while not connection.poll(_POLL):
            self._tick()
            if not processes.alive(process):  # a tool that it started may still hold the connection open
                raise EOFError
            if deadline.has_passed():
                raise _Ended("timeout", f"no result within {deadline.limit:g} s")
            if processes.rss(process) > memory:
                raise _Ended("crash", f"out of memory: the worker passed {memory / 2**30:.3g} GB")

    def _record_crash(self, job: Job, result: Result) -> None:
        if self._worker:
            # The connection closes a moment before the process has ended. Killing it then would hide the real cause.
            processes.wait_for_exit(self._worker[0], _EXIT_LIMIT)
        code = self.retire_worker()
        ending, cause = _describe_exit(code), logged_cause(tail(self._log, None), job.flow.log_patterns)
        result.verdict, result.message = "crash", f"{ending}: {cause}" if cause else ending
        result.signal = processes.signal_name(code)
        self._record_stack(result)

    def _record_stack(self, result: Result) -> None:
        """A worker that still runs is asked for its stack, which ends it."""
        if self._worker:
            process = self._worker[0]
            tools = processes.children(process)  # they cannot be found once it is gone
            with contextlib.suppress(psutil.Error):
                process.send_signal(stack.DUMP_AND_EXIT)
            processes.wait_for_exit(process, _EXIT_LIMIT)
            processes.kill(tools)
        frames = stack.read_frames(self._scratch / stack.STACK_FILE)
        result.traceback, result.culprit = stack.format_frames(frames), culprit_of_frames(frames)

    def _needs_restart(self, job: Job, result: Result) -> bool:
        # A failure may have damaged the worker's memory or left a tracing mode on. A job's own stage may have patched
        # anything. Stretches may have failed without failing the case.
        if not self._worker or result.verdict in FAILING or any(own for _, own in job.stages):
            return True
        if STRETCHES in result.stage_seconds:
            return True
        rss = processes.rss(self._worker[0])
        self._first_rss = self._first_rss or min(rss, processes.rss(psutil.Process(self._zygote.pid)))
        return self._served >= _CASES_PER_WORKER or rss - self._first_rss > _GROWTH_PER_WORKER

    def close(self) -> None:
        self.retire_worker()
        with contextlib.suppress(OSError):
            os.killpg(self._zygote.pid, signal.SIGKILL)
        self._zygote.wait()
        self._control.close()
        os.close(self._lifeline)
        shutil.rmtree(self._scratch, ignore_errors=True)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the worker exited with status {code}"
    hint = ", which is how the system ends a process when memory runs out" if code == -signal.SIGKILL else ""
    return f"the worker died of {processes.signal_name(code)}{hint}"
