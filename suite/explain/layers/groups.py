"""Sorts the nodes of a quantized graph into layers: the sets of nodes that go into float together, or not at all.

The file follows the order of the work:

1. While the model is quantized, `marking` notes on each node where it came from.
2. `find_layers` groups the nodes of the converted graph, by those marks and by where it rounds.
3. `names_for` turns chosen layers back into names that a user can give to a quantizer.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torchao.quantization.pt2e import quantize_pt2e

from etsuite.evaluator.nodes import is_float, module_of, modules_of, op_name
from etsuite.explain.layers.graph import ANNOTATION, SwitchableGraph

# The marks, as keys of a node's metadata.
_ORIGIN = "etsuite_origin"  # the node of the float model that it is, or is a part of
_BEFORE_CONVERTING = "etsuite_before_converting"  # it was there before any quantize node was added


@dataclass(frozen=True)
class Origin:
    """A node of the float model."""

    module: str
    op: str
    node: str


@dataclass(frozen=True)
class Group:
    """The nodes of one layer."""

    origin: Origin
    nodes: list[fx.Node]
    last: fx.Node  # the one that gives the layer's output


def _as_origin(node: fx.Node) -> Origin:
    if node.op == "placeholder":
        op = "input"
    elif node.op == "output":
        op = "output"
    else:
        op = op_name(node) or str(node.target)
    return Origin(module_of(node), op, node.name)


# 1. While the model is quantized


def marking(quantizer: Any) -> Any:
    """Make the quantizer mark the nodes that it is given, and those that it ends up with."""
    transform = quantizer.transform_for_annotation
    callback = quantizer.prepare_obs_or_fq_callback

    def mark_origins(model: fx.GraphModule) -> Any:
        # It may split an operator into many. Its passes copy a node's metadata, and this mark with it.
        for node in model.graph.nodes:
            if node.op == "call_function":
                node.meta[_ORIGIN] = _as_origin(node)
        return transform(model)

    def mark_nodes(model: fx.GraphModule, observers: Any) -> None:
        callback(model, observers)
        for node in model.graph.nodes:
            node.meta[_BEFORE_CONVERTING] = True

    quantizer.transform_for_annotation = mark_origins
    quantizer.prepare_obs_or_fq_callback = mark_nodes
    return quantizer


def keeping_float_weights() -> Any:
    """Return a context in which `convert_pt2e` acts as with `fold_quantize=False`, whoever calls it."""
    return mock.patch.object(quantize_pt2e, "constant_fold")


def names_before_converting(converted: fx.GraphModule) -> set[str]:
    """Return the names of the nodes that converting did not add. There are none if the quantizer did not mark them."""
    return {node.name for node in converted.graph.nodes if _BEFORE_CONVERTING in node.meta}


# 2. Grouping


def find_layers(switchable: SwitchableGraph, samples: Sequence[Sequence[Any]]) -> list[Group]:
    """Return the layers that round something, in the order of the graph."""
    constants = constants_of(switchable.graph)
    followers = _followers(switchable, samples, constants)
    groups = []
    for nodes in _connected(switchable.graph, _links(switchable, constants, followers)):
        if not any(switchable.rounds(node) for node in nodes):
            continue
        working = [node for node in nodes if node not in constants and node not in followers] or nodes
        origin = _marked_origin(working[0]) or _as_origin(working[0])
        groups.append(Group(origin, nodes, working[-1]))
    return groups


def constants_of(graph: fx.Graph) -> set[fx.Node]:
    """Return the weights, and what is computed from them alone."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op in ("get_attr", "call_function") and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _marked_origin(node: fx.Node) -> Origin | None:
    return node.meta.get(_ORIGIN) if node.op == "call_function" else None


def _followers(switchable: SwitchableGraph, samples: Sequence[Sequence[Any]], constants: Set[fx.Node]) -> set[fx.Node]:
    """Return the nodes, such as a view, whose output is already on the steps of their input.

    Left quantized behind a float layer, one would only round that layer's output after all.
    """

    def could_follow(node: fx.Node) -> bool:
        if node in constants or node.name not in switchable.outputs or not node.all_input_nodes:
            return False
        floats = [source for source in node.all_input_nodes if is_float(source.meta.get("val"))]
        return floats == list(node.args[:1]) and node.all_input_nodes[0].name in switchable.outputs

    found = set(filter(could_follow, switchable.graph.nodes))

    def drop_if_rounded(node: fx.Node, exact: Any, rounded: Any) -> None:
        if node in found and not torch.equal(exact, rounded):
            found.remove(node)

    switchable.run(samples, frozenset(), drop_if_rounded)
    return found


def _links(
    switchable: SwitchableGraph, constants: Set[fx.Node], followers: Set[fx.Node]
) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yield the pairs of nodes that belong to one layer."""
    first_part: dict[Origin, fx.Node] = {}
    for node in switchable.graph.nodes:
        if node in constants:
            if node.users:
                yield next(iter(node.users)), node
            continue
        origin = _marked_origin(node)
        if origin:
            yield first_part.setdefault(origin, node), node
        if node in followers or node.target is operator.getitem:
            yield node.all_input_nodes[0], node
        for source in node.all_input_nodes:
            if _are_fused(switchable, source, node):
                yield source, node


def _are_fused(switchable: SwitchableGraph, source: fx.Node, node: fx.Node) -> bool:
    """Return whether both nodes are quantized with no rounding between them, as a convolution and its ReLU are.

    No backend takes half of such a pair.
    """
    return (
        source.op == node.op == "call_function"
        and len(source.users) == 1
        and is_float(source.meta.get("val"))
        and _is_annotated(source)
        and _is_annotated(node)
        and source.name not in switchable.outputs
        and source.name not in switchable.inputs.get(node.name, {})
    )


def _is_annotated(node: fx.Node) -> bool:
    return bool(getattr(node.meta.get(ANNOTATION), "_annotated", False))


def _connected(graph: fx.Graph, links: Iterator[tuple[fx.Node, fx.Node]]) -> list[list[fx.Node]]:
    """Return the sets of nodes that the links connect, in the order of the graph."""
    set_of = {node: [node] for node in graph.nodes}
    for first, second in links:
        kept, merged = set_of[first], set_of[second]
        if kept is not merged:
            kept += merged
            set_of.update(dict.fromkeys(merged, kept))
    in_order = defaultdict(list)
    for node in graph.nodes:
        in_order[set_of[node][0]].append(node)
    return list(in_order.values())


# 3. Naming


def names_for(switchable: SwitchableGraph, chosen: Sequence[Group]) -> tuple[list[str], list[str]]:
    """Return the modules and the nodes that select just these layers. Modules are preferred: their names last."""
    wanted = {node for group in chosen for node in group.nodes}
    rounding = [node for node in switchable.graph.nodes if switchable.rounds(node)]
    partly_quantized = {path for node in rounding if node not in wanted for path in modules_of(node)}
    whole = {module_of(node) for node in rounding if node in wanted} - partly_quantized - {""}
    modules, nodes = [], []
    for node in rounding:
        outermost = next((path for path in modules_of(node) if path in whole), None)
        if outermost:
            modules.append(outermost)
        elif node in wanted:
            nodes.append(node.name)
    return list(dict.fromkeys(modules)), nodes
