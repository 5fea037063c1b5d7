"""Runs a job's stages in order, and turns whatever ends them into a verdict."""

import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etsuite.cases.case import Unavailable, case_seed
from etsuite.cases.given import seed_everything
from etsuite.pipeline import artifacts, evidence, stages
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
            result.verdict, result.message, result.at_fault = stop.verdict, str(stop), stop.at_fault
        except stages.SuiteError as error:
            result.verdict, result.message, result.at_fault = "error", f"etsuite's own code raised {error}", "etsuite"
            result.suite_fault, result.suite_error = True, str(error)
            on_error(error)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.fail() and sys.exit() raise no Exception
            if _is_skip(error):
                result.verdict, result.message, result.skipped = "unsupported", str(error), True
            else:
                result.verdict = "invalid" if result.stage in ("build", "reference") else "error"
                result.message = root_cause(error, read_log(), job.flow.log_patterns)
                result.traceback, result.culprit = evidence.format_traceback(error), evidence.culprit_of_error(error)
                on_error(error)
        if job.keep_artifacts:
            try:
                artifacts.save(trial, Path(job.keep_artifacts))
            except Exception as error:
                result.suite_fault, result.suite_error = True, f"the artifacts were not saved: {root_cause(error)}"
    return result


def _is_skip(error: BaseException) -> bool:
    """pytest's class is known by name, so that a worker need not import pytest."""
    by_pytest = type(error).__name__ == "Skipped" and not isinstance(error, Exception)
    return by_pytest or isinstance(error, Unavailable | unittest.SkipTest)


def _run_stages(job: Job, trial: Trial, announce: Callable[[Result], None]) -> None:
    for name, own in job.stages:
        trial.result.stage = name
        announce(trial.result)
        started = time.perf_counter()
        try:
            if name == "quantize" and trial.came_quantized and not own:
                continue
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
