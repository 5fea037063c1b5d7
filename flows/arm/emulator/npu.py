"""Loads a blob, and executes it."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from etsuite.flows.arm.emulator import u55
from etsuite.flows.arm.emulator.arithmetic import OPERATIONS, activate, scale_operand
from etsuite.flows.arm.emulator.blob import Blob, Port
from etsuite.flows.arm.emulator.checks import check_inside, check_program
from etsuite.flows.arm.emulator.errors import IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import (
    FAST_SCRATCH,
    SCRATCH,
    STATE,
    TABLES,
    TABLES_SIZE,
    WEIGHTS,
    FeatureMap,
    Memory,
    View,
    span,
)
from etsuite.flows.arm.emulator.operations import Dma, Kernel, Program, Weights
from etsuite.flows.arm.emulator.weights import Filter, read_filter

DECODERS = {"u55": u55.decode, "u65": u55.decode}
MAX_REGION = 2**28  # bytes
# What unwritten bytes hold when a call is repeated: the ends of the signed and unsigned ranges, and then random bytes.
_GARBAGE = (0x7F, 0x80, 0xFF, None)


def decode(blob: Blob) -> Program:
    """Return the operations of a blob's command stream."""
    if blob.target.npu not in DECODERS:
        raise NotModelled(f"the {blob.target.npu.upper()}")
    return DECODERS[blob.target.npu](blob.stream, blob.target)


def fast_scratch_used(program: Program) -> int:
    """Return how many bytes of fast scratch memory a program reaches."""
    views = (view for operation in program.operations for view in (*operation.reads, *operation.writes))
    return max((view.high for view in views if view.region == FAST_SCRATCH), default=0)


@dataclass(frozen=True)
class _Outcome:
    results: list[bytes]  # the outputs, and last the state
    unwritten_reads: list[tuple[Kernel, View]]


class Npu:
    """One loaded delegate. It keeps its state from call to call.

    A blob does not say how much fast scratch memory it may use. By default it gets as much as it asks for.
    """

    def __init__(self, blob: Blob, fast_scratch_size: int | None = None) -> None:
        self.blob = blob
        self.program = decode(blob)
        self._sizes = {
            WEIGHTS: len(blob.weights),
            SCRATCH: blob.scratch_size,
            FAST_SCRATCH: fast_scratch_used(self.program) if fast_scratch_size is None else fast_scratch_size,
            STATE: blob.state_size,
            TABLES: TABLES_SIZE,
        }
        if max(self._sizes.values()) > MAX_REGION:
            raise NotModelled(f"a memory region of more than {MAX_REGION:,} bytes")
        self._inputs = [self._place(port, f"input {at}") for at, port in enumerate(blob.inputs)]
        self._outputs = [self._place(port, f"output {at}") for at, port in enumerate(blob.outputs)]
        check_program(self.program, self._sizes)
        self._state = blob.initial_state.ljust(blob.state_size, b"\0")
        self._filters: dict[object, Filter] = {}

    def run(self, inputs: Sequence[bytes]) -> list[bytes]:
        """Return the bytes of each output. Each input must have the size that the blob gives."""
        outcome = self._execute(inputs)
        if outcome.unwritten_reads:
            self._check_garbage_is_harmless(inputs, outcome)
        *outputs, self._state = outcome.results
        return outputs

    def _place(self, port: Port, name: str) -> View:
        """ExecuTorch's backend copies inputs and outputs in the scratch memory, whatever region the blob names."""
        if port.region != SCRATCH:
            raise IllegalProgram(f"the blob has {name} in region {port.region}, where the runtime does not put it")
        view = span(SCRATCH, port.offset, port.size)
        if port.size:
            check_inside(view, self._sizes, f"the blob has {name} in")
        return view

    def _check_garbage_is_harmless(self, inputs: Sequence[bytes], outcome: _Outcome) -> None:
        """Reading unwritten memory is no fault if it changes nothing, as when a weight of zero meets it."""
        count = len(outcome.unwritten_reads)
        for garbage in _GARBAGE:

            def differs(readers: int, garbage: int | None = garbage) -> bool:
                return self._execute(inputs, garbage, readers).results != outcome.results

            if differs(count):
                first = bisect.bisect_left(range(1, count), True, key=differs)
                kernel, view = outcome.unwritten_reads[first]
                raise IllegalProgram(f"the result depends on memory that nothing wrote: {kernel.name} reads {view}")

    def _execute(self, inputs: Sequence[bytes], garbage: int | None = 0, readers: int = 0) -> _Outcome:
        """Execute one call. The first `readers` kernels that read unwritten bytes find `garbage`, and others zeros."""
        memory = Memory(self._sizes)
        state = span(STATE, 0, len(self._state))
        weights = span(WEIGHTS, 0, len(self.blob.weights))
        for view, data in [(weights, self.blob.weights), (state, self._state), *zip(self._inputs, inputs, strict=True)]:
            if data:
                memory.write(view, np.frombuffer(data, np.uint8))

        found = np.random.default_rng(0) if garbage is None else garbage
        unwritten_reads: list[tuple[Kernel, View]] = []
        for operation in self.program.operations:
            if isinstance(operation, Dma):
                memory.copy(operation.source, operation.target)
                continue
            memory.garbage = found if len(unwritten_reads) < readers else 0
            memory.unwritten_read = None
            try:
                self._compute(operation, memory)
            except NotModelled as error:
                raise NotModelled(f"{error}, in {operation.name}") from None
            if memory.unwritten_read:
                unwritten_reads.append((operation, memory.unwritten_read))

        names = [*(f"output {at}" for at in range(len(self._outputs))), "the state"]
        results = [_result(memory, view, name) for view, name in zip([*self._outputs, state], names, strict=True)]
        return _Outcome(results, unwritten_reads)

    def _compute(self, kernel: Kernel, memory: Memory) -> None:
        arguments: list[object] = []
        for operand in kernel.operands:
            source = operand.source
            values = memory.load(source) if isinstance(source, FeatureMap) else np.full((1, 1, 1), source)
            arguments.append(scale_operand(operand, values))
        if kernel.weights:
            arguments.append(self._filter(kernel, kernel.weights, memory))
        table = memory.read(kernel.activation.table) if kernel.activation.table else None
        values = OPERATIONS[kernel.kind](kernel, *arguments) + kernel.output.zero_point
        memory.store(kernel.output, activate(kernel.activation, values, table))
        if kernel.clobbers:
            memory.forget(kernel.clobbers)

    def _filter(self, kernel: Kernel, weights: Weights, memory: Memory) -> Filter:
        """Decode a kernel's weights. The stripes of one convolution share theirs, and so do all calls."""
        for view in weights.streams:
            if not memory.is_written(view):
                raise IllegalProgram(f"{kernel.name} takes its weights from memory that nothing wrote: {view}")
        streams = tuple(memory.read(view).tobytes() for view in weights.streams)
        scales = tuple(memory.read(view).tobytes() for view in weights.scales)
        key = weights.order, streams, scales
        if key not in self._filters:
            try:
                self._filters[key] = read_filter(*key)
            except IllegalProgram as error:
                raise IllegalProgram(f"{kernel.name} has damaged weights: {error}") from None
        return self._filters[key]


def _result(memory: Memory, view: View, name: str) -> bytes:
    if not view.size:
        return b""
    if not memory.is_written(view):
        raise IllegalProgram(f"{name} holds memory that no operation wrote, in {view}")
    return memory.read(view).tobytes()
