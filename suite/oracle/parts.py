"""The parts of an output that `cat` or `stack` joined. They share one scale, so a small part can be lost whole."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.replay import op_name
from etsuite.reports.results.record import short_op

_JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"}
_MOVES = {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as", "squeeze", "unsqueeze", "expand"}
_MOVES |= {"permute", "transpose", "t", "mt", "movedim", "swapaxes", "flip", "roll", "repeat", "pixel_shuffle"}
_MOVES |= {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "index", "index_select"}
_MOVES |= {"contiguous", "clone", "detach", "alias", "dropout"}
_CASTS = {"to", "to_copy", "type_as"}


def _passes_values_on(node: fx.Node) -> bool:
    return node.target is operator.getitem or short_op(op_name(node)) in _MOVES | _CASTS


def is_joined(node: Any) -> bool:
    while isinstance(node, fx.Node) and _passes_values_on(node):
        node = node.args[0]
    return isinstance(node, fx.Node) and short_op(op_name(node)) in _JOINS


def part_numbers(output: fx.Node, env: Mapping[fx.Node, Any]) -> torch.Tensor:
    """For each element of a joined output, the number of the part that it came from. `env` holds a finished run."""
    numbers: dict[fx.Node, int] = {}

    def numbered(node: fx.Node) -> Any:
        if not is_joined(node):
            return torch.full_like(env[node], numbers.setdefault(node, len(numbers)), dtype=torch.int32)
        moved = fx.node.map_arg(node.args[0], numbered)
        if short_op(op_name(node)) in _CASTS:
            return moved
        args, kwargs = fx.node.map_arg((node.args[1:], node.kwargs), env.__getitem__)
        # In eager's layout, on which a `view` depends.
        moved = pytree.tree_map(_laid_out_like, moved, fx.node.map_arg(node.args[0], env.__getitem__))
        return node.target(moved, *args, **kwargs)  # type: ignore[operator]

    return numbered(output)


def _laid_out_like(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(other, dtype=tensor.dtype).copy_(tensor)
