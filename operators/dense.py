"""Much to get wrong in few cases, for the smoke tier.

No argument has its default, and none is the same in height and width. Related operators share a program.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases.calls import Call
from etsuite.cases.case import Cases
from etsuite.cases.operands import constant, index, layer, mask, tensor, weight
from etsuite.cases.values import between, exactly, nonzero, positive, ties, unit, wide
from etsuite.operators._chain import CONV, PAD, TRANSPOSED, chain, step, together
from etsuite.operators._declare import cases

SHAPE = (2, 3, 4, 5)
X, Y, ROW = tensor(*SHAPE), tensor(*SHAPE), tensor(5)
IMAGE = tensor(2, 4, 9, 11)
_POSITIVE, _UNIT, _WIDE = (tensor(*SHAPE, values=values) for values in (positive, unit, wide))
_DIVISOR, _TIED = tensor(4, 1, values=nonzero), (tensor(*SHAPE, values=ties), tensor(4, 5, values=ties))
_INTEGERS, _SHIFTS = tensor(4, 5, dtype=torch.int32), tensor(5, dtype=torch.int32, values=between(0, 3))
_FLAGS = tensor(3, 4, 5, dtype=torch.bool), tensor(3, 4, 1, dtype=torch.bool)


def _dense(**calls: Call) -> Cases:
    return cases(op=None, name="dense", smoke=True, form=calls)(lambda form: form)


def _each(names: str, *operands: Any) -> list[Call]:
    return [step(name, getattr(torch, name), *operands) for name in names.split()]


def _layer(ops: str, kind: Any, source: Any, *args: Any, **options: Any) -> Call:
    return step(ops, layer(kind, *args, **options), source)


def _after_conv(*steps: Call) -> Call:
    """Backends keep a convolution's result in another layout, where every dimension has another number."""
    return chain(_layer(CONV, nn.Conv2d, tensor(2, 3, 6, 8), 3, 4, (2, 3)), *steps)


elementwise = _dense(
    signs_and_roundings=together(*_each("neg sign ceil round square cos erf", X)),
    hyperbolic=together(
        *_each("sinh cosh asinh", X),
        *_each("atanh tan", _UNIT),
        step("acosh", torch.acosh, tensor(4, 5, values=between(1.2, 4))),
    ),
    inverse_trigonometric=together(*_each("asin acos", _UNIT), *_each("atan", _WIDE)),
    near_one=together(
        *_each("expm1", X),
        *_each("log1p", _POSITIVE),
        step("elu", F.elu, X, 1.7),
        step("selu", F.selu, X),
        step("celu", F.celu, X, 0.6),
    ),
    activations=together(
        step("logit", torch.logit, tensor(4, 5, values=between(0.01, 0.99)), 0.15),
        step("softplus", F.softplus, _WIDE, 1.5, 4),
        step("glu", F.glu, X, 2),
        step("hardtanh", F.hardtanh, X, -0.75, 1.25),
        step("clamp", torch.clamp, X, max=0.75),
        step("clamp", torch.clamp, X, min=-0.25),
    ),
    error_function_inverse=together(*_each("erfinv", _UNIT)),
    powers=together(
        *(step("pow", torch.pow, _POSITIVE, exponent) for exponent in (3, -2, 1.7)),
        step("pow", torch.pow, _POSITIVE, tensor(4, 1, values=between(-1.5, 2))),
    ),
    scaled_sums=together(
        step("sub", torch.sub, X, ROW, alpha=0.75),
        step("add", torch.add, ROW, Y, alpha=-2),
        step("rsub", torch.rsub, X, 1.5),
    ),
    divisions=together(
        *(step("div", torch.div, X, _DIVISOR, rounding_mode=mode) for mode in (None, "floor", "trunc")),
        *_each("remainder floor_divide", X, _DIVISOR),
    ),
    comparisons=together(*_each("ne ge le lt", *_TIED), step("le", torch.le, _TIED[0], 0.5)),
    logic=together(
        *_each("logical_or logical_xor", *_FLAGS),
        *_each("logical_not", _FLAGS[0]),
        step("any", torch.any, _FLAGS[0], (0, 2), True),
        step("any", torch.any, _FLAGS[0], 1),
    ),
    integers=together(*_each("bitwise_left_shift bitwise_right_shift sub mul", _INTEGERS, _SHIFTS)),
    choices=together(
        step("where", torch.where, mask(4, 1), X, -1.5),
        step("clamp", torch.clamp, X, tensor(5, values=between(-1.5, 0)), tensor(4, 1, values=between(0.5, 2))),
        step("tril", torch.tril, X, -1),
        step("triu", torch.triu, X, 2),
    ),
    casts=together(
        step("to to_copy", Tensor.to, _WIDE, torch.int32),
        step("to to_copy", Tensor.to, _FLAGS[0], torch.float32),
        step("to to_copy", Tensor.to, _INTEGERS, torch.float32),
    ),
)

layers = _dense(
    conv2d=_layer(CONV, nn.Conv2d, IMAGE, 4, 6, (2, 3), (3, 2), (2, 1), (1, 2)),
    conv2d_grouped=_layer(CONV, nn.Conv2d, IMAGE, 4, 6, (3, 2), (2, 3), (1, 2), (2, 1), groups=2, bias=False),
    conv2d_depthwise=_layer(CONV, nn.Conv2d, IMAGE, 4, 8, (2, 3), (2, 3), (1, 0), (3, 2), groups=4),
    conv2d_unpadded=_layer(CONV, nn.Conv2d, IMAGE, 4, 3, (2, 3), (4, 3)),
    conv1d=_layer("conv1d convolution", nn.Conv1d, tensor(2, 4, 14), 4, 6, 4, 3, 1, 2),
    conv3d=_layer(
        "conv3d convolution", nn.Conv3d, tensor(1, 2, 6, 7, 9), 2, 3, (1, 2, 3), (3, 2, 1), (0, 1, 2), (1, 3, 2)
    ),
    conv_transpose2d=_layer(TRANSPOSED, nn.ConvTranspose2d, tensor(2, 4, 4, 5), 4, 6, (4, 3), (3, 2), (2, 1), (1, 0)),
    conv_transpose2d_grouped=_layer(
        TRANSPOSED, nn.ConvTranspose2d, tensor(2, 4, 3, 4), 4, 6, (2, 3), (2, 3), (0, 1), groups=2
    ),
    max_pool2d=together(
        step("max_pool2d", F.max_pool2d, IMAGE, (2, 3), (3, 2), (0, 1)),
        step("max_pool2d", F.max_pool2d, IMAGE, (3, 2), (1, 2), (1, 0), (2, 3)),
        step("max_pool2d", F.max_pool2d, IMAGE, (4, 3), (4, 5)),
        step("max_pool1d", F.max_pool1d, tensor(2, 3, 12), 4, 3, 1),
    ),
    avg_pool2d=together(
        step("avg_pool2d", F.avg_pool2d, IMAGE, (2, 3), (3, 2), (0, 1), False, False),
        step("avg_pool2d", F.avg_pool2d, IMAGE, (3, 4), (2, 3), (1, 2), True, True),
        step("avg_pool2d", F.avg_pool2d, IMAGE, (3, 2), (1, 2), divisor_override=5),
        step("adaptive_avg_pool2d", F.adaptive_avg_pool2d, IMAGE, (2, 3)),
    ),
    resizing=together(
        step("upsample_bilinear2d", F.interpolate, X, (7, 12), mode="bilinear", align_corners=True),
        step("upsample_bilinear2d", F.interpolate, X, (9, 3), mode="bilinear"),
        step("upsample_nearest2d", F.interpolate, X, scale_factor=(3.0, 2.0)),
    ),
    norms=together(
        _layer("layer_norm", nn.LayerNorm, X, (4, 5), 0.3),
        _layer("group_norm", nn.GroupNorm, tensor(2, 6, 4, 5), 3, 6, 0.2),
        step("rms_norm", F.rms_norm, X, (5,), weight(5), 0.4),
    ),
    batch_norm1d=together(
        _layer("batch_norm", nn.BatchNorm1d, tensor(2, 3, 7), 3, 0.2, 0.6),
        _layer("batch_norm", nn.BatchNorm1d, tensor(2, 4, 5), 4, 0.3, affine=False),
    ),
    products=together(
        step("matmul", torch.matmul, X, tensor(3, 5, 2)),
        step("mm", torch.mm, tensor(3, 4), weight(4, 6)),
        step("einsum", torch.einsum, "bhij,bhkj->bhki", X, Y),
    ),
    addmm=step("addmm", torch.addmm, tensor(3, 1), tensor(3, 4), tensor(4, 5), beta=0.5, alpha=-1.5),
    attention=step(
        "scaled_dot_product_attention",
        F.scaled_dot_product_attention,
        *(tensor(2, 3, length, 8) for length in (4, 6, 6)),
        attn_mask=constant(4, 6),
        scale=0.7,
    ),
)

reductions = _dense(
    sums=together(
        step("sum", torch.sum, X, (-1, 1)),
        step("mean", torch.mean, X, (0, 2)),
        step("mean", torch.mean, X, (-2, -1), True),
        step("prod", torch.prod, _POSITIVE, 1),
        step("cumsum", torch.cumsum, X, -2),
    ),
    extremes=together(
        step("amin", torch.amin, X, (0, -1)),
        step("amax", torch.amax, X, (1, 2)),
        step("max", lambda x: x.max(2, True).values, X),
        step("min", lambda x: x.min(-2).values, X),
    ),
    spreads=together(
        step("var", torch.var, X, (1, 3), correction=2, keepdim=True),
        step("linalg_vector_norm", torch.linalg.vector_norm, X, 1, (0, 2), True),
        step("linalg_vector_norm", torch.linalg.vector_norm, X, 2, -2),
        step("cosine_similarity", F.cosine_similarity, X, Y, 2, 0.5),
    ),
)


def _put(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    x = x.clone()
    x[:, rows] = values
    return x


_ROWS = index(2, below=3, dtype=torch.int32, unique_along=0)
_SOME_ROWS = constant(3, dtype=torch.int32, values=exactly([2, 0, 2]))
moves = _dense(
    slices=together(
        step("slice", lambda x: x[:, 1:, -7:-1:2, 2::3], IMAGE),
        step("select", torch.select, X, -2, -3),
        step("split", torch.split, IMAGE, 4, -1),
        step("unbind", torch.unbind, X, 1),
    ),
    scatters=together(
        step("slice_scatter", torch.slice_scatter, X, tensor(2, 3, 2, 5), 2, 1, 3),
        step("slice_scatter", torch.slice_scatter, X, tensor(2, 3, 4, 2), -1, 1, 5, 2),
        step("select_scatter", torch.select_scatter, X, tensor(2, 3, 5), 2, -3),
    ),
    shifts=together(
        step("roll", torch.roll, X, (1, -2), (2, 3)),
        step("flip", torch.flip, X, (-1, 1)),
        step("repeat", Tensor.repeat, tensor(2, 3), 3, 1, 2),
        step("unfold", Tensor.unfold, tensor(2, 9, 3), 1, 4, 2),
        step("pixel_unshuffle", F.pixel_unshuffle, tensor(1, 2, 4, 6), 2),
    ),
    pads=together(
        step(PAD, F.pad, X, (1, 2, 3, 0, 0, 1), value=-1.5),
        step("reflection_pad2d pad", F.pad, X, (1, 2, 3, 0), "reflect"),
        step("replication_pad2d pad", F.pad, X, (2, 0, 1, 3), "replicate"),
    ),
    lookups=together(
        step("index_select", torch.index_select, tensor(2, 3, 5), 1, _ROWS),
        step("index", lambda x, i, j: x[i, j], tensor(3, 4, 5), _ROWS, index(3, 1, below=4, dtype=torch.int32)),
        step("embedding", F.embedding, index(2, 3, below=7, dtype=torch.int32), weight(7, 4)),
        step("index_select", torch.index_select, X, 2, _SOME_ROWS),
    ),
    index_put=step("index_put", _put, tensor(2, 3, 5), _ROWS, tensor(2, 2, 5)),
    seven_joined=step("cat", torch.cat, [tensor(2, 3, height, 5) for height in (1, 2, 3, 1, 4, 2, 5)], -2),
    squeezes=chain(
        step("squeeze", torch.squeeze, tensor(2, 1, 3, 1), (1, -1)),
        step("exp", torch.exp, ...),
        step("unsqueeze", torch.unsqueeze, ..., -1),
    ),
    conv2d_cat=_after_conv(step("cat", torch.cat, [tensor(2, 4, 2, 6), ..., constant(2, 4, 1, 6)], 2)),
    conv2d_slice_pad=_after_conv(
        step("slice", lambda y: y[:, 1:3, -4:, 2:5], ...), step(PAD, F.pad, ..., (1, 2, 3, 0, 0, 1), value=0.5)
    ),
    conv2d_permute=_after_conv(
        step("permute", torch.permute, ..., (2, 0, 3, 1)), step("mul", torch.mul, ..., weight(6, 1))
    ),
    conv2d_reductions=_after_conv(
        step("prelu", layer(nn.PReLU, 4), ...),
        step("amax mean", lambda y: (y.amax(2, True), y.mean((2, 3), True)), ...),
    ),
)
