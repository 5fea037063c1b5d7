"""The runner for programs that ExecuTorch's Python runtime can execute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from etsuite.reports.record import Evidence

if TYPE_CHECKING:
    from etsuite.pipeline.trial import Trial


@dataclass(frozen=True)
class HostRuntime:
    """Loads the .pte with `executorch.runtime`. A program whose backend that runtime lacks is only `lowered`."""

    evidence: Evidence = "runtime"

    def unavailable(self, trial: Trial) -> str | None:
        from executorch.runtime import Runtime

        if trial.pte is None:
            return "the program was not serialized"
        registered = Runtime.get().backend_registry.registered_backend_names
        absent = sorted({module.backend_id for module in trial.delegates} - set(registered))
        return f"the installed runtime has no {', '.join(absent)}" if absent else None

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        from executorch.runtime import Runtime

        program = Runtime.get().load_program(trial.pte)
        method = program.load_method("forward")
        return [list(method.execute(sample)) for sample in samples]
