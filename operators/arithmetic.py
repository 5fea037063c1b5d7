"""Elementwise arithmetic of two or three tensors."""

import functools
from typing import Any

import torch

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.case import Cases
from etsuite.cases.declare import Vary
from etsuite.cases.operands import constant, scalar_input, tensor
from etsuite.cases.values import between, large_int, nonzero, positive, signed
from etsuite.operators._aten import aten
from etsuite.operators._binary import BROADCASTS, binary
from etsuite.operators._declare import ELEMENTWISE, LARGE_INT32, LARGE_INT64, NHWC, SHAPE, cases, forms, single

f16, f32, i32, i64 = torch.float16, torch.float32, torch.int32, torch.int64
_dtypes = [ax.int32, ax.int64, ax.int8, ax.mixed(i32, f32), ax.mixed(f16, f32), ax.mixed(torch.uint8, torch.int8)]
_broadcasts = list(BROADCASTS)  # add and mul, whose operands may be swapped, share them out


def _ints(*shape: int, **options: Any) -> Any:
    return tensor(*shape, dtype=i32, **options)


def _scalars(function: Any) -> dict[str, Any]:
    """A Python number or a 0-d tensor takes part in type promotion only across kinds."""
    same = tensor(*SHAPE, values=nonzero)
    return {
        "int_scalar": call(function, tensor(4, 5), 3).tagged("scalar"),
        "int32-int_scalar": call(function, _ints(4, 5), -3).tagged("scalar"),
        "int32-float_scalar": call(function, _ints(4, 5), 2.5).tagged("scalar"),
        "float16-scalar": call(function, tensor(4, 5, dtype=f16), 1.5).tagged("scalar"),
        "float16-rank0_float32": call(function, tensor(4, 5, dtype=f16), tensor(values=positive)),
        "large_int-scalar": call(function, _ints(4, 5, values=large_int), 3).tagged("scalar"),
        "scalar_input": call(function, tensor(4, 5), scalar_input(2.5)),
        **({} if function is torch.sub else {"same_tensor": call(function, same, same)}),
    }


add = binary(
    torch.add,
    broadcasts=_broadcasts[::2],
    also=[*_dtypes, ax.boolean, LARGE_INT32, LARGE_INT64],
    alpha=call(torch.add, tensor(*SHAPE), tensor(*SHAPE), alpha=2.5),
    unlike_ranges=call(torch.add, tensor(4, 5, values=between(-200, 300)), tensor(4, 5, values=between(0.1, 0.2))),
    **_scalars(torch.add),
)
sub = binary(
    torch.sub,
    broadcasts=_broadcasts,
    also=[*_dtypes, LARGE_INT32, LARGE_INT64],
    alpha=call(torch.sub, tensor(*SHAPE), tensor(*SHAPE), alpha=2.5),
    **_scalars(torch.sub),
)
mul = binary(
    torch.mul,
    broadcasts=_broadcasts[1::2],
    also=[*_dtypes, ax.boolean, ax.mixed(f32, torch.bool), ax.drawn("big", between(5001, 9001)) & ax.int32],
    negative_scalar=call(torch.mul, tensor(4, 5), -0.75).tagged("scalar"),
    **_scalars(torch.mul),
)
div = binary(
    torch.div,
    values=(signed, nonzero),
    broadcasts=_broadcasts,
    also=_dtypes[:5],
    scalar_first=call(lambda x: 2.5 / x, tensor(4, 5, values=nonzero)).tagged("scalar").about("reciprocal"),
    **_scalars(torch.div),
)


def _alpha(function: Any) -> Cases:
    calls = {
        "alpha-broadcast": call(function, tensor(2, 3, 5), tensor(5), alpha=-2),
        "alpha-first_is_row": call(function, tensor(1, 5), tensor(4, 5), alpha=0.5),
        "alpha-first_is_rank0": call(function, tensor(), tensor(4, 5), alpha=3),
        "alpha-rank0": call(function, tensor(4, 5), tensor(), alpha=3),
        "alpha-constant": call(function, tensor(4, 5), constant(4, 5), alpha=-0.5),
        "alpha-scalar": call(function, tensor(4, 5), 0.5, alpha=3).tagged("scalar"),
        "alpha-int32": call(function, _ints(4, 5), _ints(4, 5), alpha=3),
        "alpha-float16": call(function, tensor(4, 5, dtype=f16), tensor(4, 5, dtype=f16), alpha=2.5),
    }
    return cases(name=function.__name__, form=calls)(lambda form: form)


add_alpha, sub_alpha = _alpha(torch.add), _alpha(torch.sub)
rsub_alpha = forms(
    "rsub",
    alpha=call(torch.rsub, tensor(2, 3, 5), tensor(5), alpha=-2),
    alpha_scalar=call(torch.rsub, tensor(4, 5), 0.5, alpha=3).tagged("scalar"),
)
rsub = single("rsub", call(torch.rsub, tensor(*SHAPE), 1.5).tagged("scalar"), [*ELEMENTWISE, ax.float16, ax.int32])

# Python's operators wrap a number in a tensor, so only a direct call reaches the Scalar overloads.
_overload: Vary = [ax.int32, *ELEMENTWISE]
_x = tensor(*SHAPE)
add_scalar = single("add_scalar", call(aten("add.Scalar"), _x, 2, 3), _overload, "add")
sub_scalar = single("sub_scalar", call(aten("sub.Scalar"), _x, 2, 3), _overload, "sub")
mul_scalar = single("mul_scalar", call(aten("mul.Scalar"), _x, 2.5), _overload, "mul")
div_scalar = single("div_scalar", call(aten("div.Scalar"), _x, 4), _overload, "div")

# Odd quarters over halves: no quotient is near an integer, so rounding the operands cannot move it across one.
_dividend = between(-5.75, 5.75, step=0.5, ints=(-20, 20))
_divisor = between(-3, 3, step=0.5, gap=1.5, ints=(-5, 5))
_whole = between(-12, 12, step=1)


def _division(function: Any, name: str, op: str = "") -> Cases:
    return binary(
        function,
        name=name,
        op=op,
        values=(_dividend, _divisor),
        also=[ax.int32, (ax.int64, ax.int8, ax.int16), ax.mixed(i32, f32)],
        exact_multiples=call(function, tensor(6, 7, values=_whole), tensor(7, values=between(-4, 4, step=2, gap=1))),
        negative_scalar=call(function, tensor(4, 5, values=_dividend), -2).tagged("scalar"),
        int32_scalar=call(function, _ints(4, 5, values=_dividend), 3).tagged("scalar"),
        int64_negative_scalar=call(function, tensor(4, 5, dtype=i64, values=_dividend), -3).tagged("scalar"),
        large_int=call(function, _ints(4, 5, values=large_int), _ints(4, 5, values=_divisor)),
        large_int64_scalar=call(function, tensor(4, 5, dtype=i64, values=between(2**55, 2**55 + 99)), 7).tagged(
            "large_int", "scalar"
        ),
    )


div_floor = _division(functools.partial(torch.div, rounding_mode="floor"), "div_floor", "div")
div_trunc = _division(functools.partial(torch.div, rounding_mode="trunc"), "div_trunc", "div")
floor_divide = _division(torch.floor_divide, "floor_divide")
remainder = _division(torch.remainder, "remainder")
fmod = _division(torch.fmod, "fmod")


@cases(op="div", mode=["floor", "trunc", None], cross=[ax.int32])
def div_scalar_mode(mode: str | None) -> Call:
    return call(lambda x, m: aten("div.Scalar_mode")(x, -2, rounding_mode=m), tensor(4, 5, values=_dividend), mode)


_extremes: Vary = [
    ax.int32,
    LARGE_INT64,
    LARGE_INT32,
    ax.mixed(i32, f32),
    (ax.boolean, ax.uint8),
]
_unlike = tensor(4, 5, values=between(-20, 30)), tensor(5, values=between(0.5, 1))
maximum = binary(torch.maximum, scalar=None, also=_extremes, unlike_ranges=call(torch.maximum, *_unlike))
minimum = binary(torch.minimum, scalar=None, also=_extremes, unlike_ranges=call(torch.minimum, *_unlike))
atan2 = binary(torch.atan2, values=(nonzero, nonzero), scalar=None, also=[ax.int32, ax.mixed(i32, f32)])

pow_ = binary(
    torch.pow,
    values=(between(0.5, 2.5, ints=(-3, 4)), between(-1.5, 2, ints=(0, 4))),
    also=[ax.int32, ax.int64, ax.mixed(f32, i32)],
    negative_base=call(torch.pow, tensor(4, 5, values=nonzero), constant(5, values=between(-1, 3, step=1))),
    large_int=call(torch.pow, _ints(4, 5, values=between(301, 999)), 3).tagged("large_int", "scalar"),
    scalar_base=call(torch.pow, 2.0, tensor(*SHAPE)).tagged("scalar"),
    scalar_base_int32=call(torch.pow, 3, _ints(4, 5, values=positive)).tagged("scalar"),
    scalar_base_channels_last=call(torch.pow, 0.5, tensor(*SHAPE, channels_last=True)).tagged("scalar"),
)


@cases(
    op="pow",
    tags=["scalar"],
    exponent=[2, 0, 1, 3, 4.0, -1, -2, 0.5, -0.5],
    vary=[ax.channels_last, ax.float16, ax.int32],
)
def pow_scalar(exponent: float) -> Call:
    return call(torch.pow, tensor(*SHAPE, values=positive if exponent % 1 else nonzero), exponent)


_three = tensor(*SHAPE), tensor(3, 1, 5), tensor(*SHAPE, values=nonzero)
addcmul = single("addcmul", call(torch.addcmul, *_three, value=0.5), [*NHWC, ax.empty(0)])
addcdiv = single("addcdiv", call(torch.addcdiv, *_three, value=-2), [*NHWC, ax.empty(0)])
lerp = forms(
    "lerp",
    tensor_weight=call(torch.lerp, tensor(4, 5), tensor(4, 5), tensor(5, values=between(0, 1))),
    scalar_weight=call(torch.lerp, tensor(4, 5), tensor(4, 5), 0.3).tagged("scalar"),
)
logaddexp = single("logaddexp", call(torch.logaddexp, tensor(4, 5), tensor(5)), [ax.nonfinite])
xlogy = single("xlogy", call(torch.xlogy, tensor(4, 5), tensor(4, 5, values=positive)), [])
