"""Operators that make, copy or convert a tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.case import ZERO_OUTPUT
from etsuite.cases.operands import dynamic, tensor
from etsuite.cases.values import between, large_int, ties
from etsuite.operators._aten import aten
from etsuite.operators._declare import ELEMENTWISE, MOVES, NHWC, ONE_CHANNEL, SHAPE, THIN, cases, forms, single

X = tensor(*SHAPE)
N = dynamic("n", 2, 9)
_fractions = between(-8.75, 8.75, step=0.5, ints=(-100, 100))
_CASTS = {
    "float32": ["float16", "bfloat16", "float64", "int32", "int64", "int8", "uint8", "bool", "float32"],
    "float16": ["float32", "int32"],
    "bfloat16": ["float32"],
    "float64": ["float32"],
    "int32": ["float32", "int64", "int8", "bool"],
    "int64": ["float32", "int32"],
    "int16": ["int32"],
    "int8": ["float32", "int32", "uint8"],
    "uint8": ["float32", "int32"],
    "bool": ["float32", "int32"],
}


@cases(
    op=("to", "to_copy"),
    cast={f"{source}_to_{target}": (source, target) for source, targets in _CASTS.items() for target in targets},
    vary=[*NHWC, ax.rank0, ax.any_empty, ax.nonfinite, ax.dynamic_batch],
)
def to(cast: tuple[str, str]) -> Call:
    source, target = cast
    values = {"bool": ties, "uint8": between(0.25, 200.25, step=4, ints=(-100, 100))}.get(target, _fractions)
    values = between(0, 255) if source == "uint8" else values
    converted = call(
        Tensor.to, tensor(*SHAPE, dtype=getattr(torch, source), values=values), getattr(torch, target), copy=True
    )
    return converted.tagged(*{target} - {"float32"})


to_forms = forms(
    "to",
    ("to", "to_copy"),
    large_int=call(Tensor.int, tensor(4, 5, dtype=torch.int64, values=large_int)),
    through_int32=call(lambda x: x.int().float(), tensor(4, 5, values=_fractions)).tagged("int32"),
    through_bool=call(lambda x: x.bool().float(), tensor(4, 6, values=ties)).tagged("bool"),
    into_channels_last=call(Tensor.to, X, memory_format=torch.channels_last).tagged("channels_last"),
    float16_into_channels_last=call(Tensor.to, X, torch.float16, memory_format=torch.channels_last).tagged(
        "channels_last", "float16"
    ),
    out_of_channels_last=call(
        Tensor.to, tensor(*SHAPE, channels_last=True), torch.float64, memory_format=torch.contiguous_format
    ).tagged("float64"),
)
clone = forms(
    "clone",
    cross=[ax.channels_last],
    vary=[*THIN, *MOVES, ax.rank0, ax.any_empty],
    preserve=call(torch.clone, X),
    to_contiguous=call(torch.clone, X, memory_format=torch.contiguous_format),
    to_channels_last=call(torch.clone, X, memory_format=torch.channels_last).tagged("channels_last"),
)
contiguous = forms(
    "contiguous",
    ("contiguous", "clone"),
    vary=NHWC,
    after_transpose=call(lambda x: x.transpose(1, 3).contiguous(), X).about("transpose"),
    from_channels_last=call(Tensor.contiguous, tensor(*SHAPE, channels_last=True)),
)
alias = single("alias", call(aten("alias"), X), [*ELEMENTWISE, ax.int32])
detach = single("detach", call(torch.detach, X), ELEMENTWISE)
dropout = forms(
    "dropout",
    vary=ELEMENTWISE,
    eval=call(F.dropout, X, 0.5, False),
    native=call(torch.native_dropout, X, 0.5, False).about("native_dropout"),
    native_p0=call(torch.native_dropout, X, 0.0, True).about("native_dropout"),
)


def _copy(target: Tensor, source: Tensor) -> Tensor:
    return target.clone().copy_(source)


def _assign(x: Tensor, value: Any) -> Tensor:
    x = x.clone()
    x[:, 1:, ::2] = value
    return x


copy = forms(
    "copy",
    vary=[
        *NHWC,
        ax.rank0,
        ax.first_channels_last,
        ax.second_channels_last,
        ax.mixed(torch.float32, torch.int32),
        ax.any_float,
        ax.any_empty,
    ],
    same_shape=call(_copy, X, tensor(*SHAPE)),
    broadcast=call(_copy, X, tensor(3, 1, 5)),
    into_slice=call(_assign, X, tensor(2, 2, 2, 5)).about("slice_scatter"),
    scalar_into_slice=call(_assign, X, 1.5).tagged("scalar").about("fill", "slice_scatter"),
)
fill = forms(
    "fill",
    vary=[*ELEMENTWISE, ax.int32, ax.any_float],
    scalar=call(torch.fill, X, 2.5).tagged("scalar"),
    tensor=call(lambda x, value: x.clone().fill_(value), X, tensor()),
)
full_like = forms(
    "full_like",
    vary=[ax.channels_last, ONE_CHANNEL, ax.int32, ax.any_float, ax.boolean, ax.rank0, ax.any_empty, ax.dynamic_batch],
    value=call(torch.full_like, X, 2.5),
    other_dtype=call(torch.full_like, X, 7, dtype=torch.int32).tagged("int32"),
    large_int=call(torch.full_like, tensor(4, 5, dtype=torch.int64), 2**24 + 1).tagged("large_int"),
    ones_like=call(torch.ones_like, X).about("ones_like"),
    zeros_like=call(torch.zeros_like, X).tagged(ZERO_OUTPUT).about("zeros_like"),
)

# A factory alone is folded into a constant, so each meets an input.
full = forms(
    "full",
    ("full", "add"),
    float=call(lambda x: x + torch.full((4, 5), 1.5), tensor(4, 5)),
    int_value=call(lambda x: x + torch.full((5,), 3), tensor(4, 5)).tagged("mixed_dtype"),
    rank0=call(lambda x: x + torch.full((), -2.5), tensor(4, 5)).tagged("rank0"),
    large_int=call(lambda x: x + torch.full((5,), 2**24 + 1, dtype=x.dtype), tensor(4, 5, dtype=torch.int32)).tagged(
        "large_int"
    ),
    dynamic=call(lambda x: x + torch.full((x.shape[0], 1), 1.5), tensor(N, 5)),
    ones=call(lambda x: x + torch.ones(4, 1), tensor(4, 5)).about("ones"),
    zeros=call(lambda x: x + torch.zeros(3, 1, 1), tensor(4, 5)).about("zeros"),
    eye=call(lambda x: x + torch.eye(4, 5), tensor(4, 5)).about("eye"),
    linspace=call(lambda x: x + torch.linspace(-1, 2, 5), tensor(4, 5)).about("linspace"),
    literal=call(lambda x: x + torch.tensor([1.0, -2.0, 0.5]), tensor(4, 3))
    .tagged("constant")
    .about("lift_fresh_copy"),
)
scalar_tensor = single(
    "scalar_tensor",
    call(lambda x: x * torch.scalar_tensor(3, dtype=x.dtype), tensor(4, 5)),
    [ax.int32, ax.float16],
    ("scalar_tensor", "mul"),
)
empty = forms(
    "empty",
    filled=call(lambda x: torch.empty(4, 5).copy_(x), tensor(4, 5)).about("copy"),
    strided=call(lambda x: torch.empty_strided((4, 5), (5, 1)).copy_(x), tensor(4, 5)).about("empty_strided", "copy"),
)


@cases(op=("arange", "add"), bounds=[(5,), (2, 7), (1, 10, 2), (4, -1, -1), (0.5, 1.7, 0.25)], vary=[ax.int32])
def arange(bounds: tuple[float, ...]) -> Call:
    return call(
        lambda x, bounds: x + torch.arange(*bounds, dtype=None if bounds[0] % 1 else x.dtype), tensor(4, 5), bounds
    )


arange_forms = forms(
    "arange",
    dynamic=call(lambda x: x + torch.arange(x.shape[1]), tensor(3, N)).about("add"),
    large_int=call(lambda x: x + torch.arange(2**24 + 1, 2**24 + 6), tensor(4, 5, dtype=torch.int64))
    .tagged("large_int")
    .about("add"),
    returned=call(lambda x: (x + 1, torch.arange(2, 9, 3)), tensor(4, 5)).about("add"),
)
