"""The watched runs of a case. Each has a worker of its own, and none of them decides a verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from etsuite.explain.capture.messages import (
    CUT_POINTS,
    EVIDENCE,
    FILE,
    PLACE,
    PROGRESS,
    CutPoint,
    CutPoints,
    Evidence,
    Place,
    Request,
    Visit,
)
from etsuite.flow.definition import Stage, Trial
from etsuite.flow.progress import Stop
from etsuite.pipeline.job import Job, Listener
from etsuite.reports.results.record import OUT_OF_BOUNDS, STAGES, Result
from etsuite.workers.pool import Pool

if TYPE_CHECKING:
    from etsuite.explain.capture.session import Session

_SLOWDOWN = 5  # how many times as long as the plain run a watched one may take


@dataclass
class Probe(Request):
    """A request as the stages of a job."""

    session: Session = field(init=False, repr=False)

    def stages(self, job: Job) -> tuple[tuple[str, Stage | None], ...]:
        names = [name for name, _ in job.stages]
        stages: list[tuple[str, Stage | None]] = []
        for (name, own), coming in zip(job.stages, [*names[1:], ""], strict=True):
            if name == self.failing_stage:
                return (*stages, (name, partial(self._attempt, name)))
            stages.append((name, own))
            if name in STAGES[1:-1]:
                stages.append((f"explain_after_{name}", partial(self._between, name, coming)))
            if name == self.last_stage:
                break
        return tuple(stages)

    def _between(self, done: str, coming: str, trial: Trial) -> None:
        if done == "reference":
            from etsuite.explain.capture.session import Session

            self.session = Session(self, trial)
        self.session.between(done, coming)
        # An experiment is asked only for its visitors, and may crash later on.
        if done == (self.last_stage if self.walk or self.look_inside else "lower"):
            self.session.report()

    def _attempt(self, stage: str, trial: Trial) -> None:
        self.session.attempt(stage)
        self.session.report()
        raise Stop("not_run", "the watched run is over")


@dataclass
class Watched:
    result: Result
    evidence: Evidence | None
    cut_points: CutPoints | None
    place: Place | None  # the last that was heard of, for a run that was followed


class _Listener(Listener):
    def __init__(self, progress: Callable[[str], None], write_file: Callable[[str, bytes], None] | None) -> None:
        super().__init__()
        self._progress, self._write_file = progress, write_file

    def attached(self, name: str, value: Any) -> None:
        if name == PROGRESS:
            self._progress(value)
        elif name == FILE and self._write_file:
            self._write_file(*value)
        else:
            super().attached(name, value)


@dataclass
class Runs:
    """Runs one job again, in several ways."""

    pool: Pool
    job: Job
    plain: Result
    progress: Callable[[str], None]
    write_file: Callable[[str, bytes], None] | None = None

    def run(self, probe: Probe) -> Watched:
        listener = _Listener(self.progress, self.write_file)
        job = dataclasses.replace(
            self.job, stages=probe.stages(self.job), keep_artifacts=None, traced=False, cuts="nothing"
        )
        allowance = 0.0 if self.plain.verdict == "timeout" else _SLOWDOWN * self.plain.seconds
        result = self.pool.run_once(job, fresh=True, allowance=allowance, listener=listener)
        heard = listener.attachments
        return Watched(result, heard.get(EVIDENCE), heard.get(CUT_POINTS), heard.get(PLACE))


_RAN = ("pass", "fallback", "quant_loss", "unmet", "invalid", *OUT_OF_BOUNDS)
_MAX_CUTS, _MAX_CUTS_THAT_MAY_HANG = 14, 4


@dataclass
class FirstFailure:
    point: CutPoint
    run: Watched  # of the program that ends at it
    cleared: list[Visit]  # of the cuts that worked
    inputs_work: bool  # every node that it is computed from was shown to work


def fails_alike(result: Result, plain: Result) -> bool | None:
    """None if it failed in another way, which says nothing."""
    if plain.verdict in OUT_OF_BOUNDS:
        return result.verdict in OUT_OF_BOUNDS if result.verdict in _RAN and result.stage == "compare" else None
    if (result.verdict, result.stage) == (plain.verdict, plain.stage):
        return True
    return False if result.stage == "compare" or result.verdict == "lowered" else None


def _ancestry(cuts: CutPoints, ends: tuple[str, ...]) -> list[str]:
    """With the ends themselves, in the graph's order."""
    found = set(ends)
    for name in reversed(cuts.points):
        if name in found:
            found.update(cuts.points[name].inputs)
    return [name for name in cuts.points if name in found]


def first_failure(runs: Runs, whole: Watched) -> FirstFailure | None:
    if not (cuts := whole.cut_points):
        return None
    at = runs.plain.output
    outputs = cuts.outputs[at : at + 1] if at is not None and at < len(cuts.outputs) else cuts.outputs
    ends = tuple(dict.fromkeys(name for nearest in outputs for name in nearest))
    open_points, working = _ancestry(cuts, ends), set[str]()
    failing, cleared = None, []
    if len(cuts.outputs) == len(ends) == 1:
        failing = open_points.pop(), whole
    for _ in range(_MAX_CUTS_THAT_MAY_HANG if runs.plain.verdict == "timeout" else _MAX_CUTS):
        if not open_points:
            break
        name = open_points.pop(len(open_points) // 2)
        runs.progress(f"running the program as far as {name}")
        run = runs.run(Probe(cut=cuts.points[name]))
        fails, earlier = fails_alike(run.result, runs.plain), _ancestry(cuts, (name,))
        if fails:
            failing, open_points = (name, run), [other for other in open_points if other in earlier]
        elif fails is False:
            cleared += run.evidence.visits if run.evidence else []
            working.update(earlier)
            open_points = [other for other in open_points if other not in working]
    if failing is None:
        return None
    point = cuts.points[failing[0]]
    return FirstFailure(point, failing[1], cleared, working.issuperset(point.inputs))
