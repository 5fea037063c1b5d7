"""Pooling: maximum, average and adaptive."""

from typing import Any

import torch.nn.functional as F

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import tensor
from etsuite.operators._declare import NHWC, ONE_CHANNEL, THIN, cases, empty, forms

X = tensor(2, 3, 7, 8)
MAX2D = ("max_pool2d", "max_pool2d_with_indices")
_COMMON = [ax.unbatched, ax.float16, ax.other_float, ax.empty(0), ax.dynamic_batch, ONE_CHANNEL]


@cases(
    op=MAX2D,
    kernel=[2, (3, 2)],
    stride=[None, 1, (2, 3)],
    padding=[0, 1],
    dilation=[1, 2],
    ceil_mode=[False, True],
    cross=[ax.channels_last, ax.negative],
    vary=[*_COMMON, ax.nonfinite, ax.minus_inf, ax.int32, ax.int8, ax.shaped(1, 19, 4, 4)],
)
def max_pool2d(kernel: Any, **options: Any) -> Call:
    return call(F.max_pool2d, X, kernel, **options)


max_pool2d_forms = forms(
    "max_pool2d",
    MAX2D,
    one_element_lists=call(F.max_pool2d, X, [3], [2], [1], [1]),
    kernel1=call(F.max_pool2d, X, 1),
    kernel1_strided=call(F.max_pool2d, X, 1, 2),
    whole_plane=call(F.max_pool2d, X, (7, 8)),
    stride_past_kernel=call(F.max_pool2d, X, 2, 4),
    uneven_padding=call(F.max_pool2d, X, 3, 2, (1, 0)),
    uneven_dilation=call(F.max_pool2d, X, 2, 1, 0, (1, 3)),
    ceil_mode_drops_last_window=call(F.max_pool2d, tensor(1, 2, 5, 5), 2, 2, 1, ceil_mode=True),
    ceil_mode_one_dim_dilated=call(F.max_pool2d, X, 3, (1, 3), 0, (2, 1), True),
    ceil_mode_kernel_past_input=call(F.max_pool2d, tensor(2, 3, 2, 2), 3, 2, ceil_mode=True),
)


@cases(
    op=MAX2D[::-1],
    padding=[0, 1],
    dilation=[1, 2],
    ceil_mode=[False, True],
    vary=[ax.channels_last, ONE_CHANNEL, ax.empty(0), ax.unbatched, ax.nonfinite, ax.float16],
)
def max_pool2d_with_indices(**options: Any) -> Call:
    return call(F.max_pool2d, X, 3, 2, return_indices=True, **options)


@cases(
    op=("max_pool1d", MAX2D[1]),
    stride=[None, 2],
    padding=[0, 1],
    dilation=[1, 2],
    ceil_mode=[False, True],
    vary=[ax.unbatched, ax.empty(0), ax.float16, ax.dynamic_batch],
)
def max_pool1d(**options: Any) -> Call:
    return call(F.max_pool1d, tensor(2, 3, 10), 3, **options)


@cases(op=("max_pool3d", "max_pool3d_with_indices"), padding=[0, 1], ceil_mode=[False, True], pairs=False)
def max_pool3d(**options: Any) -> Call:
    return call(F.max_pool3d, tensor(1, 2, 4, 5, 6), 2, **options)


@cases(
    kernel=[2, (3, 2)],
    stride=[None, 1, (2, 3)],
    padding=[0, 1],
    ceil_mode=[False, True],
    count_include_pad=[True, False],
    divisor_override=[None, 5],
    cross=[ax.channels_last],
    vary=[*_COMMON, ax.nonfinite, ax.offset, ax.int64, ax.shaped(1, 19, 4, 4)],
)
def avg_pool2d(kernel: Any, **options: Any) -> Call:
    return call(F.avg_pool2d, X, kernel, **options)


# The divisor of a window at the edge depends on all three at once.
@cases(
    op="avg_pool2d",
    ceil_mode=[False, True],
    count_include_pad=[True, False],
    divisor_override=[None, 4],
    vary=[ax.unbatched, *NHWC],
)
def avg_pool2d_padded(**options: Any) -> Call:
    return call(F.avg_pool2d, tensor(2, 3, 6, 8), 3, 2, 1, **options)


avg_pool2d_forms = forms(
    "avg_pool2d",
    one_element_lists=call(F.avg_pool2d, X, [3], [2], [1]),
    one_element_kernel=call(F.avg_pool2d, X, [2], count_include_pad=False),
    kernel1=call(F.avg_pool2d, X, 1, count_include_pad=False),
    kernel1_strided=call(F.avg_pool2d, X, 1, 2),
    whole_plane=call(F.avg_pool2d, X, (7, 8)),
    large_kernel=call(F.avg_pool2d, tensor(1, 2, 20, 20), 10, 5, 2),
    stride_past_kernel=call(F.avg_pool2d, X, 2, 4),
    uneven_padding=call(F.avg_pool2d, X, 3, 2, (1, 0), count_include_pad=False),
    ceil_mode_excluding_pad=call(F.avg_pool2d, X, 3, 2, 1, True, False),
    ceil_mode_stride_past_kernel=call(F.avg_pool2d, tensor(2, 3, 6, 4), (1, 3), (3, 1), 0, True, False),
    ceil_mode_unpadded=call(F.avg_pool2d, X, 3, 2, 0, True, False),
    ceil_mode_drops_last_window=call(F.avg_pool2d, tensor(1, 2, 5, 5), 2, 2, 1, ceil_mode=True),
)


@cases(
    op=("avg_pool1d", "avg_pool2d"),
    stride=[None, 2],
    padding=[0, 1],
    ceil_mode=[False, True],
    count_include_pad=[True, False],
    vary=[ax.unbatched, ax.empty(0), ax.dynamic_batch],
)
def avg_pool1d(**options: Any) -> Call:
    return call(F.avg_pool1d, tensor(2, 3, 10), 3, **options)


@cases(padding=[0, 1])
def avg_pool3d(padding: int) -> Call:
    return call(F.avg_pool3d, tensor(1, 2, 4, 5, 6), 2, padding=padding)


@cases(
    size=[1, (7, 4), (3, 5), (None, 2), (9, 11)],
    cross=[ax.channels_last],
    vary=[ax.unbatched, *THIN, ax.float16, ax.float64, *empty(0, 1), ax.dynamic_batch, ax.dynamic_dim(2)],
)
def adaptive_avg_pool2d(size: Any) -> Call:
    return call(F.adaptive_avg_pool2d, X, size)


@cases(size=[4, 1, 5], vary=[ax.unbatched, ax.float64, *empty(0, 1)])
def adaptive_avg_pool1d(size: int) -> Call:
    return call(F.adaptive_avg_pool1d, tensor(2, 3, 10), size)


@cases(size=[(2, 3, 4), 1])
def adaptive_avg_pool3d(size: Any) -> Call:
    return call(F.adaptive_avg_pool3d, tensor(2, 3, 4, 5, 6), size)


@cases(size=[1, (7, 4), (3, 5)], vary=[*NHWC, ax.unbatched, ax.empty(0)])
def adaptive_max_pool2d(size: Any) -> Call:
    return call(F.adaptive_max_pool2d, X, size)
