"""Turns the streams that a convolution reads back into its weights, biases and scales."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from etsuite.flows.arm.emulator.compression import decompress
from etsuite.flows.arm.emulator.errors import IllegalProgram
from etsuite.flows.arm.emulator.operations import WeightOrder

SUBKERNEL = 8  # a larger window is computed in parts of this height and width
_INPUT_MICRO_DEPTH = 8
_RECORD = 10  # bytes for a channel: a bias of 40 bits, a multiplier of 32, and a shift of 6


@dataclass(frozen=True)
class Filter:
    weights: np.ndarray  # rows, columns, input channels (one, if it is depthwise) and output channels
    biases: np.ndarray
    multipliers: np.ndarray
    shifts: np.ndarray


def input_block_depth(order: WeightOrder) -> int:
    """Return how many input channels the NPU takes at a time."""
    if order.traversal == "depthwise":
        return 1
    return 16 if order.traversal == "kernel first" or order.input_bits == 16 else 32


def read_filter(order: WeightOrder, streams: Sequence[bytes], scales: Sequence[bytes]) -> Filter:
    """Join what each core reads. An `IllegalProgram` says what is wrong with the weights, which it calls "they"."""
    depth = 1 if order.traversal == "depthwise" else order.input_depth
    weights = np.empty((*order.taps, depth, order.output_depth), np.int16)
    records = np.empty((order.output_depth, _RECORD), np.int64)
    cores = len(streams)
    for core, (stream, scale) in enumerate(zip(streams, scales, strict=True)):
        channels = len(range(core, order.output_depth, cores))
        block_depth = len(range(core, order.block_depth, cores))
        if len(scale) < channels * _RECORD or not block_depth:
            raise IllegalProgram("they lack the scale of a channel")
        weights[..., core::cores] = _read_weights(order, stream, depth, channels, block_depth)
        records[core::cores] = np.frombuffer(scale, np.uint8, channels * _RECORD).reshape(channels, _RECORD)
    biases = _little_endian(records[:, :5])
    return Filter(weights, biases - (biases >> 39 << 40), _little_endian(records[:, 5:9]), records[:, 9] & 63)


def _little_endian(rows: np.ndarray) -> np.ndarray:
    return (rows << 8 * np.arange(rows.shape[1])).sum(1)


def _read_weights(order: WeightOrder, stream: bytes, depth: int, channels: int, block_depth: int) -> np.ndarray:
    """Undo the NPU's order: by blocks of output channels, then by blocks of input channels, then by subkernels."""
    outputs, inputs = _blocks(channels, block_depth), _blocks(depth, input_block_depth(order))
    rows, columns = (_blocks(taps, SUBKERNEL // gap) for taps, gap in zip(order.taps, order.dilation, strict=True))
    blocks = list(itertools.product(outputs, inputs, rows, columns))
    shapes = [_block_shape(order, *map(len, block)) for block in blocks]
    needed = sum(map(math.prod, shapes))
    values = decompress(stream, needed)
    if len(values) < needed:
        raise IllegalProgram("there are fewer than it needs")

    weights = np.empty((*order.taps, depth, channels), np.int16)
    start = 0
    for block, shape in zip(blocks, shapes, strict=True):
        own_outputs, own_inputs, own_rows, own_columns = block
        part = values[start : start + math.prod(shape)].reshape(shape)
        start += part.size
        # Into taps, input groups, input channels, output groups and output channels.
        part = part.transpose((2, 0, 4, 1, 3) if order.traversal == "kernel first" else (1, 2, 4, 0, 3))
        part = part.reshape(part.shape[0], part.shape[1] * part.shape[2], -1)
        part = part[: len(own_rows) * len(own_columns), : len(own_inputs), : len(own_outputs)]
        place = tuple(slice(axis.start, axis.stop) for axis in (own_rows, own_columns, own_inputs, own_outputs))
        weights[place] = part.reshape(len(own_rows), len(own_columns), len(own_inputs), len(own_outputs))
    return weights


def _blocks(size: int, step: int) -> Iterator[range]:
    return (range(start, min(start + step, size)) for start in range(0, size, step))


def _block_shape(order: WeightOrder, outputs: int, inputs: int, rows: int, columns: int) -> tuple[int, ...]:
    """Return the shape that a block's weights have in the stream, where zeros fill them up to whole groups."""
    output_groups, taps = math.ceil(outputs / order.micro_depth), rows * columns
    if order.traversal == "depthwise":
        return output_groups, taps + -taps % 4, 1, order.micro_depth, 1
    if order.traversal == "kernel first":
        taps += -taps % (2 if order.input_bits == 16 else 4)
        return math.ceil(inputs / _INPUT_MICRO_DEPTH), output_groups, taps, order.micro_depth, _INPUT_MICRO_DEPTH
    input_groups = input_block_depth(order) // _INPUT_MICRO_DEPTH
    return output_groups, taps, input_groups, order.micro_depth, _INPUT_MICRO_DEPTH
