"""Runs jobs on the pool of workers, and reports each result as soon as it is known."""

import dataclasses
import os
import shlex
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from etsuite.cases.case import Case
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import DEFAULT_STAGES, Job, StageList
from etsuite.plugin.messages import Finished, Shared
from etsuite.reports.record import Result
from etsuite.workers.pool import Pool, Settings


@dataclass
class Slot:
    """A pytest item's place in the plan, and its results so far."""

    flow: TestFlow
    case_id: str
    case: Case | None = None  # None for a `test_runner` test
    built_in: bool = False
    results: list[Result] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str]:
        return self.flow.name, self.case_id

    @property
    def next_id(self) -> str:
        return f"{self.case_id}#{len(self.results) + 1}" if self.results else self.case_id


SLOT = pytest.StashKey[Slot]()


class Executor:
    def __init__(
        self,
        config: pytest.Config,
        flows: Sequence[TestFlow],
        registry: Registry,
        shared: Shared,
        send: Callable[[Finished], None],
        tick: Callable[[], None],
    ) -> None:
        self._config, self._registry, self._shared, self._send = config, registry, shared, send
        option = config.option
        settings = Settings(stock=option.et_stock, rerun=not option.et_no_rerun, timeout=option.et_timeout)
        if option.et_memory:
            settings = dataclasses.replace(settings, memory=int(option.et_memory * 2**30))
        self._pool = Pool(flows, settings, tick)
        config.add_cleanup(self._pool.close)
        if not option.collectonly:
            self._pool.supervisor(flows[0], option.et_stock)  # it imports the backend while pytest collects

    def run(self, item: pytest.Item, case: Case, stages: StageList = DEFAULT_STAGES) -> Result:
        slot, option = item.stash[SLOT], self._config.option
        if result := self._shared.finished.get((slot.flow.name, case.id)):
            slot.results.append(result)
            return result
        artifacts = str(Path(self._shared.folder, "artifacts")) if option.et_keep_artifacts else None
        job = Job(case, slot.flow, option.et_seed, stages, artifacts)
        return self._record(item, self._pool.run(job, lambda result: self._foresee(item, result)))

    def _foresee(self, item: pytest.Item, result: Result) -> Result:
        from _pytest.skipping import xfailed_key

        result = self._shared.baseline.apply(result)
        if result.fails_run and (marked := item.stash.get(xfailed_key, None)):
            result.expected, result.known = True, marked.reason or "marked xfail"
        return result

    def _record(self, item: pytest.Item, result: Result) -> Result:
        result.command = self._command(item)
        item.stash[SLOT].results.append(result)
        self._send(Finished(result, sorted(self._pool.shortcuts)))
        return result

    def _command(self, item: pytest.Item) -> str:
        slot, option = item.stash[SLOT], self._config.option
        flow = ["--flow", self._registry.spec_of(slot.flow)]
        if slot.built_in:
            words = ["etsuite", "run", *flow, "--et-case", slot.case_id]
            words += ["--et-opinfo"] * (slot.case is not None and "opinfo" in slot.case.tags)
        else:
            path = os.path.relpath(item.path, self._config.invocation_params.dir)
            words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}", *flow] + [
                "--noconftest"
            ] * option.noconftest
        for name in ("seed", "timeout", "memory", "calibration_data", "evaluation_data"):
            if value := getattr(option, f"et_{name}"):
                words.append(f"--et-{name.replace('_', '-')}={value}")
        return shlex.join(words + ["--et-stock"] * option.et_stock)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A test that is skipped, or fails in its own code, is in the plan all the same."""
        report = yield
        slot = item.stash.get(SLOT, None)
        if not slot or not call.excinfo or getattr(report, "etsuite_verdict", None) or report.passed:
            return report
        result = Result(case=slot.next_id, flow=slot.flow.name, verdict="invalid", stage="test")
        if slot.case:
            result = Job(slot.case, slot.flow).blank_result()
            result.verdict, result.stage = "invalid", "test"
        if report.skipped and not hasattr(report, "wasxfail"):
            result.verdict, result.message = "unsupported", f"the test was skipped: {call.excinfo.value}"
        else:
            result.message = call.excinfo.exconly()
        result = self._shared.baseline.apply(result)
        if hasattr(report, "wasxfail"):
            result.expected, result.known = True, report.wasxfail or "marked xfail"
        self._record(item, result)
        return report
