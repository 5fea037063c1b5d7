"""The state that the stages share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etsuite.reports.record import AtFault, Result, Verdict

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from etsuite.cases.case import Case, Subject
    from etsuite.flow.definition import TestFlow
    from etsuite.oracle.judge import QuantizedReference
    from etsuite.oracle.reference import Reference
    from etsuite.oracle.replay import Replay


class Stop(Exception):
    """Raised by a stage to end the case with this verdict."""

    def __init__(self, verdict: Verdict, message: str, *, at_fault: AtFault = "") -> None:
        if verdict in ("pass", "fallback"):
            raise ValueError(f"a stage cannot declare {verdict!r}: only the comparison can")
        super().__init__(message)
        self.verdict, self.at_fault = verdict, at_fault


@dataclass
class Trial:
    """One case on its way through one flow. Each field is there once the stage named beside it has run."""

    case: Case
    flow: TestFlow
    result: Result
    workdir: Path  # empty at the start of the case, and removed after it

    subject: Subject = field(init=False)  # build
    reference: Reference = field(init=False)  # reference
    float_program: ExportedProgram = field(init=False)  # reference
    mutated_buffers: tuple[str, ...] = ()  # reference
    came_quantized: bool = False  # reference
    quantized_module: torch.nn.Module | None = None  # quantize
    program: ExportedProgram = field(init=False)  # export
    quantized_reference: QuantizedReference | None = None  # export
    edge: Any = field(init=False)  # lower: the EdgeProgramManager
    lowered: Replay = field(init=False)  # lower: its graph, which serializing does not touch
    delegates: list[Any] = field(default_factory=list)  # lower: the LoweredBackendModules
    acted: bool | None = None  # lower: set by a flow that rewrites instead of delegating
    pte: bytes | None = None  # serialize
    plan_fault: str = ""  # serialize
    outputs: list[list[Any]] | None = None  # run
    compared: bool = False  # compare
    extras: dict[str, Any] = field(default_factory=dict)  # for a flow's own stages and runner
    # Sends a named value to whoever runs the job. It goes at once, and so outlives a crash.
    attach: Callable[[str, Any], None] = lambda name, value: None

    @property
    def backend_acted(self) -> bool:
        """The backend took some real work, or the flow delegates nothing by design."""
        if self.acted is not None:
            return self.acted
        return bool(self.result.delegated_ops) or not self.flow.is_delegated
