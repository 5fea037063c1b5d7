"""Finds a memory plan in which a value is overwritten while it is still needed."""

from collections.abc import Iterable
from typing import Any

from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.nodes import branch_of, nodes_of


def overwritten_result(module: fx.GraphModule) -> str:
    """For a graph whose memory is planned: which result of a `cond` is lost, in words. Empty if none is.

    ExecuTorch checks its plan one graph at a time. But the result of a `cond` stays in the memory of its branch,
    which the branches of later operators use again.
    """
    nodes = list(module.graph.nodes)
    for at, first in enumerate(nodes):
        if getattr(first.target, "__name__", "") != "cond":
            continue
        results = _regions(node for branch in _branches(first) for node in branch.graph.output_node().all_input_nodes)
        last_use = max((nodes.index(reader) for part in first.users for reader in part.users), default=at)
        for later in nodes[at + 1 : last_use]:
            written = _regions(node for branch in _branches(later) for node in nodes_of(branch.graph, branch))
            if any(a[0] == b[0] and a[1] < b[2] and b[1] < a[2] for a in results for b in written):
                return f"the memory plan lets {later.name} overwrite the result of {first.name}"
    return ""


def _branches(node: fx.Node) -> list[fx.GraphModule]:
    return [branch for source in node.all_input_nodes if (branch := branch_of(source))]


def _regions(nodes: Iterable[fx.Node]) -> list[tuple[int, int, int]]:
    """The arena, the start and the end of each planned tensor."""
    specs: list[Any] = pytree.tree_leaves([node.meta.get("spec") for node in nodes])
    planned = [spec for spec in specs if getattr(spec, "mem_offset", None) is not None]
    return [(spec.mem_id, spec.mem_offset, spec.mem_offset + spec.allocated_memory) for spec in planned]
