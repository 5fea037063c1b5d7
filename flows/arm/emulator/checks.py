"""The rules that a program must keep whatever its inputs are. The NPU itself enforces none of them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from etsuite.flows.arm.emulator.errors import IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import WEIGHTS, Box, FeatureMap, View, common, region_name
from etsuite.flows.arm.emulator.operations import Dma, Kernel, Program, Wait
from etsuite.flows.arm.emulator.weights import SUBKERNEL, input_block_depth

# What keeps a damaged program from taking unbounded time or memory. Real ones stay far below.
MAX_ELEMENTS = 2**26  # of one tensor
MAX_WORK = 2**34  # elements that all operations read, where each use in a window counts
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
    for operation in program.operations:
        _check_own_overlap(operation)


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
        largest = work = operation.source.size
    else:
        outputs = math.prod(operation.output.shape)
        largest = work = max(outputs, *(math.prod(source.shape) for source in operation.inputs))
        if window := operation.window:
            depth = operation.inputs[0].shape[2]
            products = depth if operation.kind == "convolution" else 1
            taps = math.prod(window.taps)
            padded = math.prod((operation.output.shape[at] - 1) * window.stride[at] + window.size[at] for at in (0, 1))
            largest = max(largest, padded * depth, taps * products * operation.output.shape[2])
            work += taps * (_TAP_WORK + largest + outputs * products // _PRODUCTS_PER_ELEMENT)
    if largest > MAX_ELEMENTS:
        raise NotModelled(f"a tensor of more than {MAX_ELEMENTS:,} elements, in {operation.name}")
    return work


def _overlap(first: Iterable[View], second: Iterable[View]) -> bool:
    return any(one.overlaps(other) for one, other in itertools.product(first, second))


def _check_waits(program: Program) -> None:
    """Kernels and DMAs each have a queue. Only a wait, or a full queue, shows that an operation has finished."""
    unfinished: dict[type, list[Kernel | Dma]] = {Kernel: [], Dma: []}
    for step in program.steps:
        if isinstance(step, Wait):
            _finish(unfinished[step.kind], step.unfinished)
            continue
        queue = unfinished[type(step)]
        _finish(queue, program.queue_lengths[type(step)] - 1)
        for earlier in [*unfinished[Kernel], *unfinished[Dma]]:
            if isinstance(earlier, Kernel) and isinstance(step, Kernel):
                _check_blocks(earlier, step)
            else:
                _check_independent(earlier, step)
        queue.append(step)


def _finish(queue: list[Kernel | Dma], left: int) -> None:
    del queue[: max(0, len(queue) - left)]


def _check_independent(earlier: Kernel | Dma, later: Kernel | Dma) -> None:
    if _overlap(later.reads, earlier.writes):
        raise IllegalProgram(f"{later.name} reads what {earlier.name} may still be writing: the stream lacks a wait")
    if _overlap(later.writes, [*earlier.reads, *earlier.writes]):
        raise IllegalProgram(f"{later.name} overwrites what {earlier.name} may still be using: the stream lacks a wait")


def _check_blocks(earlier: Kernel, later: Kernel) -> None:
    """A kernel starts while the last blocks of the one before are unfinished. Each job of its own finishes one."""
    if not later.unfinished_blocks or not _overlap(later.reads, earlier.output.views):
        return
    total = math.prod(_block_counts(earlier))
    numbers = range(total - 1, max(total - later.unfinished_blocks, 0) - 1, -1)
    last_first = [earlier.output.views_of(_block(earlier, number)) for number in numbers]
    for job, reads in zip(range(later.unfinished_blocks), _jobs(later), strict=False):
        if _overlap(reads, itertools.chain(*last_first[: later.unfinished_blocks - job])):
            raise IllegalProgram(
                f"{later.name} reads what {earlier.name} may still be writing: "
                f"its block dependency of {later.unfinished_blocks} is too large"
            )


def _block_counts(kernel: Kernel) -> list[int]:
    return [math.ceil(size / step) for size, step in zip(kernel.output.shape, kernel.block, strict=True)]


def _block(kernel: Kernel, number: int) -> Box:
    """Return a block of the output. The NPU goes through the channels first, then the columns, then the rows."""
    _, columns, channels = _block_counts(kernel)
    place = number // (columns * channels), number // channels % columns, number % channels
    parts = zip(place, kernel.block, kernel.output.shape, strict=True)
    rows, across, deep = (range(at * step, min((at + 1) * step, size)) for at, step, size in parts)
    return rows, across, deep


def _jobs(kernel: Kernel) -> Iterator[list[View]]:
    """Yield what each job reads. A job is a block of the output, with one block of the input's channels."""
    for number in range(math.prod(_block_counts(kernel))):
        block = _block(kernel, number)
        if not kernel.window:
            yield [view for source in kernel.inputs for view in source.views_of(_broadcast(block, source))]
            continue
        source = kernel.inputs[0]
        rows, columns = (_window_reach(kernel, axis, block[axis]) for axis in (0, 1))
        for channels in _input_channels(kernel, block[2]):
            yield source.views_of((rows, columns, channels))
            if max(kernel.window.size) > SUBKERNEL:
                return  # the next jobs take the other parts of the window, in an order that is not modelled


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
    source = kernel.inputs[0]
    if kernel.kind == "channel sum":
        step = 256 // source.bits
    elif kernel.kind == "convolution" and kernel.weights:
        step = input_block_depth(kernel.weights.order)
    else:
        return [outputs]
    return [range(start, min(start + step, source.shape[2])) for start in range(0, source.shape[2], step)]


def _check_own_overlap(operation: Kernel | Dma) -> None:
    """The emulator reads all of an operation's input before it writes. The NPU does that only for each block."""
    if isinstance(operation, Dma):
        if operation.source.overlaps(operation.target) and operation.source.address != operation.target.address:
            raise NotModelled(f"a copy onto its own source, in {operation.name}")
        return
    output = operation.output
    for source in operation.inputs:
        if not _overlap(source.views, output.views) or math.prod(_block_counts(operation)) == 1:
            continue
        if not _is_in_place(operation, source):
            raise NotModelled(f"an output that overwrites other elements of its own input, in {operation.name}")


def _is_in_place(kernel: Kernel, source: FeatureMap) -> bool:
    """Whether each element of the output replaces just the element that it was computed from."""
    window = kernel.window
    if window and (kernel.kind in ("convolution", "channel sum") or window.size != (1, 1) or window.is_padded):
        return False

    def places(feature_map: FeatureMap) -> list[tuple[object, ...]]:
        steps = [[s for s, size in zip(v.strides, v.shape, strict=True) if size > 1] for v in feature_map.views]
        return [(view.address, view.shape, own) for view, own in zip(feature_map.views, steps, strict=True)]

    return places(source) == places(kernel.output)
