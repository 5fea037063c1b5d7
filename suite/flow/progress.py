"""What the stages have made of one case so far, and how a stage ends the case."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from etsuite.flow.products import Comparison, Execution, Exported, Lowering, Quantization, Serialized, Traits
from etsuite.reports.results.record import AtFault, Culprit, Result, Verdict

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from etsuite.cases.case import Case, Subject
    from etsuite.evaluator.replay import Replay
    from etsuite.oracle.quantized_reference import QuantizedReference
    from etsuite.oracle.reference import Reference

_T = TypeVar("_T")


class Stop(Exception):
    """Raised by a stage to end the case with this verdict."""

    def __init__(
        self,
        verdict: Verdict,
        message: str,
        *,
        at_fault: AtFault = "",
        signal: str = "",
        culprit: Culprit | None = None,
    ) -> None:
        if verdict in ("pass", "fallback"):
            raise ValueError(f"a stage cannot declare {verdict!r}: only the comparison can")
        super().__init__(message)
        self.verdict, self.at_fault, self.signal, self.culprit = verdict, at_fault, signal, culprit


class NotMadeYet(AttributeError):
    """A stage asked for the product of one that has not run."""

    def __init__(self, name: str, stage: str) -> None:
        super().__init__(f"trial.{name} is made by the {stage} stage, which has not run")


class _MadeBy(Generic[_T]):
    """An attribute that names its stage if it is read too early."""

    def __init__(self, stage: str) -> None:
        self._stage = stage

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trial: Progress | None, owner: type) -> _T:
        if trial is None:
            return self  # type: ignore[return-value]
        if self._name not in vars(trial):
            raise NotMadeYet(self._name, self._stage)
        return vars(trial)[self._name]

    def __set__(self, trial: Progress, value: _T) -> None:
        vars(trial)[self._name] = value


class Progress:
    """The product of each stage that has run. The properties read and set the main part of a product.

    This is the part of a `Trial` that does not depend on its flow, and all that the built-in runners need of it.
    `result` is the report so far. A stage may add to its `metrics` and `unchecked`; the rest follows from the products.
    """

    subject: _MadeBy[Subject] = _MadeBy("build")
    float_export: _MadeBy[Exported] = _MadeBy("reference")
    reference: _MadeBy[Reference] = _MadeBy("reference")
    traits: Traits  # reference
    float_outputs: list[list[Any]] | None = (
        None  # reference; None for a model that came quantized, and has no float one
    )
    quantized_methods: dict[str, torch.nn.Module]  # quantize
    exported: Exported | None = None  # export
    lowering: Lowering | None = None  # lower
    serialized: Serialized | None = None  # serialize
    execution: Execution | None = None  # run
    comparison: Comparison | None = None  # compare

    def __init__(self, case: Case, result: Result, workdir: Path) -> None:
        self.case = case
        self.result = result
        self.workdir = workdir  # empty at the start of the case, and removed after it
        self.traits = Traits(about=tuple(result.about), tags=case.tags)
        self.quantized_methods = {}

    @property
    def mutated_buffers(self) -> tuple[str, ...]:
        return self.traits.mutated_buffers

    @property
    def float_program(self) -> ExportedProgram:
        if "float_export" not in vars(self):
            raise NotMadeYet("float_program", "reference")
        return self.float_export.program

    @float_program.setter
    def float_program(self, program: ExportedProgram) -> None:
        self.float_export = Exported({"forward": program}, program)

    @property
    def quantized_module(self) -> torch.nn.Module | None:
        return self.quantized_methods.get("forward")

    @quantized_module.setter
    def quantized_module(self, module: torch.nn.Module | None) -> None:
        self.quantized_methods = {} if module is None else {"forward": module}

    @property
    def program(self) -> ExportedProgram:
        return self.require_export().program

    @program.setter
    def program(self, program: ExportedProgram) -> None:
        self.exported = Exported({"forward": program}, program, self.quantization)

    @property
    def to_lower(self) -> Any:
        """What a lower step gets: a dict with the program of each method, or that of `forward` if it is alone."""
        methods = self.require_export().methods
        return methods["forward"] if list(methods) == ["forward"] else methods

    @property
    def quantization(self) -> Quantization | None:
        return self.exported.quantization if self.exported else None

    @property
    def quantized_reference(self) -> QuantizedReference | None:
        return self.quantization.reference if self.quantization else None

    @quantized_reference.setter
    def quantized_reference(self, reference: QuantizedReference | None) -> None:
        if reference is None:
            self.note_quantization(None)
        elif self.quantization:
            self.note_quantization(dataclasses.replace(self.quantization, reference=reference))
        else:
            self.note_quantization(Quantization(reference, 0, [], [], reference.params))

    def note_quantization(self, quantization: Quantization | None) -> None:
        self.exported = dataclasses.replace(self.require_export(), quantization=quantization)

    @property
    def edge(self) -> Any:
        return self.require_lowering().edge

    @edge.setter
    def edge(self, edge: Any) -> None:
        self.lowering = Lowering(edge, self.lowering.split if self.lowering else None, self.traits)

    @property
    def lowered(self) -> Replay:
        """The lowered graph, which serializing does not touch."""
        return self.require_lowering("lowered").graph

    @property
    def is_shipped(self) -> bool:
        """The program is a finished .pte, so there is no lowered graph."""
        return self.lowering is not None and self.lowering.edge is None

    @property
    def delegates(self) -> list[Any]:
        return self.lowering.delegates if self.lowering else []

    @property
    def pte(self) -> bytes | None:
        return self.serialized.pte if self.serialized else None

    @pte.setter
    def pte(self, pte: bytes | None) -> None:
        self.serialized = None if pte is None else Serialized(bytes(pte))

    @property
    def outputs(self) -> list[list[Any]] | None:
        return self.execution.outputs if self.execution else None

    @outputs.setter
    def outputs(self, outputs: list[list[Any]] | None) -> None:
        self.note_execution(outputs=outputs)

    def note_execution(self, **fields: Any) -> None:
        """Set these fields of `execution`."""
        self.execution = dataclasses.replace(self.execution or Execution(self.result.evidence, []), **fields)

    @property
    def compared(self) -> bool:
        return self.comparison is not None and self.comparison.passed

    def require_export(self) -> Exported:
        if self.exported is None:
            raise NotMadeYet("program", "export")
        return self.exported

    def require_lowering(self, name: str = "edge") -> Lowering:
        if self.lowering is None:
            raise NotMadeYet(name, "lower")
        return self.lowering
