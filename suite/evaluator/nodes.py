"""The operators and delegates of a graph."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.replay import op_name
from etsuite.oracle import qdq

BOOKKEEPING = ("aten._assert", "aten.sym_", "aten.detach", "aten.lift_fresh", "executorch_prim.")


def nodes_of(graph: fx.Graph, module: torch.nn.Module) -> Iterator[fx.Node]:
    """The nodes of a graph and of its branches, but not of its delegates."""
    for node in graph.nodes:
        yield node
        if node.op == "get_attr" and isinstance(branch := getattr(module, node.target, None), fx.GraphModule):
            yield from nodes_of(branch.graph, branch)


def computing(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [n for n in nodes if (name := op_name(n)) and not name.startswith(BOOKKEEPING) and not qdq.is_qdq(n)]


def operators_of(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes that compute something. Quantize and dequantize do not count."""
    return computing(nodes_of(module.graph, module))


def count(nodes: Iterable[fx.Node]) -> dict[str, int]:
    return dict(sorted(Counter(op_name(node) for node in computing(nodes)).items()))


def delegates_of(module: fx.GraphModule) -> list[Any]:
    attributes = [node for node in nodes_of(module.graph, module) if node.op == "get_attr"]
    held = [getattr(node.graph.owning_module, str(node.target), None) for node in attributes]
    return [value for value in held if hasattr(value, "backend_id")]
