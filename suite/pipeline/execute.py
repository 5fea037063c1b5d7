"""Runs a job's stages in order, and turns whatever ends them into a verdict."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etsuite.cases.case import Unavailable, case_seed
from etsuite.cases.given import seed_everything
from etsuite.pipeline import artifacts, stages
from etsuite.pipeline.job import Job
from etsuite.pipeline.root_cause import root_cause
from etsuite.pipeline.trial import Stop, Trial
from etsuite.reports.record import Result, Verdict

# Bookkeeping that follows a stage, whoever's function ran it.
_AFTER = {"export": stages.after_export, "lower": stages.after_lower}


def execute(
    job: Job,
    announce: Callable[[Result], None] = lambda _: None,
    read_log: Callable[[], str] = str,
    *,
    attach: Callable[[str, Any], None] = lambda name, value: None,
    on_error: Callable[[BaseException], None] = lambda _: None,
) -> Result:
    """`announce` gets the result so far as each stage starts, so that a crash can be put down to its stage.

    `attach` gets the attachments of the stages, and `on_error` an exception that ended one, with its frames alive.
    """
    result = job.blank_result()
    seed_everything(case_seed(job.seed, job.case.id))
    with tempfile.TemporaryDirectory() as workdir:
        trial = Trial(job.case, job.flow, result, Path(workdir), attach=attach)
        try:
            _run_stages(job, trial, announce)
            result.verdict, result.message = _conclusion(trial)
        except Stop as stop:
            result.verdict, result.message = stop.verdict, str(stop)
        except Unavailable as reason:
            result.verdict, result.message = "unsupported", str(reason)
        except (Exception, SystemExit) as error:
            result.verdict = "invalid" if result.stage in ("build", "reference") else "error"
            result.message = root_cause(error, read_log())
            on_error(error)
        if job.keep_artifacts:
            artifacts.save(trial, Path(job.keep_artifacts))
    return result


def _run_stages(job: Job, trial: Trial, announce: Callable[[Result], None]) -> None:
    for name, own in job.stages:
        trial.result.stage = name
        announce(trial.result)
        started = time.perf_counter()
        try:
            (own or job.flow.stages.get(name) or getattr(stages, name))(trial)
            if name in _AFTER:
                _AFTER[name](trial)
        finally:
            trial.result.stage_seconds[name] = round(time.perf_counter() - started, 4)


def _conclusion(trial: Trial) -> tuple[Verdict, str]:
    if not trial.compared:
        if not hasattr(trial, "edge"):
            return "not_run", "the pipeline ends before the program is lowered"
        return "lowered", "the program's outputs did not go before the oracle"
    return ("pass", "") if trial.backend_acted else ("fallback", "the backend took none of the graph")
