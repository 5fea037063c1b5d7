"""Reads the quantize and dequantize nodes of a graph."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.replay import branch_of, is_float, op_name, producer
from etsuite.reports.results.record import QuantParams

_FUSED = ("aten.relu", "aten.hardtanh", "aten.clamp", "aten.batch_norm")


def is_dequantize(node: Any) -> bool:
    return isinstance(node, fx.Node) and ".dequantize_" in op_name(node)


def is_quantize(node: Any) -> bool:
    return isinstance(node, fx.Node) and ".quantize_" in op_name(node)


def is_qdq(node: fx.Node) -> bool:
    return is_quantize(node) or is_dequantize(node) or ".choose_qparams" in op_name(node)


def is_stored(node: Any) -> bool:
    """Whether it is a weight or a constant, by the prefixes that export gives their names."""
    return node.op == "placeholder" and node.name.startswith(("p_", "b_", "c_"))


def static_params(node: Any) -> QuantParams | None:
    """The scale and zero point of a per-tensor node, if they are constants."""
    if (is_quantize(node) or is_dequantize(node)) and isinstance(node.args[1], float):
        return QuantParams(node.args[1], int(node.args[2]))
    return None


def clamp_to_range(node: Any, value: torch.Tensor) -> torch.Tensor:
    """The range is what the node's integers can stand for. Only a node with `static_params` clamps."""
    params = static_params(node)
    return value.clamp(*((end - params.zero_point) * params.scale for end in node.args[3:5])) if params else value


def bits_of(node: fx.Node) -> int:
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    options: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if options.get("quant_min") is None or options.get("quant_max") is None:
        return 8 * node.all_input_nodes[0].meta["val"].element_size()
    return math.ceil(math.log2(options["quant_max"] - options["quant_min"] + 1))


@dataclass(frozen=True)
class Lineage:
    """The quantization that a value has been through."""

    bits: int | None = None  # the narrowest; None if the value is pure float
    roundings: int = 0  # dequantize nodes on the longest path to it


def lineages(graph: fx.Graph) -> dict[fx.Node, Lineage]:
    found: dict[fx.Node, Lineage] = {}
    activations = max((bits_of(n) for n in graph.nodes if is_quantize(n) and not is_stored(n.args[0])), default=0)
    for node in graph.nodes:
        before = _worst(found[source] for source in node.all_input_nodes)
        if is_dequantize(node):
            # Weights of 8 bits lose so little that, beside wider activations, it is those that set the bounds.
            is_wide_weight = is_stored(node.args[0]) and bits_of(node) >= 8
            own = Lineage(max(bits_of(node), activations if is_wide_weight else 0), 1)
        else:
            branches = [branch.graph for source in node.all_input_nodes if (branch := branch_of(source))]
            own = _worst(lineages(branch)[branch.output_node()] for branch in branches)
        found[node] = Lineage(_worst([before, own]).bits, before.roundings + own.roundings)
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            for written in _aliases(node)[1:]:
                found[written] = _worst([found[written], found[node]])
    return found


def _aliases(node: fx.Node) -> list[fx.Node]:
    """The node, and the values that it is a view of or has written in place."""
    schema = getattr(producer(node).target, "_schema", None)
    shares = schema and schema.arguments and schema.arguments[0].alias_info and producer(node).all_input_nodes
    return [node, *_aliases(producer(node).all_input_nodes[0])] if shares else [node]


def _worst(given: Iterable[Lineage]) -> Lineage:
    given = list(given)
    bits = min((lineage.bits for lineage in given if lineage.bits), default=None)
    return Lineage(bits, max((lineage.roundings for lineage in given), default=0))


def quantized_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The operators that run between a dequantize and a quantize, or on a quantized weight."""

    def reaches_quantize(node: fx.Node) -> bool:
        return any(
            is_quantize(user)
            or ((producer(user) is node or op_name(user).startswith(_FUSED)) and reaches_quantize(user))
            for user in node.users
        )

    found: set[fx.Node] = set()
    for node in graph.nodes:
        if branch := branch_of(node):
            found |= quantized_nodes(branch.graph)
        elif op_name(node) and not is_qdq(node):
            inputs = node.all_input_nodes
            weighted = any(is_dequantize(source) and not static_params(source) for source in inputs[1:])
            fed = any(is_dequantize(source) or source in found for source in inputs)
            # A comparison of quantized values gives booleans, which have no quantize node after them.
            exact = all(map(is_dequantize, inputs)) and not _has_float(node.meta.get("val"))
            from_nothing = not _has_float([source.meta.get("val") for source in inputs])  # such as `full`
            if weighted or (fed and exact) or ((fed or from_nothing) and reaches_quantize(node)):
                found.add(node)
    return found


def works_on_floats(node: fx.Node) -> bool:
    return _has_float([other.meta.get("val") for other in (node, *node.all_input_nodes)])


def _has_float(tree: Any) -> bool:
    return any(is_float(value) or getattr(value, "is_complex", bool)() for value in pytree.tree_leaves(tree))


class Unrounded(fx.Interpreter):
    """Runs a quantized graph without rounding its activations. That is as near as it gets to a float model."""

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if is_quantize(n):
            result.before_rounding = self.env[n.all_input_nodes[0]]
        elif is_dequantize(n) and hasattr(self.env[n.all_input_nodes[0]], "before_rounding"):
            return clamp_to_range(n, self.env[n.all_input_nodes[0]].before_rounding).to(result.dtype, copy=True)
        return result
