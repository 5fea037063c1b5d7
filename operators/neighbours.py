"""Neighbours that a pass may merge, cancel, reorder or drop."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases.calls import Call
from etsuite.cases.operands import constant, layer, tensor, weight
from etsuite.cases.values import between, positive
from etsuite.operators._chain import CONV, PAD, apply, chain, fork, same, step
from etsuite.operators._declare import cases, forms

X, Y = tensor(2, 4, 5, 6), tensor(2, 4, 5, 6)
ROWS = tensor(3, 4)
_WIDE = between(-300, 300)

twice = forms(
    "twice",
    None,
    tags=["chain"],
    clamp=step("clamp", lambda x: x.clamp(-1, 2).clamp(-1.5, 1), X),
    clamp_disjoint=step("clamp add", lambda x: x + x.clamp(max=0.5).clamp(min=1), X),
    hardtanh_after_linear=step(
        "linear hardtanh", lambda x, d: F.hardtanh(F.hardtanh(d(x), -0.5, 2), -2, 0.5), ROWS, layer(nn.Linear, 4, 5)
    ),
    slice=step("slice", lambda x: x[..., 1:][..., 1:-1], X),
    slice_with_steps=step("slice", lambda x: x[..., 1::2][..., 1::2], tensor(2, 13)),
    cat=step("cat", lambda x, y: torch.cat([y, torch.cat([x, y], 1)], 1), X, Y),
    cat_other_dim=step("cat", lambda x, y, z: torch.cat([torch.cat([x, y], 1), z]), X, Y, tensor(1, 8, 5, 6)),
    pad=step(PAD, lambda x: F.pad(F.pad(x, (1, 0), value=1.5), (1, 1, 0, 1), value=-1.0), X),
    pad_then_crop=step(PAD, lambda x: F.pad(F.pad(x, (-2, 1)), (2, -1)), X),
    view=step("reshape relu", lambda x: x.reshape(8, -1).reshape(-1, 4, 3).relu(), X),
    transpose=step("transpose relu", lambda x: x.transpose(1, 2).transpose(2, 3).relu(), X),
    flip=step("flip", lambda x: x.flip(1, 2).flip(2, 3), X),
    scale=step("mul add", lambda x: (x * -2 + 1) * 0.75 - 2, X),
    mean=step("mean", lambda x: x.mean(1).mean(-1, True), X),
    max_pool2d=step("max_pool2d", lambda x: F.max_pool2d(F.max_pool2d(x, 2, 1), 2, 2, 1), X),
    batch_norm=step("batch_norm", lambda x, m, n: n(m(x)), X, layer(nn.BatchNorm2d, 4), layer(nn.BatchNorm2d, 4)),
    cast_through_int8=step("to", lambda x: x.to(torch.int8).int(), tensor(3, 4, dtype=torch.int32, values=_WIDE)),
)

# What changes nothing is dropped, which may leave an input unused, an output twice, or a delegate empty.
IDLE = {
    "clone": step("clone", torch.clone, ...),
    "view": step("view", Tensor.view, ..., 2, 4, 5, 6),
    "expand": step("expand", Tensor.expand, ..., 2, 4, 5, 6),
    "permute": step("permute", torch.permute, ..., (0, 1, 2, 3)),
    "slice": step("slice", lambda y: y[:, 0:4], ...),
    "pad": step(PAD, F.pad, ..., (0, 0)),
    "cat": step("cat", torch.cat, [...]),
    "times_one": step("mul", torch.mul, ..., 1),
    "plus_zero": step("add", torch.add, ..., 0),
    "max_pool2d": step("max_pool2d", F.max_pool2d, ..., 1),
    "avg_pool2d": step("avg_pool2d", F.avg_pool2d, ..., 1),
    "bilinear": step("upsample_bilinear2d", F.interpolate, ..., (5, 6), mode="bilinear"),
    "dropout": step("dropout", F.dropout, ..., 0.5, False),
}


@cases(op="relu", between=IDLE)
def idle(between: Call) -> Call:
    return chain(step(CONV, layer(nn.Conv2d, 4, 4, 1), X), between, step("relu", torch.relu, ...))


@cases(op="square", tags=["chain"], beside=IDLE)
def idle_output(beside: Call) -> Call:
    """The value is returned both before and after the step."""
    return step("", fork, X, torch.square, same, lambda y: apply(beside, y)).about(*beside.extra_ops)


def _moved(x: Tensor, dims: tuple[int, ...], function: Any, *args: Any) -> Any:
    return function(x.permute(dims), *args)


def _behind(function: Any, ops: str, *args: Any) -> Call:
    return step(ops, _moved, tensor(3, 4, 4, 4), (0, 3, 1, 2), function, *args)


# A permute is pushed through its consumer, whose dimensions must move with it. Equal sizes let a wrong one run.
after_permute = forms(
    "after_permute",
    "permute",
    tags=["chain"],
    slice=_behind(lambda y: y[:, 1:3], "slice"),
    select=_behind(lambda y: y[:, :, 1], "select"),
    sum=_behind(lambda y: y.sum(1), "sum"),
    amax=_behind(lambda y: y.amax((1, -1), True), "amax"),
    argmax=_behind(lambda y: y.argmax(1).int(), "argmax"),
    cumsum=_behind(lambda y: y.cumsum(-1), "cumsum"),
    flip=_behind(lambda y: y.flip(1), "flip"),
    repeat=_behind(lambda y: y.repeat(1, 2, 1, 1), "repeat"),
    unsqueeze=_behind(lambda y: y.unsqueeze(2).relu(), "unsqueeze"),
    split=_behind(lambda y: y.split([1, 3], 1), "split"),
    add_row=_behind(torch.add, "add", tensor(4)),
    add_constant_plane=_behind(torch.add, "add", constant(4, 4)),
    add_unpermuted=step("add", lambda x: x + x.permute(0, 3, 1, 2), tensor(3, 4, 4, 4)),
    where=_behind(lambda y, k: torch.where(y > k, y, k), "where gt", constant(4, 1, 1)),
    cat_itself=_behind(lambda y: torch.cat([y, y], 1), "cat"),
    cat_itself_and_other=_behind(lambda y, z: torch.cat([y, z, y], 2), "cat", tensor(3, 4, 4, 4)),
)


def _joined(x: Tensor, y: Tensor, function: Any, *args: Any) -> Any:
    return function(torch.cat([x, y, x], 1), *args)


# One operand stands twice in the list, which a pass that goes by a node's distinct inputs overlooks.
after_cat = forms(
    "after_cat",
    "cat",
    tags=["chain", "shared"],
    transpose=step("transpose", _joined, X, Y, torch.transpose, 1, 3),
    transpose_size1=step("transpose", _joined, tensor(4, 1, 1), tensor(4, 1, 1), torch.transpose, 0, 1),
    view=step("reshape", _joined, X, Y, torch.reshape, (2, 12, 30)),
    slice_across=step("slice", _joined, X, Y, lambda z: z[:, 3:9]),
    slice_of_one=step("slice", _joined, X, Y, lambda z: z[:, 4:8]),
    split=step("split", _joined, X, Y, torch.split, 6, 1),
    conv2d=step(CONV, _joined, X, Y, layer(nn.Conv2d, 12, 3, 2)),
    relu=step("relu", _joined, X, Y, torch.relu),
)


def _scaled(x: Tensor, conv: Any, factor: Any) -> Tensor:
    return conv(x) * factor


_conv = layer(nn.Conv2d, 4, 4, 3, padding=1)
# A factor after a convolution can go into its weights, if it is one for each channel and nothing else reads them.
scaled_conv = forms(
    "scaled_conv2d",
    [*CONV.split(), "mul"],
    tags=["chain"],
    scalar=step("", _scaled, X, _conv, -1.5),
    rank0=step("", _scaled, X, _conv, constant(values=positive)),
    one_element_rank5=step("", _scaled, X, _conv, constant(1, 1, 1, 1, 1, values=positive)),
    per_channel_then_relu=step("relu", lambda *args: _scaled(*args).relu(), X, _conv, weight(4, 1, 1)),
    grouped=step("", _scaled, X, layer(nn.Conv2d, 4, 4, 1, groups=2), weight(4, 1, 1)),
    twice=step("", lambda x, c: c(x) * 2 * -1.5, X, _conv),
    shared=step("", lambda x, y, c: (c(x) * 2, c(y)), X, Y, _conv),
    shared_two_factors=step("", lambda x, y, c: (c(x) * 2, c(y) * -1.5), X, Y, _conv),
    conv1d=step("conv1d", _scaled, tensor(2, 4, 6), layer(nn.Conv1d, 4, 4, 3), weight(4, 1)),
    unbatched=step("", _scaled, tensor(4, 4, 4), _conv, weight(4, 1)).tagged("unbatched"),
)
