"""Every way in which a module can hold or compute a constant, for the operators that backends fold one into."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etsuite.cases import axes as ax
from etsuite.cases.operands import constant, index, mask, tensor, weight
from etsuite.cases.values import exactly, positive
from etsuite.operators._chain import CONV, step
from etsuite.operators._declare import forms

X, ROWS = tensor(2, 4, 5, 6), tensor(3, 4)
_NORM = (constant(4), constant(4, values=positive), weight(4, values=positive), weight(4))


def _conv_norm(x: Tensor, kernel: Tensor, bias: Tensor, *norm: Any) -> Tensor:
    return F.batch_norm(F.conv2d(x, kernel, bias), *norm)


held = forms(
    "held",
    None,
    cross=[
        *(ax.as_frozen, ax.as_buffers, ax.as_unsaved_buffers, ax.as_attributes),
        *(ax.offset_views, ax.transposed_views),
    ],
    add=step("add", torch.add, X, weight(5, 6)),
    mul_rank0=step("mul", torch.mul, X, weight(values=positive)),
    cat=step("cat", torch.cat, [ROWS, weight(2, 4)]),
    linear=step("linear", F.linear, ROWS, weight(5, 4), weight(5)),
    matmul=step("matmul", torch.matmul, tensor(2, 3, 4), weight(2, 4, 5)),
    conv2d=step(CONV, F.conv2d, X, weight(3, 4, 2, 3), weight(3)),
    conv1d=step("conv1d convolution", F.conv1d, tensor(2, 4, 6), weight(3, 4, 2), weight(3)),
    conv_transpose2d=step("conv_transpose2d convolution", F.conv_transpose2d, X, weight(4, 3, 2, 3), weight(3)),
    batch_norm=step("batch_norm", F.batch_norm, X, *_NORM),
    conv2d_batch_norm=step(f"{CONV} batch_norm", _conv_norm, X, weight(4, 4, 2, 3), weight(4), *_NORM),
    layer_norm=step("layer_norm", F.layer_norm, X, (5, 6), weight(5, 6), weight(5, 6)),
    prelu=step("prelu", F.prelu, X, weight(4)),
    embedding=step("embedding", F.embedding, index(2, 3, below=7, dtype=torch.int32), weight(7, 4)),
)

# Backends work out ahead of time what depends on no input.
folded = forms(
    "folded",
    "add",
    tags=["chain"],
    rank0=step("exp", lambda x, k: x + k.exp(), ROWS, weight()),
    permuted=step("permute", lambda x, k: x + k.permute(2, 0, 1), X, weight(5, 6, 4)),
    sliced=step("slice", lambda x, k: x + k[1:4], ROWS, weight(6, 4)),
    strided=step("slice", lambda x, k: x + k[:, ::2], ROWS, weight(3, 8)),
    selected=step("select", lambda x, k: x + k[-1], ROWS, weight(2, 4)),
    expanded=step("expand", lambda x, k: x + k.expand(3, 4), ROWS, weight(3, 1)),
    joined=step("cat", lambda x, a, b: x + torch.cat([a, b]), ROWS, weight(1, 4), constant(2, 4)),
    reduced=step("mean", lambda x, k: x + k.mean(0), ROWS, weight(3, 4)),
    padded=step("pad", lambda x, k: x + F.pad(k, (1, 1), value=0.5), ROWS, weight(2)),
    cast=step("to", lambda x, k: x + k.float(), ROWS, constant(4, dtype=torch.int32)),
    compared=step("gt where", lambda x, k: x + torch.where(k > 0.5, x, -x), ROWS, constant(4)),
    also_used_plain=step("neg mul", lambda x, k: x * k + -k, ROWS, weight(4)),
    linear_of_constants=step("linear", lambda x, k, w: x + F.linear(k, w), ROWS, constant(3, 5), weight(4, 5)),
    literal=step("lift_fresh_copy", lambda x: x + torch.tensor([0.5, -1.0, 2.0, 1.5]), ROWS),
    literal_rank0=step("lift_fresh_copy", lambda x: x + torch.tensor(1.5), ROWS),
    two_fulls=step("full mul", lambda x: x * torch.full((4,), 2.0) + torch.full((4,), -1.5), ROWS),
    zeros_with_unlike_signs=step(
        "atan2",
        lambda x, a, b: torch.atan2(a, x) + 2 * torch.atan2(b, x),
        ROWS,
        constant(4, values=exactly(0.0)),
        constant(4, values=exactly(-0.0)),
    ),
    both_choices=step("where", lambda x, m, k: x + torch.where(m, k, -k), ROWS, mask(3, 4), weight(4)),
)
