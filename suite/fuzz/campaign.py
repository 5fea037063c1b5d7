"""One fuzzing run: jobs that each choose a graph, run it and find the cause of its failure."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

import torch

from etsuite import graphs
from etsuite.cases.case import case_seed
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError
from etsuite.fuzz import summary
from etsuite.fuzz.choosing import Candidate, Chooser
from etsuite.fuzz.state import CALLS, Cause, State
from etsuite.fuzz.triage import SEED, Triage, relabel
from etsuite.graphs.generator import sketch_of
from etsuite.graphs.ids import GraphId
from etsuite.pipeline.job import Job, Listener
from etsuite.reach import REACH, files
from etsuite.reach.changes import find_changes
from etsuite.reach.snapshot import take_snapshot
from etsuite.reach.store import PartWriter, has_parts, load_parts
from etsuite.reach.tracer import Reach
from etsuite.reach.tracker import Tracker
from etsuite.reduce.reduction import NotReduced, Reducer
from etsuite.reports.catalogue.faults import Catalogue
from etsuite.reports.results.record import FAILING, Result
from etsuite.reports.results.text import first_line, some
from etsuite.sketch.graph import Sketch

_TRACED = 4  # one graph in so many, since tracing makes it take half as long again
_MOST_UNUSABLE = 10  # graphs in a row that fail before the flow has a part in them


class CannotFuzz(Exception):
    """The graphs do not come as far as the backend. The message says why."""


class _Stopped(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    """Both limits count what a resumed run had done before."""

    graphs: float
    seconds: float
    jobs: int = 1
    steer: bool = True
    reached: Mapping[str, int] = field(default_factory=dict)  # lines that other runs reach, by file
    timeout: float | None = None


class Campaign:
    def __init__(
        self, flow: TestFlow, state: State, plan: Plan, catalogue: Catalogue, folder: Path, say: Callable[[str], None]
    ) -> None:
        self._flow, self._state, self._plan, self._catalogue = flow, state, plan, catalogue
        self._folder, self._say = folder, say
        faults = [fault for fault in catalogue.ranked() if fault.is_on(flow.name)]
        self._chooser = Chooser(state, faults, plan.steer, plan.reached)
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._to_repeat = list(state.unfinished)
        self._started = time.monotonic() - state.seconds
        self._unusable = 0
        self._code = _TestedCode(flow, folder)
        if state.graphs or state.causes:
            self._code.require_unchanged()

    def run(self) -> None:
        """Run graphs until the plan is met. Whatever ends that, what was found is saved."""
        torch.set_num_threads(1)
        relabel(self._state, self._catalogue)
        self._save()  # first, since a folder with other files and no state is refused
        try:
            with ThreadPoolExecutor(self._plan.jobs) as threads:
                try:
                    jobs = [threads.submit(self._work) for _ in range(self._plan.jobs)]
                    for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
                        job.result()
                finally:
                    self._stop.set()
        finally:
            self._save()

    def _work(self) -> None:
        candidate = self._next()
        if not candidate:
            return
        reducer = Reducer(
            self._flow, timeout=self._plan.timeout, say=lambda _: None, tick=self._tick, traced=self._code.traced
        )
        triage = Triage(self._flow, reducer, self._state, self._lock, self._catalogue, self._folder, self._say)
        with contextlib.closing(reducer), contextlib.suppress(_Stopped):
            while candidate:
                self._try(candidate, reducer, triage)
                candidate = self._next()

    def _tick(self) -> None:
        if self._stop.is_set():
            raise _Stopped

    def _next(self) -> Candidate | None:
        state = self._state
        with self._lock:
            running = len(state.unfinished) - len(self._to_repeat)
            if state.graphs + running >= self._plan.graphs or time.monotonic() - self._started >= self._plan.seconds:
                return None
            if self._to_repeat:
                return self._chooser.look_at(self._to_repeat.pop(0))
            started = time.thread_time()
            candidate = self._chooser.choose()
            state.count_work("generating", time.thread_time() - started)
            state.unfinished.append(candidate.number)
            return candidate

    def _try(self, candidate: Candidate, reducer: Reducer, triage: Triage) -> None:
        case, listener = candidate.case, Listener()
        job = Job(case, self._flow, SEED, traced=self._state.graphs % _TRACED == 0)
        result = reducer.pool.run_once(job, listener=listener)
        started = time.monotonic()
        cause, failed_of = None, ""
        reach = listener.attachments.get(REACH)
        with self._lock:
            self._code.record(case.id, reach)
        if result.verdict in FAILING and not _is_unusable(result):
            try:
                sketch = self._sketch_of(candidate, reducer)
            except NotReduced as reason:
                result.verdict, result.message = "invalid", str(reason)
        if result.verdict in FAILING and not _is_unusable(result):
            cause = triage.cause_of(case, sketch, result)
            failed_of = cause.key
        with self._lock:
            self._state.count_work("shrinking", time.monotonic() - started)
            self._chooser.learn(candidate, failed_of, reach.lines if reach else {})
            self._record(candidate, result, cause)

    def _sketch_of(self, candidate: Candidate, reducer: Reducer) -> Sketch:
        """Return a candidate as plain data. A network is made of that, and a call has to be exported."""
        options = self._state.settings.options
        if CALLS in options:
            return reducer.capture(candidate.case, SEED)[1]
        with self._lock:  # it draws from torch's global generator
            torch.default_generator.manual_seed(case_seed(SEED, candidate.case.id))
            return sketch_of(GraphId(candidate.number, options))

    def _record(self, candidate: Candidate, result: Result, cause: Cause | None) -> None:
        state, unusable = self._state, _is_unusable(result)
        self._unusable = self._unusable + 1 if unusable else 0
        if self._unusable == _MOST_UNUSABLE or (unusable and result.stage == "build" and result.verdict == "error"):
            raise CannotFuzz(f"{result.case} is {result.verdict} at {result.stage}: {first_line(result.message)}")
        verdict = "invalid" if unusable else result.verdict
        state.verdicts[verdict] = state.verdicts.get(verdict, 0) + 1
        state.unfinished.remove(candidate.number)
        building = result.stage_seconds.get("build", 0.0)
        state.count_work("generating", building)
        state.count_work("running", result.seconds - building)
        if unusable:
            state.invalid.append(result.case)
        if cause:
            cause.cases.append(result.case)
        self._save()
        self._say(summary.progress(state))

    def _save(self) -> None:
        self._state.seconds = time.monotonic() - self._started
        self._state.save(self._folder)
        summary.write_files(self._state, self._folder)


def _is_unusable(result: Result) -> bool:
    """The graph, or etsuite itself, failed. That says nothing about the backend."""
    early = result.verdict in FAILING and result.stage in ("build", "reference")
    return early or result.verdict == "invalid" or result.suite_fault


class _TestedCode:
    """Records the code that a run tests, as --et-coverage does, so that the run goes on only with the same code."""

    def __init__(self, flow: TestFlow, folder: Path) -> None:
        """Make it before a worker imports the backend."""
        self._flow, self._folder = flow, folder
        self._snapshot, self._names = take_snapshot(flow, {}), files.Names(Path.cwd())
        self._tracker = Tracker({flow.name: self._snapshot}, self._names, ())
        self._writer: PartWriter | None = None
        self.traced = {flow.name: self._snapshot.traced}

    def record(self, case: str, reach: Reach | None) -> None:
        """Store what a graph has run and read. `reach` is None if it was not traced."""
        entry = self._tracker.entry(self._flow, case, Path(graphs.__file__), True, [reach] if reach else [])
        self._writer = self._writer or PartWriter(self._folder, entry)
        self._writer.add(entry)

    def require_unchanged(self) -> None:
        """Raise a UsageError if the verdicts in the folder are about other code."""
        differences = ["it has no record of the code that it tested"]
        if has_parts(self._folder):
            changes = find_changes(load_parts(self._folder), self._snapshot, self._names, {})
            differences = [
                *(f"{place} was edited" for place in changes.reaching),
                *(f"{name} is deleted" for name in changes.borrowed),
                *changes.for_all,
            ]
        if differences:
            raise UsageError(f"cannot resume {self._folder}: {some(differences, 1)}. Choose another folder.")
