"""Loads a blob, and executes it."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from etsuite.flows.arm.emulator import u55, u85, u85_weights, weights
from etsuite.flows.arm.emulator.arithmetic import OPERATIONS, accumulate, finish, scale_operand
from etsuite.flows.arm.emulator.blob import Blob, Port
from etsuite.flows.arm.emulator.checks import check_inside, check_program, most_turns
from etsuite.flows.arm.emulator.errors import IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import (
    ACCUMULATORS,
    CHAIN_BUFFERS,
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
from etsuite.flows.arm.emulator.operations import Branch, Dma, Kernel, Program, U85WeightOrder, Wait

DECODERS = {"u55": u55.decode, "u65": u55.decode, "u85": u85.decode}
MAX_REGION = 2**28  # bytes
# What unwritten bytes hold when a call is repeated: the ends of the signed and unsigned ranges, and then random bytes.
_GARBAGE = (0x7F, 0x80, 0xFF, None)


def decode(blob: Blob) -> Program:
    """Return the operations of a blob's command stream."""
    return DECODERS[blob.target.npu](blob.stream, blob.target)


def fast_scratch_used(program: Program) -> int:
    """Return how many bytes of fast scratch memory a program reaches."""
    return _bytes_used(program)[FAST_SCRATCH]


def _bytes_used(program: Program) -> Counter[int]:
    used: Counter[int] = Counter()
    for operation in program.operations:
        for view in (*operation.reads, *operation.writes):
            used[view.region] = max(used[view.region], view.high)
    return used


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
        used = _bytes_used(self.program)
        self._sizes = {
            WEIGHTS: len(blob.weights),
            SCRATCH: blob.scratch_size,
            FAST_SCRATCH: used[FAST_SCRATCH] if fast_scratch_size is None else fast_scratch_size,
            STATE: blob.state_size,
            TABLES: TABLES_SIZE,
            **{region: used[region] for region in (ACCUMULATORS, *CHAIN_BUFFERS)},
        }
        if max(self._sizes.values()) > MAX_REGION:
            raise NotModelled(f"a memory region of more than {MAX_REGION:,} bytes")
        self._inputs = [self._place(port, f"input {at}") for at, port in enumerate(blob.inputs)]
        self._outputs = [self._place(port, f"output {at}") for at, port in enumerate(blob.outputs)]
        check_program(self.program, self._sizes)
        self._state = blob.initial_state.ljust(blob.state_size, b"\0")
        self._decoded: dict[object, Any] = {}  # weights and scales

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
        flash = span(WEIGHTS, 0, len(self.blob.weights))
        for view, data in [(flash, self.blob.weights), (state, self._state), *zip(self._inputs, inputs, strict=True)]:
            if data:
                memory.write(view, np.frombuffer(data, np.uint8))

        found = np.random.default_rng(0) if garbage is None else garbage
        unwritten_reads: list[tuple[Kernel, View]] = []
        for operation in self._operations(memory):
            if isinstance(operation, Dma):
                _copy(operation, memory)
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

    def _operations(self, memory: Memory) -> Iterator[Kernel | Dma]:
        """Yield the operations in the order in which they run. Each must be executed before the next is asked for."""
        steps, at, turns = self.program.steps, 0, 0
        has_branches = any(isinstance(step, Branch) for step in steps)
        limit = most_turns(self.program) if has_branches else 0
        is_odd = None  # what a conditional branch would find
        while at < len(steps):
            step = steps[at]
            at += 1
            if isinstance(step, Wait):
                continue
            if not isinstance(step, Branch):
                yield step
                if has_branches and isinstance(step, Kernel):
                    is_odd = _is_odd(step.output, memory)
                continue
            if step.is_conditional and is_odd is None:
                raise IllegalProgram(f"{step.name} has no condition: the last kernel did not give a single element")
            if is_odd or not step.is_conditional:
                turns += step.target < at
                at = step.target
            if turns > limit:
                raise NotModelled(f"a loop of more than {limit:,} turns, at {step.name}")

    def _compute(self, kernel: Kernel, memory: Memory) -> None:
        arguments = []
        for operand in kernel.operands:
            source = operand.source
            values = memory.load(source) if isinstance(source, FeatureMap) else np.full((1, 1, 1), source)
            arguments.append(scale_operand(operand, values))
        if kernel.weights:
            arguments.append(self._weights(kernel, memory))
        values = OPERATIONS[kernel.kind](kernel, *arguments)
        if kernel.start:
            values = accumulate(kernel, memory.load(kernel.start), values)
        if kernel.output.region != ACCUMULATORS:
            table = memory.read(kernel.activation.table) if kernel.activation.table else None
            values = finish(kernel, values, self._scales(kernel, memory), table)
        memory.store(kernel.output, values)
        if kernel.clobbers:
            memory.forget(kernel.clobbers)

    def _weights(self, kernel: Kernel, memory: Memory) -> np.ndarray:
        assert kernel.weights
        for view in kernel.weights.streams:
            if not memory.is_written(view):
                raise IllegalProgram(f"{kernel.name} takes its weights from memory that nothing wrote: {view}")
        order, streams = kernel.weights.order, tuple(memory.read(view).tobytes() for view in kernel.weights.streams)
        read = u85_weights.read_weights if isinstance(order, U85WeightOrder) else weights.read_weights
        return self._decode(kernel, read, order, streams)

    def _scales(self, kernel: Kernel, memory: Memory) -> weights.Scales | None:
        scales = kernel.channel_scales
        if not scales:
            return None
        streams = tuple(memory.read(view).tobytes() for view in scales.streams)
        sizes = kernel.shape[2], scales.bias_bytes, scales.multiplier_bytes
        return self._decode(kernel, weights.read_scales, *sizes, streams)

    def _decode(self, kernel: Kernel, read: Callable[..., Any], *arguments: object) -> Any:
        """Decode weights or scales. The stripes of one convolution share theirs, and so do all calls."""
        if arguments not in self._decoded:
            try:
                self._decoded[arguments] = read(*arguments)
            except IllegalProgram as error:
                raise IllegalProgram(f"{kernel.name} has damaged weights: {error}") from None
        return self._decoded[arguments]


def _copy(dma: Dma, memory: Memory) -> None:
    """Execute a DMA. It skips a row whose index is out of range."""
    if not dma.indices:
        memory.copy(dma.source, dma.target)
        return
    if not memory.is_written(dma.indices):
        raise IllegalProgram(f"{dma.name} takes its indices from memory that nothing wrote: {dma.indices}")
    indices = memory.read(dma.indices)
    choices = (dma.target if dma.scatters else dma.source).shape[1]
    planes, rows = np.nonzero((indices >= 0) & (indices < choices))
    in_order, chosen = (planes, rows), (planes, indices[planes, rows])
    taken, put = (in_order, chosen) if dma.scatters else (chosen, in_order)
    memory.copy(dma.source, dma.target, taken, put)


def _is_odd(output: FeatureMap, memory: Memory) -> bool | None:
    if output.shape != (1, 1, 1) or output.region == ACCUMULATORS:
        return None
    return bool(memory.read(output.views[0]).item() & 1)


def _result(memory: Memory, view: View, name: str) -> bytes:
    if not view.size:
        return b""
    if not memory.is_written(view):
        raise IllegalProgram(f"{name} holds memory that no operation wrote, in {view}")
    return memory.read(view).tobytes()
