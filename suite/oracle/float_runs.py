"""Decides which further runs of the model a float output needs: in float64, or with rounding errors put in."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from etsuite.oracle.finding import Finding, pooled, rms
from etsuite.oracle.floats import judge_float
from etsuite.oracle.reference import Reference

_CLEAR_PASS = 0.25  # of the bound
_QUICK_DRAWS = 2  # as many as a large case gets in float64: one for its inputs, and one for its operators
_FAR_WORSE = 300.0  # times eager's error
_PASS_WITHOUT_FLOAT64 = 0.95  # of the bound, since that run can make an element a little smaller


class Wanted(NamedTuple):
    """One float output of one sample."""

    reference: Reference
    sample: int
    output: int
    model: torch.Tensor  # eager's value
    exact: Callable[[], torch.Tensor]  # gives the float64 value, which may take a run
    is_reordered: bool  # it was sorted, so the slopes belong to other elements


def judge_with_fewest_runs(actual: torch.Tensor, wanted: Wanted, dtype: torch.dtype, thorough: bool) -> Finding:
    """Judge floats, with as few runs of the model as it takes.

    Slopes and the float64 run can only widen the bound, so a clear pass does without them.
    """
    reference, sample, output, model = wanted.reference, wanted.sample, wanted.output, wanted.model

    def judged(exact: torch.Tensor, *slopes: torch.Tensor | None) -> Finding:
        usable = [slope for slope in slopes if slope is not None and slope.shape == model.shape]
        steepest = None
        if usable and not wanted.is_reordered:
            steepest = torch.stack(usable).amax(0)
        return judge_float(actual, model, exact, steepest, dtype, reference.longest_sum)

    def quick(draws: int) -> list[torch.Tensor | None]:
        return [reference.quick_slopes(draw)[sample][output] for draw in range(draws)]

    is_costly = reference.is_large and reference.dtype == torch.float32
    if is_costly and not reference.has_exact:
        finding = judged(model)
        if _is_under(finding, _CLEAR_PASS) or not thorough:
            return finding
        for draws in range(1, _QUICK_DRAWS + 1):
            finding = judged(model, *quick(draws))
            if _is_under(finding, _PASS_WITHOUT_FLOAT64):
                return finding

    exact = wanted.exact()
    finding = judged(exact)
    if finding.ratio is None:  # NaN or infinities differ, and no bound excuses that
        return finding
    if finding.ratio < _CLEAR_PASS or (reference.is_large and not thorough):
        return finding
    if is_costly:
        finding = judged(exact, *quick(_QUICK_DRAWS))
        if finding.passes or (quick(1)[0] is not None and _is_far_worse_than_eager(actual, model, exact, dtype)):
            return finding
    finding = judged(exact, reference.slopes[sample][output])
    if finding.passes or not thorough:
        return finding
    return judged(exact, reference.slopes[sample][output], reference.inner_slopes[sample][output])


def _is_under(finding: Finding, ratio: float) -> bool:
    return finding.ratio is not None and finding.ratio < ratio


def _is_far_worse_than_eager(
    actual: torch.Tensor, model: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype
) -> bool:
    """Return whether an error is too large for the roundings inside operators to explain. Eager makes those too."""
    got, eager, right = pooled([actual], [model], [exact])
    return rms(got - right) > _FAR_WORSE * max(rms(eager - right), torch.finfo(dtype).eps * rms(right))
