"""Graphs that `etsuite fuzz` found and shrank. Each shows a fault that no other family does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases.operands import constant, layer, state, tensor, weight
from etsuite.cases.values import between
from etsuite.operators._chain import CONV, TRANSPOSED, fork, same
from etsuite.operators._chain import step as graph
from etsuite.operators._declare import forms

_IMAGE, _SIGNAL, _ROWS = tensor(2, 4, 5, 6), tensor(2, 4, 7), tensor(3, 4)
_VOLUME = tensor(1, 4, 3, 5, 6)
_NARROW = tensor(2, 4, 5, 6, values=between(-0.1, 0.1))  # a variance so small that eps matters
_CONV1D, _CONV3D = "conv1d convolution", "conv3d convolution"


def _attention(x: Tensor, values: Tensor, conv: Any) -> Tensor:
    y = conv(x)
    return F.scaled_dot_product_attention(y, y, values)


def _shared_conv1d(x: Tensor, y: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    return F.conv1d(x, filters), F.conv1d(y, filters)


# The functions of torch itself leave a default eps out of the exported call. Those of torch.nn write it.
default_eps = forms(
    "default_eps",
    None,
    layer_norm=graph("layer_norm", torch.layer_norm, _NARROW, [6], weight(6), weight(6)),
    group_norm=graph("group_norm", torch.group_norm, _NARROW, 2, weight(4), weight(4)),
)
_conv, _linear = layer(nn.Conv2d, 4, 4, 1), layer(nn.Linear, 4, 4)
returned = forms(
    "returned_and_read",
    None,
    tags=["chain"],
    conv2d_sigmoid=graph(f"{CONV} sigmoid", fork, _IMAGE, _conv, same, torch.sigmoid),
    conv2d_scalar=graph(f"{CONV} sub", fork, _IMAGE, _conv, same, lambda y: y - 3),
    add_grouped_transposed=graph(
        f"add {TRANSPOSED}",
        lambda x, y, conv: fork(x, y.add, same, conv),
        _IMAGE,
        _IMAGE,
        layer(nn.ConvTranspose2d, 4, 4, 2, 2, groups=2),
    ),
    linear_clamp_cat=graph(
        "linear clamp cat",
        lambda x, linear, z: fork(x, linear, same, lambda y: torch.cat([z, y.clamp(0, 1)], 1)),
        _ROWS,
        _linear,
        _ROWS,
    ),
)
found = forms(
    "found",
    None,
    tags=["chain"],
    counting_buffer=graph("add", lambda x, total: x + total.add_(0.125), _ROWS, state(4)).tagged("state"),
    shared_conv1d=graph(_CONV1D, _shared_conv1d, _SIGNAL, _SIGNAL, weight(4, 4, 1)).tagged("shared"),
    attention_after_conv2d=graph(f"{CONV} scaled_dot_product_attention", _attention, _IMAGE, _IMAGE, _conv),
    attention_flattened=graph(
        "scaled_dot_product_attention flatten", lambda x: F.scaled_dot_product_attention(x, x, x).flatten(1), _IMAGE
    ),
    cat_before_transposed_conv1d=graph(
        "cat conv_transpose1d convolution",
        lambda x, y, conv: conv(torch.cat([y, x], 1)),
        _SIGNAL,
        constant(2, 4, 7),
        layer(nn.ConvTranspose1d, 8, 16, 2, 2, output_padding=1, groups=8, bias=False),
    ),
    conv3d_stride_3=graph(_CONV3D, layer(nn.Conv3d, 4, 8, 1, (1, 3, 1)), _VOLUME),
    conv3d_padded_depth=graph(_CONV3D, layer(nn.Conv3d, 2, 2, (2, 1, 1), padding=(2, 0, 0)), tensor(1, 2, 2, 2, 2)),
    transposed_one_row=graph(TRANSPOSED, layer(nn.ConvTranspose2d, 2, 2, (2, 1), 2, (1, 0), 1), tensor(2, 2, 1, 2)),
)
# The compiler of an NPU gets these wrong, though the graph that it is given is right.
_line = layer(nn.Conv1d, 7, 8, 3, padding=1)
compiled = forms(
    "compiled",
    None,
    tags=["chain"],
    returned_and_pooled=graph(
        f"{CONV} adaptive_avg_pool2d",
        fork,
        tensor(1, 6, 4, 6),
        layer(nn.Conv2d, 6, 8, 3),
        same,
        lambda y: F.adaptive_avg_pool2d(y, 1),
    ),
    sigmoid_before_conv1d=graph(f"sigmoid {_CONV1D}", lambda x, conv: conv(x.sigmoid()), tensor(1, 7, 2), _line),
    conv1d_sigmoid_pad=graph(
        f"{_CONV1D} sigmoid pad", lambda x, conv: F.pad(conv(x).sigmoid(), (1, 1, 1, 1)), tensor(1, 7, 4), _line
    ),
    grouped_conv3d=graph(_CONV3D, layer(nn.Conv3d, 8, 4, 1, (3, 1, 1), groups=2), tensor(1, 8, 8, 7, 2)),
    depthwise_conv3d=graph(_CONV3D, layer(nn.Conv3d, 3, 3, 1, groups=3), tensor(1, 3, 2, 2, 6)),
    slice_amax=graph("slice amax", lambda x: x[:, :10].amax(1, keepdim=True), tensor(2, 50)),
    slice_mm=graph("slice mm", lambda x, y: torch.mm(x[:, 6:], y), tensor(1, 10), tensor(4, 4)),
    slice_sum=graph("slice sum", lambda x: x[..., :5].sum(3, keepdim=True), tensor(1, 6, 7, 12)),
    cat_minimum=graph(
        "cat minimum",
        lambda x, y, z: torch.minimum(torch.cat([x, y], 1), z),
        tensor(2, 1, 3),
        tensor(2, 4, 3),
        tensor(2, 5, 3, values=between(-7, 7)),
    ),
    strided_multiplier=graph(_CONV1D, layer(nn.Conv1d, 5, 10, 3, 3, 1, groups=5), tensor(1, 5, 9)),
)
