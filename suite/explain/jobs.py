"""The watched runs of a case. Each has a worker of its own, and none of them decides a verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from etsuite.explain.evidence import CutPoints, Evidence, Place
from etsuite.explain.request import CUT_POINTS, EVIDENCE, FILE, PLACE, PROGRESS, Request
from etsuite.flow.definition import Stage
from etsuite.flow.trial import Stop, Trial
from etsuite.pipeline.job import Job, Listener
from etsuite.reports.record import STAGES, Result
from etsuite.workers.pool import Pool

if TYPE_CHECKING:
    from etsuite.explain.session import Session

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
            from etsuite.explain.session import Session

            self.session = Session(self, trial)
        self.session.between(done, coming)
        # An experiment is asked only for its visitors, and may crash later on.
        if done == (self.last_stage if self.walk else "lower"):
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
        job = dataclasses.replace(self.job, stages=probe.stages(self.job), keep_artifacts=None, traced=False)
        allowance = 0.0 if self.plain.verdict == "timeout" else _SLOWDOWN * self.plain.seconds
        result = self.pool.run_once(job, fresh=True, allowance=allowance, listener=listener)
        heard = listener.attachments
        return Watched(result, heard.get(EVIDENCE), heard.get(CUT_POINTS), heard.get(PLACE))
