"""The shorthand for an elementwise operator of two tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.case import Cases
from etsuite.cases.declare import Vary
from etsuite.cases.operands import constant, dynamic, tensor
from etsuite.cases.values import Domain, exactly, signed
from etsuite.operators._declare import ONE_CHANNEL, ONE_PIXEL, SHAPE, Ops, cases

_SPECIAL = [math.nan, math.inf, -math.inf, 0.0, 1.5, -2.0]
_N = dynamic("n", 1, 6)

# Kernels have a fast path for each of these.
BROADCASTS: dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    "last_dim": (SHAPE, (5,)),
    "per_channel": (SHAPE, (1, 3, 1, 1)),
    "middle_dim": ((2, 3, 5), (2, 1, 5)),
    "column": ((2, 3, 5), (2, 3, 1)),
    "first_is_row": ((1, 5), (4, 5)),
    "first_is_column": ((2, 3, 1), (2, 3, 5)),
    "first_is_middle": ((2, 1, 5), (2, 3, 5)),
    "first_is_rank0": ((), (4, 5)),
    "one_element_higher_rank": ((4, 5), (1, 1, 1)),
    "leading_ones": ((4, 5), (1, 1, 4, 5)),
    "outer": ((5, 1), (5,)),
    "rank7_broadcast": ((2, 1, 3, 1, 2, 1, 2), (2, 1, 2, 1, 3, 2)),
    "empty_broadcast": ((2, 0, 1), (1, 5)),
    "dynamic_broadcast": ((_N, 1, 5), (_N, 4, 1)),
}


def binary(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    op: Ops = (),
    values: tuple[Domain, Domain] = (signed, signed),
    dtype: torch.dtype = torch.float32,
    scalar: float | None = 1.5,
    broadcasts: Sequence[str] = (),
    also: Vary = (),
    **extra: Call,
) -> Cases:
    """`scalar` is a right operand to try, if the operator takes one. `broadcasts` are keys of `BROADCASTS`."""

    def pair(left: tuple[Any, ...], right: tuple[Any, ...], make: Any = tensor, nhwc: bool = False) -> Call:
        first = tensor(*left, dtype=dtype, values=values[0], channels_last=nhwc)
        return call(function, first, make(*right, dtype=dtype, values=values[1]))

    calls = {
        "2x3x4x5": pair(SHAPE, SHAPE),
        "broadcast": pair((2, 1, 4, 5), (3, 1, 5)),
        "broadcast-channels_last": pair(SHAPE, (3, 1, 1), nhwc=True),
    }
    large = (ax.long, ax.rank7, ax.dynamic_batch, ax.dynamic_dim(1))
    vary: list[Any] = [ax.channels_last, ONE_CHANNEL, ax.rank0, ax.any_empty, *also]
    if scalar is not None:
        calls["scalar"] = call(function, tensor(*SHAPE, dtype=dtype, values=values[0]), scalar).tagged("scalar")
    if dtype.is_floating_point:
        column, row = tensor(6, 1, values=exactly([[x] for x in _SPECIAL])), tensor(6, values=exactly(_SPECIAL))
        calls["nonfinite"] = call(function, column, row).tagged("nonfinite")
        vary.append(ax.any_float if not broadcasts else ax.float16)
    if broadcasts:
        calls |= {label: pair(*BROADCASTS[label]) for label in broadcasts}
        calls["constant_per_channel"] = pair(SHAPE, (3, 1, 1), constant)
        calls["constant_rank0"] = pair(SHAPE, (), constant)
        calls["last_dim-channels_last"] = pair(SHAPE, (5,), nhwc=True)
        calls["per_sample-channels_last"] = pair(SHAPE, (2, 3, 1, 1), nhwc=True)
        vary += [ONE_PIXEL, large, ax.first_channels_last, ax.second_channels_last, ax.first_constant, ax.other_float]
    else:
        vary.append((*large, ax.last_constant, ax.first_constant, ax.first_channels_last))
    return cases(op=op, name=name or function.__name__, vary=vary, form=calls | extra)(lambda form: form)
