"""What a flow can tell `explain` about its backend. All of it is optional."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import fx

    from etsuite.explain.explanation import Explanation
    from etsuite.flow.definition import Trial


def call_operator(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return node.target(*args, **kwargs)  # type: ignore[operator]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """docs/add-a-flow.md describes the fields."""

    # The value of a node, given those of its arguments. It raises NotImplementedError for a node that it does not know.
    evaluate: Callable[[fx.Node, Sequence[Any], Mapping[str, Any]], Any] = call_operator
    # The namespaces of the operators that `evaluate` computes itself, without the backend's code.
    namespaces: Collection[str] = ()
    # The keys of `node.meta` that `evaluate` honours, or that only say how a value is stored.
    metadata: Collection[str] = ()
    # The keys that no visitor reads. Listings leave them out.
    ignored_metadata: Collection[str] = ()
    # Runs a delegate on these inputs, and returns what the backend computed for its nodes, by their names.
    read_values: Callable[[Trial, Any, Sequence[Any]], Mapping[str, Any]] | None = None
    # Looks for a fault between a delegate's last graph and its bytes, given the inputs of each of its calls.
    look_inside: Callable[[Trial, Any, Sequence[Sequence[Any]]], Explanation | None] | None = None
    # A delegate's files for --dump, by the ending of their names.
    files: Callable[[Trial, Any], Mapping[str, bytes]] | None = None
