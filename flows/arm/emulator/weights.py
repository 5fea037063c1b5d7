"""Turns the streams that an operation reads back into its scales, and on the U55 and U65 into its weights.

An `IllegalProgram` from here says what is wrong with the weights, which it calls "they".
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from etsuite.flows.arm.emulator.compression import decompress_exactly
from etsuite.flows.arm.emulator.errors import IllegalProgram
from etsuite.flows.arm.emulator.operations import WeightOrder

SUBKERNEL = 8  # a larger window is computed in parts of this height and width
_INPUT_MICRO_DEPTH = 8
_RECORD = 10  # bytes for a channel: a bias, a multiplier, and a shift of 6 bits


@dataclass(frozen=True)
class Scales:
    biases: np.ndarray
    multipliers: np.ndarray
    shifts: np.ndarray


def read_scales(channels: int, bias_bytes: int, multiplier_bytes: int, streams: Sequence[bytes]) -> Scales:
    """Join the records that each core reads."""
    records = np.empty((channels, _RECORD), np.int64)
    for core, stream in enumerate(streams):
        own = records[core :: len(streams)]
        if len(stream) < own.size:
            raise IllegalProgram("they lack the scale of a channel")
        own[...] = np.frombuffer(stream, np.uint8, own.size).reshape(own.shape)
    biases, multipliers, shifts = np.split(records, [bias_bytes, bias_bytes + multiplier_bytes], axis=1)
    unsigned = _little_endian(biases)
    signs = unsigned >> 8 * bias_bytes - 1
    return Scales(unsigned - (signs << 8 * bias_bytes), _little_endian(multipliers), shifts[:, 0] & 63)


def _little_endian(rows: np.ndarray) -> np.ndarray:
    return (rows << 8 * np.arange(rows.shape[1])).sum(1)


def read_weights(order: WeightOrder, streams: Sequence[bytes]) -> np.ndarray:
    """Return the weights by rows, columns, input channels and output channels. The cores take the last in turn."""
    weights = np.empty((*order.taps, order.input_depth, order.output_depth), np.int16)
    cores = len(streams)
    for core, stream in enumerate(streams):
        channels = len(range(core, order.output_depth, cores))
        block_depth = len(range(core, order.block_depth, cores))
        if not block_depth:
            raise IllegalProgram("a core has no channel of a block")
        weights[..., core::cores] = _read_core(order, stream, channels, block_depth)
    return weights


def _read_core(order: WeightOrder, stream: bytes, channels: int, block_depth: int) -> np.ndarray:
    """Undo the NPU's order: by blocks of output channels, then by blocks of input channels, then by subkernels."""
    outputs, inputs = blocks(channels, block_depth), blocks(order.input_depth, order.input_block_depth)
    rows, columns = (blocks(taps, SUBKERNEL // gap) for taps, gap in zip(order.taps, order.dilation, strict=True))
    parts = list(itertools.product(outputs, inputs, rows, columns))
    shapes = [_block_shape(order, *map(len, block)) for block in parts]
    values = decompress_exactly(stream, sum(map(math.prod, shapes)))

    weights = np.empty((*order.taps, order.input_depth, channels), np.int16)
    start = 0
    for block, shape in zip(parts, shapes, strict=True):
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


def blocks(size: int, step: int) -> Iterator[range]:
    return (range(start, min(start + step, size)) for start in range(0, size, step))


def _block_shape(order: WeightOrder, outputs: int, inputs: int, rows: int, columns: int) -> tuple[int, ...]:
    """Return the shape that a block's weights have in the stream, where zeros fill them up to whole groups."""
    output_groups, taps = math.ceil(outputs / order.micro_depth), rows * columns
    if order.traversal == "depthwise":
        return output_groups, taps + -taps % 4, 1, order.micro_depth, 1
    if order.traversal == "kernel first":
        taps += -taps % (2 if order.input_bits == 16 else 4)
        return math.ceil(inputs / _INPUT_MICRO_DEPTH), output_groups, taps, order.micro_depth, _INPUT_MICRO_DEPTH
    input_groups = order.input_block_depth // _INPUT_MICRO_DEPTH
    return output_groups, taps, input_groups, order.micro_depth, _INPUT_MICRO_DEPTH
