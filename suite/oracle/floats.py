"""The bound on a float output, which follows from the case and the precision alone."""

import math

import torch

from etsuite.oracle.finding import Finding, element, rms, special_values

LIMIT = 100.0  # units of error, in float32 and float64
HALF_LIMIT = 4.0  # in float16 and bfloat16
_LONG_SUM = 1024  # terms that the limit allows for as it stands
_RIGHT_FUNCTION = 0.01  # an error under this share of the value is `imprecise`, not `mismatch`


def limit_for(dtype: torch.dtype) -> float:
    return LIMIT if torch.finfo(dtype).bits >= 32 else HALF_LIMIT


def roundings(dtype: torch.dtype, terms: int) -> float:
    """A running sum rounds at each of its `terms`. Not so in half precision, where sums belong in float32."""
    return math.sqrt(max(1.0, terms / _LONG_SUM)) if torch.finfo(dtype).bits >= 32 else 1.0


def typical(values: torch.Tensor) -> float:
    """The RMS of the ordinary elements. Zeros, infinities and fill values such as -1e9 have no say in it."""
    sizes = values[values.isfinite() & (values != 0)].abs()
    if not sizes.numel():
        return 0.0
    sizes = sizes[:: max(1, sizes.numel() // 100_000)]
    # Distinct to float32's precision, so that a fill value counts once even where it covers most of the tensor.
    mantissa, exponent = torch.frexp(sizes)
    distinct = torch.ldexp(mantissa.float().double(), exponent).unique()
    return rms(sizes[sizes <= 16 * distinct[(distinct.numel() - 1) // 4]])


def judge_float(
    actual: torch.Tensor,
    native: torch.Tensor,
    exact: torch.Tensor,
    slope: torch.Tensor | None,
    dtype: torch.dtype,
    terms: int = 0,
) -> Finding:
    """`native` is eager's answer, `exact` the float64 one, and `dtype` the precision of the computation."""
    # Where neither reference is finite they may still differ: gelu(inf) is NaN in float32 and inf in float64.
    native = torch.where(~native.isfinite() & exact.isinf() & (actual == exact), actual, native)
    if (specials := special_values(actual, native)).verdict != "pass":
        return specials
    info, limit = torch.finfo(dtype), limit_for(dtype)
    finite = native.isfinite()
    actual, native = (torch.where(finite, t.double(), 0.0) for t in (actual, native))
    exact = torch.where(finite & exact.isfinite(), exact.double(), native)
    # The smaller of the two: where they disagree grossly, the larger must not set the scale.
    size = torch.minimum(exact.abs(), native.abs())
    size = size.clamp(min=typical(size))
    summed = roundings(dtype, terms) * size
    unit = info.eps * (summed if slope is None else torch.maximum(summed, slope))
    own = (native - exact).abs()
    unit = torch.maximum(unit, torch.where(own <= math.sqrt(limit) * unit, own, 0.0))
    bound = (limit * unit).clamp(min=info.tiny)  # flushing subnormals to zero is allowed
    # Near a discontinuity the two references can differ by a whole step. Either is right; nothing between is.
    error = torch.minimum((actual - exact).abs(), (actual - native).abs())
    ratios = (error / bound).nan_to_num(posinf=torch.finfo(torch.float64).max)
    ratio, worst = float(ratios.max()), element(actual, native, ratios)
    if ratio <= 1:
        return Finding(ratio=ratio, worst=worst)
    close = bool((error <= torch.maximum(_RIGHT_FUNCTION * size, 4 * bound)).all())
    message = f"values differ in {int((ratios > 1).sum())} of {ratios.numel()} elements, by up to {ratio:.3g} bounds"
    return Finding("imprecise" if close else "mismatch", message, ratio, worst)
