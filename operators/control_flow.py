"""Branches and loops that the program decides as it runs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

from etsuite.cases.calls import Call
from etsuite.cases.operands import constant, layer, mask, tensor
from etsuite.cases.values import exactly
from etsuite.operators._chain import CONV, step
from etsuite.operators._declare import cases, forms

ROWS = tensor(3, 4)
_dense = layer(nn.Linear, 4, 4)


def _cond(flag: Tensor, first: Any, second: Any, *operands: Tensor) -> Any:
    return torch.cond(flag, lambda *xs: first(*xs), lambda *xs: second(*xs), operands)


@cases(
    op="cond",
    tags=["chain", "control_flow"],
    branches={
        "elementwise": ("add mul", torch.add, torch.mul, ROWS, tensor(3, 4)),
        "linear": ("linear", _dense, layer(nn.Linear, 4, 4), ROWS),
        "shared_linear": ("linear", _dense, _dense, ROWS),
        "conv2d": (f"{CONV} relu", layer(nn.Conv2d, 4, 4, 1), torch.relu, tensor(2, 4, 5, 6)),
        "scalars": ("add mul", lambda x: x + 1.5, lambda x: x * -2, ROWS),
        "two_outputs": ("add sub", lambda x: (x + 1, x - 1), lambda x: (x - 2, x + 2), ROWS),
        "unused_operand": ("neg", lambda x, _: -x, lambda _, y: -y, ROWS, tensor(3, 4)),
    },
    taken=[True, False],
)
def cond(branches: tuple[Any, ...], taken: bool) -> Call:
    return step(branches[0], _cond, mask(1, values=exactly(taken)), *branches[1:])


def _repeat(count: Tensor, x: Tensor, body: Any) -> Tensor:
    return torch.while_loop(lambda n, _: n > 0, lambda n, y: (n - 1, body(y)), (count, x))[1] * 2


def _times(count: int, dtype: torch.dtype = torch.int64) -> Any:
    return tensor(dtype=dtype, values=exactly(count))


def _running(x: Tensor, start: Tensor) -> Any:
    return scan(lambda total, row: (total + row, total * row), start, x)


loops = forms(
    "loop",
    None,
    tags=["chain", "control_flow"],
    while_linear=step("while_loop linear", _repeat, _times(3), ROWS, _dense),
    while_elementwise=step("while_loop mul add", _repeat, _times(3), ROWS, lambda y: y * 0.5 + 1),
    while_never=step("while_loop neg", _repeat, _times(0), ROWS, torch.neg),
    while_int32=step("while_loop neg", _repeat, _times(3, torch.int32), ROWS, torch.neg),
    map=step("map_impl add", lambda x, k: map_rows(lambda row, k: row + k, x, k), ROWS, constant(4)),
    scan=step("scan add mul", _running, ROWS, tensor(4)),
)
