"""Compiles one TOSA graph, runs it on the emulator, and says how and where it goes wrong."""

import bisect
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from etsuite.flows.arm import tosa_graph
from etsuite.flows.arm.emulator.blob import Blob, Port
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import span
from etsuite.flows.arm.emulator.npu import Npu, decode
from etsuite.flows.arm.emulator.operations import Dma, Kernel
from etsuite.flows.arm.tosa_graph import Graph, Operator
from etsuite.flows.arm.vela.compiling import Compiled, compile_graph
from etsuite.reports.results.text import count

_COMMAND_BYTES = 4
_STOP = bytes(_COMMAND_BYTES)


class Kind(enum.Enum):
    LOST_OUTPUT = enum.auto()
    ILLEGAL = enum.auto()  # the program does something that has no defined result
    WRONG_VALUES = enum.auto()


@dataclass(frozen=True)
class Failure:
    kind: Kind
    problem: str
    graph: Graph
    compiled: Compiled
    output: str  # the one that is lost or wrong, or else the last
    operation: Kernel | Dma | None = None  # that breaks a rule, or that writes the first wrong element
    actual: dict[str, np.ndarray] = field(default_factory=dict)  # the outputs, if the program ran

    @property
    def operator(self) -> Operator:
        """The operator that Vela made the operation for. Without one, the operator that gives the output."""
        source = self.compiled.source_of(self.operation.command.position) if self.operation else None
        if source is None or not self.graph.is_plain or self.graph.operators[source].is_constant:
            return self.graph.producers.get(self.output) or self.graph.operators[-1]
        return self.graph.operators[source]

    def operations_of(self, operator: Operator) -> list[Kernel | Dma]:
        try:
            operations = decode(self.compiled.blob).operations
        except (IllegalProgram, NotModelled):
            return []
        position = self.graph.operators.index(operator)
        return [each for each in operations if self.compiled.source_of(each.command.position) == position]


@dataclass(frozen=True)
class Bench:
    """All that is needed to try a graph, or any part of it."""

    flags: Sequence[str]
    fast_scratch_size: int | None
    values: Mapping[str, np.ndarray]  # of every tensor, on the reference model
    seconds: float  # for one compilation

    def try_graph(self, graph: Graph) -> Failure | None:
        """Return None if the graph comes out right, or if nothing can be said of it."""
        compiled = compile_graph(tosa_graph.write(graph), self.flags, self.seconds)
        return self.judge(graph, compiled) if compiled else None

    def judge(self, graph: Graph, compiled: Compiled) -> Failure | None:
        blob, given = compiled.blob, [self.values[name].tobytes() for name in graph.inputs]
        if [port.size for port in blob.inputs] != list(map(len, given)):
            return None
        try:
            results, complaint = Npu(blob, self.fast_scratch_size).run(given), ""
        except IllegalProgram as error:
            results, complaint = [], str(error)
        except NotModelled:
            results, complaint = [], ""
        if len(blob.outputs) < len(graph.outputs):
            problem = (
                f"Vela's program has only {len(blob.outputs)} of the graph's {count(len(graph.outputs), 'output')}"
            )
            return Failure(Kind.LOST_OUTPUT, problem, graph, compiled, self._lost_output(graph, blob, results))
        if complaint:
            return Failure(Kind.ILLEGAL, complaint, graph, compiled, graph.outputs[-1], self._first_illegal(blob))
        return self._compare(graph, compiled, results) if len(results) == len(graph.outputs) else None

    def _lost_output(self, graph: Graph, blob: Blob, results: list[bytes]) -> str:
        """Find it by the values of those that are left, or else by their sizes."""
        sizes = [port.size for port in blob.outputs]
        by_value = [name for name in graph.outputs if self.values[name].tobytes() not in results]
        by_size = [name for name in by_value if self.values[name].nbytes not in sizes]
        return next(iter(by_size or by_value or graph.outputs))

    def _first_illegal(self, blob: Blob) -> Kernel | Dma | None:
        """Find the first operation with which a stream that stops there is refused, before it runs."""

        def is_refused(last: Kernel | Dma) -> bool:
            stream = blob.stream[: last.command.position + _COMMAND_BYTES] + _STOP
            try:
                Npu(dataclasses.replace(blob, stream=stream, inputs=[], outputs=[]), self.fast_scratch_size)
            except (IllegalProgram, NotModelled, BadBlob) as error:
                return isinstance(error, IllegalProgram)
            return False

        try:
            operations = decode(blob).operations
        except IllegalProgram:
            return None
        at = bisect.bisect_left(operations, True, key=is_refused)
        return operations[at] if at < len(operations) else None

    def _compare(self, graph: Graph, compiled: Compiled, results: list[bytes]) -> Failure | None:
        actual, addresses = {}, {}
        for name, port, data in zip(graph.outputs, compiled.blob.outputs, results, strict=True):
            expected = self.values[name]
            if port.element_size != expected.itemsize or port.elements < expected.size:
                return None
            places = _places(port, expected.size)
            actual[name] = np.frombuffer(data, expected.dtype)[places].reshape(expected.shape)
            addresses[name] = port.region, port.offset + places * port.element_size
        for name, got in actual.items():
            expected = self.values[name]
            wrong = np.flatnonzero(got.view(f"u{got.itemsize}") != expected.view(f"u{got.itemsize}"))
            if not wrong.size:
                continue
            first, (region, at) = wrong[0], addresses[name]
            index = [int(number) for number in np.unravel_index(first, got.shape)]
            problem = f"{wrong.size:,} of {count(got.size, 'element')} are wrong"
            problem += f". The first is at {index}: it is {got.flat[first]}, and should be {expected.flat[first]}"
            writer = _last_writer(compiled.blob, region, int(at[first]))
            return Failure(Kind.WRONG_VALUES, problem, graph, compiled, name, writer, actual)
        return None


def _places(port: Port, elements: int) -> np.ndarray:
    """Return the positions of an output's elements in its port. Vela may pad each row."""
    rows = np.arange(port.elements).reshape(-1, port.shape[-1])
    return rows[:, : elements // len(rows)].ravel()


def _last_writer(blob: Blob, region: int, address: int) -> Kernel | Dma | None:
    byte = span(region, address, 1)
    writers = [each for each in decode(blob).operations if any(view.overlaps(byte) for view in each.writes)]
    return writers[-1] if writers else None
