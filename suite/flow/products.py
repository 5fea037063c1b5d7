"""What each stage makes. Only the types are imported here, so that listing flows loads no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from etsuite.reports.results.record import Culprit, Evidence, QuantParams
from etsuite.steps.eager import returned_inputs
from etsuite.steps.methods import as_one_graph

if TYPE_CHECKING:
    from torch import fx
    from torch.export import ExportedProgram

    from etsuite.evaluator.replay import Replay
    from etsuite.oracle.judge import Judgement
    from etsuite.oracle.quantized_reference import QuantizedReference
    from etsuite.steps.integer_io import Formats


@dataclass(frozen=True)
class MethodCall:
    """One of the calls that a sample makes. The sample holds the flat inputs of them all, one call after another."""

    method: str = "forward"
    inputs: int | None = None  # how many it takes. None stands for all of them
    outputs: int | None = None


@dataclass(frozen=True)
class Traits:
    """What the reference stage found out about a case."""

    mutated_buffers: tuple[str, ...] = ()
    written_inputs: tuple[int, ...] = ()  # positions among the flat inputs
    came_quantized: bool = False
    size: float = 1.0  # how many small cases the work on it comes to
    calls: tuple[MethodCall, ...] = (MethodCall(),)
    about: tuple[str, ...] = ()  # short names of the operators that the case is about
    ops: tuple[str, ...] = ()  # overloads, before and after core decomposition
    tags: frozenset[str] = frozenset()

    @property
    def called(self) -> tuple[str, ...]:
        """The method of each call."""
        return tuple(call.method for call in self.calls)

    def call_of_output(self, output: int) -> tuple[int, int]:
        """Return the number of the call that gives this output, and the output's position within that call."""
        for number, call in enumerate(self.calls[:-1]):
            if output < (call.outputs or 0):
                return number, output
            output -= call.outputs or 0
        return len(self.calls) - 1, output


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
    """The exported program of each method, and the graph of all the calls. For one call, the two are one object."""

    methods: dict[str, ExportedProgram]
    program: ExportedProgram
    quantization: Quantization | None = None

    @classmethod
    def of(cls, methods: dict[str, ExportedProgram], traits: Traits) -> Self:
        return cls(methods, as_one_graph(methods, traits.called, traits.mutated_buffers))


@dataclass(frozen=True)
class Split:
    """The operators that a backend took, and those that it left."""

    taken: list[fx.Node]
    left: list[fx.Node]
    acted: bool  # it did some real work, or does none by design


@dataclass(frozen=True)
class Lowering:
    """A lowered program. Serializing rewrites `edge`, so the properties keep what they saw first."""

    edge: Any  # the EdgeProgramManager
    split: Split | None = None  # from a backend that rewrites operators. Otherwise its delegates tell
    traits: Traits = Traits()  # for the calls and their state. The pipeline fills it in

    @property
    def methods(self) -> dict[str, ExportedProgram]:
        return {name: self.edge.exported_program(name) for name in self.traits.called}

    @cached_property
    def graph(self) -> Replay:
        """The graph of all the calls."""
        return self._copy_of(self.traits.called)

    def _copy_of(self, calls: Sequence[str]) -> Replay:
        from etsuite.evaluator.replay import Replay

        program = as_one_graph(self.methods, calls, self.traits.mutated_buffers)
        return Replay(program, returned_inputs(program))

    @cached_property
    def delegates(self) -> list[Any]:
        """The LoweredBackendModules."""
        from etsuite.evaluator.nodes import delegates_of

        return [delegate for program in self.methods.values() for delegate in delegates_of(program.graph_module)]

    @cached_property
    def delegated(self) -> list[fx.Node]:
        from etsuite.evaluator.nodes import operators_of

        return [node for delegate in self.delegates for node in operators_of(delegate.original_module.graph_module)]

    @cached_property
    def on_cpu(self) -> list[fx.Node]:
        """The operators outside the delegates. They count once, however often their method is called."""
        from etsuite.evaluator.nodes import operators_of

        if len(self.methods) == len(self.traits.calls):
            return operators_of(self.graph.module)
        return operators_of(self._copy_of(list(self.methods)).module)

    def keep(self) -> Self:
        """Look now, before `edge` is serialized."""
        _ = self.graph, self.delegates, self.on_cpu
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
