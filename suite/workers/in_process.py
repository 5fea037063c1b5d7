"""Runs jobs in the calling process, where a debugger and a test's patches reach the backend."""

import contextlib
import os
import random
import shlex
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError
from etsuite.pipeline.job import Job
from etsuite.reports.results.record import Result
from etsuite.workers import loading
from etsuite.workers.pool import apply_known_failures

_READ_AT_START = ("LD_LIBRARY_PATH", "LD_PRELOAD")


def require_env(flows: Sequence[TestFlow]) -> None:
    """Refuse flows whose `env` cannot be given to one process that has already started."""
    first: dict[str, tuple[str, TestFlow]] = {}
    for flow in flows:
        for name, value in flow.env().items():
            if name in _READ_AT_START and not set(value.split(":")) <= set(os.environ.get(name, "").split(":")):
                raise UsageError(
                    f"--et-in-process: the flow {flow.name} sets {name}, which is read only when a process starts. "
                    f"To fix: export {name}={shlex.quote(value)}"
                )
            other_value, other = first.setdefault(name, (value, flow))
            if other_value != value:
                raise UsageError(
                    f"--et-in-process: the flows {other.name} and {flow.name} give {name} different values. "
                    "Run one at a time."
                )


class InProcess:
    """Stands in for a `Pool`. It runs no `preload`, whose warm-up would meet the user's breakpoints first."""

    def __init__(self, flows: Sequence[TestFlow], stock: bool, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self.warnings: set[str] = set()
        # Before test files are imported, since they may import the backend.
        os.environ["PATH"] = loading.search_path()
        for flow in flows:
            os.environ.update(flow.env())
        with warnings.catch_warnings(action="ignore"):  # under `-W error`, ExecuTorch cannot be imported
            self.shortcuts = set(loading.load(stock, any(flow.quantize for flow in flows)))
        loading.limit_runtime_to_one_thread()

    def run(self, job: Job, apply_baseline: Callable[[Result], Result] = lambda result: result) -> Result:
        from etsuite.pipeline.execute import execute

        started = time.monotonic()
        with _as_in_a_worker():
            result = execute(job, on_error=self._on_error)
        result.seconds = round(time.monotonic() - started, 4)
        return apply_baseline(apply_known_failures(job.flow, result))


@contextlib.contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """A case ignores the test's grad mode and warning filters, and leaves its random numbers alone."""
    import numpy
    import torch

    with contextlib.ExitStack() as afterwards, torch.inference_mode(False), torch.enable_grad():
        afterwards.enter_context(warnings.catch_warnings(action="default"))
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(numpy.random.set_state, numpy.random.get_state())
        afterwards.callback(torch.set_rng_state, torch.get_rng_state())
        yield
