"""Interpolation and grid sampling."""

from typing import Any

import torch.nn.functional as F

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import tensor
from etsuite.cases.values import between
from etsuite.operators._declare import NHWC, SHAPE, THIN, cases, empty, forms

X = tensor(*SHAPE)
# Where the scale gives a fractional size, the source position follows the scale and not the ratio of the sizes.
_TARGETS = {
    "scale=2": {"scale_factor": 2.0},
    "scale=1.7": {"scale_factor": 1.7},
    "scale=1.7-recomputed": {"scale_factor": 1.7, "recompute_scale_factor": True},
    "scale=0.7": {"scale_factor": 0.7},
    "scale=3x1.5": {"scale_factor": (3.0, 1.5)},
    "scale=1.1": {"scale_factor": 1.1},
    "size=7x9": {"size": (7, 9)},
    "size=3x2": {"size": (3, 2)},
    "size=1x1": {"size": (1, 1)},
}
_COMMON = [
    *(
        ax.channels_last,
        ax.float16,
        ax.other_float,
        ax.empty(0),
        ax.dynamic_batch,
        ax.dynamic_dim(2),
        ax.shaped(2, 3, 1, 1),
    ),
    *(ax.size1(2), *THIN),
]


@cases(target=_TARGETS, vary=[*_COMMON, ax.uint8])
def upsample_nearest2d(target: dict[str, Any]) -> Call:
    return call(F.interpolate, X, mode="nearest", **target)


@cases(target=_TARGETS, align_corners=[False, True], vary=_COMMON)
def upsample_bilinear2d(target: dict[str, Any], align_corners: bool) -> Call:
    return call(F.interpolate, X, mode="bilinear", align_corners=align_corners, **target)


@cases(
    op=("upsample_bilinear2d_aa", "upsample_bicubic2d_aa"),
    target={"size=3x4": {"size": (3, 4)}, "scale=0.6": {"scale_factor": 0.6}, "size=9x13": {"size": (9, 13)}},
    mode=["bilinear", "bicubic"],
    align_corners=[False, True],
    vary=[*NHWC, ax.empty(0), ax.dynamic_batch, ax.float64],
)
def upsample_antialias(target: dict[str, Any], mode: str, align_corners: bool) -> Call:
    return call(F.interpolate, tensor(1, 3, 8, 11), mode=mode, align_corners=align_corners, antialias=True, **target)


def _other(op: str, shape: tuple[int, ...], mode: str, **options: Any) -> Call:
    return call(F.interpolate, tensor(*shape), mode=mode, **options).about(op)


_nhwc = tensor(*SHAPE, channels_last=True)
interpolate = forms(
    "interpolate",
    nearest1d=_other("upsample_nearest1d", (2, 3, 5), "nearest", scale_factor=1.7),
    nearest3d=_other("upsample_nearest3d", (1, 2, 2, 3, 4), "nearest", scale_factor=2.0),
    nearest_exact=_other("upsample_nearest_exact2d", SHAPE, "nearest-exact", size=(7, 9)),
    linear=_other("upsample_linear1d", (2, 3, 5), "linear", size=8),
    linear_aligned=_other("upsample_linear1d", (2, 3, 5), "linear", scale_factor=2.0, align_corners=True),
    trilinear=_other("upsample_trilinear3d", (1, 2, 2, 3, 4), "trilinear", scale_factor=1.5),
    bicubic=_other("upsample_bicubic2d", (1, 2, 4, 5), "bicubic", scale_factor=2.0),
    area=_other("adaptive_avg_pool2d", SHAPE, "area", size=(2, 3)),
    nearest_fractional_channels_last=call(F.interpolate, _nhwc, scale_factor=1.7).about("upsample_nearest2d"),
    bilinear_fractional_channels_last=call(F.interpolate, _nhwc, scale_factor=1.7, mode="bilinear").about(
        "upsample_bilinear2d"
    ),
    nearest_times_20=_other("upsample_nearest2d", (1, 2, 2, 2), "nearest", scale_factor=20.0),
    bilinear_over_16=_other("upsample_bilinear2d", (1, 2, 34, 34), "bilinear", size=(2, 2)),
)

# Past the edges, and never half-way between two pixels, where `nearest` jumps.
_grid = between(-1.3, 1.3, step=0.2)


@cases(
    op=("grid_sampler", "grid_sampler_2d"),
    mode=["bilinear", "nearest", "bicubic"],
    padding_mode=["zeros", "border", "reflection"],
    align_corners=[False, True],
    vary=[*NHWC, ax.first_channels_last, ax.float64, ax.last_constant, *empty(0, 1), ax.dynamic_batch],
)
def grid_sample(**options: Any) -> Call:
    return call(F.grid_sample, tensor(2, 3, 4, 7), tensor(2, 3, 4, 2, values=_grid), **options)


affine_grid = forms(
    "affine_grid",
    "affine_grid_generator",
    theta=call(F.affine_grid, tensor(2, 2, 3), [2, 1, 3, 4], align_corners=False),
)
