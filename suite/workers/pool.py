"""One supervisor per backend, and the second and third runs that tell a real failure from a flaky one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from etsuite.flow.definition import TestFlow
from etsuite.pipeline.job import Job, Listener
from etsuite.reports.results.comparison import agree
from etsuite.reports.results.record import FAILING, Result
from etsuite.workers.launching import Kind, fork_spare
from etsuite.workers.old_text import OldText
from etsuite.workers.supervisor import Imports, Supervisor

_MAX_ZYGOTES = 4
_STOCK_ALLOWANCE = 120.0  # seconds: without the shortcuts, quantizing one batch norm takes most of a minute


@dataclass(frozen=True)
class Settings:
    stock: bool = False
    rerun: bool = True
    timeout: float | None = None  # overrides the flow's and the case's
    timeout_flag: str = "--timeout"  # by which the user sets it
    memory: int = dataclasses.field(default_factory=lambda: int(0.8 * psutil.virtual_memory().total))
    traced: Mapping[str, Mapping[Path, str]] | None = None  # by flow: the files to trace, and their names
    records: bool = False  # the trace is to be a record for later runs, and not only to check an edit
    old_text: OldText = dataclasses.field(default_factory=dict)  # files to import in the place of today's
    reruns_stock: bool = True  # a second run does without shortcuts, which takes a new zygote


class Pool:
    def __init__(self, flows: Sequence[TestFlow], settings: Settings, tick: Callable[[], None] = lambda: None) -> None:
        self.settings, self._tick, self._flows = settings, tick, flows
        self._supervisors: dict[tuple[object, ...], Supervisor] = {}  # least recently used first
        self._envs: dict[object, tuple[tuple[str, str], ...]] = {}
        self.shortcuts: set[str] = set()
        self.warnings: set[str] = set()

    def supervisor(self, flow: TestFlow, stock: bool) -> Supervisor:
        """Backends get a process each, so that one's import cannot change another's results."""
        env = self._env_of(flow)
        key = (flow.backend, env, stock)
        if not (supervisor := self._supervisors.pop(key, None)):
            if len(self._supervisors) >= _MAX_ZYGOTES:
                self._supervisors.pop(next(iter(self._supervisors))).close()
            kin = self.kin(flow)
            traced = None
            if self.settings.traced is not None and stock == self.settings.stock:  # a second run needs no trace
                traced = {path: name for other in kin for path, name in self.settings.traced[other.name].items()}
            supervisor = Supervisor(
                kin,
                dict(env),
                stock,
                self._tick,
                Imports(traced, self.settings.records, self.settings.old_text),
            )
        self._supervisors[key] = supervisor
        return supervisor

    def kin(self, flow: TestFlow) -> list[TestFlow]:
        """Return the flows that share a zygote with this one."""
        env = self._env_of(flow)
        kin = [other for other in self._flows if other.backend == flow.backend and self._env_of(other) == env]
        return kin or [flow]

    def _env_of(self, flow: TestFlow) -> tuple[tuple[str, str], ...]:
        if flow.env not in self._envs:
            self._envs[flow.env] = tuple(sorted(flow.env().items()))
        return self._envs[flow.env]

    def run_once(
        self,
        job: Job,
        *,
        stock: bool | None = None,
        fresh: bool = False,
        allowance: float = 0.0,
        listener: Listener | None = None,
    ) -> Result:
        supervisor = self.supervisor(job.flow, self.settings.stock if stock is None else stock)
        if fresh:
            supervisor.retire_worker()
        job = dataclasses.replace(job, timeout=job.timeout or self.settings.timeout)
        result = supervisor.run(job, allowance, self.settings.memory, listener)
        if result.verdict == "timeout":
            result.message += f". If it is slow and does not hang, raise the limit with {self.settings.timeout_flag}"
        self.shortcuts.update(supervisor.shortcuts)
        self.warnings.update(supervisor.warnings)
        return result

    def run(
        self,
        job: Job,
        apply_baseline: Callable[[Result], Result] = lambda result: result,
        listener: Listener | None = None,
    ) -> Result:
        """The listener hears from each of the runs."""
        first = apply_baseline(apply_known_failures(job.flow, self.run_once(job, listener=listener)))
        if not first.is_in_doubt or not self.settings.rerun:
            return first
        if listener:
            listener.will_run_again(first)
        drops_shortcuts = self.settings.reruns_stock and not self.settings.stock
        allowance = _STOCK_ALLOWANCE if drops_shortcuts and first.verdict != "timeout" else 0.0
        stock = drops_shortcuts or self.settings.stock
        second = self.run_once(job, stock=stock, fresh=True, allowance=allowance, listener=listener)
        if agree(first, second):
            return first
        ours = drops_shortcuts and agree(first, self.run_once(job, fresh=True, listener=listener))
        if ours:
            message = (
                f"a fault of etsuite: {_outcome(second)} with --et-stock, but with its shortcuts {_outcome(first)}"
            )
        else:
            message = f"first {_outcome(first)}, then in a fresh worker {_outcome(second)}"
        flaky = msgspec.structs.replace(
            first, verdict="flaky", message=f"{message}: {first.message}", suite_fault=ours or first.suite_fault
        )
        return apply_baseline(flaky)

    def close(self) -> None:
        while self._supervisors:
            self._supervisors.popitem()[1].close()


def forked_pool(kin: Sequence[TestFlow], stock: bool) -> Pool:
    """Return a pool for use inside a worker of these flows. Its zygote is a fork of that worker, so it starts warm."""
    fork_spare(Kind(kin[0].env(), stock, any(flow.quantize for flow in kin)))
    return Pool([dataclasses.replace(flow, preload=None) for flow in kin], Settings(stock=stock, rerun=False))


def apply_known_failures(flow: TestFlow, result: Result) -> Result:
    reason = next((why for text, why in flow.known_failures.items() if text in result.case), None)
    if reason is None or result.suite_fault or result.verdict not in FAILING:
        return result
    return msgspec.structs.replace(result, expected=True, known=reason, marked=reason)


def _outcome(result: Result) -> str:
    return f"{result.verdict} at {result.stage}"
