"""The rules that a program must keep whatever its inputs are. The NPU itself enforces none of them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etsuite.flows.arm.emulator.errors import IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import ACCUMULATORS, WEIGHTS, Box, FeatureMap, View, common, region_name
from etsuite.flows.arm.emulator.operations import Branch, Dma, Kernel, Program, U85WeightOrder, Wait
from etsuite.flows.arm.emulator.weights import SUBKERNEL, blocks

# What keeps a damaged program from taking unbounded time or memory. Real ones stay far below.
MAX_ELEMENTS = 2**26  # of one tensor
MAX_WORK = 2**34  # elements that all operations read, where each use in a window counts
_OPERATION_WORK = 2**17  # what an operation in a loop costs, however small it is
_TAP_WORK = 2**10  # what visiting one position of a window costs, in elements
_PRODUCTS_PER_ELEMENT = 64  # a matrix product does about so many multiplications in the time of one element


def check_program(program: Program, sizes: Mapping[int, int]) -> None:
    """Raise `IllegalProgram` for the first rule that is broken. `sizes` has the bytes of each region."""
    work = 0
    for operation in program.operations:
        _check_accesses(operation, sizes)
        work += _work(operation)
        if work > MAX_WORK:
            raise NotModelled(f"a program as large as this one is by {operation.name}")
    _check_waits(program)
    chain: list[Kernel] = []
    for operation in program.operations:
        if isinstance(operation, Dma):
            _check_own_source(operation)
            continue
        chain.append(operation)
        if not operation.is_chained:
            _check_own_inputs(chain)
            chain = []


def most_turns(program: Program) -> int:
    """Return how often a program may branch backwards in one call, within the limit on its work."""
    return MAX_WORK // sum((_work(operation) + _OPERATION_WORK for operation in program.operations), _OPERATION_WORK)


def check_inside(view: View, sizes: Mapping[int, int], action: str) -> None:
    """Refuse a view that leaves its region. `action` starts the sentence: "operation 3 reads"."""
    size = sizes.get(view.region, 0)
    if not size:
        raise IllegalProgram(f"{action} {region_name(view.region)}, and the program has none")
    if view.low < 0 or view.high > size:
        raise IllegalProgram(f"{action} {view}, which has only {size:,}")


def _check_accesses(operation: Kernel | Dma, sizes: Mapping[int, int]) -> None:
    for view in operation.writes:
        if view.region == WEIGHTS:
            raise IllegalProgram(f"{operation.name} writes into the weights, which may lie in flash")
        check_inside(view, sizes, f"{operation.name} writes")
    for view in operation.reads:
        check_inside(view, sizes, f"{operation.name} reads")


def _work(operation: Kernel | Dma) -> int:
    if isinstance(operation, Dma):
        largest = work = max(operation.source.size, operation.target.size)
    else:
        rows, columns, channels = operation.shape
        outputs = rows * columns * channels
        largest = work = max([outputs, *(math.prod(source.shape) for source in operation.inputs)])
        if operation.sampling:
            largest = max(largest, rows * operation.inputs[0].shape[1] * channels)
        if window := operation.window:
            depth = operation.inputs[0].shape[2]
            products = depth if operation.kind in ("convolution", "matrix product") else 1
            taps = math.prod(window.taps)
            padded = math.prod((operation.shape[at] - 1) * window.stride[at] + window.size[at] for at in (0, 1))
            largest = max(largest, padded * depth, taps * products * channels)
            for_each_tap = rows * columns * depth + outputs + outputs * products // _PRODUCTS_PER_ELEMENT
            work += largest + taps * (_TAP_WORK + for_each_tap)
    if largest > MAX_ELEMENTS:
        raise NotModelled(f"a tensor of more than {MAX_ELEMENTS:,} elements, in {operation.name}")
    return work


def _overlap(first: Iterable[View], second: Iterable[View]) -> bool:
    return any(one.overlaps(other) for one, other in itertools.product(first, second))


def _check_waits(program: Program) -> None:
    """Kernels and DMAs each have a queue. Only a wait, or a full queue, shows that an operation has finished.

    A chain takes one place in its queue.
    """
    kernels: list[list[Kernel]] = []
    dmas: list[Dma] = []
    for step in program.steps:
        if isinstance(step, Wait):
            _finish(kernels if step.kind is Kernel else dmas, step.unfinished)
        elif isinstance(step, Branch):
            if kernels or dmas:
                raise NotModelled(f"a branch while operations are under way, in {step.name}")
        elif isinstance(step, Dma):
            _finish(dmas, program.queue_lengths[Dma] - 1)
            under_way: list[Kernel | Dma] = [*itertools.chain(*kernels), *dmas]
            for earlier in under_way:
                _check_independent(earlier, step)
            dmas.append(step)
        else:
            if not kernels or not kernels[-1][-1].is_chained:
                _finish(kernels, program.queue_lengths[Kernel] - 1)
                kernels.append([])
            for chain in kernels[:-1]:
                _check_blocks(chain[-1], step)
            for dma in dmas:
                _check_independent(dma, step)
            kernels[-1].append(step)


def _finish(queue: list[Any], left: int) -> None:
    del queue[: max(0, len(queue) - left)]


def _check_independent(earlier: Kernel | Dma, later: Kernel | Dma) -> None:
    if _overlap(later.reads, earlier.writes):
        raise IllegalProgram(f"{later.name} reads what {earlier.name} may still be writing: the stream lacks a wait")
    if _overlap(later.writes, [*earlier.reads, *earlier.writes]):
        raise IllegalProgram(f"{later.name} overwrites what {earlier.name} may still be using: the stream lacks a wait")


def _check_blocks(earlier: Kernel, later: Kernel) -> None:
    """A kernel starts while the last blocks of the one before are unfinished. Each job of its own finishes one."""
    if not later.unfinished_blocks or earlier.output.region == ACCUMULATORS:
        return
    if not _overlap(later.reads, earlier.output.views):
        return
    total = math.prod(_block_counts(earlier))
    numbers = range(total - 1, max(total - later.unfinished_blocks, 0) - 1, -1)
    last_first = [earlier.output.views_of(earlier.stored(_block(earlier, number))) for number in numbers]
    for job, reads in zip(range(later.unfinished_blocks), _jobs(later), strict=False):
        if _overlap(reads, itertools.chain(*last_first[: later.unfinished_blocks - job])):
            raise IllegalProgram(
                f"{later.name} reads what {earlier.name} may still be writing: "
                f"its block dependency of {later.unfinished_blocks} is too large"
            )


def _block_counts(kernel: Kernel) -> list[int]:
    return [math.ceil(size / step) for size, step in zip(kernel.shape, kernel.block, strict=True)]


def _block(kernel: Kernel, number: int) -> Box:
    """Return a block of the output. The NPU goes through the channels first, then the columns, then the rows."""
    _, columns, channels = _block_counts(kernel)
    place = number // (columns * channels), number // channels % columns, number % channels
    parts = zip(place, kernel.block, kernel.shape, strict=True)
    rows, across, deep = (range(at * step, min((at + 1) * step, size)) for at, step, size in parts)
    return rows, across, deep


def _jobs(kernel: Kernel) -> Iterator[list[View]]:
    """Yield what each job reads. A job is a block of the output, with one block of the input's channels."""
    for number in range(math.prod(_block_counts(kernel))):
        block = _block(kernel, number)
        if kernel.sampling:
            yield kernel.inputs[0].views_of((_sampled(kernel, 0, block[0]), _sampled(kernel, 1, block[1]), block[2]))
            continue
        if not kernel.window:
            yield [view for source in kernel.inputs for view in source.views_of(_broadcast(block, source))]
            continue
        rows, columns = (_window_reach(kernel, axis, block[axis]) for axis in (0, 1))
        start = kernel.start.views_of(block) if kernel.start else []
        for channels in _input_channels(kernel, block[2]):
            reads = start + kernel.inputs[0].views_of((rows, columns, channels))
            if kernel.kind == "matrix product":
                reads += kernel.inputs[1].views_of((range(1), block[2], channels))
            yield reads
            if max(kernel.window.size) > SUBKERNEL:
                return  # the next jobs take the other parts of the window, in an order that is not modelled


def _sampled(kernel: Kernel, axis: int, outputs: range) -> range:
    """Return the rows or columns of the input that a resize reads for these outputs."""
    assert kernel.sampling
    sampling = kernel.sampling[axis]
    first, last = (sampling.offset + sampling.step * output for output in (outputs[0], outputs[-1]))
    return common(range(first // sampling.unit, -(-last // sampling.unit) + 1), range(kernel.inputs[0].shape[axis]))


def _broadcast(block: Box, source: FeatureMap) -> Box:
    rows, columns, channels = (part if size > 1 else range(1) for part, size in zip(block, source.shape, strict=True))
    return rows, columns, channels


def _window_reach(kernel: Kernel, axis: int, outputs: range) -> range:
    """Return the rows or columns of the input that the first part of the window reads for these outputs."""
    assert kernel.window
    window = kernel.window
    start = outputs.start * window.stride[axis] - window.before[axis]
    stop = outputs[-1] * window.stride[axis] - window.before[axis] + min(window.size[axis], SUBKERNEL)
    return common(range(start // window.zoom, math.ceil(stop / window.zoom)), range(kernel.inputs[0].shape[axis]))


def _input_channels(kernel: Kernel, outputs: range) -> list[range]:
    if not kernel.input_block_depth:
        return [outputs]
    parts = list(blocks(kernel.inputs[0].shape[2], kernel.input_block_depth))
    turns_back = kernel.weights and isinstance(kernel.weights.order, U85WeightOrder)
    return parts[::-1] if turns_back and outputs.start // kernel.block[2] % 2 else parts


def _check_own_source(dma: Dma) -> None:
    source, target = dma.source, dma.target
    is_in_place = not dma.indices and source.address == target.address
    if _overlap(dma.reads, [target]) and not is_in_place:
        raise NotModelled(f"a copy onto its own source, in {dma.name}")


def _check_own_inputs(chain: list[Kernel]) -> None:
    """The emulator reads all of an operation's input before it writes. The NPU does that only for each block."""
    last = chain[-1]
    if math.prod(_block_counts(last)) == 1:
        return
    for kernel in chain:
        for source in kernel.inputs:
            if _overlap(source.views, last.output.views) and not _is_in_place(kernel, source, last):
                raise NotModelled(f"an output that overwrites other elements of its own input, in {last.name}")


def _is_in_place(reader: Kernel, source: FeatureMap, writer: Kernel) -> bool:
    """Whether each element of the output replaces just the element that it was computed from."""
    window = reader.window if source is not reader.start else None
    if window and (reader.input_block_depth or window.size != (1, 1) or window.is_padded):
        return False
    if reader.sampling or writer.axes != (0, 1, 2) or writer.reversed_axis is not None:
        return False

    def places(feature_map: FeatureMap) -> list[tuple[object, ...]]:
        steps = [[s for s, size in zip(v.strides, v.shape, strict=True) if size > 1] for v in feature_map.views]
        return [(view.address, view.shape, own) for view, own in zip(feature_map.views, steps, strict=True)]

    return places(source) == places(writer.output)
