"""Graphs as text. A node keeps its name from pass to pass, so that two listings differ only where the graphs do."""

import difflib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.utils import _pytree as pytree

from etsuite.explain.capture.snapshot import PLACES, Snapshot, extra_metadata, stable_repr, type_of
from etsuite.explain.capture.source import target_name

_LONG_LIST, _MANY_FLOATS = 8, 4


@dataclass
class Listing:
    snapshot: Snapshot
    names: dict[fx.Node, str]
    lines: dict[fx.Node, str]
    branches: dict[str, "Listing"]

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._all_lines())

    def line_of(self, node: fx.Node) -> str:
        """Also for a node of a branch. Empty if the graph does not have it."""
        inner = (f"in {name}: {line}" for name, branch in self.branches.items() if (line := branch.line_of(node)))
        return self.lines.get(node) or next(inner, "")

    def _all_lines(self) -> Iterator[str]:
        yield from self.lines.values()
        for name, branch in self.branches.items():
            yield f"{name}:"
            yield from (f"    {line}" for line in branch._all_lines())


def list_graph(snapshot: Snapshot, earlier: Listing | None = None) -> Listing:
    """Nodes that `earlier` has too get the names that they have there."""
    nodes = list(snapshot.graph.nodes)
    names: dict[fx.Node, str] = {}
    if earlier:
        old = list(earlier.names)
        for key in (_outline, _kind):  # first the nodes that are as they were, then those with other arguments
            taken = set(names.values())
            before, after = [n for n in old if earlier.names[n] not in taken], [n for n in nodes if n not in names]
            matcher = difflib.SequenceMatcher(None, [*map(key, before)], [*map(key, after)], autojunk=False)
            for i, j, size in matcher.get_matching_blocks():
                names.update({after[j + k]: earlier.names[before[i + k]] for k in range(size)})
    used = set(earlier.names.values()) if earlier else set()
    for node in nodes:
        if node not in names:
            options = (f"{node.name}_{number}" if number else node.name for number in range(len(used) + 1))
            used.add(name := next(option for option in options if option not in used))
            names[node] = name
    branches = {
        target: list_graph(held, earlier.branches.get(target) if earlier else None)
        for target, held in snapshot.attributes.items()
        if isinstance(held, Snapshot)
    }
    names = {node: names[node] for node in nodes}
    return Listing(snapshot, names, {node: _line(node, names, snapshot) for node in nodes}, branches)


def signature(node: fx.Node) -> str:
    """All that a visitor can see of a node, but for its neighbours' names."""
    return f"{_outline(node)} {[type_of(source) for source in node.all_input_nodes]} {_show(extra_metadata(node), {})}"


def _kind(node: fx.Node) -> str:
    return f"{node.op} {target_name(node)}"


def _outline(node: fx.Node) -> str:
    return f"{_kind(node)} {_show([node.args, node.kwargs], {})} {type_of(node)}"


def _line(node: fx.Node, names: dict[fx.Node, str], snapshot: Snapshot) -> str:
    if node.op == "output":
        return f"return {', '.join(_show(value, names) for value in pytree.tree_leaves(node.args[0]))}"
    if constant := snapshot.constants.get(node.name):
        tensor = constant.value
        small = tensor.numel() <= _LONG_LIST and constant.digest
        value = f"constant({_show(tensor.flatten().tolist(), {}) if small else '#' + constant.digest})"
    elif node.op == "placeholder":
        value = "input"
    elif node.op == "get_attr":
        value = str(node.target)
    else:
        arguments = [_show(value, names) for value in node.args]
        arguments += [f"{key}={_show(value, names)}" for key, value in node.kwargs.items()]
        value = f"{target_name(node)}({', '.join(arguments)})"
    notes = [f"{key}={_show(noted, names)}" for key, noted in sorted(extra_metadata(node).items())]
    notes += [f"in arena {place[0]} at {place[1]}" for place in node.meta[PLACES] if place]
    head = f"{names[node]}: {kind}" if (kind := type_of(node)) else names[node]
    return f"{head} = {value}  # {', '.join(notes)}" if notes else f"{head} = {value}"


def _show(value: Any, names: dict[fx.Node, str]) -> str:
    if isinstance(value, fx.Node):
        return names.get(value, "%")
    if isinstance(value, float):
        return repr(float(f"{value:.7g}"))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_show(item, names)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = {key: _show(item, names) for key, item in zip(value._fields, value, strict=True)}
        defaults = {key: _show(item, names) for key, item in getattr(value, "_field_defaults", {}).items()}
        return "(" + ", ".join(f"{key}={text}" for key, text in fields.items() if defaults.get(key) != text) + ")"
    if isinstance(value, list | tuple):
        items = [_show(item, names) for item in value]
        limit = _MANY_FLOATS if any(isinstance(item, float) for item in value) else _LONG_LIST
        if len(items) > limit and all(isinstance(item, int | float) for item in value):
            items[2:] = [f"... {len(items) - 2} more #{hashlib.sha256(repr(items).encode()).hexdigest()[:8]}"]
        return f"[{', '.join(items)}]"
    return " ".join(stable_repr(value).removeprefix("torch.").split())
