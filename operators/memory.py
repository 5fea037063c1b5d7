"""Graphs that try the memory plan: values that must outlive others, and outputs that share storage."""

from typing import Any

import torch
from torch import Tensor, nn

from etsuite.cases.operands import dynamic, layer, mask, tensor
from etsuite.cases.values import exactly
from etsuite.operators._chain import step as graph
from etsuite.operators._declare import forms

ROWS = tensor(3, 4)
_DENSE = layer(nn.Linear, 4, 4)


def _flag(value: bool) -> Any:
    return mask(1, values=exactly(value))


def _shifted(flag: Tensor, x: Tensor) -> Any:
    return torch.cond(flag, lambda t: t + 1, lambda t: t + 2, (x,))


def _scaled(flag: Tensor, x: Tensor) -> Any:
    return torch.cond(flag, lambda t: t * 3, lambda t: t - 3, (x,))


def _nested(outer: Tensor, inner: Tensor, x: Tensor) -> Any:
    return torch.cond(outer, lambda f, t: _shifted(f, t) * t, lambda f, t: _scaled(f, t) - t, (inner, x))


several_conds = forms(
    "several_conds",
    ("cond", "add", "mul", "sub"),
    tags=["chain", "control_flow"],
    both_needed=graph("linear", lambda x, f, d: d(_shifted(f, x) - _scaled(f, x)), ROWS, _flag(True), _DENSE),
    both_returned=graph("", lambda x, f, g: (_shifted(f, x), _scaled(g, x)), ROWS, _flag(False), _flag(True)),
    in_sequence=graph("", lambda x, f: _scaled(f, _shifted(f, x)), ROWS, _flag(True)),
    around_a_live_value=graph("sin", lambda x, f: (y := x.sin()) * _shifted(f, y) - y, ROWS, _flag(True)),
    nested=graph("", _nested, _flag(True), _flag(False), ROWS),
)


def _skips(x: Tensor, dense: Any) -> Tensor:
    """Each value of the way down is needed again on the way up. `cumsum` keeps delegates short."""
    kept = [x := dense(x).cumsum(0).tanh() for _ in range(3)]
    for skip in reversed(kept):
        x = dense(x).cumsum(1).tanh() + skip
    return x


def _growing(x: Tensor) -> Tensor:
    early = x.sin()
    wide = x.repeat(4, 2).cos().cumsum(0)
    return wide[: x.shape[0], :4] * early


long_lived = forms(
    "long_lived",
    None,
    tags=["chain"],
    skip_connections=graph("linear cumsum tanh add", _skips, ROWS, _DENSE),
    past_larger_values=graph("sin cos repeat cumsum slice mul", _growing, ROWS),
    dynamic_size=graph("sin cos repeat cumsum slice mul", _growing, tensor(dynamic("rows", 2, 9), 4)),
    early_output=graph("sin cumsum linear", lambda x, d: ((y := x.sin()), d(d(y).cumsum(0)).cumsum(1)), ROWS, _DENSE),
    through_a_view=graph(
        "sin cos view cumsum add", lambda x: x.sin().view(12) + x.cos().cumsum(0).cumsum(1).view(12), ROWS
    ),
)


def _view_then_write(x: Tensor, dense: Any) -> tuple[Tensor, Tensor]:
    y = dense(x)
    row = y[1]
    return y.mul_(2), row


aliased_outputs = forms(
    "aliased_outputs",
    "linear",
    tags=["chain"],
    value_and_view=graph("view", lambda x, d: ((y := d(x)), y.view(2, 6)), ROWS, _DENSE),
    two_views=graph("view", lambda x, d: ((y := d(x)).view(12), y.view(4, 3)), ROWS, _DENSE),
    overlapping_slices=graph("slice", lambda x, d: ((y := d(x))[:2], y[1:]), ROWS, _DENSE),
    view_of_input=graph("view", lambda x, d: (x.view(12), d(x)), ROWS, _DENSE),
    view_of_written=graph("select mul", _view_then_write, ROWS, _DENSE),
)
