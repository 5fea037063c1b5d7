"""The bound on a float output, which follows from the case and the precision alone.

The bound is a number of units. For each element, one unit of error is the largest of:

- one rounding error of its value, or of the tensor's typical size;
- how far it moves when the inputs, or the results of operators, are off by one rounding error. That is its slope;
- eager's own error, unless that is gross.
"""

import math

import torch

from etsuite.oracle.finding import Finding, describe_worst, rms, special_values

_LIMIT = 100.0  # units of error, in float32 and float64
_HALF_LIMIT = 4.0  # in float16 and bfloat16
_LONG_SUM = 1024  # terms that the limit allows for as it stands
_OUTLIER = 16  # times the lower quartile of the distinct sizes
_SAMPLED = 100_000  # elements that are enough to find the typical size
# A failure is `imprecise`, not `mismatch`, while every error is under this share of its value or this many bounds.
_CLOSE_SHARE, _CLOSE_BOUNDS = 0.01, 4


def _is_half(dtype: torch.dtype) -> bool:
    return torch.finfo(dtype).bits < 32


def limit_for(dtype: torch.dtype) -> float:
    """Return how many units of error a precision allows."""
    return _HALF_LIMIT if _is_half(dtype) else _LIMIT


def roundings(dtype: torch.dtype, terms: int) -> float:
    """Return how many rounding errors a sum of that many terms counts as.

    A running sum rounds at every term. Half precision gets nothing for that, since its long sums belong in float32.
    """
    if _is_half(dtype):
        return 1.0
    return math.sqrt(max(1.0, terms / _LONG_SUM))


def typical(values: torch.Tensor) -> float:
    """Return the RMS of the ordinary elements.

    Zeros and infinities are left out. So are fill values such as -1e9, which would widen the bound of every element.
    """
    sizes = values[values.isfinite() & (values != 0)].abs()
    if not sizes.numel():
        return 0.0
    sizes = sizes[:: max(1, sizes.numel() // _SAMPLED)]
    # Distinct to float32's precision, so that a fill value counts once even where it covers most of the tensor.
    mantissa, exponent = torch.frexp(sizes)
    distinct = torch.ldexp(mantissa.float().double(), exponent).unique()
    lower_quartile = distinct[(distinct.numel() - 1) // 4]
    return rms(sizes[sizes <= _OUTLIER * lower_quartile])


def judge_float(
    actual: torch.Tensor,
    native: torch.Tensor,
    exact: torch.Tensor,
    slope: torch.Tensor | None,
    dtype: torch.dtype,
    terms: int = 0,
) -> Finding:
    """Judge one float output of one sample.

    `native` is eager's answer and `exact` the float64 one. `dtype` is the precision of the computation, and `terms`
    the length of its longest sum.
    """
    # Where neither reference is finite they may still differ: gelu(inf) is NaN in float32 and inf in float64.
    native = torch.where(~native.isfinite() & exact.isinf() & (actual == exact), actual, native)
    specials = special_values(actual, native)
    if not specials.passes:
        return specials
    finite = native.isfinite()
    actual = torch.where(finite, actual.double(), 0.0)
    native = torch.where(finite, native.double(), 0.0)
    exact = torch.where(finite & exact.isfinite(), exact.double(), native)

    # The smaller of the two: where they disagree grossly, the larger must not set the scale.
    size = torch.minimum(exact.abs(), native.abs())
    size = size.clamp(min=typical(size))
    bound = _bound(roundings(dtype, terms) * size, slope, (native - exact).abs(), dtype)
    # Near a discontinuity the two references can differ by a whole step. Either is right; nothing between is.
    error = torch.minimum((actual - exact).abs(), (actual - native).abs())
    ratios = (error / bound).nan_to_num(posinf=torch.finfo(torch.float64).max)
    ratio = float(ratios.max())
    worst = describe_worst(actual, native, ratios)
    if ratio <= 1:
        return Finding(ratio=ratio, worst=worst)
    message = f"values differ in {int((ratios > 1).sum())} of {ratios.numel()} elements, by up to {ratio:.3g} bounds"
    if (error <= torch.maximum(_CLOSE_SHARE * size, _CLOSE_BOUNDS * bound)).all():
        return Finding("imprecise", message, ratio, worst)
    return Finding("mismatch", message, ratio, worst)


def _bound(
    size: torch.Tensor, slope: torch.Tensor | None, eager_error: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return how far each element may be off."""
    info, limit = torch.finfo(dtype), limit_for(dtype)
    if slope is not None:
        size = torch.maximum(size, slope)
    unit = info.eps * size
    is_plausible = eager_error <= math.sqrt(limit) * unit
    unit = torch.maximum(unit, torch.where(is_plausible, eager_error, 0.0))
    return (limit * unit).clamp(min=info.tiny)  # flushing subnormals to zero is allowed
