"""What users' models have and single operators do not: written inputs, odd strides, far bounds and joined heads."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases import axes as ax
from etsuite.cases.operands import constant, dynamic, index, layer, state, tensor, weight
from etsuite.cases.values import between
from etsuite.operators._chain import CONV
from etsuite.operators._chain import step as graph
from etsuite.operators._declare import forms

IMAGE, ROWS = tensor(2, 4, 5, 6), tensor(3, 4)


def dense(inputs: int = 4, outputs: int = 4) -> Any:
    return layer(nn.Linear, inputs, outputs)


def pointwise(channels: int = 4) -> Any:
    return layer(nn.Conv2d, 4, channels, 1)


def _overwrite(x: Tensor, cache: Tensor, function: Any) -> Tensor:
    cache.copy_(function(x))
    return x.sigmoid()


def _overwrite_scaled(x: Tensor, cache: Tensor, bias: Tensor, matrix: Tensor) -> Tensor:
    return _overwrite(x, cache, lambda rows: torch.addmm(bias, rows, matrix, alpha=2.0))


def _write_slice(x: Tensor, cache: Tensor) -> Tensor:
    cache[:, 1:3] += x
    return x * 2


def _write_both(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    second.mul_(x)
    first.sub_(x)
    return x.tanh()


# No output shows what is written, so only judging the inputs can find a fault in it.
written_input = forms(
    "written_input",
    "copy",
    vary=[ax.dynamic_batch],
    linear=graph("linear sigmoid", _overwrite, ROWS, tensor(3, 4), dense()),
    addmm_alpha=graph("addmm sigmoid", _overwrite_scaled, ROWS, tensor(3, 5), weight(5), weight(4, 5)),
    conv2d=graph(f"{CONV} sigmoid", _overwrite, IMAGE, tensor(2, 4, 5, 6), pointwise()),
    slice=graph("slice_scatter add mul", _write_slice, tensor(3, 2), tensor(3, 4)),
    two_inputs=graph("mul sub tanh", _write_both, ROWS, tensor(3, 4), tensor(3, 4)),
)


def _transposed(*shape: int) -> Any:
    return dataclasses.replace(tensor(*shape), view="transposed")


transposed_input = forms(
    "transposed_input",
    None,
    tags=["strided"],
    linear=graph("linear", lambda x, d: d(x), _transposed(2, 3, 4), dense()),
    add=graph("add", torch.add, _transposed(2, 3, 4), tensor(2, 3, 4)),
    softmax=graph("softmax", lambda x: x.softmax(-1), _transposed(3, 4)),
    conv2d=graph(CONV, lambda x, c: c(x), _transposed(2, 4, 5, 6), pointwise()),
)

_LENGTH = dynamic("length", 2, 256, example=3)
far_bound = forms(
    "far_bound",
    None,
    linear=graph("linear", lambda x, d: d(x), tensor(1, _LENGTH, 4), dense()),
    softmax=graph("softmax", lambda x: x.softmax(-1), tensor(2, _LENGTH)),
    conv1d=graph("conv1d convolution", lambda x, c: c(x), tensor(1, 4, _LENGTH), layer(nn.Conv1d, 4, 3, 1)),
)


def _detect(x: Tensor, boxes: Any, scores: Any) -> Tensor:
    return torch.cat([boxes(x).sigmoid() * 640, scores(x).sigmoid()], 1).flatten(2)


# The parts of a joined output share one scale once they are quantized.
joined_head = forms(
    "joined_head",
    None,
    tags=["chain"],
    boxes_and_scores=graph(f"{CONV} sigmoid mul cat", _detect, IMAGE, pointwise(), pointwise(7)),
    like_ranges=graph("linear cat", lambda x, a, b: torch.cat([a(x), b(x)], -1), ROWS, dense(), dense(4, 6)),
    stacked=graph("linear mul stack", lambda x, a, b: torch.stack([a(x) * 500, b(x)]), ROWS, dense(), dense()),
)

# A quantizer folds the norm into the layer before it, whose own output is still needed.
folded_norm = forms(
    "folded_norm",
    ("batch_norm", "add"),
    tags=["chain"],
    conv2d=graph(CONV, lambda x, c, n: n(y := c(x)) + y, IMAGE, pointwise(), layer(nn.BatchNorm2d, 4)),
    linear=graph("linear", lambda x, d, n: n(y := d(x)) + y, ROWS, dense(), layer(nn.BatchNorm1d, 4)),
)


def _with_its_mean(x: Tensor, project: Any) -> tuple[Tensor, Tensor]:
    normalized = F.layer_norm(project(x), [12])
    return normalized, normalized.mean(-1)


_WIDE = tensor(2, 4, 12)
# Right answers that differ from eager's by far more than their own size would allow.
ill_conditioned = forms(
    "ill_conditioned",
    "linear",
    tags=["chain"],
    mean_of_normalized=graph("layer_norm mean", _with_its_mean, _WIDE, dense(12, 12)),
    floor_of_tanh=graph("mul tanh floor", lambda x, d: (d(x) * 16).tanh().floor(), _WIDE, dense(12, 12)),
    sigmoid_reaches_one=graph("mul sigmoid ge", lambda x, d: (d(x) * 32).sigmoid() >= 1, _WIDE, dense(12, 12)),
)


def _attend(x: Tensor, position: Tensor, keys: Tensor, project: Any) -> Tensor:
    keys.index_copy_(0, position, project(x))
    return (x @ keys.T).softmax(-1) @ keys


def _rounded(x: Tensor, scale: float, low: int = -128) -> Tensor:
    import executorch.exir  # noqa: F401  # registers the operators

    operators, options = torch.ops.quantized_decomposed, (scale, 0, low, 127, torch.int8)
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *options), *options)


def _quantized_linear(x: Tensor, integers: Tensor) -> Tensor:
    x = _rounded(x, 0.025)
    matrix = torch.ops.quantized_decomposed.dequantize_per_tensor(integers, 0.01, 0, -127, 127, torch.int8)
    return _rounded(F.linear(x, matrix), 0.08)


def _weight_normed(*args: Any) -> nn.Module:
    return nn.utils.parametrizations.weight_norm(nn.Conv1d(*args))


def _exported(*args: Any) -> nn.Module:
    module = torch.export.export(nn.Linear(*args), (torch.zeros(3, args[0]),)).module(check_guards=False)
    return torch.fx.GraphModule(module, module.graph)  # which, unlike the exported one, has an eval mode


_INTEGERS = constant(5, 4, dtype=torch.int8, values=between(-100, 100))
module_kind = forms(
    "module_kind",
    None,
    weight_norm=graph("conv1d convolution", lambda x, c: c(x), tensor(1, 4, 12), layer(_weight_normed, 4, 3, 4)),
    exported=graph("linear", lambda x, d: d(x), ROWS, layer(_exported, 4, 5)),
    already_quantized=graph("linear", _quantized_linear, ROWS, _INTEGERS),
    cache_of_trainable_weights=graph(
        "linear index_copy matmul softmax", _attend, tensor(1, 4), index(1, below=6), state(6, 4), dense()
    ),
    no_inputs=graph("add mul", lambda count: count.add_(1.5) * 2, state(3)),
)
