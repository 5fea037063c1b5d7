"""What each kind of operation computes. All values are exact integers, with their zero points taken off."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from etsuite.flows.arm.emulator.errors import NotModelled
from etsuite.flows.arm.emulator.operations import Activation, Kernel, Operand, Window
from etsuite.flows.arm.emulator.weights import Filter

_BELOW_ALL = -(2**40)
_SATURATED = 2**40  # further out than any output can hold


def rescale(values: np.ndarray, multiplier: Any, shift: Any, rounding: str) -> np.ndarray:
    """Multiply, and shift right. The multiplier and the shift are numbers, or arrays that broadcast."""
    if isinstance(multiplier, int) and multiplier == 1 and isinstance(shift, int) and shift == 0:
        return values
    largest = max(-int(values.min()), int(values.max())) * int(np.max(multiplier))
    if largest >= 2**62 or np.max(shift) > 62:  # too wide for numpy's integers, so use Python's
        values, multiplier, shift = (np.asarray(part).astype(object) for part in (values, multiplier, shift))
    product = values * multiplier
    half = 1 << shift >> 1
    if rounding == "truncate":
        product = product + (product < 0) * ((1 << shift) - 1)
    elif rounding == "natural" or np.max(shift) <= 31:
        product = product + half
    else:
        # Two roundings in one: at bit 31 a half goes up, and at the end it goes away from zero.
        nudge = (shift > 31) * 2**30
        product = product + np.where(product < 0, half - nudge, half + nudge)
    result = product >> shift
    return result.clip(-_SATURATED, _SATURATED).astype(np.int64) if result.dtype == object else result


def scale_operand(operand: Operand, values: np.ndarray) -> np.ndarray:
    if operand.left_shift:
        values = values << operand.left_shift
    if operand.scale:
        values = rescale(values, operand.scale.multiplier, operand.scale.shift, operand.scale.rounding)
    return values


def activate(activation: Activation, values: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    """Clamp the values, and look them up if there is a table."""
    low, high = activation.limits
    values = np.minimum(np.maximum(values, low), high)
    if table is None:
        return values
    steps = values - activation.table_start
    if len(table) == 256:
        return table[steps]
    # A 16-bit table has a base and a slope for every 128 values.
    bases, slopes = table.reshape(-1, 2).astype(np.int64).T
    return (bases[steps >> 7] + (slopes[steps >> 7] * (steps & 127) + 64 >> 7)).clip(-32768, 32767)


def _scaled(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return rescale(values, kernel.scale.multiplier, kernel.scale.shift, kernel.scale.rounding)


def _taps(kernel: Kernel, values: np.ndarray, padding: int = 0) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield each position in the window, and the input that every output has there."""
    assert kernel.window
    window, (height, width, _) = kernel.window, kernel.output.shape
    padded = _padded(window, values, window.extent(0, height), window.extent(1, width), padding)
    for row in range(window.taps[0]):
        rows = padded[row * window.dilation[0] :: window.stride[0]][:height]
        for column in range(window.taps[1]):
            yield (row, column), rows[:, column * window.dilation[1] :: window.stride[1]][:, :width]


def _padded(window: Window, values: np.ndarray, height: int, width: int, padding: int) -> np.ndarray:
    if window.upscale != "none":
        values = values.repeat(2, 0).repeat(2, 1)[:height, :width]
    if window.upscale == "zeros":
        values[1::2] = values[:, 1::2] = 0
    if not window.is_padded:
        return values
    (top, left), (bottom, right) = window.before, window.after
    padded = np.full((top + height + bottom, left + width + right, values.shape[2]), padding, values.dtype)
    padded[top : top + height, left : left + width] = values
    return padded


def _accumulated(kernel: Kernel, sums: np.ndarray) -> np.ndarray:
    if max(-sums.min(), sums.max() + 1) > 1 << kernel.accumulator_bits - 1:
        raise NotModelled(f"a sum that overflows its {kernel.accumulator_bits} bits")
    return sums


def _with_bias_and_scale(kernel: Kernel, sums: np.ndarray, own: Filter) -> np.ndarray:
    biased = _accumulated(kernel, sums.astype(np.int64)) + own.biases
    return rescale(biased, own.multipliers, own.shifts, kernel.scale.rounding)


def _convolution(kernel: Kernel, values: np.ndarray, own: Filter) -> np.ndarray:
    # These sums stay far below 2**53, so float64 is exact. Its matrix product is many times faster than that of int64.
    sums = np.zeros(kernel.output.shape)
    for tap, inputs in _taps(kernel, values.astype(np.float64)):
        sums += (inputs.reshape(-1, inputs.shape[2]) @ own.weights[tap].astype(np.float64)).reshape(sums.shape)
    return _with_bias_and_scale(kernel, sums, own)


def _depthwise_convolution(kernel: Kernel, values: np.ndarray, own: Filter) -> np.ndarray:
    sums = np.zeros(kernel.output.shape, np.int64)
    for tap, inputs in _taps(kernel, values):
        sums += inputs * own.weights[tap][0].astype(np.int64)
    return _with_bias_and_scale(kernel, sums, own)


def _pooled(kernel: Kernel, values: np.ndarray, join: np.ufunc, padding: int = 0) -> np.ndarray:
    result = np.full((*kernel.output.shape[:2], values.shape[2]), padding, np.int64)
    for _, inputs in _taps(kernel, values, padding):
        join(result, inputs, out=result)
    return result


def _max_pool(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    largest = _pooled(kernel, values, np.maximum, _BELOW_ALL)
    if largest.min() == _BELOW_ALL:
        raise NotModelled("a window that reads nothing but padding")
    return largest


def _average_pool(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    """Without padding, the scale does the division. With it, the NPU divides by the number of real inputs."""
    assert kernel.window
    sums = _accumulated(kernel, _pooled(kernel, values, np.add))
    if not kernel.window.is_padded:
        return _scaled(kernel, sums)
    if kernel.scale.rounding == "truncate" or kernel.window.upscale == "zeros" or max(kernel.window.size) > 8:
        raise NotModelled("a padded average that truncates, inserts zeros, or has a window larger than 8")
    counts = _pooled(kernel, np.ones_like(values[..., :1]), np.add)
    if not counts.all():
        raise NotModelled("a window that reads nothing but padding")
    return np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts))


def _channel_sum(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return _scaled(kernel, _accumulated(kernel, _pooled(kernel, values.sum(2, keepdims=True), np.add)))


def _multiply(kernel: Kernel, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _scaled(kernel, first * second)


def _add(kernel: Kernel, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _scaled(kernel, first + second)


def _subtract(kernel: Kernel, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return _scaled(kernel, first - second)


def _minimum(kernel: Kernel, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first, second)


def _maximum(kernel: Kernel, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first, second)


def _leaky_relu(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return np.where(values < 0, _scaled(kernel, values), values)


def _absolute_value(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return _scaled(kernel, np.abs(values))


def _count_leading_zeros(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    _, bit_lengths = np.frexp(values % 2**32)
    return 32 - bit_lengths.astype(np.int64)


def _shift_right(kernel: Kernel, values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    if amounts.min() < 0 or amounts.max() > 63:
        raise NotModelled("a shift by less than 0 or more than 63")
    return rescale(values, 1, amounts, kernel.scale.rounding)


def _shift_left(kernel: Kernel, values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    if amounts.min() < 0 or amounts.max() > 31:
        raise NotModelled("a shift by less than 0 or more than 31")
    shifted = values << amounts
    if shifted.min() < -(2**31) or shifted.max() >= 2**31:
        raise NotModelled("a shift that overflows 32 bits")
    return shifted


# Each takes the kernel, the values of its operands, and its `Filter` if it has weights.
OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "convolution": _convolution,
    "depthwise convolution": _depthwise_convolution,
    "max pool": _max_pool,
    "average pool": _average_pool,
    "channel sum": _channel_sum,
    "multiply": _multiply,
    "add": _add,
    "subtract": _subtract,
    "minimum": _minimum,
    "maximum": _maximum,
    "leaky relu": _leaky_relu,
    "absolute value": _absolute_value,
    "count leading zeros": _count_leading_zeros,
    "shift right": _shift_right,
    "shift left": _shift_left,
}
