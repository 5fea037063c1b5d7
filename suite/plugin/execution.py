"""Runs jobs, and reports each result as soon as it is known."""

import bdb
import contextlib
import dataclasses
import functools
import gc
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pytest
from _pytest.skipping import evaluate_xfail_marks

from etsuite.cases.case import Case
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import Registry
from etsuite.pipeline.evidence import causes
from etsuite.pipeline.job import DEFAULT_STAGES, Job, StageList
from etsuite.plugin.failure_text import can_be_explained, explain_command
from etsuite.plugin.messages import Finished, Message, Shared, TestEnded, TestStarted, call_id
from etsuite.plugin.old_faults import OldFaults, held_against
from etsuite.plugin.options import runs_tests
from etsuite.plugin.patches import unseen_by_workers
from etsuite.recognise.recogniser import Recogniser
from etsuite.reports.catalogue.faults import load_catalogue
from etsuite.reports.results.record import FAILING, Key, Result
from etsuite.reports.results.text import some
from etsuite.workers.in_process import InProcess
from etsuite.workers.pool import Pool, Settings

if TYPE_CHECKING:
    from etsuite.plugin.edit_loop import EditLoop
    from etsuite.reach.store import Reached


@dataclass
class Slot:
    """A pytest item's place in the plan, and its results so far."""

    flow: TestFlow
    case_id: str
    case: Case | None = None  # None for a `test_runner` test
    built_in: bool = False
    results: list[Result] = field(default_factory=list)
    reported: int = 0  # how many of the results are in the report of an earlier phase
    errors: dict[str, BaseException] = field(default_factory=dict)  # by a result's id, for --pdb
    explain_command: str = ""  # empty unless `etsuite explain` can find the case

    @property
    def key(self) -> Key:
        return self.flow.name, self.case_id

    @property
    def next_id(self) -> str:
        return call_id(self.case_id, len(self.results) + 1)


SLOT = pytest.StashKey[Slot]()


class Executor:
    def __init__(
        self,
        config: pytest.Config,
        flows: Sequence[TestFlow],
        registry: Registry,
        shared: Shared,
        send: Callable[[Message], None],
        tick: Callable[[], None],
    ) -> None:
        self._config, self._registry, self._shared, self._send = config, registry, shared, send
        self._error: BaseException | None = None
        option = config.option
        self.edit_loop: EditLoop | None = None
        if option.et_coverage or shared.recording:
            from etsuite.plugin import edit_loop

            self.edit_loop = edit_loop.EditLoop(config, flows, shared.recording)
        self._flows, self._tick = flows, tick
        self._pool = self._start_pool(flows, tick)
        self._catalogue = load_catalogue()  # while the zygote starts
        # A check of an edit, and a run against the clock, spend no time on the faults that are known already.
        has_time = not shared.recording and not option.et_minutes
        self._recogniser = Recogniser(
            self._catalogue, self._pool if isinstance(self._pool, Pool) and has_time else None
        )

    def _start_pool(self, flows: Sequence[TestFlow], tick: Callable[[], None]) -> Pool | InProcess:
        config, option = self._config, self._config.option
        if option.et_in_process and runs_tests(config):
            config.add_cleanup(gc.unfreeze)  # or native modules report what collection froze as leaks, at exit
            with _output_dropped(config):  # the imports print warnings that a worker keeps to itself
                return InProcess(flows, option.et_stock, self._keep_error)
        pool = Pool(flows, self._settings(), tick)
        config.add_cleanup(pool.close)
        if runs_tests(config):
            pool.supervisor(flows[0], option.et_stock)  # it imports the backend while pytest collects
        return pool

    def _settings(self) -> Settings:
        option = self._config.option
        settings = Settings(
            stock=option.et_stock,
            rerun=not option.et_no_rerun,
            reruns_stock=not option.et_minutes,
            timeout=option.et_timeout,
            timeout_flag="--et-timeout",
            traced=self.edit_loop.traced() if self.edit_loop else None,
            records=option.et_coverage,
        )
        if option.et_memory:
            settings = dataclasses.replace(settings, memory=int(option.et_memory * 2**30))
        return settings

    @functools.cached_property
    def _old_faults(self) -> OldFaults:
        assert self.edit_loop
        old_faults = OldFaults(self._flows, self._settings(), self.edit_loop.old_texts(), self._tick)
        self._config.add_cleanup(old_faults.close)
        return old_faults

    def begin(self, item: pytest.Item) -> None:
        slot = item.stash[SLOT]
        slot.results, slot.reported = [], 0
        if slot.built_in:
            flow = self._registry.spec_of(slot.flow)
            slot.explain_command = explain_command(slot.case_id, flow, self._config.option.et_seed)
        if not slot.case:
            self._send(TestStarted(slot.key))

    def end(self, item: pytest.Item) -> None:
        slot = item.stash[SLOT]
        slot.errors.clear()
        if not slot.case:
            self._send(TestEnded(slot.key))

    def run(self, item: pytest.Item, case: Case, stages: StageList = DEFAULT_STAGES) -> Result:
        slot, option = item.stash[SLOT], self._config.option
        if result := self._shared.finished.get((slot.flow.name, case.id)):
            slot.results.append(result)
            return result
        patched = [] if slot.case or option.et_in_process else unseen_by_workers(item)
        unseen = f"The test's patch of {some(patched)} does not reach the worker, which runs the unpatched code."
        if patched:
            item.warn(pytest.PytestWarning(f"{unseen} To fix: run with --et-in-process"))
        artifacts = str(Path(self._shared.folder, "artifacts")) if option.et_keep_artifacts else None
        job = Job(case, slot.flow, option.et_seed, stages, artifacts, require=tuple(option.et_require or ()))
        result, reached = self._run_job(item, job)
        if not _is_regression(slot, result):
            self._recogniser.name_fault(job, result)
        if patched:
            result.unchecked = [*result.unchecked, unseen]
        if self._error:
            slot.errors[result.case], self._error = self._error, None
        return self._record(item, result, reached)

    def _run_job(self, item: pytest.Item, job: Job) -> "tuple[Result, Reached | None]":
        expect = partial(self._apply_expectations, item)
        edit_loop, slot = self.edit_loop, item.stash[SLOT]
        if not edit_loop or not isinstance(self._pool, Pool):
            return self._pool.run(job, expect), None
        from etsuite.plugin.edit_loop import ReachListener

        recording, listener = edit_loop.recording, ReachListener()
        if recording and slot.key not in recording.seconds:
            expect = partial(self._blame_only_the_edit, expect, functools.cache(lambda: self._old_faults.run(job)))
        result = self._pool.run(dataclasses.replace(job, traced=edit_loop.wants_trace), expect, listener)
        edit_loop.note_trace(result, listener.reaches)
        if recording and result.fails_run:
            result.edits = edit_loop.edits_reached(slot.key, listener.reaches)
        if not edit_loop.tracker:
            return result, None
        return result, edit_loop.tracker.entry(slot.flow, slot.case_id, item.path, slot.built_in, listener.reaches)

    def _blame_only_the_edit(
        self, expect: Callable[[Result], Result], run_old_text: Callable[[], Result | None], result: Result
    ) -> Result:
        """Hold a case that the base never ran against the recorded text, if it would fail the run."""
        expected = expect(result)
        if not expected.fails_run or expected.suite_fault or expected.has_change("outdated"):
            return expected
        old = run_old_text()
        return held_against(old, result, self._config.option.et_seed) if old else expected

    def record_own_outcome(
        self, item: pytest.Item, excinfo: pytest.ExceptionInfo[BaseException], report: pytest.TestReport
    ) -> Result:
        """A test that is skipped, or fails in its own code, is in the plan all the same."""
        slot = item.stash[SLOT]
        result = Result(case=slot.next_id, flow=slot.flow.name, verdict="invalid", stage="test")
        if slot.case and not slot.results:
            result = Job(slot.case, slot.flow).blank_result()
            result.verdict, result.stage = "invalid", "test"
        if report.skipped and not hasattr(report, "wasxfail"):
            result.verdict, result.skipped = "unsupported", True
            result.message = f"the test was skipped: {excinfo.value}"
        else:
            result.message = excinfo.exconly()
        if hasattr(report, "wasxfail"):
            result.marked = report.wasxfail or "marked xfail"
        return self._record(item, self._shared.baseline.apply(result))

    def _keep_error(self, error: BaseException) -> None:
        """Pass managers wrap an exception. The innermost has the frame that raised it."""
        chain = list(causes(error))
        if isinstance(chain[-1], bdb.BdbQuit | pytest.exit.Exception):
            pytest.exit("Quitting debugger")
        if self._config.option.usepdb:
            self._error = next(link for link in reversed(chain) if link.__traceback__)

    def _apply_expectations(self, item: pytest.Item, result: Result) -> Result:
        if result.verdict in FAILING and not self._config.option.runxfail and (mark := evaluate_xfail_marks(item)):
            result.marked = mark.reason or "marked xfail"
        return self._shared.baseline.apply(result)

    def _record(self, item: pytest.Item, result: Result, reached: "Reached | None" = None) -> Result:
        result.command = self._command(item)
        if can_be_explained(result):
            result.explain_command = item.stash[SLOT].explain_command
        self._catalogue.label(result)
        item.stash[SLOT].results.append(result)
        self._send(Finished(result, sorted(self._pool.shortcuts), sorted(self._pool.warnings), reached))
        return result

    def _command(self, item: pytest.Item) -> str:
        slot, option = item.stash[SLOT], self._config.option
        flow = ["--flow", self._registry.spec_of(slot.flow)]
        switches = {"--et-stock": option.et_stock, "--et-in-process": option.et_in_process}
        if slot.built_in:
            words = ["etsuite", "run", *flow, "--et-case", slot.case_id]
            switches["--et-opinfo"] = slot.case is not None and "opinfo" in slot.case.tags
        else:
            path = os.path.relpath(item.path, self._config.invocation_params.dir)
            words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", *flow]
            switches["--noconftest"] = option.noconftest
        for name in ("seed", "timeout", "memory", "calibration_data", "evaluation_data"):
            if value := getattr(option, f"et_{name}"):
                words.append(f"--et-{name.replace('_', '-')}={value}")
        words += [f"--et-require={requirement}" for requirement in option.et_require or ()]
        return shlex.join(words + [flag for flag, is_set in switches.items() if is_set])


def _is_regression(slot: Slot, result: Result) -> bool:
    """Return whether only a change to the backend can have made this failure. No known fault is then behind it."""
    return not result.expected and bool(result.edits or (slot.built_in and result.baseline))


@contextlib.contextmanager
def _output_dropped(config: pytest.Config) -> Iterator[None]:
    with contextlib.ExitStack() as afterwards:
        if capture := config.pluginmanager.getplugin("capturemanager"):
            capture.resume_global_capture()
            afterwards.callback(capture.read_global_capture)
            afterwards.callback(capture.suspend_global_capture)
        yield
