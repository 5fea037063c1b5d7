"""The parts of an output that `cat` or `stack` joined. They share one scale, so a small part can be lost whole."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.nodes import has_fact
from etsuite.operator_facts import Fact


def is_joined(node: Any) -> bool:
    """Return whether a value was joined from parts, and at most moved or cast since."""
    while _passes_values_on(node):
        node = node.args[0]
    return has_fact(node, Fact.JOINS)


def _passes_values_on(node: Any) -> bool:
    return getattr(node, "target", None) is operator.getitem or has_fact(node, Fact.MOVES | Fact.CASTS)


def part_numbers(output: fx.Node, values: Mapping[fx.Node, Any]) -> torch.Tensor:
    """Return, for each element of a joined output, the number of the part that it came from.

    Each part is filled with its number, and then joined and moved as the graph does. `values` holds a finished run.
    """
    numbers: dict[fx.Node, int] = {}

    def numbered(node: fx.Node) -> Any:
        if not is_joined(node):
            number = numbers.setdefault(node, len(numbers))
            return torch.full_like(values[node], number, dtype=torch.int32)
        operand = fx.node.map_arg(node.args[0], numbered)
        if has_fact(node, Fact.CASTS):
            return operand
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        operand = pytree.tree_map(_laid_out_like, operand, args[0])  # a `view` depends on the layout
        return node.target(operand, *args[1:], **kwargs)  # type: ignore[operator]

    return numbered(output)


def _laid_out_like(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(other, dtype=tensor.dtype).copy_(tensor)
