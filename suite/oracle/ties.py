"""Outputs of argmax, topk, sort and their kin. Where values tie, any index that picks an equal value is right."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.nodes import arguments_of, schema_of
from etsuite.evaluator.replay import Reader, Replay
from etsuite.operator_facts import Fact, Operator, operator_named

_ALL_DIMS = 64  # more than any tensor has


@dataclass(frozen=True)
class Selection:
    """An output that picks from `source`: along `dim`, or from its last `flattened` dimensions taken as one."""

    source: torch.Tensor
    dim: int = -1
    flattened: int = 0
    distinct: bool = False  # no element may be picked twice
    ordered: bool = True
    is_index: bool = True  # False for the values of an unsorted topk, where only the order is free

    def canonical(self, values: torch.Tensor) -> torch.Tensor:
        """Return picked values in an order in which they can be compared."""
        if self.ordered:
            return values
        return values.sort(self.dim).values

    def wrong(self, actual: torch.Tensor, expected: torch.Tensor, slack: float) -> torch.Tensor:
        """Return a mask of where `actual` picks something further than `slack` from what `expected` picks."""
        source = torch.atleast_1d(self.source)
        if self.flattened:
            source = source.flatten(-min(self.flattened, source.dim()))
        dim = self.dim % source.dim()
        size = source.shape[dim]
        lanes = [*source.shape[:dim], -1, *source.shape[dim + 1 :]]

        def picked_by(indices: torch.Tensor) -> torch.Tensor:
            return self.canonical(source.gather(dim, indices.clamp(0, size - 1)))

        indices = actual.long().reshape(lanes)
        picked = picked_by(indices)
        best = picked_by(expected.long().reshape(lanes))
        same = (picked == best) | (picked.isnan() & best.isnan())
        if slack:
            same |= (picked.double() - best.double()).abs() <= slack
        wrong = ~same | (indices < 0) | (indices >= size)
        if self.distinct:
            repeated = indices.sort(dim).values.diff(dim=dim) == 0
            wrong |= repeated.any(dim, keepdim=True)
        return wrong.reshape(expected.shape)


def selection_readers(replay: Replay) -> dict[int, Reader]:
    """Return a reader of the `Selection` for each output that has several right answers.

    Indices are judged against the tensor that they point into, which only a run can give.
    """
    readers = {at: _selection_reader(node) for at, node in enumerate(replay.output_nodes)}
    return {at: reader for at, reader in readers.items() if reader}


def _selection_reader(output: Any) -> Reader | None:
    while Fact.KEEPS_INDICES in _row(output).facts:
        output = output.args[0]
    is_one_of_several = getattr(output, "target", None) is operator.getitem
    if Fact.GIVES_INDICES in _row(output).facts:
        node, is_index = output, True
    elif is_one_of_several and Fact.GIVES_VALUES_AND_INDICES in _row(output.args[0]).facts:
        node, is_index = output.args[0], output.args[1] == 1
    else:
        return None

    defaults = {argument.name: argument.default_value for argument in schema_of(node).arguments}
    arguments = defaults | arguments_of(node)
    ordered = bool(arguments.get("sorted", True))
    if arguments.get("stable") or (ordered and not is_index):
        return None
    dim, flattened = arguments.get("dim"), _row(node).pooled_dims
    if dim is None:
        dim, flattened = -1, flattened or _ALL_DIMS
    distinct = Fact.PICKS_EACH_ONCE in _row(node).facts

    def read(values: Mapping[fx.Node, Any]) -> Selection:
        return Selection(values[node.args[0]], dim, flattened, distinct, ordered, is_index)

    return read


def _row(node: Any) -> Operator:
    """Return the facts about a node's operator. Here only ATen's own count, and not their in-place forms."""
    schema = schema_of(node)
    if schema is None:
        return Operator()
    return operator_named(schema.name.removeprefix("aten::").removeprefix("_"))
