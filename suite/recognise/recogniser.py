"""Decides which failures get experiments, and for how long. It imports no torch until a worker runs them."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from etsuite.flow.definition import TestFlow, Trial
from etsuite.flow.registry import UsageError
from etsuite.pipeline.job import DEFAULT_STAGES, Job, Listener
from etsuite.reports.catalogue.faults import Catalogue, Fault
from etsuite.reports.results.record import STAGES, WRONG_NUMBERS, Result
from etsuite.workers.pool import Pool, forked_pool

VARIABLE = "ETSUITE_RECOGNISE_SECONDS"
_SECONDS_OF_A_RUN = 300.0
_SECONDS_OF_A_FAILURE = 120.0  # and twice the time that the failing run took
_FAULT = "recognise.fault"  # an attachment: the fault's id, which is empty if the experiments show none


class Recogniser:
    """Names the faults of one run's failures. All of them share one budget of time."""

    def __init__(self, catalogue: Catalogue, pool: Pool | None) -> None:
        """Without a pool, no experiment is made."""
        self._catalogue, self._pool = catalogue, pool
        self._seconds_left = _budget()

    def name_fault(self, job: Job, result: Result, on_start: Callable[[], None] = lambda: None) -> Fault | None:
        """Write the fault that a failure shows into its result, and return it. `on_start` hears of experiments."""
        fault_id = None
        if self._pool and self._seconds_left > 0 and self._is_worth_experiments(job, result):
            on_start()
            fault_id = self._experiment(self._pool, job, result)
        if fault_id is None:  # no experiment came to an end, so there is only the result to go by
            fault = self._catalogue.recognise(result)
            fault_id = fault.id if fault else ""
        result.fault = fault_id
        self._catalogue.label(result)
        return self._catalogue.get(result.fault)

    def _is_worth_experiments(self, job: Job, result: Result) -> bool:
        can_be_repeated = result.verdict in (*WRONG_NUMBERS, "error", "crash") and result.stage in STAGES[2:]
        # A part of the model would go through the flow's own stages, which says nothing about others.
        if result.expected or not can_be_repeated or job.stages != DEFAULT_STAGES:
            return False
        plain = self._catalogue.recognise(result)
        if plain and (plain.lists(result.case) or not plain.operators):
            return False
        return bool(self._catalogue.candidates(result))

    def _experiment(self, pool: Pool, job: Job, result: Result) -> str | None:
        stage = partial(_run_experiments, pool.kin(job.flow), pool.settings.stock, self._catalogue, job.seed, result)
        limit = min(self._seconds_left, _SECONDS_OF_A_FAILURE + 2 * result.seconds)
        stages = (*DEFAULT_STAGES[:2], ("recognise", stage))
        listener, started = Listener(), time.monotonic()
        pool.run_once(
            Job(job.case, job.flow, job.seed, stages, traced=False, timeout=limit), fresh=True, listener=listener
        )
        self._seconds_left -= time.monotonic() - started
        return listener.attachments.get(_FAULT)


def _budget() -> float:
    text = os.environ.get(VARIABLE, "").strip()
    if not text:
        return _SECONDS_OF_A_RUN
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"{VARIABLE}={text}: give a number of seconds, or 0 for no experiments.")


def _run_experiments(
    kin: Sequence[TestFlow], stock: bool, catalogue: Catalogue, seed: int, result: Result, trial: Trial
) -> None:
    """Attach the id of the fault. This stage follows `reference`, so its worker has run no backend and can fork."""
    from etsuite.recognise.experiments import Experiments
    from etsuite.reduce.capture import SKETCH, send_sketch
    from etsuite.reduce.reduction import Reducer

    heard, attach = Listener(), trial.attach
    trial.attach = heard.attached  # the sketch is needed here, and not in the process that waits
    send_sketch(trial)
    sketch = heard.attachments[SKETCH]
    with contextlib.closing(Reducer(trial.flow, say=lambda _: None)) as reducer:
        reducer.pool = forked_pool(kin, stock)
        if sketch.is_valid():
            fault = Experiments(reducer, Job(trial.case, trial.flow, seed), catalogue).fault_of(sketch, result)
            attach(_FAULT, fault.id if fault else "")
