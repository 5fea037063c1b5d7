"""What each stage makes. Only the types are imported here, so that listing flows loads no torch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from etsuite.reports.results.record import Culprit, Evidence, QuantParams

if TYPE_CHECKING:
    from torch import fx
    from torch.export import ExportedProgram

    from etsuite.evaluator.replay import Replay
    from etsuite.oracle.judge import Judgement, QuantizedReference
    from etsuite.steps.integer_io import Formats


@dataclass(frozen=True)
class MethodCall:
    """With several methods, the one sample holds the flat inputs of all the calls, and likewise its outputs."""

    method: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Traits:
    """What the reference stage found out about a case."""

    mutated_buffers: tuple[str, ...] = ()
    written_inputs: tuple[int, ...] = ()  # positions among the flat inputs
    came_quantized: bool = False
    calls: tuple[MethodCall, ...] = ()  # empty for a program of one method
    about: tuple[str, ...] = ()  # short names of the operators that the case is about
    ops: tuple[str, ...] = ()  # overloads, before and after core decomposition
    tags: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Quantization:
    """A quantized graph, as it was before any pass of a backend."""

    reference: QuantizedReference
    quantized: int  # how many of its operators are
    in_float: list[fx.Node]
    inputs: list[QuantParams | None]
    outputs: list[QuantParams | None]
    integer_io: tuple[Formats, Formats] | None = None  # of the inputs and outputs, if the program's are integers


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    quantization: Quantization | None = None
    methods: dict[str, ExportedProgram] | None = None  # if there are several. `program` is then the graph of all calls


@dataclass(frozen=True)
class Split:
    """The operators that a backend took, and those that it left."""

    taken: list[fx.Node]
    left: list[fx.Node]
    acted: bool  # it did some real work, or does none by design


@dataclass(frozen=True)
class Lowering:
    """Serializing rewrites `edge`, so the properties keep what they saw first."""

    edge: Any  # the EdgeProgramManager
    split: Split | None = None  # from a backend that rewrites operators. Otherwise its delegates tell

    @cached_property
    def graph(self) -> Replay:
        from etsuite.evaluator.replay import Replay, returned_inputs

        program = self.edge.exported_program()
        return Replay(program, returned_inputs(program))

    @cached_property
    def delegates(self) -> list[Any]:
        """The LoweredBackendModules."""
        from etsuite.evaluator.nodes import delegates_of

        return delegates_of(self.edge.exported_program().graph_module)

    @cached_property
    def delegated(self) -> list[fx.Node]:
        from etsuite.evaluator.nodes import operators_of

        return [node for delegate in self.delegates for node in operators_of(delegate.original_module.graph_module)]

    @cached_property
    def on_cpu(self) -> list[fx.Node]:
        from etsuite.evaluator.nodes import operators_of

        return operators_of(self.graph.module)

    def keep(self) -> Self:
        """Look now, before `edge` is serialized."""
        _ = self.graph, self.delegates
        return self


@dataclass(frozen=True)
class Serialized:
    pte: bytes
    plan_fault: str = ""  # how its memory plan loses a value, if it does


@dataclass(frozen=True)
class Objection:
    """Something wrong that a runner saw on the way. It fails the case, whatever the oracle says of the outputs."""

    message: str
    culprit: Culprit | None = None


@dataclass(frozen=True)
class Execution:
    evidence: Evidence
    shapes: list[list[list[int] | None]]  # of the inputs of each sample
    outputs: list[list[Any]] | None = None  # until the runner has returned
    runner: str = ""  # its name
    followed_plan: bool = False  # the program's memory plan was in use
    unproven: str = ""  # why right outputs would not show that the program is right. It is then only `lowered`
    objection: Objection | None = None


@dataclass(frozen=True)
class Comparison:
    judgement: Judgement
    passed: bool = False  # the outputs are right, and that proves something
