"""Activations, clamps and softmax."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.case import Cases
from etsuite.cases.declare import Vary
from etsuite.cases.operands import constant, layer, tensor, weight
from etsuite.cases.values import between, exactly, large_int, wide
from etsuite.operators._aten import aten
from etsuite.operators._declare import (
    ELEMENTWISE,
    LARGE_INT32,
    NHWC,
    ONE_CHANNEL,
    ONE_PIXEL,
    SHAPE,
    cases,
    empty,
    forms,
    single,
    unary,
)

saturated = ax.drawn("saturated", between(-120, 120, gap=10))  # exp overflows float32 from 89 on

relu = unary(torch.relu, common=True, also=[LARGE_INT32, ax.shaped(2, 3, 2, 2, 3)])
relu6 = unary(F.relu6, op=("relu6", "hardtanh"), values=wide)
sigmoid = unary(torch.sigmoid, common=True, also=[saturated, ax.boolean])
tanh = unary(torch.tanh, common=True, also=[saturated])
silu = unary(F.silu, ints=False, also=[saturated])
gelu = unary(F.gelu, common=True, ints=False, also=[saturated], approximate=["none", "tanh"])
elu = unary(F.elu, common=True, ints=False, also=[saturated], alpha=[1.0, 0.5, -1.5])
leaky_relu = unary(F.leaky_relu, common=True, ints=False, negative_slope=[0.01, 0.3, 2.5, -0.5, 0])
hardswish = unary(F.hardswish, common=True, values=wide, ints=False)
hardsigmoid = unary(F.hardsigmoid, values=wide, ints=False)
hardtanh = unary(F.hardtanh, min_val=[-1.0, 0.5, -math.inf], max_val=[1.0, 2.25])
softplus = unary(F.softplus, values=wide, ints=False, also=[saturated], beta=[1.0, 2.0], threshold=[20.0, 1.0])

_rare: Vary = [*ELEMENTWISE, ax.float16, ax.nonfinite]
_steps = between(-2.875, 2.875, step=0.25)  # clear of the thresholds below
selu = single("selu", call(F.selu, tensor(*SHAPE)), _rare, ("selu", "elu"))
celu = single("celu", call(F.celu, tensor(*SHAPE), 0.5), _rare)
mish = single("mish", call(F.mish, tensor(*SHAPE)), [*_rare, saturated])
softsign = single("softsign", call(F.softsign, tensor(*SHAPE)), _rare, ("softsign", "div"))
log_sigmoid = single("log_sigmoid", call(F.logsigmoid, tensor(*SHAPE)), [*_rare, saturated])
hardshrink = single("hardshrink", call(F.hardshrink, tensor(*SHAPE, values=_steps), 0.75), _rare)
softshrink = single("softshrink", call(F.softshrink, tensor(*SHAPE), 0.75), _rare)
threshold = single("threshold", call(F.threshold, tensor(*SHAPE, values=_steps), 0.5, -1.0), [*_rare, LARGE_INT32])
elu_scaled = single("elu_scaled", call(aten("elu"), tensor(*SHAPE), 0.8, 1.5, 0.5), ELEMENTWISE, "elu")
gelu_tanh = single("gelu_tanh", call(F.gelu, tensor(*SHAPE), approximate="tanh"), [*_rare, saturated], "gelu")

in_place = forms(
    "in_place",
    "add",
    vary=ELEMENTWISE,
    relu=call(lambda x: (x + 0.5).relu_(), tensor(*SHAPE)).about("relu"),
    hardtanh=call(lambda x: F.hardtanh_(x + 0.5, -0.5, 2.0), tensor(*SHAPE)).about("hardtanh"),
    silu=call(lambda x: F.silu(x + 0.5, inplace=True), tensor(*SHAPE)).about("silu"),
    hardswish=call(lambda x: F.hardswish(x + 0.5, inplace=True), tensor(*SHAPE)).about("hardswish"),
    leaky_relu=call(lambda x: F.leaky_relu_(x + 0.5, 0.3), tensor(*SHAPE)).about("leaky_relu"),
    mul=call(lambda x, y: (x + y).mul_(y), tensor(*SHAPE), tensor(*SHAPE)).about("mul"),
)


@cases(
    shape=[SHAPE, (4, 3), (2, 3, 5), (2, 3, 3), (2, 3, 3, 3), (2, 3, 2, 2, 3)],
    slopes=[3, 1],
    vary=[ax.channels_last, ONE_PIXEL, ax.float16, *empty(0, 2, 3), ax.dynamic_batch, ax.nonfinite],
)
def prelu(shape: tuple[int, ...], slopes: int) -> Call | None:
    return None if slopes == 1 and len(shape) > 2 and shape != SHAPE else call(layer(nn.PReLU, slopes), tensor(*shape))


prelu_operands = forms(
    "prelu",
    weight_as_input=call(F.prelu, tensor(*SHAPE), tensor(3)),
    rank1=call(F.prelu, tensor(7), weight(1)),
    rank0_weight=call(F.prelu, tensor(*SHAPE), weight()),
)


@cases(dim=[-1, 0, 1], cross=[ax.channels_last], vary=[ONE_CHANNEL, ax.any_float, *ax.any_empty, ax.dynamic_batch])
def glu(dim: int) -> Call:
    return call(F.glu, tensor(2, 4, 2, 6), dim) if dim != -1 else call(F.glu, tensor(2, 3, 4, 6))


@cases(
    op="clamp",
    min=[-0.5, None, 2.5],  # 2.5 is above the maximum, which then wins
    max=[1.5, None],
    cross=[ax.int32],
    vary=[*NHWC, ax.any_float, ax.nonfinite, ax.rank0, ax.any_empty, ax.dynamic_batch],
)
def clamp(min: float | None, max: float | None) -> Call | None:
    return None if min is None and max is None else call(torch.clamp, tensor(*SHAPE), min, max)


_low, _high = between(-2, 0.5, ints=(-5, 1)), between(0, 2, ints=(0, 6))
_int32: dict[str, Any] = {"dtype": torch.int32}
clamp_forms = forms(
    "clamp_tensor",
    "clamp",
    vary=[
        *ELEMENTWISE,
        ax.first_channels_last,
        ax.float16,
        ax.int32,
        ax.nonfinite,
        ax.first_constant,
        ax.last_constant,
    ],
    both=call(torch.clamp, tensor(*SHAPE), tensor(*SHAPE, values=_low), tensor(*SHAPE, values=_high)),
    broadcast=call(torch.clamp, tensor(3, 1, 5), tensor(4, 1, values=_low), tensor(2, 1, 1, 1, values=_high)),
    min_only=call(torch.clamp, tensor(*SHAPE), min=tensor(5, values=_low)),
    max_only=call(torch.clamp, tensor(*SHAPE), max=constant(3, 1, 1, values=_high)),
    rank0_bounds=call(torch.clamp, tensor(*SHAPE), constant(values=_low), constant(values=_high)),
    int_with_float_bounds=call(torch.clamp, tensor(4, 5, **_int32), tensor(5, values=_low), tensor(5, values=_high)),
    nan_bound=call(torch.clamp, tensor(4, 3), min=tensor(3, values=exactly([0, math.nan, 1]))).tagged("nonfinite"),
)
clamp_ints = forms(
    "clamp",
    int_bounds=call(torch.clamp, tensor(4, 5, **_int32), -2, 5),
    large_int=call(torch.clamp, tensor(4, 5, values=large_int, **_int32), 2**24 + 3, 2**24 + 9),
    int8_min_only=call(torch.clamp, tensor(4, 5, dtype=torch.int8), min=-3),
    infinite_bounds=call(torch.clamp, tensor(4, 5), -math.inf, math.inf),
    equal_bounds=call(torch.clamp, tensor(4, 5), 0.75, 0.75),
    clamp_min=call(torch.clamp_min, tensor(4, 5), 0.25).about("clamp_min"),
    clamp_max=call(torch.clamp_max, tensor(4, 5), -0.25).about("clamp_max"),
)


def _softmax(function: Any) -> Cases:
    vary: list[Any] = [ax.float16, ax.other_float, ax.nonfinite, ax.minus_inf, ax.offset, ax.long, ax.rank7]
    vary += [ax.shaped(7), ax.shaped(2, 1031), ax.dynamic_batch, ax.dynamic_dim(3), ONE_CHANNEL]

    @cases(name=function.__name__, dim=[-1, 0, 1, -2], vary=vary, cross=[ax.channels_last])
    def dims(dim: int) -> Call:
        return call(function, tensor(*SHAPE), dim)

    return dims


def _softmax_sizes(function: Any) -> Cases:
    shapes = [(2, 3, 37), (0, 3, 4), (2, 0, 4), (2, 3, 0)]
    calls = {
        f"{'x'.join(map(str, shape))}-dim={dim}": call(function, tensor(*shape), dim)
        for shape in shapes
        for dim in range(3)
    }
    return cases(name=function.__name__, form=calls)(lambda form: form)


softmax, softmax_sizes = _softmax(torch.softmax), _softmax_sizes(torch.softmax)
log_softmax, log_softmax_sizes = _softmax(torch.log_softmax), _softmax_sizes(torch.log_softmax)
softmax_forms = forms(
    "softmax",
    rank0=call(torch.softmax, tensor(), 0),
    size1=call(torch.softmax, tensor(2, 3, 1), -1),
    rank2_dim0=call(torch.softmax, tensor(6, 7), 0),
    float16_to_float32=call(torch.softmax, tensor(4, 7, dtype=torch.float16), -1, dtype=torch.float32),
    softmin=call(F.softmin, tensor(4, 7), 1),
    saturated=call(torch.softmax, tensor(6, 7, values=between(-120, 120)), -1),
)
log_softmax_saturated = forms(
    "log_softmax", saturated=call(torch.log_softmax, tensor(6, 7, values=between(-120, 120)), -1)
)
