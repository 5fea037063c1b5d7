"""Reads a graph without running it: its operators, inputs, branches and delegates."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from etsuite.operator_facts import BOOKKEEPING, Fact, is_quantization, operator_named, short_op


def schema_of(node: Any) -> Any:
    """Return the schema of a node's operator, or None for anything that is no operator."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return None
    return getattr(node.target, "_schema", None)


def op_name(node: Any) -> str:
    """Return `aten.add.Tensor`, for an ATen or an edge-dialect node. It is empty for anything that is no operator."""
    schema = schema_of(node)
    if schema is None:
        return ""
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"


def has_fact(node: Any, facts: Fact) -> bool:
    """Return whether any of the facts is true of a node's operator."""
    return bool(operator_named(short_op(op_name(node))).facts & facts)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return the arguments that an operator's node gives, by their names."""
    names = [argument.name for argument in schema_of(node).arguments]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_float(value: Any) -> bool:
    """Return whether a value is a tensor of real floats."""
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def producer(node: fx.Node) -> fx.Node:
    """Return the operator that made a value, looking through the unpacking of several results."""
    if node.target is operator.getitem:
        return node.all_input_nodes[0]
    return node


def modules_of(node: fx.Node) -> list[str]:
    """Return the paths of the submodules that a node was called in, from the outside in."""
    stack = node.meta.get("nn_module_stack") or {}
    return [path for path, _ in stack.values() if path]


def module_of(node: fx.Node) -> str:
    """Return the path of the innermost submodule that a node was called in. It is empty for the model itself."""
    return next(reversed(modules_of(node)), "")


def input_nodes(program: Any) -> list[fx.Node]:
    """Return the placeholders of the inputs that a caller gives."""
    specs = program.graph_signature.input_specs
    nodes = program.graph.find_nodes(op="placeholder")
    return [node for spec, node in zip(specs, nodes, strict=True) if spec.kind == InputKind.USER_INPUT]


def branch_of(node: fx.Node) -> fx.GraphModule | None:
    """Return the graph that a node hands to `cond` or to a loop, if it does."""
    held = _attribute(node)
    return held if isinstance(held, fx.GraphModule) else None


def _attribute(node: fx.Node) -> Any:
    if node.op != "get_attr":
        return None
    return getattr(node.graph.owning_module, str(node.target), None)


def nodes_of(graph: fx.Graph, module: torch.nn.Module) -> Iterator[fx.Node]:
    """Yield the nodes of a graph and of its branches, but not those of its delegates."""
    for node in graph.nodes:
        yield node
        if node.op == "get_attr":
            held = getattr(module, node.target, None)
            if isinstance(held, fx.GraphModule):
                yield from nodes_of(held.graph, held)


def computing(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Return the nodes that compute something. Quantize and dequantize do not count."""
    return [node for node in nodes if _computes(op_name(node))]


def _computes(name: str) -> bool:
    return bool(name) and not name.startswith(BOOKKEEPING) and not is_quantization(name)


def operators_of(module: fx.GraphModule) -> list[fx.Node]:
    """Return the nodes that compute something, in a module's graph and in its branches."""
    return computing(nodes_of(module.graph, module))


def count(nodes: Iterable[fx.Node]) -> dict[str, int]:
    """Return how often each operator computes something, sorted by name."""
    counts = Counter(op_name(node) for node in computing(nodes))
    return dict(sorted(counts.items()))


def delegates_of(module: fx.GraphModule) -> list[Any]:
    """Return the delegates of a lowered module, with those in its branches."""
    held = map(_attribute, nodes_of(module.graph, module))
    return [value for value in held if hasattr(value, "backend_id")]
