"""The runners on this machine: ExecuTorch's Python runtime, with its own backends or with a Python model of one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from etsuite.flow.progress import Progress, Stop
from etsuite.flow.steps import Step, arguments_of
from etsuite.reports.results.record import Evidence, Result
from etsuite.steps.bridge import NoBridge, find_compiler
from etsuite.steps.delegate_models import Load, registered, run_graph_with_model, run_pte_with_model
from etsuite.steps.running import CallDelegate, run_graph, run_pte

NEEDS_LOWERED_GRAPH = "the flow's runner needs the lowered graph, which a .pte does not hold"
_MODELLED: set[str] = set()  # the backends that this process's runtime has only while a model serves them


@dataclass(frozen=True)
class HostRuntime:
    """Loads the .pte with `executorch.runtime`. A program whose backend that runtime lacks is only `lowered`."""

    evidence: Evidence = "runtime"
    name = "ExecuTorch runtime"
    has_host_kernels = True  # its CPU kernels are those of this machine's runtime, and no others
    step = staticmethod(run_pte)

    def unavailable(self, trial: Progress) -> str | None:
        if trial.pte is None:
            return "the program was not serialized"
        return _absent({module.backend_id for module in trial.delegates})

    def run(self, trial: Progress, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        return call_run_step(self.step, trial, samples)


@dataclass(frozen=True)
class DelegateModel:
    """Runs the .pte in ExecuTorch's runtime, with a Python model in the place of the backend `backend_id`.

    `load(delegate)` is called once for each delegate, and returns the function that executes it. Where the runtime
    cannot take a model, the other operators run in eager mode. That shows nothing about their kernels, so a right
    program that has any is only `lowered`.
    """

    backend_id: str
    load: Load
    _: KW_ONLY
    evidence: Evidence = "reference"
    name: str = "a Python model of the delegate"
    has_host_kernels = True

    def step_for(self, result: Result) -> Step:
        return self._step(ran_in_runtime(result))

    def _step(self, in_runtime: bool) -> Step:
        if in_runtime:
            return partial(run_pte_with_model, self.backend_id, self.load)
        return partial(run_graph_with_model, self.load)

    def unavailable(self, trial: Progress) -> str | None:
        others = {module.backend_id for module in trial.delegates} - {self.backend_id}
        obstacle = self.obstacle(trial)
        if obstacle and (others or trial.is_shipped):
            return f"it cannot run in ExecuTorch's runtime, since {obstacle}"
        return _absent(others)

    def obstacle(self, trial: Progress) -> str:
        """Return why the program cannot run in ExecuTorch's runtime, or an empty string."""
        if trial.pte is None:
            return "the program was not serialized"
        try:
            registered(self.backend_id)
        except NoBridge as error:
            return str(error)
        _MODELLED.add(self.backend_id)
        return ""

    def run(self, trial: Progress, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        obstacle = self.obstacle(trial)
        trial.note_execution(followed_plan=not obstacle)
        if obstacle and trial.require_lowering().on_cpu:
            trial.note_execution(unproven=f"its CPU operators ran only in eager mode, since {obstacle}")
        return call_run_step(self._step(in_runtime=not obstacle), trial, samples)


def run_on(runner: Any, trial: Progress, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Return the flat outputs that this runner gives for each flat sample."""
    if hasattr(runner, "run"):
        return runner.run(trial, samples)
    step = runner.step_for(trial.result) if hasattr(runner, "step_for") else runner.step
    return call_run_step(step, trial, samples)


def call_run_step(step: Step, trial: Progress, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Call a runner's step with the arguments that it asks for. One that takes no .pte evaluates the lowered graph."""
    wanted = arguments_of("run", step)
    if "pte" not in wanted:
        if trial.is_shipped:
            raise Stop("lowered", NEEDS_LOWERED_GRAPH)
        _list_eager_ops(trial)
    available = {
        "program": trial.lowered,
        "pte": trial.pte,
        "samples": samples,
        "calls": [(call.method, call.inputs) for call in trial.traits.calls],
        "workdir": trial.workdir,
    }
    return step(**{name: available[name] for name in wanted})


def ran_in_runtime(result: Result) -> bool:
    """Whether a `DelegateModel` on this machine runs the program of this result in ExecuTorch's runtime."""
    return result.pte_bytes is not None and bool(find_compiler())


def _absent(backend_ids: set[str]) -> str | None:
    """Say which of these backends the runtime lacks, if it lacks any."""
    from executorch.runtime import Runtime

    present = set(Runtime.get().backend_registry.registered_backend_names) - _MODELLED
    absent = sorted(backend_ids - present)
    return f"the installed runtime has no {', '.join(absent)}" if absent else None


def run_in_eager(trial: Progress, samples: Sequence[Sequence[Any]], call_delegate: CallDelegate) -> list[list[Any]]:
    """Evaluate the lowered graph in eager mode. `call_delegate` takes a LoweredBackendModule and its inputs."""
    return call_run_step(partial(run_graph, call_delegate=call_delegate), trial, samples)


def _list_eager_ops(trial: Progress) -> None:
    """Say in the result which operators ran in eager mode, and so not on ExecuTorch's kernels."""
    from etsuite.evaluator.nodes import count

    on_cpu = count(trial.require_lowering().on_cpu)
    trial.result.eager_ops = [name for name in on_cpu if name.startswith(("aten.", "dim_order_ops."))]
