"""What each kind of operation computes. All values are exact integers, with their zero points taken off."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from etsuite.flows.arm.emulator.errors import NotModelled
from etsuite.flows.arm.emulator.operations import Kernel, Operand, Sampling, Scale, Window
from etsuite.flows.arm.emulator.weights import Scales

_BEYOND_ALL = 2**40  # further out than any input of a pool
_SATURATED = 2**62  # further out than any result that an output can hold
_EXTREMES = {"max pool": np.maximum, "min pool": np.minimum}


def rescale(values: np.ndarray, multiplier: Any, shift: Any, rounding: str, first_rounding: int = 31) -> np.ndarray:
    """Multiply, and shift right. The multiplier and the shift are numbers, or arrays that broadcast."""
    if isinstance(multiplier, int) and multiplier == 1 and isinstance(shift, int) and shift == 0:
        return values
    largest = max(-int(values.min()), int(values.max())) * int(np.max(multiplier))
    if largest >= 2**62 or np.max(shift) > 62:  # too wide for numpy's integers, so use Python's
        values, multiplier, shift = (np.asarray(part).astype(object) for part in (values, multiplier, shift))
    product = values * multiplier
    result = product + _rounding_offset(product, shift, rounding, first_rounding) >> shift
    return result.clip(-_SATURATED, _SATURATED).astype(np.int64) if result.dtype == object else result


def _rounding_offset(product: np.ndarray, shift: Any, rounding: str, first_rounding: int) -> Any:
    """Return what to add, so that a shift that rounds down gives this rounding."""
    half = 1 << shift >> 1
    if rounding == "floor":
        return 0
    if rounding == "truncate":
        return (product < 0) * ((1 << shift) - 1)
    if rounding == "symmetric":  # a half goes away from zero
        return half - ((product < 0) & (shift > 0))
    if rounding == "natural" or np.max(shift) <= first_rounding:  # a half goes up
        return half
    # Two roundings in one. At the first a half goes up, and at the second it goes up or away from zero.
    nudge = (shift > first_rounding) * 2 ** (first_rounding - 1)
    return half + nudge if rounding == "double upward" else np.where(product < 0, half - nudge, half + nudge)


def _scaled(values: np.ndarray, scale: Scale) -> np.ndarray:
    return rescale(values, scale.multiplier, scale.shift, scale.rounding, scale.first_rounding)


def _fits(values: np.ndarray, bits: int) -> bool:
    return bool(max(-values.min(), values.max() + 1) <= 1 << bits - 1)


def scale_operand(operand: Operand, values: np.ndarray) -> np.ndarray:
    if operand.left_shift:
        values = values << operand.left_shift
    return _scaled(values, operand.scale) if operand.scale else values


def accumulate(kernel: Kernel, start: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Join a kernel's own result to what the accumulators held."""
    return _EXTREMES.get(kernel.kind, np.add)(start, values)


def finish(kernel: Kernel, values: np.ndarray, scales: Scales | None, table: np.ndarray | None) -> np.ndarray:
    """Turn what an operation computed into its output: scale it, activate it, and put it in the order of storage."""
    if kernel.kind in _EXTREMES and np.abs(values).max() == _BEYOND_ALL:
        raise NotModelled("a window that reads nothing but padding")
    if kernel.accumulator_bits and not _fits(values, kernel.accumulator_bits):
        raise NotModelled(f"a sum that overflows its {kernel.accumulator_bits} bits")
    if scales:
        rounding = kernel.scale.rounding, kernel.scale.first_rounding
        values = rescale(values + scales.biases, scales.multipliers, scales.shifts, *rounding)
    else:
        values = _scaled(values, kernel.scale)
    values = _activated(kernel, values + kernel.output.zero_point, table)
    if values.shape != kernel.shape:
        values = np.broadcast_to(values, kernel.shape)
    if kernel.reversed_axis is not None:
        values = np.flip(values, kernel.reversed_axis)
    return values.transpose(kernel.axes)


def _activated(kernel: Kernel, values: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    """Clamp the values, and look them up if there is a table."""
    activation = kernel.activation
    if activation.input_bits and not _fits(values, activation.input_bits):
        raise NotModelled(f"the activation of a result of more than {activation.input_bits} bits")
    if activation.limits:
        low, high = activation.limits
        values = np.minimum(np.maximum(values, low), high)
    if table is None:
        return values
    steps = values - activation.table_start
    if steps.min() < 0 or steps.max() >= (256 if len(table) == 256 else 2**16):
        raise NotModelled("a value that its table has no entry for")
    if len(table) == 256:
        return table[steps]
    # A 16-bit table has a base and a slope for every 128 values. A 32-bit output keeps the seven bits of fraction.
    bases, slopes = table.reshape(-1, 2).astype(np.int64).T
    exact = (bases[steps >> 7] << 7) + slopes[steps >> 7] * (steps & 127)
    return exact if kernel.output.bits == 32 else (exact + 64 >> 7).clip(-32768, 32767)


def _taps(kernel: Kernel, values: np.ndarray, padding: int = 0) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield each position in the window, and the input that every output has there."""
    assert kernel.window
    window, (height, width, _) = kernel.window, kernel.shape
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


def _convolution(kernel: Kernel, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # These sums stay below 2**53, so float64 is exact. Its matrix product is many times faster than that of int64.
    sums = np.zeros(kernel.shape)
    for tap, inputs in _taps(kernel, values.astype(np.float64)):
        sums += (inputs.reshape(-1, inputs.shape[2]) @ weights[tap].astype(np.float64)).reshape(sums.shape)
    return sums.astype(np.int64)


def _matrix_product(kernel: Kernel, values: np.ndarray, other: np.ndarray) -> np.ndarray:
    """It is a pointwise convolution. Each column of the other input holds the weights of one output channel."""
    return _convolution(kernel, values, other.transpose(0, 2, 1)[None])


def _depthwise_convolution(kernel: Kernel, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums = np.zeros(kernel.shape, np.int64)
    for tap, inputs in _taps(kernel, values):
        sums += inputs * weights[tap][0].astype(np.int64)
    return sums


def _pooled(kernel: Kernel, values: np.ndarray, join: np.ufunc, padding: int = 0) -> np.ndarray:
    result = np.full((*kernel.shape[:2], values.shape[2]), padding, np.int64)
    for _, inputs in _taps(kernel, values, padding):
        join(result, inputs, out=result)
    return result


def _max_pool(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return _pooled(kernel, values, np.maximum, -_BEYOND_ALL)


def _min_pool(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return _pooled(kernel, values, np.minimum, _BEYOND_ALL)


def _sum_pool(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return _pooled(kernel, values, np.add)


def _average_pool(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    """Where the NPU divides, it does so by the number of real inputs, and a half goes away from zero."""
    assert kernel.window
    sums = _sum_pool(kernel, values)
    if not kernel.divides:
        return sums
    is_usual = kernel.scale.rounding in ("natural", "double") and kernel.window.upscale != "zeros"
    if not is_usual or max(kernel.window.size) > 8:
        raise NotModelled("an average that rounds in another way, inserts zeros, or has a window larger than 8")
    counts = _sum_pool(kernel, np.ones_like(values[..., :1]))
    if not counts.all():
        raise NotModelled("a window that reads nothing but padding")
    return np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts))


def _channel_sum(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    return _sum_pool(kernel, values.sum(2, keepdims=True))


def _null_pool(kernel: Kernel) -> np.ndarray:
    """It adds nothing to the accumulators. That is how 32-bit values are copied, transposed and scaled."""
    return np.zeros(kernel.shape, np.int64)


def _neighbours(sampling: Sampling, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input before each output and the one after it, and how far past the first that output lies."""
    before, fraction = np.divmod(sampling.offset + sampling.step * np.arange(outputs), sampling.unit)
    if before.max() >= inputs:
        raise NotModelled("a resize that reads past the end of its input")
    return np.maximum(before, 0), np.minimum(before + 1, inputs - 1), fraction


def _bilinear_resize(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    """The result is too large by the product of the two units, which the scale takes out."""
    assert kernel.sampling
    for axis, sampling in enumerate(kernel.sampling):
        before, after, fraction = _neighbours(sampling, kernel.shape[axis], values.shape[axis])
        fraction = np.expand_dims(fraction, (1 - axis, 2))
        values = values.take(before, axis) * (sampling.unit - fraction) + values.take(after, axis) * fraction
    return values


def _nearest_resize(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    assert kernel.sampling
    for axis, sampling in enumerate(kernel.sampling):
        before, after, fraction = _neighbours(sampling, kernel.shape[axis], values.shape[axis])
        values = values.take(np.where(2 * fraction < sampling.unit, before, after), axis)
    return values


def _truth(is_true: np.ndarray) -> np.ndarray:
    """True has all its bits set."""
    return -is_true.astype(np.int64)


def _leaky_relu(kernel: Kernel, above_zero: np.ndarray, below_zero: np.ndarray) -> np.ndarray:
    """Both operands are the input, each with the scale for one side of zero."""
    return np.maximum(above_zero, 0) + np.minimum(below_zero, 0)


def _divide(kernel: Kernel, values: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    if not divisors.all():
        raise NotModelled("a division by zero")
    return np.sign(values) * np.sign(divisors) * (np.abs(values) // np.abs(divisors))


def _count_leading_zeros(kernel: Kernel, values: np.ndarray) -> np.ndarray:
    _, bit_lengths = np.frexp(values % 2**32)
    return 32 - bit_lengths.astype(np.int64)


def _check_amounts(amounts: np.ndarray, largest: int) -> None:
    if amounts.min() < 0 or amounts.max() > largest:
        raise NotModelled(f"a shift by less than 0 or more than {largest}")


def _shift_right(kernel: Kernel, values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    _check_amounts(amounts, 63)
    return rescale(values, 1, amounts, kernel.scale.rounding, kernel.scale.first_rounding)


def _logical_shift_right(kernel: Kernel, values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    _check_amounts(amounts, 31)
    return values % 2**kernel.operand_bits >> amounts


def _shift_left(kernel: Kernel, values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The bits that an overflow loses are known only where the output drops them too."""
    _check_amounts(amounts, 31)
    shifted = values << amounts
    drops_them = not kernel.activation.limits and kernel.output.bits <= kernel.operand_bits
    if not drops_them and not _fits(shifted, kernel.operand_bits):
        raise NotModelled(f"a shift that overflows {kernel.operand_bits} bits")
    return shifted


# Each takes the kernel, the values of its operands, and its weights if it has any.
OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "convolution": _convolution,
    "depthwise convolution": _depthwise_convolution,
    "matrix product": _matrix_product,
    "max pool": _max_pool,
    "min pool": _min_pool,
    "sum pool": _sum_pool,
    "average pool": _average_pool,
    "channel sum": _channel_sum,
    "null pool": _null_pool,
    "argmax over rows": lambda kernel, values: values.argmax(0, keepdims=True),
    "argmax over columns": lambda kernel, values: values.argmax(1, keepdims=True),
    "bilinear resize": _bilinear_resize,
    "nearest resize": _nearest_resize,
    "multiply": lambda kernel, first, second: first * second,
    "add": lambda kernel, first, second: first + second,
    "subtract": lambda kernel, first, second: first - second,
    "divide": _divide,
    "minimum": lambda kernel, first, second: np.minimum(first, second),
    "maximum": lambda kernel, first, second: np.maximum(first, second),
    "leaky relu": _leaky_relu,
    "absolute value": lambda kernel, values: np.abs(values),
    "count leading zeros": _count_leading_zeros,
    "shift right": _shift_right,
    "logical shift right": _logical_shift_right,
    "shift left": _shift_left,
    "equal": lambda kernel, first, second: _truth(first == second),
    "not equal": lambda kernel, first, second: _truth(first != second),
    "greater or equal": lambda kernel, first, second: _truth(first >= second),
    "greater": lambda kernel, first, second: _truth(first > second),
    "and": lambda kernel, first, second: first & second,
    "or": lambda kernel, first, second: first | second,
    "xor": lambda kernel, first, second: first ^ second,
    "not": lambda kernel, values: ~values,
    "and not": lambda kernel, first, second: first & ~second,
}
