"""Every ordered pair within a small set of operators, where the fault lies in neither alone."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from etsuite.cases.calls import Call
from etsuite.cases.case import Cases
from etsuite.cases.operands import mask, tensor, weight
from etsuite.operators._chain import PAD, chain, same, step
from etsuite.operators._declare import cases

SHAPE = (2, 4, 6, 4)


def pairs(name: str, firsts: Mapping[str, Call], seconds: Mapping[str, Call]) -> Cases:
    start = step("", same, tensor(*SHAPE))
    calls = {f"{a}-{b}": chain(start, first, second) for a, first in firsts.items() for b, second in seconds.items()}
    return cases(name=name, op=None, pair=calls)(lambda pair: pair)


# Backends rewrite these into slices, views and permutes, and then merge and reorder those.
MOVES = {
    "select": step("select", lambda y: y.select(min(1, y.dim() - 1), 1), ...),
    "slice": step("slice", lambda y: y[..., 1:3], ...),
    "strided": step("slice", lambda y: y[..., ::2], ...),
    "flatten": step("flatten view", torch.flatten, ...),
    "unflatten": step("unflatten view", torch.unflatten, ..., -1, (-1, 2)),
    "transpose": step("transpose", torch.transpose, ..., 0, -1),
    "repeat": step("repeat", lambda y: y.repeat(*[1] * (y.dim() - 1), 2), ...),
}
moves = pairs("two_moves", MOVES, MOVES)

# A quantizer gives these outputs a fixed scale, or their input's, or one that is not centred on zero.
SCALED = {
    "relu": step("relu", torch.relu, ...),
    "clamp": step("clamp", torch.clamp, ..., -1.0, 0.5),
    "neg": step("neg", torch.neg, ...),
    "max_pool2d": step("max_pool2d", F.max_pool2d, ..., 3, 1, 1),
    "sigmoid": step("sigmoid", torch.sigmoid, ...),
    "tanh": step("tanh", torch.tanh, ...),
    "softmax": step("softmax", torch.softmax, ..., -1),
}
# And these may take it over.
SHARING = {
    "neg": SCALED["neg"],
    "times_negative": step("mul", Tensor.mul, ..., -1.5),
    "cat": step("cat", torch.cat, [..., tensor(*SHAPE)], 1),
    "where": step("where", torch.where, mask(*SHAPE), ..., weight(4)),
    "maximum": step("maximum", torch.maximum, ..., weight(4)),
    "pad": step(PAD, F.pad, ..., (1, 2), value=-0.5),
    "avg_pool2d": step("avg_pool2d", F.avg_pool2d, ..., 2),
    "cumsum": step("cumsum", torch.cumsum, ..., 1),
}
scales = pairs("two_scales", SCALED, SHARING)
