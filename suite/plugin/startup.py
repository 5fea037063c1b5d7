"""Checks the usage, and registers the parts of the plugin that this process needs.

Without xdist one process has them all. With it, the controller has the `Recorder`, and each xdist worker has a
`Collector`, an `Executor` and `Outcomes`, which send what they learn over a channel of their own.
"""

import contextlib
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import Registry, UsageError, require, users_code
from etsuite.plugin import outcomes
from etsuite.plugin.collection import Collector
from etsuite.plugin.execution import Executor
from etsuite.plugin.fixture import Fixture
from etsuite.plugin.options import DATA_VARIABLES
from etsuite.plugin.recording import Recorder
from etsuite.plugin.time_budget import TimeBudget
from etsuite.reports.results.record import ReportError
from etsuite.workers.in_process import require_env

_LONGEST_START = 30.0  # seconds, of an xdist worker


@contextlib.contextmanager
def _usage() -> Iterator[None]:
    try:
        yield
    except (UsageError, ReportError) as error:
        raise pytest.UsageError(str(error)) from None


@_usage()
def start(config: pytest.Config) -> None:
    with users_code("a pytest_etsuite_flows hook failed"):
        hooked = config.hook.pytest_etsuite_flows()
    registry = Registry(hooked)
    flows = registry.select(config.option.et_flow)
    require(flows)
    if config.option.et_in_process:
        _check_in_process(config, flows)
    _export_data_folders(config)
    _interrupt_on_sigterm(config)
    register = config.pluginmanager.register
    register(outcomes, "etsuite-letters")

    if given := getattr(config, "workerinput", None):
        channel = given["etsuite_channel"]
        shared = pickle.loads(given["etsuite_shared"])

        def send(message: Any) -> None:
            tick()
            channel.send(pickle.dumps(message))

        def tick() -> None:
            if channel.isclosed():  # the controller was interrupted or killed
                raise KeyboardInterrupt

    else:
        recorder = Recorder(config, flows, registry.broken)
        register(recorder, "etsuite-recorder")
        if _hands_out_cases(config):
            return
        shared, send, tick = recorder.shared, recorder.receive, lambda: None

    executor = Executor(config, flows, registry, shared, send, tick)
    register(outcomes.Outcomes(executor), "etsuite-outcomes")
    register(Collector(config, flows, executor, shared, send), "etsuite-collector")
    register(Fixture(flows, executor), "etsuite-fixture")
    if config.option.et_minutes:
        # A remote worker's clock may be off by any amount.
        spent = min(max(time.time() - shared.started, 0.0), _LONGEST_START)
        register(TimeBudget(60 * config.option.et_minutes - spent, send), "etsuite-time-budget")


def _check_in_process(config: pytest.Config, flows: Sequence[TestFlow]) -> None:
    if config.option.et_coverage:
        raise UsageError("--et-coverage traces workers, and --et-in-process has none. Leave one of them out.")
    for flag in ("--et-timeout", "--et-memory"):
        if config.getoption(flag):
            raise UsageError(f"{flag} limits a worker, and --et-in-process has none. Leave one of them out.")
    require_env(flows)


def _hands_out_cases(config: pytest.Config) -> bool:
    """True for xdist's controller. Its plugin may not be registered yet, so this reads the options as xdist does."""
    distributed = config.getoption("dist", "no") != "no" and config.getoption("tx", None)
    return bool(distributed) and not config.option.collectonly


def _export_data_folders(config: pytest.Config) -> None:
    for flag, variable in DATA_VARIABLES.items():
        if folder := config.getoption(flag):
            if not Path(folder).is_dir():
                raise UsageError(f"{flag} {folder}: no such folder")
            os.environ[variable] = str(Path(folder).resolve())


def _interrupt_on_sigterm(config: pytest.Config) -> None:
    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)

        def restore() -> None:
            signal.signal(signal.SIGTERM, previous)

        config.add_cleanup(restore)
