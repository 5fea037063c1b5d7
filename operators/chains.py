"""What backends fuse or keep in another layout, followed by each family of consumer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases import axes as ax
from etsuite.cases.calls import Call
from etsuite.cases.case import Cases
from etsuite.cases.operands import constant, index, layer, mask, tensor, weight
from etsuite.cases.values import between, positive
from etsuite.operators._chain import CONV, PAD, TRANSPOSED, chain, step
from etsuite.operators._declare import cases

OUT = (2, 4, 5, 6)  # what every rank-4 producer gives


def _conv(*args: Any, **options: Any) -> Call:
    return step(CONV, layer(nn.Conv2d, *args, **options), ...)


relu = step("relu", torch.relu, ...)
batch_norm = step("batch_norm", layer(nn.BatchNorm2d, 4), ...)
_wider = between(-6, 6)

# One of each family; every producer meets these.
COMMON: dict[str, Sequence[Call]] = {
    "relu": [relu],
    "hardtanh": [step("hardtanh", F.hardtanh, ..., 0.25, 1.5)],
    "batch_norm": [batch_norm],
    "prelu": [step("prelu", layer(nn.PReLU, 4), ...)],
    "add_last_dim": [step("add", torch.add, ..., tensor(6))],
    "mul_per_channel": [step("mul", torch.mul, ..., weight(4, 1, 1))],
    "softmax_channels": [step("softmax", torch.softmax, ..., 1)],
    "softmax_last": [step("softmax", torch.softmax, ..., -1)],
    "mean_plane": [step("mean", torch.mean, ..., (2, 3), True)],
    "amax_channels": [step("amax", torch.amax, ..., 1, True)],
    "flatten": [step("flatten view", torch.flatten, ..., 1)],
    "permute": [step("permute", torch.permute, ..., (0, 2, 3, 1))],
    "slice": [step("slice", lambda y: y[:, 1:3, :, 2:], ...)],
    "pad": [step(PAD, F.pad, ..., (1, 0, 0, 2, 1, 0), value=0.5)],
    "relu_cat": [relu, step("cat", torch.cat, [tensor(*OUT), ...], 1)],
    "conv2d": [_conv(4, 3, 2)],
}
# A convolution meets these too.
MORE: dict[str, Sequence[Call]] = {
    "relu6": [step("relu6 hardtanh", F.relu6, ...)],
    "clamp_min": [step("clamp", torch.clamp, ..., -0.5)],
    "clamp_negative": [step("clamp", torch.clamp, ..., -1.5, -0.25)],
    "relu_hardtanh": [relu, step("hardtanh", F.hardtanh, ..., -0.5, 1.0)],
    "hardtanh_relu": [step("hardtanh", F.hardtanh, ..., -1.0, 1.0), relu],
    "leaky_relu": [step("leaky_relu", F.leaky_relu, ..., 0.2)],
    "sigmoid": [step("sigmoid", torch.sigmoid, ...)],
    "hardswish": [step("hardswish", F.hardswish, ...)],
    "silu": [step("silu", F.silu, ...)],
    "gelu": [step("gelu", F.gelu, ...)],
    "abs_sqrt": [step("abs", torch.abs, ...), step("sqrt", torch.sqrt, ...)],
    "glu": [step("glu", F.glu, ..., 1)],
    "batch_norm_relu": [batch_norm, relu],
    "relu_batch_norm": [relu, batch_norm],
    "batch_norm_twice": [batch_norm, step("batch_norm", layer(nn.BatchNorm2d, 4), ...)],
    "batch_norm_no_affine": [step("batch_norm", layer(nn.BatchNorm2d, 4, eps=0.1, affine=False), ...)],
    "batch_norm_no_stats": [step("batch_norm", layer(nn.BatchNorm2d, 4, track_running_stats=False), ...)],
    "group_norm": [step("group_norm", layer(nn.GroupNorm, 2, 4), ...)],
    "instance_norm": [step("instance_norm", layer(nn.InstanceNorm2d, 4), ...)],
    "layer_norm": [step("layer_norm", layer(nn.LayerNorm, 6), ...)],
    "add_input": [step("add", torch.add, ..., tensor(*OUT))],
    "add_alpha_relu": [step("add", torch.add, ..., tensor(*OUT), alpha=-2), relu],
    "add_constant_plane": [step("add", torch.add, ..., constant(5, 6))],
    "add_constant_rank4": [step("add", torch.add, ..., constant(1, 4, 1, 6))],
    "add_rank5": [step("add", torch.add, ..., tensor(2, 1, 1, 1, 6))],
    "add_scalar": [step("add", torch.add, ..., 1.5).tagged("scalar")],
    "sub_from_rank3": [step("sub", torch.sub, tensor(4, 5, 1), ...)],
    "mul_rank0": [step("mul", torch.mul, ..., tensor())],
    "div_last_dim": [step("div", torch.div, ..., constant(6, values=positive))],
    "maximum": [step("maximum", torch.maximum, ..., constant(4, 1, 1))],
    "where": [step("where", torch.where, mask(5, 6), ..., tensor(6))],
    "log_softmax": [step("log_softmax", torch.log_softmax, ..., 2)],
    "mean_plane_dropped": [step("mean", torch.mean, ..., (-1, -2))],
    "mean_channels": [step("mean", torch.mean, ..., 1, True)],
    "sum_last": [step("sum", torch.sum, ..., -1)],
    "max_values": [step("max", lambda y: y.max(2).values, ...)],
    "var": [step("var", torch.var, ..., (2, 3))],
    "cumsum": [step("cumsum", torch.cumsum, ..., 1)],
    "topk_values": [step("topk", lambda y: y.topk(2, 1).values, ...)],
    "reshape_rank4": [step("reshape view", torch.reshape, ..., (2, 5, 4, 6))],
    "tokens": [step("flatten view", torch.flatten, ..., 2), step("transpose", torch.transpose, ..., 1, 2)],
    "transpose": [step("transpose", torch.transpose, ..., 2, 3)],
    "unsqueeze": [step("unsqueeze", torch.unsqueeze, ..., 2)],
    "select": [step("select", torch.select, ..., 1, -1)],
    "slice_step": [step("slice", lambda y: y[..., ::2], ...)],
    "split": [step("split split_with_sizes", torch.split, ..., [1, 3], 1)],
    "flip": [step("flip", torch.flip, ..., (1, 3))],
    "repeat": [step("repeat", Tensor.repeat, ..., 1, 2, 1, 1)],
    "index_select": [step("index_select", torch.index_select, ..., 1, index(3, below=4))],
    "pixel_shuffle": [step("pixel_shuffle", F.pixel_shuffle, ..., 2)],
    "pad_reflect": [step("reflection_pad2d pad", F.pad, ..., (1, 2, 0, 1), "reflect")],
    "cat_batch": [step("cat", torch.cat, [..., tensor(1, 4, 5, 6)], 0)],
    "cat_last": [step("cat", torch.cat, [..., tensor(2, 4, 5, 2)], -1)],
    "cat_rows_constant": [step("cat", torch.cat, [constant(2, 4, 1, 6), ...], -2)],
    "relu_first_in_cat": [relu, step("cat", torch.cat, [..., tensor(*OUT, values=_wider)], 1)],
    "relu_stack": [relu, step("stack", torch.stack, [tensor(*OUT), ...], 1)],
    "relu_pad_negative": [relu, step(PAD, F.pad, ..., (1, 1), value=-1.0)],
    "relu_minimum": [relu, step("minimum", torch.minimum, tensor(*OUT), ...)],
    "relu_where": [relu, step("where", torch.where, mask(*OUT), tensor(*OUT), ...)],
    "relu_max_pool2d": [relu, step("max_pool2d", F.max_pool2d, ..., 2)],
    "max_pool2d_relu": [step("max_pool2d", F.max_pool2d, ..., 3, 2, 1), relu],
    "avg_pool2d": [step("avg_pool2d", F.avg_pool2d, ..., 2)],
    "adaptive_avg_pool2d": [step("adaptive_avg_pool2d", F.adaptive_avg_pool2d, ..., 1)],
    "nearest": [step("upsample_nearest2d", F.interpolate, ..., scale_factor=2.0)],
    "bilinear": [step("upsample_bilinear2d", F.interpolate, ..., (7, 9), mode="bilinear")],
    "linear": [step("linear", layer(nn.Linear, 6, 3), ...)],
    "matmul": [step("matmul", torch.matmul, ..., tensor(2, 4, 6, 3))],
    "clone": [step("clone", torch.clone, ...)],
    "to_channels_last": [step("contiguous clone", Tensor.contiguous, ..., memory_format=torch.channels_last)],
    "to_float16": [step("to to_copy", Tensor.half, ...).tagged("float16")],
}


def after(name: str, producer: Call, consumers: dict[str, Sequence[Call]], **options: Any) -> Cases:
    @cases(name=f"{name}_then", op=producer.extra_ops, consumer=consumers, **options)
    def declared(consumer: Sequence[Call]) -> Call:
        return chain(producer, *consumer)

    return declared


def _from(op: str, kind: Any, shape: tuple[int, ...], *args: Any, **options: Any) -> Call:
    return step(op, layer(kind, *args, **options), tensor(*shape))


def _some(*labels: str) -> dict[str, Sequence[Call]]:
    return {label: (COMMON | MORE)[label] for label in labels}


_FUSED = _some("batch_norm_relu", "batch_norm_no_affine", "clamp_negative")
_plain = _from(CONV, nn.Conv2d, (2, 3, 5, 6), 3, 4, 3, padding=1)
conv2d = after("conv2d", _plain, COMMON, cross=[ax.channels_last], vary=[ax.float16, ax.dynamic_batch])
conv2d_more = after("conv2d", _plain, MORE)
conv2d_no_bias = after(
    "conv2d_no_bias",
    _from(CONV, nn.Conv2d, (2, 3, 5, 6), 3, 4, 1, bias=False),
    _some("batch_norm", "batch_norm_no_affine", "batch_norm_twice"),
    vary=[ax.float16, ax.dynamic_batch, ax.all_channels_last],
)
grouped = after("grouped_conv2d", _from(CONV, nn.Conv2d, (2, 6, 6, 7), 6, 4, 2, groups=2), COMMON | _FUSED)
depthwise = after(
    "depthwise_conv2d",
    _from(CONV, nn.Conv2d, (2, 2, 5, 6), 2, 4, 3, padding=1, groups=2),
    _some("relu", "batch_norm", "hardtanh", "relu_cat", "conv2d", "add_last_dim"),
)
transposed = after(
    "conv_transpose2d", _from(TRANSPOSED, nn.ConvTranspose2d, (2, 3, 2, 3), 3, 4, (3, 2), stride=2), COMMON | _FUSED
)
grouped_transposed = after(
    "grouped_conv_transpose2d",
    _from(TRANSPOSED, nn.ConvTranspose2d, (2, 4, 4, 5), 4, 4, 2, groups=2),
    _some("relu", "batch_norm", "batch_norm_relu", "hardtanh"),
)
narrowing_transposed = after(
    "narrowing_conv_transpose2d",
    _from(TRANSPOSED, nn.ConvTranspose2d, (2, 6, 4, 5), 6, 4, 2, groups=2),
    _some("batch_norm"),
)
square_transposed = after(
    "square_conv_transpose2d",
    _from(TRANSPOSED, nn.ConvTranspose2d, (2, 4, 4, 5), 4, 4, 2, bias=False),
    _some("batch_norm"),
)
max_pool2d = after(
    "max_pool2d", step("max_pool2d", F.max_pool2d, tensor(2, 4, 6, 7, values=between(-4, 2)), 2, 1), COMMON
)
avg_pool2d = after(
    "avg_pool2d", step("avg_pool2d", F.avg_pool2d, tensor(2, 4, 6, 7), 2, 1, count_include_pad=False), COMMON
)
bilinear = after(
    "bilinear",
    step("upsample_bilinear2d", F.interpolate, tensor(2, 4, 3, 4), (5, 6), mode="bilinear"),
    _some("relu", "add_last_dim", "softmax_channels", "relu_cat", "conv2d", "slice"),
)
linear = after("linear", _from("linear", nn.Linear, (2, 4, 5, 3), 3, 6), COMMON)
add = after(
    "add",
    step("add", torch.add, tensor(*OUT), tensor(4, 1, 6)),
    _some("relu", "hardtanh", "relu_cat", "conv2d", "relu_hardtanh", "clamp_negative"),
)
sub = after("sub", step("sub", torch.sub, tensor(*OUT), tensor(*OUT)), _some("relu", "hardtanh"))
mul = after("mul", step("mul", torch.mul, tensor(*OUT), tensor(*OUT)), _some("relu", "hardtanh", "add_input"))
norm = after("batch_norm", _from("batch_norm", nn.BatchNorm2d, OUT, 4), _some("relu", "conv2d", "add_last_dim"))

# Rank 3 and rank 2, with equal sizes: a pass that takes the wrong dimension for the channels still runs.
_norm1d = step("batch_norm", layer(nn.BatchNorm1d, 4), ...)
LOW_RANK: dict[str, Sequence[Call]] = {
    "batch_norm": [_norm1d],
    "batch_norm_relu": [_norm1d, relu],
    "batch_norm_no_affine": [step("batch_norm", layer(nn.BatchNorm1d, 4, affine=False), ...)],
    "layer_norm": [step("layer_norm", layer(nn.LayerNorm, 4), ...)],
    "add_last_dim": [step("add", torch.add, ..., weight(4))],
    "mul_column": [step("mul", torch.mul, ..., weight(4, 1))],
    "transpose": [step("transpose", torch.transpose, ..., -1, -2)],
    "linear": [step("linear", layer(nn.Linear, 4, 3), ...)],
    "relu_cat": [relu, step("cat", lambda y: torch.cat([-y, y], -1), ...).about("neg")],
    **_some("relu", "hardtanh", "prelu", "softmax_channels"),
}
linear_rank3 = after("linear_rank3", _from("linear", nn.Linear, (2, 4, 6), 6, 4), LOW_RANK, vary=[ax.dynamic_batch])
linear_rank2 = after("linear_rank2", _from("linear", nn.Linear, (4, 6), 6, 4), LOW_RANK, vary=[ax.float16])
norm1d = after(
    "batch_norm1d",
    _from("batch_norm", nn.BatchNorm1d, (2, 4, 6), 4),
    {"conv1d": [step("conv1d convolution", layer(nn.Conv1d, 4, 3, 3), ...)], "relu": [relu]},
)
linear_no_bias = after("linear_no_bias", _from("linear", nn.Linear, (4, 6), 6, 4, False), {"batch_norm": [_norm1d]})
conv1d = after("conv1d", _from("conv1d convolution", nn.Conv1d, (2, 3, 6), 3, 4, 3), LOW_RANK)
conv_transpose1d = after(
    "conv_transpose1d",
    _from("conv_transpose1d convolution", nn.ConvTranspose1d, (2, 4, 3), 4, 4, 2),
    {"batch_norm": [_norm1d], "relu": [relu]},
)
conv3d = after(
    "conv3d",
    _from("conv3d convolution", nn.Conv3d, (1, 2, 3, 4, 5), 2, 4, 2),
    {"batch_norm": [step("batch_norm", layer(nn.BatchNorm3d, 4), ...)], "relu": [relu]},
)
cube = after(
    "conv2d_cube",
    _from(CONV, nn.Conv2d, (4, 3, 4, 4), 3, 4, 1),
    {label: LOW_RANK[label] for label in ("add_last_dim", "mul_column", "layer_norm", "linear", "transpose", "prelu")},
)

_x = tensor(*OUT)
# What a backend may fold into the operator that follows.
BEFORE = {
    "pad": step(PAD, F.pad, _x, (1, 2, 0, 1)),
    "pad_value": step(PAD, F.pad, _x, (1, 1, 1, 1), value=1.5),
    "pad_cropping": step(PAD, F.pad, _x, (-1, 1, 1, -1)),
    "pad_channels": step(PAD, F.pad, tensor(2, 3, 5, 6), (1, 1, 0, 0, 0, 1)),
    "pad_negative_input": step(PAD, F.pad, tensor(*OUT, values=between(-4, -0.5)), (1, 1, 1, 1)),
    "permute": step("permute", torch.permute, tensor(2, 5, 6, 4), (0, 3, 1, 2)),
    "view": step("view", Tensor.view, tensor(2, 120), *OUT),
    "slice": step("slice", lambda x: x[:, 1:, 1:], tensor(2, 5, 6, 6)),
    "expand": step("expand", Tensor.expand, tensor(2, 1, 5, 6), *OUT),
    "cat": step("cat", torch.cat, [tensor(2, 1, 5, 6), tensor(2, 3, 5, 6, values=_wider)], 1),
}


def before(name: str, consumer: Call, labels: Sequence[str]) -> Cases:
    @cases(name=f"{name}_after", op=consumer.extra_ops, producer={label: BEFORE[label] for label in labels})
    def declared(producer: Call) -> Call:
        return chain(producer, consumer)

    return declared


conv2d_after = before("conv2d", _conv(4, 3, 3, stride=2, padding=(1, 0)), list(BEFORE))
max_pool2d_after = before(
    "max_pool2d", step("max_pool2d", F.max_pool2d, ..., 2), ["pad_negative_input", "pad_value", "permute"]
)
avg_pool2d_after = before(
    "avg_pool2d", step("avg_pool2d", F.avg_pool2d, ..., 3, 2, 1, count_include_pad=False), ["pad", "permute"]
)
conv_transpose2d_after = before("conv_transpose2d", step(TRANSPOSED, layer(nn.ConvTranspose2d, 4, 3, 2), ...), ["pad"])
linear_after = before("linear", step("linear", layer(nn.Linear, 6, 3), ...), ["permute", "view", "slice", "expand"])
