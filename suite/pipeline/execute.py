"""Runs a job's stages in order, and turns whatever ends them into a verdict."""

import contextlib
import tempfile
import time
import unittest
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from etsuite.cases.case import Unavailable, case_seed
from etsuite.cases.given import seed_everything
from etsuite.flow.definition import Stage, Trial
from etsuite.flow.progress import Stop
from etsuite.pipeline import artifacts, evidence, reporting, stages, verdict
from etsuite.pipeline.job import OWN_WORK, SIZE, UNKNOWN_SIZE, Job
from etsuite.pipeline.own_code import SuiteError, telling_of_own_work
from etsuite.pipeline.root_cause import logged_place, root_cause
from etsuite.reports.results.record import Result

# What goes before a stage and what follows it, whoever's function runs it.
_BEFORE = {"reference": stages.require_methods}
_AFTER = {"build": stages.after_build, "export": stages.after_export, "lower": stages.after_lower}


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

    @contextlib.contextmanager
    def recording_its_ending() -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.fail() and sys.exit() raise no Exception
            if _record_ending(trial, error, read_log):
                on_error(error)

    with tempfile.TemporaryDirectory() as workdir, telling_of_own_work(partial(attach, OWN_WORK)):
        trial = Trial(job.case, job.flow, result, Path(workdir), attach=attach, read_log=read_log)
        trial.time_limit = job.time_limit(UNKNOWN_SIZE)
        with recording_its_ending():
            _run_stages(job, trial, announce)
            result.verdict, result.message = verdict.conclusion(trial)
        with recording_its_ending():
            verdict.hold_to_requirements(job, trial)
            verdict.judge_stretches(job, trial, partial(_run_stage, job), announce)
        if job.keep_artifacts:
            try:
                artifacts.save(trial, Path(job.keep_artifacts))
            except Exception as error:
                result.suite_fault, result.suite_error = True, f"the artifacts were not saved: {root_cause(error)}"
    return result


def stage_of(trial: Trial, name: str) -> Stage:
    """The flow's function for one of the eight stages."""
    if name == "quantize" and trial.traits.came_quantized:
        return lambda _: None
    return trial.flow.stages.get(name) or getattr(stages, name)


def _run_stages(job: Job, trial: Trial, announce: Callable[[Result], None]) -> None:
    for name, _ in job.stages:
        trial.result.stage = name
        announce(trial.result)
        _run_stage(job, trial, name)
        if name == "reference":
            trial.time_limit = job.time_limit(trial.traits.size)
            trial.attach(SIZE, trial.traits.size)


def _run_stage(job: Job, trial: Trial, name: str) -> None:
    started = time.perf_counter()
    try:
        if name in _BEFORE:
            _BEFORE[name](trial)
        (dict(job.stages)[name] or stage_of(trial, name))(trial)
        if name in _AFTER:
            _AFTER[name](trial)
    finally:
        if name == "serialize":
            reporting.report_program(trial)
        trial.result.stage_seconds[name] = round(time.perf_counter() - started, 4)


def _record_ending(trial: Trial, error: BaseException, read_log: Callable[[], str]) -> bool:
    """Give the result the verdict that the exception stands for. True if it is an error, and so has a traceback."""
    result, patterns = trial.result, trial.flow.log_patterns
    if _is_skip(error):
        result.verdict, result.message, result.skipped = "unsupported", str(error), True
        return False
    if isinstance(error, Stop):
        result.verdict, result.message = error.verdict, str(error)
        result.at_fault, result.signal, result.culprit = error.at_fault, error.signal, error.culprit
        if error.verdict != "error":
            return False
    elif isinstance(error, SuiteError):
        result.verdict, result.message, result.at_fault = "error", f"etsuite's own code raised {error}", "etsuite"
        result.suite_fault, result.suite_error = True, str(error)
    else:
        result.verdict = "invalid" if result.stage in ("build", "reference") else "error"
        result.message = root_cause(error, read_log(), patterns)
    result.traceback = evidence.format_traceback(error)
    result.culprit = result.culprit or evidence.culprit_of_error(error)
    if result.culprit and result.culprit.file.startswith("etsuite/") and not result.suite_fault:
        # etsuite only passed on the status of native code, which may have logged where it gave up.
        result.culprit = logged_place(read_log(), patterns) or result.culprit
    return True


def _is_skip(error: BaseException) -> bool:
    """pytest's class is known by name, so that a worker need not import pytest."""
    by_pytest = type(error).__name__ == "Skipped" and not isinstance(error, Exception)
    return by_pytest or isinstance(error, Unavailable | unittest.SkipTest)
