"""Sorts the nodes of a quantized graph into layers: the sets of nodes that go into float together, or not at all."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torchao.quantization.pt2e import quantize_pt2e

from etsuite.evaluator.replay import is_float, op_name
from etsuite.explain.layers.graph import ANNOTATION, SwitchableGraph

ORIGIN = "etsuite_origin"  # in the metadata of a node


@dataclass(frozen=True)
class Origin:
    """A node of the float model."""

    module: str
    op: str
    node: str


@dataclass(frozen=True)
class Group:
    origin: Origin
    nodes: list[fx.Node]
    last: fx.Node  # the one that gives the layer's output


def modules_of(node: fx.Node) -> list[str]:
    """The paths of the submodules that a node was called in, from the outside in."""
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]


def module_of(node: fx.Node) -> str:
    return next(reversed(modules_of(node)), "")


def origin_of(node: fx.Node) -> Origin:
    op = {"placeholder": "input", "output": "output"}.get(node.op) or op_name(node) or str(node.target)
    return Origin(module_of(node), op, node.name)


def constants_of(graph: fx.Graph) -> set[fx.Node]:
    """The weights, and what is computed from them alone."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op in ("get_attr", "call_function") and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def find_layers(switchable: SwitchableGraph, samples: Sequence[Sequence[Any]]) -> list[Group]:
    """The layers that round something, in the order of the graph."""
    nodes = list(switchable.graph.nodes)
    constants = constants_of(switchable.graph)
    followers = _followers(switchable, samples, constants)
    joined = {node: [node] for node in nodes}
    for first, second in _links(switchable, constants, followers):
        if (kept := joined[first]) is not (merged := joined[second]):
            kept += merged
            joined.update(dict.fromkeys(merged, kept))
    members = defaultdict(list)
    for node in nodes:
        members[joined[node][0]].append(node)
    groups = []
    for group in members.values():
        if any(switchable.rounds(node) for node in group):
            working = [node for node in group if node not in constants and node not in followers] or group
            first = working[0]
            origin = first.meta.get(ORIGIN) if first.op == "call_function" else None
            groups.append(Group(origin or origin_of(first), group, working[-1]))
    return groups


def _links(switchable: SwitchableGraph, constants: Set[fx.Node], followers: Set[fx.Node]) -> Iterator[tuple[Any, Any]]:
    first_part: dict[Origin, fx.Node] = {}
    for node in switchable.graph.nodes:
        if node in constants:
            yield from ((user, node) for user in list(node.users)[:1])
            continue
        if node.op == "call_function" and ORIGIN in node.meta:
            yield first_part.setdefault(node.meta[ORIGIN], node), node
        if node in followers or node.target is operator.getitem:
            yield node.all_input_nodes[0], node
        yield from ((source, node) for source in node.all_input_nodes if _fused(switchable, source, node))


def _fused(switchable: SwitchableGraph, source: fx.Node, node: fx.Node) -> bool:
    """As a ReLU is to a convolution: both are quantized, with no rounding between them. No backend takes half."""
    return (
        source.op == node.op == "call_function"
        and len(source.users) == 1
        and is_float(source.meta.get("val"))
        and all(_is_quantized(part) for part in (source, node))
        and source.name not in switchable.outputs
        and source.name not in switchable.inputs.get(node.name, {})
    )


def _is_quantized(node: fx.Node) -> bool:
    return bool(getattr(node.meta.get(ANNOTATION), "_annotated", False))


def _followers(switchable: SwitchableGraph, samples: Sequence[Sequence[Any]], constants: Set[fx.Node]) -> set[fx.Node]:
    """The nodes, such as a view, whose output is already on the steps of their input.

    Left quantized behind a float layer, one would only round that layer's output after all.
    """
    found = {
        node
        for node in switchable.graph.nodes
        if node.name in switchable.outputs
        and node not in constants
        and [source for source in node.all_input_nodes if is_float(source.meta.get("val"))] == list(node.args[:1])
        and node.all_input_nodes
        and node.all_input_nodes[0].name in switchable.outputs
    }

    def watch(node: fx.Node, exact: Any, rounded: Any) -> None:
        if node in found and not torch.equal(exact, rounded):
            found.remove(node)

    switchable.run(samples, frozenset(), watch)
    return found


def names_for(switchable: SwitchableGraph, chosen: Sequence[Group]) -> tuple[list[str], list[str]]:
    """The modules and the nodes that select just these layers. Modules are preferred: their names last."""
    wanted = {node for group in chosen for node in group.nodes}
    rounding = [node for node in switchable.graph.nodes if switchable.rounds(node)]
    partly_quantized = {path for node in rounding if node not in wanted for path in modules_of(node)}
    whole = {module_of(node) for node in rounding if node in wanted} - partly_quantized - {""}
    modules: dict[str, None] = {}
    nodes = []
    for node in rounding:
        if outermost := next((path for path in modules_of(node) if path in whole), None):
            modules[outermost] = None
        elif node in wanted:
            nodes.append(node.name)
    return list(modules), nodes


_BEFORE_CONVERTING = "etsuite_before_converting"


def marking(quantizer: Any) -> Any:
    """Make the quantizer mark the nodes that it is given, and those that it ends up with."""
    transform, callback = quantizer.transform_for_annotation, quantizer.prepare_obs_or_fq_callback

    def mark_origins(model: fx.GraphModule) -> Any:
        # It may split an operator into many. Its passes copy a node's metadata, and this mark with it.
        for node in model.graph.nodes:
            if node.op == "call_function":
                node.meta[ORIGIN] = origin_of(node)
        return transform(model)

    def mark_nodes(model: fx.GraphModule, observers: Any) -> None:
        callback(model, observers)
        for node in model.graph.nodes:
            node.meta[_BEFORE_CONVERTING] = True

    quantizer.transform_for_annotation, quantizer.prepare_obs_or_fq_callback = mark_origins, mark_nodes
    return quantizer


def names_before_converting(converted: fx.GraphModule) -> set[str]:
    return {node.name for node in converted.graph.nodes if _BEFORE_CONVERTING in node.meta}


def keeping_float_weights() -> Any:
    """A context in which `convert_pt2e` acts as with `fold_quantize=False`, whoever calls it."""
    return mock.patch.object(quantize_pt2e, "constant_fold")
