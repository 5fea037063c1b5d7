"""Turns the streams that a convolution of the U85 reads back into its weights."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from etsuite.flows.arm.emulator.compression import decompress_exactly, unpack_fast
from etsuite.flows.arm.emulator.errors import IllegalProgram
from etsuite.flows.arm.emulator.operations import U85WeightOrder
from etsuite.flows.arm.emulator.weights import SUBKERNEL, blocks

_TURN = 4  # output channels that a core takes before it is the next one's turn
_Block = tuple[range, range, range, range]  # rows, columns, input channels and output channels


def read_weights(order: U85WeightOrder, streams: Sequence[bytes]) -> np.ndarray:
    """Return the weights by rows, columns, input channels and output channels."""
    parts = [(block, _block_shape(order, block)) for block in _blocks(order)]
    needed = sum(math.prod(shape) for _, shape in parts)
    if order.is_fast:
        turn = _round(order) * _input_group(order) * order.micro_depth // order.cores
        turns = unpack_fast(streams[0], needed * order.cores).reshape(-1, order.cores, turn)
        values = turns.swapaxes(0, 1).reshape(order.cores, needed)
    else:
        values = np.stack([decompress_exactly(stream, needed) for stream in streams])
    if order.is_sparse and (np.count_nonzero(values.reshape(-1, 4), 1).max() > 2 or np.abs(values).max() > 127):
        raise IllegalProgram("they are said to be sparse, and are not")

    weights = np.empty((*order.taps, order.input_depth, order.output_depth), np.int16)
    start = 0
    for (rows, columns, inputs, outputs), shape in parts:
        part = values[:, start : start + math.prod(shape)].reshape(order.cores, *shape)
        start += math.prod(shape)
        # Into taps, the three axes of the input channels, and the four of the output channels.
        part = part.transpose(3, 1, 4, 7, 2, 5, 0, 6)
        part = part.reshape(part.shape[0], math.prod(part.shape[1:4]), -1)
        part = part[_slots(order, len(rows), len(columns)), : len(inputs), : len(outputs)]
        weights[tuple(slice(axis.start, axis.stop) for axis in (rows, columns, inputs, outputs))] = part
    return weights


def _blocks(order: U85WeightOrder) -> Iterator[_Block]:
    """Yield the blocks in the NPU's order. For every other block of outputs, it goes through the inputs backwards."""
    rows, columns = (list(blocks(taps, SUBKERNEL // gap)) for taps, gap in zip(order.taps, order.dilation, strict=True))
    inputs = list(blocks(order.input_depth, order.input_block_depth))
    for outputs in blocks(order.output_depth, order.block_depth):
        for own_inputs, own_columns, own_rows in itertools.product(inputs, columns, rows):
            yield own_rows, own_columns, own_inputs, outputs
        inputs.reverse()


def _round(order: U85WeightOrder) -> int:
    """Return how many taps the NPU takes in one round. Zeros fill up the last round."""
    if order.traversal == "depth first":
        return 1
    return 5 if order.traversal == "kernel first" and order.input_bits == 8 and not order.is_sparse else 10


def _input_group(order: U85WeightOrder) -> int:
    """Return how many input channels the NPU takes for each tap."""
    is_halved = order.traversal == "kernel first" and order.input_bits == 16 and not order.is_sparse
    return order.input_block_depth // 2 if is_halved else order.input_block_depth


def _block_shape(order: U85WeightOrder, block: _Block) -> tuple[int, ...]:
    """Return the shape that a block's weights have in the stream of one core."""
    rows, columns, inputs, outputs = map(len, block)
    group = _input_group(order)
    row_of_inputs = min(group, 16 if order.is_sparse else 8)
    return (
        math.ceil(inputs / group),
        math.ceil(outputs / order.micro_depth),
        math.ceil(rows * columns / _round(order)) * (_round(order) + order.idle_taps),
        group // row_of_inputs,
        order.micro_depth // (_TURN * order.cores),
        _TURN,
        row_of_inputs,
    )


def _slots(order: U85WeightOrder, rows: int, columns: int) -> np.ndarray:
    """Return the place in the stream of each tap of a subkernel.

    Taps that are a whole stride apart come together. Among those, every other row goes from right to left.
    """
    row_stride, column_stride = (1, 1) if order.traversal == "depth first" else order.stride
    numbers = np.empty((rows, columns), np.int64)
    count = 0
    for first_row, first_column in itertools.product(range(row_stride), range(column_stride)):
        together = numbers[first_row::row_stride, first_column::column_stride]
        together[...] = np.arange(count, count + together.size).reshape(together.shape)
        together[1::2] = together[1::2, ::-1]
        count += together.size
    return numbers + numbers // _round(order) * order.idle_taps
