"""Reductions, scans and sorting."""

from typing import Any

import torch
import torch.nn.functional as F

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.case import ZERO_OUTPUT, Cases
from etsuite.cases.declare import Vary
from etsuite.cases.operands import constant, dynamic, tensor
from etsuite.cases.values import Domain, between, exactly, signed, ties
from etsuite.operators._declare import (
    LARGE_INT32,
    LARGE_INT64,
    NHWC,
    ONE_CHANNEL,
    ONE_PIXEL,
    SHAPE,
    cases,
    empty,
    forms,
    single,
)

MANY_DIMS = [1, -1, (-1, -2), (0, 2), None]
_SIZES: Vary = [
    *ax.any_float,
    *empty(0, 2, 3),
    ONE_PIXEL,
    (ax.rank7, ax.shaped(2, 67, 3), ax.size1(2)),
    (ax.dynamic_batch, ax.dynamic_dim(1)),
]
_ORDERED: Vary = [ax.ties, ax.nonfinite, ax.negative, LARGE_INT32, (ax.int8, ax.uint8, ax.int64)]


def reduction(function: Any, dims: list[Any], *, values: Domain = signed, also: Vary = ()) -> Cases:
    """Every dim with and without keepdim, and channels_last with both."""

    @cases(name=function.__name__, vary=[*_SIZES, *also], cross=[ax.channels_last], dim=dims, keepdim=[False, True])
    def declared(dim: Any, keepdim: bool) -> Call:
        return call(function, tensor(*SHAPE, values=values), dim, keepdim=keepdim)

    return declared


_near_one = between(-1.5, 1.5, gap=0.75, ints=(-3, 3))

sum_ = reduction(
    torch.sum,
    MANY_DIMS,
    also=[ax.int32, ax.int8, ax.boolean, LARGE_INT32, LARGE_INT64, ax.nonfinite, ax.offset, ONE_CHANNEL],
)
mean = reduction(
    torch.mean, [*MANY_DIMS, (2, 3)], also=[ONE_CHANNEL, ax.nonfinite, ax.offset, ax.shaped(2, 3, 5), ax.shaped(4, 5)]
)
amax = reduction(torch.amax, [1, -1, 0, (2, 3), ()], also=[*_ORDERED, ONE_CHANNEL])
amin = reduction(torch.amin, [1, (0, -1), ()], also=[*_ORDERED, ONE_CHANNEL])
max_ = reduction(torch.max, [1, 0, -1], also=[*_ORDERED, ax.boolean, ONE_CHANNEL])
min_ = reduction(torch.min, [1, -2], also=[*_ORDERED, ONE_CHANNEL])
argmax = reduction(torch.argmax, [1, -1, None], also=_ORDERED)
argmin = reduction(torch.argmin, [1, -2, None], also=_ORDERED)
prod = reduction(torch.prod, [1, -1], values=_near_one, also=[ax.int32, ax.int8, ax.with_zeros, ONE_CHANNEL])
var = reduction(torch.var, [1, -1, (0, 2), None], also=[ax.offset, ax.nonfinite])


@cases(
    op="any",
    dim=[1, -1, (2, 3), (), None],
    keepdim=[False, True],
    vary=[*NHWC, *empty(0, 2, 3), ax.dynamic_batch],
)
def any_(dim: Any, keepdim: bool) -> Call:
    # Few are True, or every answer would be.
    return call(
        lambda x, *args: torch.any(x > 2.75, *args), tensor(*SHAPE, values=between(0, 3, step=0.5)), dim, keepdim
    ).about("gt")


_flags = [[0, 0, 0], [0, 1, 0], [1, 1, 1], [0, 0, 2]]
any_dtypes = forms(
    "any",
    bool=call(torch.any, tensor(4, 3, dtype=torch.bool, values=exactly(_flags)), 1),
    float32=call(torch.any, tensor(4, 3, values=exactly(_flags)), 1),
    uint8=call(torch.any, tensor(4, 3, dtype=torch.uint8, values=exactly(_flags)), -1),
    whole=call(torch.any, tensor(4, 3, dtype=torch.bool, values=exactly(_flags))),
    bool_channels_last=call(torch.any, tensor(*SHAPE, dtype=torch.bool, channels_last=True), 0, True),
    empty_reduced=call(torch.any, tensor(3, 0, dtype=torch.bool), 1).tagged(ZERO_OUTPUT),
)
all_ = forms(
    "all",
    ("all", "any"),
    dim=call(torch.all, tensor(4, 3, dtype=torch.bool, values=exactly(_flags)), 1),
    keepdim=call(torch.all, tensor(*SHAPE, dtype=torch.bool), 0, True),
    whole=call(torch.all, tensor(4, 3, dtype=torch.bool, values=exactly(True))),
)


def _whole(function: Any, values: Domain = signed, also: Vary = ()) -> Cases:
    plain = call(function, tensor(2, 3, 2, 2, values=values))
    return single(
        f"{function.__name__}_all", plain, [ax.channels_last, ONE_CHANNEL, ax.any_float, *also], function.__name__
    )


sum_all = _whole(
    torch.sum, also=[ax.rank0, ax.shaped(4099), ax.shaped(4099) & ax.float16, ax.shaped(4099) & ax.bfloat16]
)
mean_all = _whole(torch.mean, also=[ax.rank0, ax.shaped(4099) & ax.float16, ax.dynamic_batch])
max_all = _whole(torch.max, also=[ax.rank0, ax.nonfinite, ax.negative, LARGE_INT64])
min_all = _whole(torch.min, also=[ax.rank0, ax.nonfinite, ax.int32])
prod_all = _whole(torch.prod, between(0.8, 1.25, ints=(1, 2)), also=[ax.rank0, ax.int32, ax.empty(1)])

sum_forms = forms(
    "sum",
    size1_reduced=call(torch.sum, tensor(3, 1, 2), 1),
    empty_reduced=call(torch.sum, tensor(3, 0, 2), 1).tagged(ZERO_OUTPUT),
    empty_dim_list=call(torch.sum, tensor(4, 5), []),
    one_element_list=call(torch.sum, tensor(4, 5), [0]),
    rank0_dim=call(torch.sum, tensor(), -1),
    to_float64=call(torch.sum, tensor(4, 5), 1, dtype=torch.float64).tagged("float64"),
    float16_to_float32=call(torch.sum, tensor(4, 5, dtype=torch.float16), 1, dtype=torch.float32),
    int32_to_int32=call(torch.sum, tensor(4, 5, dtype=torch.int32), 1, dtype=torch.int32),
    to_int32=call(torch.sum, tensor(4, 5, values=between(-3.75, 5.75, step=0.5)), 1, dtype=torch.int32).tagged("int32"),
    long_float16_columns=call(torch.sum, tensor(2500, 3, dtype=torch.float16), 0),
)
mean_forms = forms(
    "mean",
    plane_float16=call(torch.mean, tensor(*SHAPE, dtype=torch.float16), (2, 3), True),
    empty_reduced=call(torch.mean, tensor(3, 0, 2), 1).tagged("nonfinite"),
    rank0_dim=call(torch.mean, tensor(), 0),
    rank3_last_two=call(torch.mean, tensor(3, 4, 5), (-1, -2), True),
    rank5_last_two=call(torch.mean, tensor(2, 3, 2, 4, 5), (-1, -2), True),
    rank5_dims_2_3=call(torch.mean, tensor(2, 3, 2, 4, 5), (2, 3), True),
    to_float16=call(torch.mean, tensor(*SHAPE), (2, 3), True, dtype=torch.float16).tagged("float16"),
    int32_to_float32=call(torch.mean, tensor(4, 5, dtype=torch.int32), 1, dtype=torch.float32),
    large_plane=call(torch.mean, tensor(1, 3, 17, 19), (2, 3), True),
    dynamic_plane=call(torch.mean, tensor(2, 3, dynamic("h", 2, 9), 5), (2, 3), True),
)
prod_forms = forms(
    "prod",
    empty_reduced=call(torch.prod, tensor(3, 0), 1),
    to_float64=call(torch.prod, tensor(4, 3, values=_near_one), 1, dtype=torch.float64).tagged("float64"),
)
amax_forms = forms("amax", rank0=call(torch.amax, tensor()), rank1=call(torch.amax, tensor(37), 0, True))
max_forms = forms(
    "max",
    rank0=call(torch.max, tensor(), 0),
    values_only=call(lambda x: x.max(1).values, tensor(*SHAPE)),
    indices_only=call(lambda x: x.max(-1, keepdim=True).indices, tensor(*SHAPE)),
)
min_forms = forms("min", values_only=call(lambda x: x.min(-1).values, tensor(*SHAPE)))
argmax_forms = forms(
    "argmax",
    rank1=call(torch.argmax, tensor(37), 0),
    to_int32=call(lambda x: x.argmax(1).int(), tensor(*SHAPE)),
    size1_reduced=call(torch.argmax, tensor(3, 1, 4), 1).tagged(ZERO_OUTPUT),
)


def _spread(function: Any) -> Cases:
    @cases(
        name=f"{function.__name__}_corrected",
        op=function.__name__,
        correction=[0, 2.5],
        keepdim=[False, True],
        pairs=False,
        vary=[ax.offset, *NHWC, *empty(0, 2), ax.float64],
    )
    def declared(correction: float, keepdim: bool) -> Call:
        return call(function, tensor(*SHAPE), (1, 3), correction=correction, keepdim=keepdim)

    return declared


var_corrected, std, var_mean = _spread(torch.var), _spread(torch.std), _spread(torch.var_mean)
var_forms = forms(
    "var",
    biased=call(torch.var, tensor(4, 5), 1, False),
    unbiased_keepdim=call(torch.var, tensor(4, 5), [-1], True, True),
    whole=call(torch.var, tensor(4, 5)),
    no_degrees_of_freedom=call(torch.var, tensor(4, 1), 1).tagged("nonfinite"),
)


@cases(
    op="linalg_vector_norm",
    ord=[2, 1, float("inf")],
    dim=[1, (2, 3), None],
    keepdim=[False, True],
    pairs=False,
    vary=[*NHWC, *empty(0, 2, 3), ax.float16, ax.float64],
)
def vector_norm(ord: float, dim: Any, keepdim: bool) -> Call:
    return call(torch.linalg.vector_norm, tensor(*SHAPE), ord, dim, keepdim)


normalize = single("normalize", call(F.normalize, tensor(*SHAPE), dim=1), NHWC, "linalg_vector_norm")
logsumexp = single("logsumexp", call(torch.logsumexp, tensor(*SHAPE), 1), [*NHWC, ax.offset, ax.minus_inf, ax.empty(0)])
cosine_similarity = single("cosine_similarity", call(F.cosine_similarity, tensor(6, 7), tensor(6, 7)), [])


@cases(
    dim=[1, 0, -1],
    cross=[ax.channels_last],
    vary=[*_SIZES, ax.empty(1), ax.int32, ax.boolean, LARGE_INT32, LARGE_INT64, ax.nonfinite, ONE_CHANNEL],
)
def cumsum(dim: int) -> Call:
    return call(torch.cumsum, tensor(*SHAPE), dim)


cumsum_forms = forms(
    "cumsum",
    rank0=call(torch.cumsum, tensor(), 0),
    rank1=call(torch.cumsum, tensor(37), -1),
    long_float16=call(torch.cumsum, tensor(2, 700, dtype=torch.float16), 1),
    int32_to_float32=call(torch.cumsum, tensor(4, 5, dtype=torch.int32), 1, dtype=torch.float32),
    int32_to_int32=call(torch.cumsum, tensor(4, 5, dtype=torch.int32), 1, dtype=torch.int32),
)


@cases(dim=[1, -1], vary=[*NHWC, ax.nonfinite, ax.int32, *ax.any_empty, ax.any_float])
def cummin(dim: int) -> Call:
    return call(torch.cummin, tensor(*SHAPE), dim)


@cases(
    k=[2, 3, 0],
    dim=[-1, 1],
    largest=[True, False],
    cross=[ax.channels_last],
    vary=[*_ORDERED, ax.float16, ax.other_float, ONE_CHANNEL, *empty(0, 1, 2), ax.shaped(2, 300), ax.dynamic_batch],
)
def topk(k: int, dim: int, largest: bool) -> Call | None:
    picked = call(torch.topk, tensor(*SHAPE), k, dim, largest)
    return picked if k else picked.tagged("empty") if dim == -1 and largest else None


@cases(dim=[-1, 1], descending=[False, True], vary=[ax.ties, ax.channels_last, ONE_CHANNEL])
def sort(dim: int, descending: bool) -> Call:
    return call(torch.sort, tensor(*SHAPE), dim, descending)


_edges = exactly([-1.0, 0.0, 0.5, 1.0])


@cases(
    right=[False, True],
    out_int32=[False, True],
    vary=[ax.channels_last, ONE_CHANNEL, ax.rank0, ax.nonfinite, ax.any_float, ax.any_empty],
)
def bucketize(right: bool, out_int32: bool) -> Call:
    return call(
        torch.bucketize, tensor(*SHAPE, values=ties), constant(4, values=_edges), right=right, out_int32=out_int32
    )


def _route(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, ...]:
    return tuple(scores.topk(k))


@cases(op="topk", k=[2, 1])
def expert_routing(k: int) -> Call:
    """A few of the best experts for each token, as a mixture of experts chooses them."""
    return call(_route, tensor(5, 6), k)
