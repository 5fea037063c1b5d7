"""Batch, layer, group, instance and RMS normalisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import constant, layer, tensor, weight
from etsuite.cases.values import between, positive
from etsuite.operators._aten import aten
from etsuite.operators._declare import NHWC, ONE_CHANNEL, ONE_PIXEL, SHAPE, cases, empty, forms, single

X = tensor(*SHAPE)
BATCH_NORM = ("batch_norm", "native_batch_norm_legit_no_training")
LAYER_NORM = ("layer_norm", "native_layer_norm")
GROUP_NORM = ("group_norm", "native_group_norm")
_KINDS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_COMMON = [ax.channels_last, ax.float16, ax.bfloat16, ax.float64, ax.dynamic_batch, ax.offset]
_tiny = ax.drawn("tiny", between(-3e-3, 3e-3))  # a variance near eps


@cases(
    op=BATCH_NORM,
    shape=[SHAPE, (6, 3), (2, 3, 7), (2, 3, 2, 4, 3)],
    affine=[True, False],
    eps=[1e-5, 0.1],
    momentum=[0.1, 0.5],
    vary=[
        *_COMMON,
        *empty(0, 2, 3),
        ax.shaped(2, 3, 1, 1),
        ax.shaped(2, 3, 1, 1) & ax.channels_last,
        ax.shaped(3, 3, 3, 3),
        ax.dynamic_dim(2),
        ax.nonfinite,
    ],
)
def batch_norm(shape: tuple[int, ...], **options: Any) -> Call:
    return call(layer(_KINDS[len(shape)], 3, **options), tensor(*shape))


_statistics = constant(3), constant(3, values=positive)
batch_norm_forms = forms(
    "batch_norm",
    BATCH_NORM,
    legit_overload=call(
        lambda *args: aten("_native_batch_norm_legit")(*args, False, 0.1, 1e-5)[0],
        X,
        weight(3),
        weight(3),
        *_statistics,
    ).about("native_batch_norm_legit"),
    weight_only=call(F.batch_norm, X, *_statistics, weight(3)),
    bias_only=call(F.batch_norm, X, *_statistics, None, weight(3)),
    statistics_as_inputs=call(F.batch_norm, X, tensor(3), tensor(3, values=positive), weight(3), weight(3)),
    affine_as_inputs=call(F.batch_norm, X, *_statistics, tensor(3), tensor(3)),
    small_variance=call(F.batch_norm, X, constant(3), constant(3, values=between(1e-5, 4e-5))),
    one_channel=call(layer(nn.BatchNorm2d, 1), tensor(2, 1, 4, 5)),
    float16_input=call(F.batch_norm, tensor(*SHAPE, dtype=torch.float16), *_statistics, weight(3), weight(3)),
)


@cases(
    op=("batch_norm", "native_batch_norm_legit"),
    shape=[SHAPE, (6, 3), (2, 3, 7)],
    affine=[True, False],
    pairs=False,
    vary=[ax.channels_last, ONE_PIXEL, ax.empty(0), ax.float16, ax.float64, ax.offset],
)
def batch_norm_no_stats(shape: tuple[int, ...], affine: bool) -> Call:
    return call(layer(_KINDS[len(shape)], 3, affine=affine, track_running_stats=False), tensor(*shape))


@cases(
    op=LAYER_NORM,
    over=[(5,), (3, 4, 5), SHAPE],
    elementwise_affine=[True, False],
    bias=[True, False],
    eps=[1e-5, 0.1],
    cross=[ax.channels_last],
    vary=[
        *_COMMON[1:],
        _tiny,
        *empty(0, 1, 2),
        ONE_CHANNEL,
        ax.shaped(5),
        ax.shaped(2, 7, 5),
        ax.shaped(2, 1, 2, 3, 5),
        ax.nonfinite,
    ],
)
def layer_norm(over: tuple[int, ...], **options: Any) -> Call:
    return call(layer(nn.LayerNorm, over, **options), X)


layer_norm_forms = forms(
    "layer_norm",
    LAYER_NORM,
    long_rows=call(layer(nn.LayerNorm, 771), tensor(3, 771)),
    long_rows_offset=call(layer(nn.LayerNorm, 771), tensor(3, 771, values=between(999, 1001, tags=("offset",)))),
    long_rows_float16=call(F.layer_norm, tensor(2, 2100, dtype=torch.float16, values=between(-8, 12)), [2100]),
    one_feature=call(layer(nn.LayerNorm, 1), tensor(6, 1)),
    bias_only=call(F.layer_norm, X, [5], None, weight(5)),
    affine_as_inputs=call(F.layer_norm, X, [5], tensor(5), tensor(5)),
    with_statistics=call(torch.native_layer_norm, X, [4, 5], weight(4, 5), weight(4, 5), 1e-5),
)


@cases(
    op=GROUP_NORM,
    groups=[2, 1, 6],
    shape=[(2, 6, 4, 5), (2, 6, 7), (2, 6, 2, 3, 2)],
    affine=[True, False],
    eps=[1e-5, 0.1],
    pairs=False,
    vary=[*_COMMON, _tiny, ONE_PIXEL, ax.empty(0), ax.shaped(4, 6), ax.batch1, ax.dynamic_dim(2)],
)
def group_norm(groups: int, shape: tuple[int, ...], **options: Any) -> Call:
    return call(layer(nn.GroupNorm, groups, 6, **options), tensor(*shape))


group_norm_forms = forms(
    "group_norm",
    GROUP_NORM,
    weight_only=call(F.group_norm, tensor(2, 6, 5), 3, weight(6)),
    bias_only=call(F.group_norm, tensor(2, 6, 5), 3, None, weight(6)),
    affine_as_inputs=call(F.group_norm, tensor(2, 6, 5), 3, tensor(6), tensor(6)),
    with_statistics=call(torch.native_group_norm, tensor(2, 6, 5), weight(6), weight(6), 2, 6, 5, 3, 1e-5),
)


@cases(
    affine=[False, True],
    track_running_stats=[False, True],
    eps=[1e-5, 0.1],
    vary=[ax.channels_last, ax.size1(2) & ax.channels_last, ax.float16, ax.unbatched, ax.offset, ax.dynamic_batch],
)
def instance_norm(**options: Any) -> Call:
    return call(layer(nn.InstanceNorm2d, 3, **options), X)


instance_norm_ranks = forms(
    "instance_norm",
    rank3=call(layer(nn.InstanceNorm1d, 3, affine=True), tensor(2, 3, 7)),
    rank5=call(layer(nn.InstanceNorm3d, 3, affine=True), tensor(2, 3, 2, 3, 4)),
)


@cases(
    over=[(5,), (4, 5)],
    elementwise_affine=[True, False],
    eps=[None, 0.1],
    vary=[ax.channels_last, ONE_CHANNEL, *empty(0, 1, 2), ax.float16, ax.dynamic_batch, _tiny],
)
def rms_norm(over: tuple[int, ...], **options: Any) -> Call:
    return call(layer(nn.RMSNorm, over, **options), X)


local_response_norm = single("local_response_norm", call(F.local_response_norm, X, 2, alpha=0.5), NHWC, "avg_pool3d")
