"""Index outputs of argmax, topk, sort and their kin, where several answers can be right."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

_POOLS = {"max_pool1d_with_indices": 1, "max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}
_POOLS |= {"adaptive_max_pool1d": 1, "adaptive_max_pool2d": 2, "adaptive_max_pool3d": 3}
_INDEX_ONLY = {"argmax", "argmin", "argsort"}
_VALUES_AND_INDEX = {"max", "min", "topk", "sort", "kthvalue", "median", "mode", "cummax", "cummin", *_POOLS}
_CASTS = {"to", "_to_copy", "clone", "detach", "contiguous"}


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
        return values if self.ordered else values.sort(self.dim).values

    def wrong(self, actual: torch.Tensor, expected: torch.Tensor, slack: float) -> torch.Tensor:
        """Where `actual` picks something further than `slack` from what `expected` picks."""
        source, shape = torch.atleast_1d(self.source), expected.shape
        if self.flattened:
            source = source.flatten(-min(self.flattened, source.dim()))
        dim = self.dim % source.dim()
        lanes = [*source.shape[:dim], -1, *source.shape[dim + 1 :]]
        index, right = actual.long().reshape(lanes), expected.long().reshape(lanes)
        wrong = (index < 0) | (index >= source.shape[dim])
        picked, best = (self.canonical(source.gather(dim, i.clamp(0, source.shape[dim] - 1))) for i in (index, right))
        same = (picked == best) | (picked.isnan() & best.isnan())
        if slack:
            same |= (picked.double() - best.double()).abs() <= slack
        if self.distinct:
            wrong |= (index.sort(dim).values.diff(dim=dim) == 0).any(dim, keepdim=True)
        return (wrong | ~same).reshape(shape)


def _name(node: Any) -> str:
    schema = getattr(node.target, "_schema", None) if isinstance(node, fx.Node) else None
    return schema.name.removeprefix("aten::") if schema else ""


def selection_behind(output: Any) -> Callable[[Mapping[fx.Node, Any]], Selection] | None:
    """If this graph output has several right answers, a function that reads its `Selection` from a finished run."""
    while _name(output) in _CASTS:
        output = output.args[0]
    if _name(output) in _INDEX_ONLY:
        node, is_index = output, True
    elif getattr(output, "target", None) is operator.getitem and _name(output.args[0]) in _VALUES_AND_INDEX:
        node, is_index = output.args[0], output.args[1] == 1
    else:
        return None
    name, parameters = _name(node), node.target._schema.arguments
    options = {p.name: p.default_value for p in parameters}
    options |= dict(zip((p.name for p in parameters), node.args, strict=False)) | dict(node.kwargs)
    ordered = bool(options.get("sorted", True))
    if options.get("stable") or (ordered and not is_index):
        return None
    dim = options.get("dim")
    flattened = _POOLS.get(name, 64 if dim is None else 0)
    distinct = name in ("topk", "sort", "argsort")
    return lambda env: Selection(env[node.args[0]], -1 if dim is None else dim, flattened, distinct, ordered, is_index)
