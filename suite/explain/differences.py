"""The few nodes that matter among those that a pass changed, and the line of the pass that changed them."""

from collections import Counter, defaultdict
from typing import Any

import msgspec
import torch
from torch import fx

from etsuite.explain.answers import same_value
from etsuite.explain.evaluation import Overwrite
from etsuite.explain.evidence import Change
from etsuite.explain.listing import Listing, list_graph
from etsuite.explain.snapshot import Snapshot, extra_metadata, stable_repr
from etsuite.explain.source import describe_node, target_name
from etsuite.explain.watch import Step

_SHOWN = 6  # nodes on each side
_MOVES = ("permute", "view", "transpose", "reshape", "clone", "getitem", "to_copy", "to_dim_order_copy", "alloc")


def new_metadata(before: Snapshot, after: Snapshot) -> set[str]:
    """The keys under which a pass has noted something."""
    old, new = (
        Counter((key, stable_repr(value)) for node in graph.nodes() for key, value in extra_metadata(node).items())
        for graph in (before, after)
    )
    return {key for key, _ in new - old}


def only_moves_data(op: str) -> bool:
    return any(word in op.lower() for word in _MOVES)


def describe(change: Change, step: Step, before: Snapshot, old: dict[fx.Node, Any], new: dict[fx.Node, Any]) -> None:
    """`old` and `new` hold the values of the nodes before and after the step, where those are known."""
    first = list_graph(before)
    second = list_graph(step.graph, first)
    removed = _telling(_changed(first, second), _astray(before, old, new))
    added = _telling(_changed(second, first), _astray(step.graph, new, old))
    for sign, listing, nodes in (("-", first, removed), ("+", second, added)):
        change.nodes += [f"{sign} {listing.lines[node]}" for node in nodes[:_SHOWN]]
        if len(nodes) > _SHOWN:
            change.nodes.append(f"{sign} ... and {len(nodes) - _SHOWN} more")
    operators = [_operators(nodes[:_SHOWN]) for nodes in (removed, added)]
    described = [describe_node(node) for node in (*operators[0], *operators[1])]
    change.node = next((node for node in described if node.file), described[0] if described else None)

    if helper := next((step.helpers[node] for node in operators[0] if node in step.helpers), None):
        change.code = msgspec.structs.replace(helper, name=f"{helper.name}, in {step.code.name}")
    elif step.edits:
        lines = dict(reversed(step.edits))
        ops = [target_name(node) for node in (*operators[1][::-1], *operators[0])]
        line = next((lines[op] for op in sorted(ops, key=only_moves_data) if op in lines), step.edits[0][1])
        change.code = msgspec.structs.replace(step.code, line=line)


def describe_overwrite(change: Change, graph: Snapshot, overwrite: Overwrite) -> None:
    listing = list_graph(graph)
    captions = ("This value is placed in memory:", "This one overwrites it:", "And then this node reads it:")
    for caption, node in zip(captions, overwrite, strict=True):
        change.nodes += [caption, f"  {listing.line_of(node)}"]
    change.node = describe_node(overwrite.owner)


def _operators(nodes: list[fx.Node]) -> list[fx.Node]:
    operators = [node for node in nodes if node.op == "call_function"]
    return [node for node in operators if not only_moves_data(target_name(node))] or operators


def _changed(listing: Listing, other: Listing) -> list[fx.Node]:
    kept = set(other.lines.values())
    return [node for node, line in listing.lines.items() if line not in kept]


def _telling(changed: list[fx.Node], astray: set[fx.Node]) -> list[fx.Node]:
    return [node for node in changed if node in astray] or changed


def _astray(graph: Snapshot, values: dict[fx.Node, Any], others: dict[fx.Node, Any]) -> set[fx.Node]:
    """The nodes whose values the other graph lacks, and that lead to an output through such nodes alone."""
    if not values or not others:
        return set()
    by_shape: dict[Any, list[torch.Tensor]] = defaultdict(list)
    for value in others.values():
        if isinstance(value, torch.Tensor):
            by_shape[value.shape].append(value)
    found: set[fx.Node] = set()
    for node in reversed(graph.graph.nodes):
        if any(user.op == "output" or user in found for user in node.users):
            value = values.get(node)
            if not any(same_value(value, other) for other in by_shape[getattr(value, "shape", None)]):
                found.add(node)
    return found
