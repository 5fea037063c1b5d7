"""Comparisons, logical and bitwise operators, and selection by a mask."""

import math
from typing import Any

import torch

from etsuite.cases import axes as ax
from etsuite.cases.calls import call
from etsuite.cases.case import Cases
from etsuite.cases.operands import constant, mask, tensor
from etsuite.cases.values import between, large_int, ties
from etsuite.operators._binary import binary
from etsuite.operators._declare import LARGE_INT32, LARGE_INT64, NHWC, ONE_CHANNEL, SHAPE, THIN, forms, single

f32, i32, i64 = torch.float32, torch.int32, torch.int64


def _comparison(function: Any) -> Cases:
    return binary(
        function,
        values=(ties, ties),
        scalar=0.5,
        also=[(ax.int32, ax.int8, ax.uint8, ax.boolean), LARGE_INT64, ax.mixed(i32, f32)],
        int32_float_scalar=call(
            function, tensor(4, 5, dtype=i32, values=ties), 1.0 if function is torch.eq else 0.5
        ).tagged("scalar"),
        large_int_scalar=call(function, tensor(4, 6, dtype=i32, values=large_int), 2**24 + 5).tagged("scalar"),
    )


eq, ne = _comparison(torch.eq), _comparison(torch.ne)
lt, le = _comparison(torch.lt), _comparison(torch.le)
gt, ge = _comparison(torch.gt), _comparison(torch.ge)


def _logical(function: Any) -> Cases:
    numbers = call(function, tensor(4, 6, values=ties), tensor(4, 6, dtype=i32, values=ties))
    return binary(function, dtype=torch.bool, scalar=None, float32_with_int32=numbers)


logical_and, logical_or = _logical(torch.logical_and), _logical(torch.logical_or)
logical_xor = _logical(torch.logical_xor)
logical_not = forms(
    "logical_not",
    vary=[ax.channels_last, ONE_CHANNEL, ax.rank0, ax.any_empty, ax.dynamic_batch],
    bool=call(torch.logical_not, tensor(*SHAPE, dtype=torch.bool)),
    float32=call(torch.logical_not, tensor(4, 6, values=ties)),
    int32=call(torch.logical_not, tensor(4, 6, dtype=i32, values=ties)),
)

_bits = between(-100, 100)
_shift = between(0, 5)


def _bitwise(function: Any) -> Cases:
    return binary(
        function,
        values=(_bits, _bits),
        dtype=i32,
        scalar=-6,
        also=[
            (ax.mixed(torch.uint8, torch.int16), ax.mixed(torch.int8, torch.int8)),
            ax.large_int & ax.mixed(i64, i64),
        ],
        bool=call(function, tensor(4, 6, dtype=torch.bool), tensor(6, dtype=torch.bool)),
    )


def _shifts(function: Any, op: str) -> Cases:
    return binary(
        function,
        values=(_bits, _shift),
        dtype=i32,
        scalar=2,
        also=[(ax.mixed(i64, i64), ax.mixed(torch.int16, torch.int16))],
        python_operator=call(getattr(torch.Tensor, f"__{op}__"), tensor(4, 5, dtype=i32, values=_bits), 3).about(op),
    )


bitwise_and, bitwise_or = _bitwise(torch.bitwise_and), _bitwise(torch.bitwise_or)
bitwise_xor = _bitwise(torch.bitwise_xor)
left_shift, right_shift = _shifts(torch.bitwise_left_shift, "lshift"), _shifts(torch.bitwise_right_shift, "rshift")
bitwise_not = forms(
    "bitwise_not",
    vary=[ax.channels_last, ONE_CHANNEL, ax.rank0, ax.any_empty, ax.large_int],
    **{  # type: ignore[arg-type]
        name: call(torch.bitwise_not, tensor(*SHAPE, dtype=getattr(torch, name), values=_bits))
        for name in ("int32", "int8", "uint8", "int64", "bool")
    },
)

where = single(
    "where",
    call(torch.where, mask(*SHAPE), tensor(*SHAPE), tensor(*SHAPE)),
    [
        *(ax.channels_last, ax.first_channels_last, ax.second_channels_last, ax.float16, ax.other_float, ax.boolean),
        *(LARGE_INT32, LARGE_INT64, ax.mixed(i32, f32), ax.nonfinite, ax.rank0, ax.rank7),
        *THIN,
        *(ax.any_empty, ax.dynamic_batch, ax.first_constant, ax.last_constant),
    ],
)
where_forms = forms(
    "where",
    broadcast=call(torch.where, mask(4, 1), tensor(3, 1, 5), tensor(2, 1, 1, 1)),
    condition_is_largest=call(torch.where, mask(*SHAPE), tensor(5), constant()),
    scalar_other=call(torch.where, mask(4, 5), tensor(4, 5), -1.5).tagged("scalar"),
    both_scalars=call(torch.where, mask(4, 5), 2.0, -1.0).tagged("scalar"),
    unlike_ranges=call(torch.where, mask(4, 5), tensor(4, 5, values=between(-20, 30)), tensor(4, 5)),
    computed_condition=call(lambda x, y: torch.where(x > 0.25, x, y), tensor(4, 6, values=ties), tensor(6)).about("gt"),
)
masked_fill = forms(
    "masked_fill",
    vary=[
        *NHWC,
        ax.rank0,
        ax.first_channels_last,
        ax.float16,
        ax.int32,
        ax.any_empty,
        ax.dynamic_batch,
        ax.last_constant,
    ],
    same_shape=call(torch.masked_fill, tensor(*SHAPE), mask(*SHAPE), -3),
    broadcast=call(torch.masked_fill, tensor(*SHAPE), mask(3, 1, 5), 0.5),
    outside_range=call(torch.masked_fill, tensor(4, 5), mask(5), 25.0),
    very_negative=call(torch.masked_fill, tensor(4, 5), mask(4, 5), -1e9),
    minus_inf=call(torch.masked_fill, tensor(4, 5), mask(4, 5), -math.inf).tagged("nonfinite"),
    tensor_value=call(torch.masked_fill, tensor(4, 5), mask(4, 5), tensor()),
    large_int=call(torch.masked_fill, tensor(4, 5, dtype=i32, values=large_int), mask(4, 5), 2**24 + 1),
)
