"""The runner for programs that ExecuTorch's Python runtime can execute, and the means to run without a runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from etsuite.reports.record import Evidence
from etsuite.steps.running import CallDelegate, load_pte, run_graph, run_pte

if TYPE_CHECKING:
    from etsuite.flow.trial import Trial


@dataclass(frozen=True)
class HostRuntime:
    """Loads the .pte with `executorch.runtime`. A program whose backend that runtime lacks is only `lowered`."""

    evidence: Evidence = "runtime"
    name = "ExecuTorch runtime"
    step = staticmethod(run_pte)

    def unavailable(self, trial: Trial) -> str | None:
        from executorch.runtime import Runtime

        if trial.pte is None:
            return "the program was not serialized"
        registered = Runtime.get().backend_registry.registered_backend_names
        absent = sorted({module.backend_id for module in trial.delegates} - set(registered))
        return f"the installed runtime has no {', '.join(absent)}" if absent else None

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        assert trial.pte is not None
        if not (calls := trial.traits.calls):
            return run_pte(trial.pte, samples, trial.workdir)
        program, inputs = load_pte(trial.pte, trial.workdir), iter(samples[0])
        # Loading a method sets the state that it shares, so all are loaded before the first is called.
        methods = [program.load_method(call.method) for call in calls]
        rows = [method.execute(list(islice(inputs, call.inputs))) for method, call in zip(methods, calls, strict=True)]
        return [[value for row in rows for value in row]]


def run_in_eager(trial: Trial, samples: Sequence[Sequence[Any]], call_delegate: CallDelegate) -> list[list[Any]]:
    """Evaluates the lowered graph in eager. `call_delegate` takes a LoweredBackendModule and its inputs."""
    list_eager_ops(trial)
    return run_graph(trial.lowered, samples, call_delegate)


def list_eager_ops(trial: Trial) -> None:
    """Say in the result which operators ran in eager mode, and so not on ExecuTorch's kernels."""
    from etsuite.oracle.nodes import count

    on_cpu = count(trial.require_lowering().on_cpu)
    trial.result.eager_ops = [name for name in on_cpu if name.startswith(("aten.", "dim_order_ops."))]
