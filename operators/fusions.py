"""Fusions with arguments that are not the default, and operators that are quantized only after another."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases.calls import Call
from etsuite.cases.case import Cases
from etsuite.cases.operands import constant, index, layer, tensor, weight
from etsuite.cases.values import between, exactly, positive
from etsuite.operators._chain import CONV, PAD, TRANSPOSED, chain, step
from etsuite.operators._declare import cases, forms

_IMAGE = tensor(2, 4, 7, 9)
_relu = step("relu", torch.relu, ...)
_hardtanh = step("hardtanh", F.hardtanh, ..., -0.75, 1.25)
_ACTIVATIONS: dict[str, Sequence[Call]] = {
    "relu": [_relu],
    "hardtanh": [_hardtanh],
    "hardtanh_from_zero": [step("hardtanh", F.hardtanh, ..., 0.0, 1.25)],
    "clamp": [step("clamp", torch.clamp, ..., -0.5, 1.5)],
}


def _layer(ops: str, kind: Any, source: Any, *args: Any, **options: Any) -> Call:
    return step(ops, layer(kind, *args, **options), source)


def _followers(norm: Any) -> dict[str, Sequence[Call]]:
    """For a producer of six channels."""
    batch_norm = _layer("batch_norm", norm, ..., 6, eps=0.3, momentum=0.7)
    return {
        "batch_norm": [batch_norm],
        "batch_norm_no_affine": [_layer("batch_norm", norm, ..., 6, eps=0.2, affine=False)],
        "batch_norm_relu": [batch_norm, _relu],
        "batch_norm_hardtanh": [batch_norm, _hardtanh],
        "factor": [step("mul", torch.mul, ..., -1.5)],
        **_ACTIVATIONS,
    }


def fused(name: str, producer: Call, followers: dict[str, Sequence[Call]]) -> Cases:
    @cases(name=f"fused_{name}", op=producer.extra_ops, follower=followers)
    def declared(follower: Sequence[Call]) -> Call:
        return chain(producer, *follower)

    return declared


_RANK3, _RANK4 = _followers(nn.BatchNorm1d), _followers(nn.BatchNorm2d)
_WINDOW = {"kernel_size": (2, 3), "stride": (2, 3), "padding": (2, 1), "dilation": (3, 2)}
_SPREAD = {"kernel_size": (4, 3), "stride": (3, 2), "padding": (2, 1), "output_padding": (1, 0)}
conv2d = fused("conv2d", _layer(CONV, nn.Conv2d, _IMAGE, 4, 6, **_WINDOW), _RANK4)
grouped = fused("grouped_conv2d", _layer(CONV, nn.Conv2d, _IMAGE, 4, 6, **_WINDOW, groups=2, bias=False), _RANK4)
depthwise = fused("depthwise_conv2d", _layer(CONV, nn.Conv2d, tensor(2, 3, 7, 9), 3, 6, **_WINDOW, groups=3), _RANK4)
reflected = fused(
    "reflected_conv2d",
    _layer(f"{CONV} pad", nn.Conv2d, _IMAGE, 4, 6, **_WINDOW, padding_mode="reflect"),
    {label: _RANK4[label] for label in ("batch_norm", "relu")},
)
transposed = fused(
    "conv_transpose2d", _layer(TRANSPOSED, nn.ConvTranspose2d, tensor(2, 4, 3, 4), 4, 6, **_SPREAD), _RANK4
)
dilated_transposed = fused(
    "dilated_conv_transpose2d",
    _layer(TRANSPOSED, nn.ConvTranspose2d, tensor(2, 4, 3, 4), 4, 6, (2, 3), (2, 1), dilation=(1, 2), bias=False),
    {label: _RANK4[label] for label in ("batch_norm", "relu")},
)
conv1d = fused("conv1d", _layer("conv1d convolution", nn.Conv1d, tensor(2, 4, 14), 4, 6, 4, 3, 1, 2, 2), _RANK3)
conv3d = fused(
    "conv3d",
    _layer("conv3d convolution", nn.Conv3d, tensor(1, 2, 4, 5, 6), 2, 6, (1, 2, 3), (3, 2, 1), (0, 1, 2), (1, 3, 2)),
    {label: _followers(nn.BatchNorm3d)[label] for label in ("batch_norm", "hardtanh")},
)
linear = fused("linear", _layer("linear", nn.Linear, tensor(5, 4), 4, 6), _RANK3)
linear_no_bias = fused("linear_no_bias", _layer("linear", nn.Linear, tensor(5, 4), 4, 6, bias=False), _RANK3)
add = fused("add", step("add", torch.add, _IMAGE, tensor(7, 1), alpha=-0.5), _ACTIVATIONS)
sub = fused("sub", step("sub", torch.sub, _IMAGE, tensor(7, 1), alpha=1.5), _ACTIVATIONS)
mul = fused("mul", step("mul", torch.mul, _IMAGE, tensor(4, 1, 9)), _ACTIVATIONS)
addmm = fused(
    "addmm", step("addmm", torch.addmm, tensor(6), tensor(5, 4), tensor(4, 6), beta=0.5, alpha=1.5), _ACTIVATIONS
)
max_pool2d = fused("max_pool2d", step("max_pool2d", F.max_pool2d, _IMAGE, (3, 2), (2, 3), (1, 0), (1, 2)), _ACTIVATIONS)
avg_pool2d = fused(
    "avg_pool2d", step("avg_pool2d", F.avg_pool2d, _IMAGE, (3, 2), (2, 3), (1, 0), False, False), _ACTIVATIONS
)

_conv = _layer(CONV, nn.Conv2d, _IMAGE, 4, 4, (3, 2), (1, 2))  # gives 2 x 4 x 5 x 4
_window = _layer(CONV, nn.Conv2d, ..., 4, 6, **_WINDOW)


def _bounded(y: Tensor, slope: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Dynamic tanh, which takes the place of a layer norm over the channels."""
    return ((slope * y.permute(0, 2, 3, 1)).tanh() * scale + shift).permute(0, 3, 1, 2)


_dynamic_tanh = step("mul tanh add permute", _bounded, ..., weight(1, values=positive), weight(4), weight(4))
between_layers = forms(
    "fused",
    None,
    pad_conv2d=chain(step(PAD, F.pad, _IMAGE, (1, 2, 3, 0)), _window),
    conv2d_pad_conv2d=chain(_conv, step(PAD, F.pad, ..., (1, 2, 3, 0)), _window),
    conv2d_same_padding=chain(_conv, _layer(CONV, nn.Conv2d, ..., 4, 6, (2, 4), padding="same"), _relu),
    dynamic_tanh_conv2d=chain(_conv, _dynamic_tanh, _layer(CONV, nn.Conv2d, ..., 4, 6, (2, 3), (2, 1))),
    dynamic_tanh_padded_conv2d=chain(_conv, _dynamic_tanh, _window),
    conv2d_max_pool2d_long_stride=chain(_conv, step("max_pool2d", F.max_pool2d, ..., (4, 2), (4, 4))),
    cat_slice_conv2d=chain(
        step("cat", torch.cat, [_IMAGE, tensor(2, 3, 7, 9)], 1), step("slice", lambda y: y[:, 2:6], ...), _window
    ),
)


def _inherits(ops: str, function: Any, *args: Any) -> Call:
    return step(ops, function, ..., *args)


# These have no scale of their own. A quantizer gives them that of their input, and leaves them in float if it has none.
_INHERITING = {
    "view": _inherits("view", Tensor.view, 2, 10, 8),
    "view_as": _inherits("view_as view", Tensor.view_as, constant(8, 20)),
    "reshape": _inherits("reshape view", torch.reshape, (5, -1)),
    "flatten": _inherits("flatten view", torch.flatten, 1, 2),
    "unflatten": _inherits("unflatten view", torch.unflatten, 1, (2, 2)),
    "squeeze": _inherits("squeeze slice", lambda y: y[:, 1:2].squeeze(1)),
    "squeeze_all": _inherits("squeeze slice", lambda y: y[:1, :, 2:3].squeeze()),
    "unsqueeze": _inherits("unsqueeze", torch.unsqueeze, -2),
    "permute": _inherits("permute", torch.permute, (2, 0, 3, 1)),
    "transpose": _inherits("transpose", torch.transpose, 0, -2),
    "movedim": _inherits("movedim permute", torch.movedim, 1, 3),
    "contiguous": _inherits("contiguous transpose", lambda y: y.transpose(1, 2).contiguous()),
    "clone": _inherits("clone", torch.clone),
    "dropout": _inherits("dropout", F.dropout, 0.3, False),
    "slice": _inherits("slice", lambda y: y[:, 1:, -4:-1]),
    "select": _inherits("select", torch.select, 2, -2),
    "split": _inherits("split", torch.split, 2, 2),
    "chunk": _inherits("chunk split", torch.chunk, 2, -1),
    "unbind": _inherits("unbind", torch.unbind, 0),
    "expand": _inherits("expand slice", lambda y: y[:, :, :1].expand(-1, -1, 3, -1)),
    "repeat": _inherits("repeat", Tensor.repeat, 1, 1, 2, 3),
    "tile": _inherits("tile repeat", torch.tile, (2, 1)),
    "repeat_interleave": _inherits("repeat_interleave", torch.repeat_interleave, 2, 2),
    "flip": _inherits("flip", torch.flip, (0, 2)),
    "roll": _inherits("roll", torch.roll, (2, -1), (2, 3)),
    "unfold": _inherits("unfold", Tensor.unfold, 2, 3, 2),
    "as_strided": _inherits("as_strided", torch.as_strided, (8, 20), (20, 1)),
    "pixel_shuffle": _inherits("pixel_shuffle", F.pixel_shuffle, 2),
    "pixel_unshuffle": _inherits("pixel_unshuffle slice", lambda y: F.pixel_unshuffle(y[:, :, 1:], 2)),
    "pad": _inherits(PAD, F.pad, (1, 2, 0, 3), "constant", 0.75),
    "gather": _inherits("gather", torch.gather, 2, index(2, 4, 3, 4, below=5)),
    "index_select": _inherits("index_select", torch.index_select, 2, index(3, below=5, dtype=torch.int32)),
    "index": _inherits("index", lambda y, rows: y[rows], constant(3, dtype=torch.int32, values=exactly([1, 0, 1]))),
    "neg": _inherits("neg", torch.neg),
    "amax": _inherits("amax", torch.amax, (2,), True),
    "amin": _inherits("amin", torch.amin, (1, 3)),
    "mean": _inherits("mean", torch.mean, (2, 3), True),
    "max_pool2d": _inherits("max_pool2d", F.max_pool2d, (3, 2), (2, 1), (1, 0)),
    "avg_pool2d": _inherits("avg_pool2d", F.avg_pool2d, (3, 2), (2, 1), (1, 0), False, False),
    "adaptive_avg_pool2d": _inherits("adaptive_avg_pool2d", F.adaptive_avg_pool2d, 1),
    "nearest": _inherits("upsample_nearest2d", F.interpolate, (10, 12)),
    "bilinear": _inherits("upsample_bilinear2d", F.interpolate, (9, 10), None, "bilinear", True),
    "clamp_tensor": _inherits(
        "clamp", torch.clamp, constant(4, values=between(-1, 0)), constant(5, 1, values=positive)
    ),
    "hardtanh": _inherits("hardtanh transpose", lambda y: F.hardtanh(y.transpose(1, 2), -0.75, 1.25)),
    "relu": _inherits("relu transpose", lambda y: y.transpose(1, 2).relu()),
}


@cases(op=CONV.split(), operator=_INHERITING)
def quantized_after(operator: Call) -> Call:
    return chain(_conv, operator)
