"""The experiment that shows a failure's trigger: the model has it, and a near twin without it passes."""

import dataclasses
from functools import partial

from etsuite.cases.case import Case
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.recognise.twins import twin_of
from etsuite.reports.results.record import STAGES
from etsuite.sketch.graph import Sketch
from etsuite.sketch.render import build_subject
from etsuite.workers.pool import Pool

# A twin stops after the stage at which the model failed. If that is before lowering, its verdict is `not_run`.
_GOT_THROUGH = ("pass", "fallback", "lowered", "unmet", "not_run")


class Twins:
    """The twins of a shrunken graph that fails at `stage`. Each runs at most once."""

    def __init__(self, pool: Pool, job: Job, stage: str, sketch: Sketch) -> None:
        self._pool, self._job, self._stage, self._sketch = pool, job, stage, sketch
        self._answers: dict[str, bool] = {}

    def takes(self, trigger: str) -> bool:
        """Return whether the graph has this trigger, and passes without it."""
        if trigger not in self._answers:
            self._answers[trigger] = self._passes_without(trigger)
        return self._answers[trigger]

    @property
    def shown(self) -> list[str]:
        """The triggers that the failure has been seen to take."""
        return [trigger for trigger, is_taken in self._answers.items() if is_taken]

    def _passes_without(self, trigger: str) -> bool:
        twin = twin_of(self._sketch, trigger)
        if twin is None:
            return False
        bare = dataclasses.replace(twin)  # without its trace, which can be large
        case = Case(self._job.case.id, partial(build_subject, bare), timeout=self._job.case.timeout)
        stages = DEFAULT_STAGES[: STAGES.index(self._stage) + 1]
        result = self._pool.run_once(dataclasses.replace(self._job, case=case, stages=stages, traced=False))
        return result.verdict in _GOT_THROUGH
