"""Reads the quantize and dequantize nodes of a graph."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import Evaluator
from etsuite.evaluator.nodes import arguments_of, branch_of, is_float, op_name, producer, schema_of
from etsuite.operator_facts import DEQUANTIZE, FUSED_BY_QUANTIZERS, QUANTIZE, is_quantization
from etsuite.reports.results.record import QuantParams


def is_quantize(node: Any) -> bool:
    """Return whether it is a node that turns floats into integers."""
    return QUANTIZE in op_name(node)


def is_dequantize(node: Any) -> bool:
    """Return whether it is a node that turns integers back into floats."""
    return DEQUANTIZE in op_name(node)


def is_qdq(node: fx.Node) -> bool:
    """Return whether a node quantizes, dequantizes or chooses a scale."""
    return is_quantization(op_name(node))


def is_stored(node: Any) -> bool:
    """Return whether it is a weight or a constant, by the prefixes that export gives their names."""
    return node.op == "placeholder" and node.name.startswith(("p_", "b_", "c_"))


def quantizes_activation(node: fx.Node) -> bool:
    """Return whether a node quantizes something that is no weight or constant."""
    return is_quantize(node) and not is_stored(node.args[0])


def static_params(node: Any) -> QuantParams | None:
    """Return the scale and zero point of a per-tensor node, if they are constants."""
    if (is_quantize(node) or is_dequantize(node)) and isinstance(node.args[1], float):
        return QuantParams(node.args[1], int(node.args[2]))
    return None


def clamp_to_range(node: Any, value: torch.Tensor) -> torch.Tensor:
    """Clamp a value to what the node's integers can stand for. Only a node with `static_params` clamps."""
    params = static_params(node)
    if not params:
        return value
    low, high = ((end - params.zero_point) * params.scale for end in node.args[3:5])
    return value.clamp(low, high)


def bits_of(node: fx.Node) -> int:
    """Return how many bits the integers of a quantize or dequantize node use."""
    arguments = arguments_of(node)
    low, high = arguments.get("quant_min"), arguments.get("quant_max")
    if low is None or high is None:
        return 8 * node.all_input_nodes[0].meta["val"].element_size()
    return math.ceil(math.log2(high - low + 1))


@dataclass(frozen=True)
class Lineage:
    """The quantization that a value has been through."""

    bits: int | None = None  # the narrowest; None if the value is pure float
    roundings: int = 0  # dequantize nodes on the longest path to it


def lineages(graph: fx.Graph) -> dict[fx.Node, Lineage]:
    """Return the lineage of every node's value."""
    activation_bits = max((bits_of(node) for node in graph.nodes if quantizes_activation(node)), default=0)
    found: dict[fx.Node, Lineage] = {}
    for node in graph.nodes:
        before = _worst(found[source] for source in node.all_input_nodes)
        own = _own_lineage(node, activation_bits)
        found[node] = Lineage(_worst([before, own]).bits, before.roundings + own.roundings)
        schema = schema_of(node)
        if schema and schema.is_mutable:
            for written in _aliased_by(node):
                found[written] = _worst([found[written], found[node]])
    return found


def _own_lineage(node: fx.Node, activation_bits: int) -> Lineage:
    """Return the quantization that a node adds, by itself or in its branches."""
    if not is_dequantize(node):
        branches = filter(None, map(branch_of, node.all_input_nodes))
        return _worst(lineages(branch.graph)[branch.graph.output_node()] for branch in branches)
    bits = bits_of(node)
    if is_stored(node.args[0]) and bits >= 8:
        # Weights of 8 bits lose so little that, beside wider activations, it is those that set the bounds.
        bits = max(bits, activation_bits)
    return Lineage(bits, 1)


def _aliased_by(node: fx.Node) -> list[fx.Node]:
    """Return the values that a node is a view of, or has written in place."""
    made_by = producer(node)
    schema = schema_of(made_by)
    shares_memory = schema and schema.arguments and schema.arguments[0].alias_info
    if not shares_memory or not made_by.all_input_nodes:
        return []
    source = made_by.all_input_nodes[0]
    return [source, *_aliased_by(source)]


def _worst(given: Iterable[Lineage]) -> Lineage:
    given = list(given)
    bits = min((lineage.bits for lineage in given if lineage.bits), default=None)
    roundings = max((lineage.roundings for lineage in given), default=0)
    return Lineage(bits, roundings)


def quantized_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Return the operators that run between a dequantize and a quantize, or on a quantized weight."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        branch = branch_of(node)
        if branch:
            found |= quantized_nodes(branch.graph)
        elif op_name(node) and not is_qdq(node) and _is_quantized(node, found):
            found.add(node)
    return found


def _is_quantized(node: fx.Node, earlier: set[fx.Node]) -> bool:
    """Return whether an operator is quantized, given the `earlier` ones that are."""
    sources = node.all_input_nodes
    has_quantized_weight = any(is_dequantize(source) and not static_params(source) for source in sources[1:])
    if has_quantized_weight:
        return True
    has_quantized_input = any(is_dequantize(source) or source in earlier for source in sources)
    # A comparison of quantized values gives booleans, which have no quantize node after them.
    if has_quantized_input and all(map(is_dequantize, sources)) and not _holds_floats([node]):
        return True
    from_nothing = not _holds_floats(sources)  # such as `full`
    return (has_quantized_input or from_nothing) and _reaches_quantize(node)


def _reaches_quantize(node: fx.Node) -> bool:
    """Return whether a node's result is quantized, at once or after operators that are fused with it."""
    for user in node.users:
        if is_quantize(user):
            return True
        is_fused = producer(user) is node or op_name(user).startswith(FUSED_BY_QUANTIZERS)
        if is_fused and _reaches_quantize(user):
            return True
    return False


def works_on_floats(node: fx.Node) -> bool:
    """Return whether a node reads or gives real or complex floats."""
    return _holds_floats([node, *node.all_input_nodes])


def _holds_floats(nodes: Iterable[fx.Node]) -> bool:
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return any(is_float(value) or (torch.is_tensor(value) and value.is_complex()) for value in values)


def _undo_rounding(node: fx.Node, inputs: list[Any], result: Any) -> Any:
    """Make each dequantize node give what its quantize node was given, clamped but not rounded."""
    if is_quantize(node):
        result.before_rounding = inputs[0]  # on the tensor, so that it follows the integers into a branch
    elif is_dequantize(node) and hasattr(inputs[0], "before_rounding"):
        return clamp_to_range(node, inputs[0].before_rounding).to(result.dtype, copy=True)
    return result


# Runs a quantized graph without rounding its activations. That is as near as it gets to a float model.
UNROUNDED = Evaluator(adjust=_undo_rounding)
