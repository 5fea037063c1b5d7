"""Matrix products and distances."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import constant, dynamic, layer, tensor, weight
from etsuite.cases.values import between, exactly
from etsuite.operators._declare import NHWC, ONE_CHANNEL, cases, empty, forms, single

_FLOATS = [ax.float16, ax.bfloat16, ax.float64]
_products = between(2049, 4095, tags=("large_int",))  # a sum of their products passes 2^24


@cases(
    op=("linear", "addmm"),
    shape=[(3, 8), (8,), (1, 8), (2, 3, 8), (2, 3, 4, 8), (2, 1, 2, 3, 8), (2, 0, 8)],
    bias=[True, False],
    pairs=False,
    vary=[
        *(*_FLOATS, ax.empty(0), ax.dynamic_batch, ax.nonfinite, ax.offset, ax.shaped(2, 3, 4, 8) & ax.channels_last),
        *(ax.shaped(2, dynamic("n", 1, 7), 8), ax.shaped(2, 1, 2, 1, 2, 2, 8)),
    ],
)
def linear(shape: tuple[int, ...], bias: bool) -> Call:
    product = call(layer(nn.Linear, 8, 5, bias), tensor(*shape))
    return product.tagged("unbatched") if len(shape) == 1 else product


@cases(op=("linear", "addmm"), features=[(64, 32), (1, 5), (8, 1), (37, 19), (1024, 3), (32, 32)])
def linear_sizes(features: tuple[int, int]) -> Call:
    return call(layer(nn.Linear, *features), tensor(4, features[0]))


_x = tensor(3, 4)
linear_forms = forms(
    "linear",
    ("linear", "addmm"),
    weight_as_input=call(F.linear, _x, tensor(5, 4)),
    weight_as_input_with_bias=call(F.linear, tensor(2, 3, 4), tensor(5, 4), weight(5)),
    bias_as_input=call(F.linear, _x, weight(5, 4), tensor(5)),
    all_inputs=call(F.linear, _x, tensor(5, 4), tensor(5)),
    constant_input=call(F.linear, constant(3, 4), tensor(5, 4)),
    buffer_weight=call(F.linear, _x, constant(5, 4), constant(5)),
    transposed_weight=call(lambda x, w: F.linear(x, w.t()), _x, weight(4, 5)).about("t"),
    computed_weight=call(lambda x, w, m: F.linear(x, w * m), _x, weight(5, 4), constant(5, 1)).about("mul"),
    sliced_weight=call(lambda x, w: F.linear(x, w[2:]), _x, weight(7, 4)).about("slice"),
    vector_weight=call(F.linear, tensor(6, 4), weight(4)),
    rank0_bias=call(F.linear, _x, weight(5, 4), weight()),
    one_element_bias=call(F.linear, _x, weight(5, 4), weight(1)),
    row_bias=call(F.linear, _x, weight(5, 4), weight(1, 5)),
    column_bias=call(F.linear, _x, weight(5, 4), weight(3, 1)),
    full_bias=call(F.linear, _x, weight(5, 4), weight(3, 5)),
    no_input_features=call(F.linear, tensor(3, 0), weight(5, 0), weight(5)),
    no_output_features=call(F.linear, _x, weight(0, 4)),
    large_bias=call(F.linear, _x, weight(5, 4, values=between(-0.01, 0.01)), weight(5, values=between(20, 90))),
    int32=call(F.linear, tensor(3, 4, dtype=torch.int32), weight(5, 4, dtype=torch.int32)),
)


@cases(
    bias=[(5,), (1, 5), (3, 5), (3, 1), (1,), ()],
    alpha=[1, 2.0],
    beta=[1, 0.5, 0],
    vary=[*_FLOATS, ax.weights_as_inputs, ax.int32, ax.empty(0), ax.dynamic_batch],
)
def addmm(bias: tuple[int, ...], alpha: float, beta: float) -> Call:
    return call(torch.addmm, weight(*bias), tensor(3, 4), weight(4, 5), alpha=alpha, beta=beta)


addmm_forms = forms(
    "addmm",
    beta0_ignores_nan=call(torch.addmm, tensor(5, values=exactly(float("nan"))), _x, weight(4, 5), beta=0).tagged(
        "nonfinite"
    ),
    empty_inner_dim=call(torch.addmm, tensor(3, 5), tensor(3, 0), tensor(0, 5), beta=0.5),
    transposed_weight_alpha=call(lambda b, x, w: torch.addmm(b, x, w.t(), alpha=-1.5), weight(5), _x, weight(5, 4)),
    inputs_alpha_beta=call(torch.addmm, tensor(3, 1), _x, tensor(4, 5), alpha=-1.5, beta=0.5),
    constant_first=call(torch.addmm, weight(5), weight(3, 4), tensor(4, 5)),
    square=call(torch.addmm, weight(4), tensor(4, 4), weight(4, 4)),
)
mm = forms(
    "mm",
    vary=[*_FLOATS, ax.int32, ax.int64, ax.empty(0), ax.dynamic_batch, ax.first_constant, ax.nonfinite],
    inputs=call(torch.mm, _x, tensor(4, 5)),
    weight=call(torch.mm, _x, weight(4, 5)),
    square_weight=call(torch.mm, tensor(4, 4), weight(4, 4)),
    outer=call(torch.mm, tensor(5, 1), tensor(1, 4)),
    odd_sizes=call(torch.mm, tensor(17, 37), tensor(37, 19)),
    long_float16=call(torch.mm, tensor(2, 2100, dtype=torch.float16), tensor(2100, 3, dtype=torch.float16)),
    large_int=call(
        torch.mm, tensor(3, 4, dtype=torch.int32, values=_products), tensor(4, 5, dtype=torch.int32, values=_products)
    ),
    empty_inner_dim=call(lambda x, y: torch.mm(x, y) + 1, tensor(3, 0), tensor(0, 5)).about("add"),
    gram=call(lambda x: torch.mm(x, x.t()), _x).about("t").tagged("shared"),
)
bmm = forms(
    "bmm",
    vary=[*_FLOATS, ax.int32, *empty(0, 1), ax.batch1, ax.dynamic_batch, ax.first_constant, ax.last_constant],
    inputs=call(torch.bmm, tensor(2, 3, 4), tensor(2, 4, 5)),
    odd_sizes=call(torch.bmm, tensor(3, 9, 37), tensor(3, 37, 11)),
    dots=call(torch.bmm, tensor(6, 1, 4), tensor(6, 4, 1)),
    transposed=call(lambda x, y: torch.bmm(x, y.transpose(1, 2)), tensor(2, 3, 4), tensor(2, 5, 4)).about("transpose"),
    empty_inner_dim=call(lambda x, y: torch.bmm(x, y) + 1, tensor(2, 3, 0), tensor(2, 0, 5)).about("add"),
)


@cases(
    op=("matmul", "bmm", "mm"),
    shapes={
        "rank4": ((2, 3, 4, 5), (2, 3, 5, 2)),
        "broadcast": ((2, 1, 3, 4), (3, 4, 5)),
        "batch_matrix": ((2, 3, 4), (4, 5)),
        "matrix_batch": ((3, 4), (2, 4, 5)),
        "batch_of_one": ((2, 3, 4), (1, 4, 5)),
        "matrix_vector": ((6, 4), (4,)),
        "vector_batch": ((4,), (2, 4, 5)),
        "rank5": ((2, 1, 2, 3, 4), (1, 2, 2, 4, 3)),
    },
    cross=[ax.last_constant],
    vary=[ax.channels_last, ONE_CHANNEL, *empty(0, 1, 2), ax.float16, ax.dynamic_batch],
)
def matmul(shapes: Any) -> Call:
    return call(torch.matmul, tensor(*shapes[0]), tensor(*shapes[1]))


_same_sign = between(0.25, 2)  # a lone sum that cancels has no signal
dot = single("dot", call(torch.dot, tensor(37, values=_same_sign), tensor(37, values=_same_sign)), [ax.shaped(4096)])
outer = single("outer", call(torch.outer, tensor(4), tensor(5)), [])
addmv = single("addmv", call(torch.addmv, weight(6), tensor(6, 4), weight(4), beta=0.5, alpha=2), [])
baddbmm = single("baddbmm", call(torch.baddbmm, tensor(3, 1), tensor(2, 3, 4), tensor(2, 4, 5), beta=0.5, alpha=2), [])
einsum = forms(
    "einsum",
    vary=NHWC,
    attention=call(torch.einsum, "bhid,bhjd->bhij", tensor(2, 3, 4, 5), tensor(2, 3, 6, 5)),
    weight=call(torch.einsum, "bchw,oc->bohw", tensor(2, 3, 4, 5), weight(6, 3)),
)


@cases(op=("cdist", "cdist_forward"), p=[2.0, 1.0, 0.0, 3.0, float("inf")], vary=[ax.float64, *empty(0, 1)])
def cdist(p: float) -> Call:
    return call(torch.cdist, tensor(2, 4, 5), tensor(1, 3, 5), p)


cdist_forms = forms(
    "cdist",
    ("cdist", "cdist_forward"),
    channels_last=call(
        torch.cdist, tensor(2, 3, 4, 5, channels_last=True), tensor(2, 3, 2, 5, channels_last=True), 1.0
    ),
)


@cases(op=("pdist", "pdist_forward"), p=[2.0, 1.0, 0.5, float("inf")], vary=[ax.float64, ax.empty(0)])
def pdist(p: float) -> Call:
    return call(F.pdist, tensor(5, 4), p)


pdist_forms = forms("pdist", ("pdist", "pdist_forward"), one_row=call(F.pdist, tensor(1, 4)).tagged("empty"))
