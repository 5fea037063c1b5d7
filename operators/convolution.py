"""Convolutions, plain and transposed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import constant, dynamic, layer, tensor, weight
from etsuite.cases.values import between, exactly
from etsuite.operators._declare import ONE_PIXEL, cases, forms

CONV1D, CONV2D, CONV3D = (("conv1d", "convolution"), ("conv2d", "convolution"), ("conv3d", "convolution"))
TRANSPOSED2D = ("conv_transpose2d", "convolution")
_COMMON = [ax.unbatched, ax.float16, ax.empty(0), ax.dynamic_batch]


def _conv(kind: Any, shape: tuple[Any, ...], out: int, kernel: Any, **options: Any) -> Call | None:
    if options.get("padding") == "same" and options.get("stride", 1) != 1:
        return None
    return call(layer(kind, shape[1], out, kernel, **options), tensor(*shape))


@cases(
    op=CONV2D,
    kernel=[3, (2, 3)],
    stride=[1, 2, (3, 1)],
    padding=[0, (1, 2), "same"],
    dilation=[1, (2, 1)],
    groups=[1, 2, 4],
    bias=[True, False],
    cross=[ax.channels_last],
    vary=[*_COMMON, ax.bfloat16, ax.float64, ax.batch1, ax.all_channels_last, ax.dynamic_dim(2, 4, 11), ax.nonfinite],
)
def conv2d(kernel: Any, **options: Any) -> Call | None:
    return _conv(nn.Conv2d, (2, 4, 7, 8), 8, kernel, **options)


@cases(
    op=CONV2D,
    kernel=[3, (1, 4)],
    stride=[1, 2],
    padding=[1, 0],
    dilation=[1, 2],
    vary=[*_COMMON, ax.channels_last, ONE_PIXEL, ax.all_channels_last],
)
def depthwise_conv2d(kernel: Any, **options: Any) -> Call | None:
    return _conv(nn.Conv2d, (2, 5, 7, 8), 5, kernel, groups=5, **options)


def _conv2d(shape: tuple[int, ...], out: int, kernel: Any, **options: Any) -> Call:
    return call(layer(nn.Conv2d, shape[1], out, kernel, **options), tensor(*shape))


# With a dimension of size 1, strides no longer tell the two layouts apart.
conv2d_thin = forms(
    "conv2d_thin",
    CONV2D,
    cross=[ax.channels_last],
    vary=[ax.all_channels_last],
    one_input_channel=_conv2d((2, 1, 6, 5), 4, 3),
    one_output_channel=_conv2d((2, 3, 6, 5), 1, 3),
    one_channel_pointwise=_conv2d((1, 1, 5, 7), 4, 1),
    one_pixel=_conv2d((2, 5, 1, 1), 4, 1),
    one_row=_conv2d((2, 3, 1, 7), 4, (1, 3)),
    one_pixel_out=_conv2d((2, 3, 4, 5), 6, (4, 5)),
)
_x = tensor(2, 3, 6, 7)
conv2d_forms = forms(
    "conv2d",
    CONV2D,
    pointwise=_conv2d((2, 4, 5, 6), 8, 1),
    pointwise_padded_grouped=_conv2d((2, 4, 5, 6), 8, 1, padding=1, groups=2),
    many_channels=_conv2d((1, 19, 5, 5), 33, 3, padding=1),
    large_kernel=_conv2d((1, 3, 13, 13), 4, 7, stride=2, padding=3),
    patches=_conv2d((1, 3, 9, 14), 4, 4, stride=4),
    stride_past_kernel=_conv2d((1, 3, 9, 8), 4, 1, stride=3),
    padding_past_kernel=_conv2d((1, 3, 4, 5), 4, 2, padding=3),
    stride_leaves_padding_unused=_conv2d((1, 3, 7, 6), 4, 3, stride=4, padding=2),
    only_padding_in_reach=_conv2d((2, 3, 1, 5), 4, 1, stride=3, padding=(1, 0)),
    kernel_past_input=_conv2d((2, 3, 2, 2), 4, 5, padding=2),
    one_output_per_group=_conv2d((1, 6, 5, 5), 3, 3, groups=3),
    valid=_conv2d((1, 3, 5, 6), 4, 3, padding="valid"),
    reflect=_conv2d((1, 3, 5, 6), 4, 3, padding=1, padding_mode="reflect").about("pad"),
    replicate=_conv2d((1, 3, 5, 6), 4, 3, padding=(1, 2), padding_mode="replicate").about("pad"),
    circular=_conv2d((1, 3, 5, 6), 4, 3, padding=1, padding_mode="circular").about("pad"),
    one_element_lists=call(F.conv2d, _x, weight(4, 3, 3, 3), weight(4), [2], [1], [1]),
    weight_as_input=call(F.conv2d, _x, tensor(4, 3, 3, 3), weight(4)),
    bias_as_input=call(F.conv2d, _x, weight(4, 3, 3, 3), tensor(4)),
    all_inputs=call(F.conv2d, _x, tensor(3, 1, 3, 3), tensor(3), groups=3),
    constant_input=call(F.conv2d, constant(2, 3, 6, 7), tensor(4, 3, 3, 3)),
    buffer_weight=call(F.conv2d, _x, constant(4, 3, 3, 3), constant(4)),
    computed_weight=call(lambda x, w: F.conv2d(x, w * 0.5), _x, weight(4, 3, 3, 3)).about("mul"),
    weight_channels_last=call(F.conv2d, _x, weight(4, 3, 3, 3, channels_last=True)),
    large_bias=call(F.conv2d, _x, weight(4, 3, 1, 1, values=between(-0.01, 0.01)), weight(4, values=between(20, 90))),
    dead_channel=call(F.conv2d, _x, weight(3, 3, 1, 1, values=exactly([[[[0.5]]], [[[0]]], [[[-1]]]])), weight(3)),
    positive_input_padded=call(layer(nn.Conv2d, 3, 4, 3, padding=1), tensor(1, 3, 5, 6, values=between(2, 4))),
    dynamic_plane=call(layer(nn.Conv2d, 3, 4, 3, padding=1), tensor(1, 3, dynamic("h", 2, 9), dynamic("w", 3, 8))),
    int32=call(F.conv2d, tensor(1, 3, 5, 5, dtype=torch.int32), weight(4, 3, 2, 2, dtype=torch.int32)),
)


@cases(
    op=CONV1D,
    kernel=[3, 4],
    stride=[1, 2],
    padding=[0, 2, "same"],
    dilation=[1, 2],
    groups=[1, 2],
    bias=[True, False],
    vary=[*_COMMON, ax.other_float, ax.batch1, ax.dynamic_dim(2, 4, 15), ax.shaped(2, 4, 3)],
)
def conv1d(kernel: int, **options: Any) -> Call | None:
    return _conv(nn.Conv1d, (2, 4, 11), 8, kernel, **options)


conv1d_forms = forms(
    "conv1d",
    CONV1D,
    one_channel=call(layer(nn.Conv1d, 1, 1, 3), tensor(2, 1, 9)),
    depthwise=call(layer(nn.Conv1d, 5, 5, 3, groups=5, padding=1), tensor(2, 5, 9)),
    weight_as_input=call(F.conv1d, tensor(2, 3, 9), tensor(4, 3, 3)),
    buffer_weight=call(F.conv1d, tensor(2, 3, 9), constant(4, 3, 3), constant(4)),
)


@cases(
    op=CONV3D,
    stride=[1, (2, 1, 2)],
    padding=[0, (1, 0, 2)],
    dilation=[1, (1, 2, 1)],
    groups=[1, 2, 4],
    bias=[True, False],
    pairs=False,
    vary=[ax.unbatched, ax.empty(0), ax.float16, ax.channels_last_3d],
)
def conv3d(**options: Any) -> Call | None:
    return _conv(nn.Conv3d, (1, 4, 5, 6, 5), 4, (2, 3, 2), **options)


def _transposed(kind: Any, shape: tuple[int, ...], out: int, kernel: Any, **options: Any) -> Call | None:
    # Output padding must be below the stride or the dilation.
    if options.get("output_padding") and options["stride"] == 1 and options.get("dilation", 1) == 1:
        return None
    return _conv(kind, shape, out, kernel, **options)


@cases(
    op=TRANSPOSED2D,
    kernel=[3, (2, 3)],
    stride=[2, 1, (3, 2)],
    padding=[0, (1, 2)],
    output_padding=[0, (1, 0)],
    dilation=[1, 2],
    groups=[1, 2],
    bias=[True, False],
    cross=[ax.channels_last],
    vary=[*_COMMON, ONE_PIXEL, ax.other_float, ax.all_channels_last, ax.dynamic_dim(2)],
)
def conv_transpose2d(kernel: Any, **options: Any) -> Call | None:
    return _transposed(nn.ConvTranspose2d, (2, 4, 4, 5), 8, kernel, **options)


conv_transpose2d_forms = forms(
    "conv_transpose2d",
    TRANSPOSED2D,
    one_output_channel=call(layer(nn.ConvTranspose2d, 3, 1, 3, stride=2), tensor(2, 3, 4, 5)),
    one_input_channel=call(layer(nn.ConvTranspose2d, 1, 3, 3, stride=2), tensor(2, 1, 4, 5)),
    one_pixel=call(layer(nn.ConvTranspose2d, 3, 4, 3), tensor(2, 3, 1, 1)),
    depthwise=call(layer(nn.ConvTranspose2d, 4, 4, 2, stride=2, groups=4), tensor(2, 4, 3, 5)),
    one_channel_channels_last=call(layer(nn.ConvTranspose2d, 1, 3, 2), tensor(2, 1, 4, 5, channels_last=True)),
    depth_multiplier=call(layer(nn.ConvTranspose2d, 4, 8, 3, 2, 1, 1, groups=4), tensor(2, 4, 3, 5)),
    same_channels=call(layer(nn.ConvTranspose2d, 4, 4, 3, stride=2), tensor(1, 4, 3, 5)),
    padding_past_kernel=call(layer(nn.ConvTranspose2d, 3, 4, 2, stride=2, padding=2), tensor(1, 3, 5, 6)),
    output_padding_past_stride=call(layer(nn.ConvTranspose2d, 3, 4, 2, 1, 0, 1, dilation=2), tensor(1, 3, 5, 6)),
    weight_as_input=call(F.conv_transpose2d, tensor(2, 3, 4, 5), tensor(3, 4, 2, 2), stride=2),
    one_element_lists=call(F.conv_transpose2d, tensor(2, 3, 4, 5), weight(3, 4, 3, 3), None, [2], [1], [1]),
)


@cases(
    op=("conv_transpose1d", "convolution"),
    stride=[2, 1],
    padding=[0, 1],
    output_padding=[0, 1],
    dilation=[1, 2],
    groups=[1, 2],
    vary=_COMMON,
)
def conv_transpose1d(**options: Any) -> Call | None:
    return _transposed(nn.ConvTranspose1d, (2, 4, 6), 6, 3, **options)


@cases(op=("conv_transpose3d", "convolution"), stride=[2, 1], groups=[1, 2], pairs=False)
def conv_transpose3d(**options: Any) -> Call | None:
    return _transposed(nn.ConvTranspose3d, (1, 2, 3, 2, 3), 4, 2, **options)
