"""The few nodes that matter among those that a pass changed, and the line of the pass that changed them."""

from collections import Counter, defaultdict
from typing import Any

import msgspec
import torch
from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.capture.answers import same_value
from etsuite.explain.capture.evaluation import Overwrite
from etsuite.explain.capture.listing import Listing, list_graph
from etsuite.explain.capture.messages import Change, Rival
from etsuite.explain.capture.recorder import Step
from etsuite.explain.capture.snapshot import Snapshot, extra_metadata, stable_repr
from etsuite.explain.capture.source import describe_node, target_name, within
from etsuite.explain.dialect import Dialect
from etsuite.operator_facts import PLUMBING, STANDARD_NAMESPACES

_SHOWN, _SHOWN_CONSTANTS = 6, 3  # nodes on each side


def unexplained(graph: Snapshot, dialect: Dialect) -> Counter[tuple[str, str]]:
    """Count the metadata that the dialect does not cover, and the operators that run on the backend's own word."""
    found: Counter[tuple[str, str]] = Counter()
    for node in graph.nodes():
        noted = [(key, value) for key, value in extra_metadata(node).items() if key not in dialect.metadata]
        found.update((f"the metadata {key}", stable_repr(value)) for key, value in noted)
        module = getattr(node.target, "__module__", None) or ""
        namespace = op_name(node).partition(".")[0] or module.partition(".")[0]
        if node.op == "call_function" and namespace not in (*STANDARD_NAMESPACES, *dialect.namespaces):
            found[operator_label(node), ""] += 1
    return found


def operator_label(node: fx.Node) -> str:
    return f"the operator {target_name(node)}"


def _only_moves_data(op: str) -> bool:
    return any(word in op.lower() for word in PLUMBING)


def describe(change: Change, step: Step, before: Snapshot, old: dict[fx.Node, Any], new: dict[fx.Node, Any]) -> None:
    """Fill in a change: the nodes that the step removed and added, and the line that did so.

    `old` and `new` hold the values of the nodes before and after the step, where those are known.
    """
    first = list_graph(before)
    second = list_graph(step.graph, first)
    lost = _astray(before, old, new)
    removed = _telling(_changed(first, second), lost)
    added = _telling(_changed(second, first), _astray(step.graph, new, old))
    change.nodes = [*_shown("-", first, removed), *_shown("+", second, added)]

    # The first operator to go wrong may be as it was, with a weight that the pass changed.
    victim = _operators([node for node in first.lines if node in lost])[:1]
    if victim and victim[0] not in removed:
        change.nodes.append(f"  {first.lines[victim[0]]}")
    old_operators, new_operators = _operators(removed), _operators(added)[:_SHOWN]
    described = [describe_node(node) for node in (*victim, *old_operators[:_SHOWN], *new_operators)]
    with_source = [node for node in described if node.file]
    change.node = next(iter(with_source or described), None)

    change.operators = [target_name(node) for node in (*victim, *old_operators)]

    handler = next((step.handlers[node] for node in old_operators if node in step.handlers), None)
    if handler:
        change.code = within(handler, step.code)
    elif step.edits:
        places = dict(reversed(step.edits))
        ops = sorted((target_name(node) for node in (*new_operators[::-1], *old_operators)), key=_only_moves_data)
        place = next((places[op] for op in ops if op in places), step.edits[0][1])
        change.code = msgspec.structs.replace(place, name=step.code.name)


def add_helpers(change: Change, step: Step) -> None:
    """Fill in the other code that ran as a part of the step, once `change.code` is settled."""
    if step.rewriter:
        change.code = within(step.rewriter, step.code)
    others = [Rival(helper, f"{step.code.name} relies on it.") for helper in step.helpers]
    others.insert(0, Rival(step.code, f"It called {change.code.name.partition(',')[0]}."))
    change.rivals += [rival for rival in others if rival.code.file != change.code.file]


def _shown(sign: str, listing: Listing, nodes: list[fx.Node]) -> list[str]:
    """Return the lines of the first few nodes, and say how many are left out."""
    constants = [node for node in nodes if node.op != "call_function"]
    chosen = [node for node in nodes if node not in constants[_SHOWN_CONSTANTS:]][:_SHOWN]
    lines = [f"{sign} {listing.lines[node]}" for node in chosen]
    if len(nodes) > len(chosen):
        lines.append(f"{sign} ... and {len(nodes) - len(chosen)} more")
    return lines


def describe_overwrite(change: Change, graph: Snapshot, overwrite: Overwrite) -> None:
    """Fill in a change with the three nodes of a memory plan's overlap."""
    listing = list_graph(graph)
    captions = ("This value is placed in memory:", "This one overwrites it:", "And then this node reads it:")
    for caption, node in zip(captions, overwrite, strict=True):
        change.nodes += [caption, f"  {listing.line_of(node)}"]
    change.node = describe_node(overwrite.owner)


def _operators(nodes: list[fx.Node]) -> list[fx.Node]:
    """Return the operators that compute something, or else all of them."""
    operators = [node for node in nodes if node.op == "call_function"]
    return [node for node in operators if not _only_moves_data(target_name(node))] or operators


def _changed(listing: Listing, other: Listing) -> list[fx.Node]:
    """Return the nodes whose lines the other listing lacks."""
    kept = set(other.lines.values())
    return [node for node, line in listing.lines.items() if line not in kept]


def _telling(changed: list[fx.Node], astray: set[fx.Node]) -> list[fx.Node]:
    """Return the changed nodes that went astray, or else all that changed."""
    return [node for node in changed if node in astray] or changed


def _astray(graph: Snapshot, values: dict[fx.Node, Any], others: dict[fx.Node, Any]) -> set[fx.Node]:
    """Return the nodes whose values the other graph lacks, and that lead to an output through such nodes alone."""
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
