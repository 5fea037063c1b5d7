"""A quantized graph that can be run with any of its nodes left in float, without quantizing it again.

A quantize and dequantize pair between two nodes may belong to the first, as its output, to the second, as its
input, or to both. It is gone only when all its owners are in float. So each pair is taken out of the graph, and
given to its owners to apply.
"""

import copy
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import Evaluator, fetch_attribute, fresh
from etsuite.evaluator.nodes import arguments_of
from etsuite.oracle import qdq

ANNOTATION = "quantization_annotation"

# Gets each node, its value, and that value after the node's own output rounding.
Watcher = Callable[[fx.Node, Any, Any], None]


class Rounding:
    """A quantize node, the dequantize node after it, and whatever chooses their scale. Call it to round a value."""

    def __init__(self, dequantize: Any, module: fx.GraphModule) -> None:
        self.quantize = dequantize.args[0]
        self._module = module
        self._nodes = _needed_for(dequantize, given=self.quantize.args[0])
        self._rounded_weight: torch.Tensor | None = None

    @property
    def scale(self) -> float | None:
        """The largest step, or None if it is chosen at run time."""
        scale = next(value for name, value in arguments_of(self.quantize).items() if name.startswith("scale"))
        if not isinstance(scale, fx.Node):
            return float(scale)
        if scale.op == "get_attr":
            return float(fetch_attribute(self._module, scale).max())
        return None

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        if not isinstance(value, torch.nn.Parameter):
            return self._round(value)
        if self._rounded_weight is None:  # a weight never changes
            self._rounded_weight = self._round(value)
        return self._rounded_weight

    def _round(self, value: torch.Tensor) -> torch.Tensor:
        evaluator = Evaluator()
        values = {self.quantize.args[0]: value}
        for node in self._nodes:
            values[node] = evaluator.run_node(self._module, node, values)
        return values[self._nodes[-1]]


def _needed_for(node: fx.Node, given: fx.Node) -> list[fx.Node]:
    """Return the nodes that compute `node` from `given`, each after its sources."""
    if node is given:
        return []
    earlier = [needed for source in node.all_input_nodes for needed in _needed_for(source, given)]
    return list(dict.fromkeys([*earlier, node]))


class SwitchableGraph:
    """A converted graph without its pairs, and the roundings that each node applies in their place.

    `converted` must still hold its float weights, and `original` names its nodes from before it was converted.
    `written` has the positions of the inputs that the model writes to.
    """

    def __init__(self, converted: fx.GraphModule, original: Set[str], written: Sequence[int]) -> None:
        self._module = converted
        self._written = written
        self.outputs: dict[str, Rounding] = {}  # by node
        self.inputs: dict[str, dict[str, Rounding]] = {}  # by node, and then by the node that feeds it
        pairs = {
            node.name: Rounding(node, converted)
            for node in converted.graph.nodes
            if node.name not in original and qdq.is_dequantize(node) and qdq.is_quantize(node.args[0])
        }
        self.graph = _without(converted.graph, pairs.keys(), original)
        kept = {node.name for node in self.graph.nodes}
        for node in converted.graph.nodes:
            if node.name in kept:
                for source in node.all_input_nodes:
                    self._assign(node, source, pairs)

    def _assign(self, node: fx.Node, source: fx.Node, pairs: dict[str, Rounding]) -> None:
        """Give the pairs on the way into a node to their owners. There are two where the owners' scales differ."""
        chain: list[Rounding] = []
        while source.name in pairs:
            chain.insert(0, pairs[source.name])
            source = chain[0].quantize.args[0]
        if not chain:
            return
        by_source = _rounds(getattr(source.meta.get(ANNOTATION), "output_qspec", None))
        specs = getattr(node.meta.get(ANNOTATION), "input_qspec_map", None) or {}
        by_node = any(_rounds(spec) for given, spec in specs.items() if getattr(given, "name", "") == source.name)
        if by_source:
            self.outputs[source.name] = chain[0]
        if by_node or not by_source or len(chain) > 1:
            self.inputs.setdefault(node.name, {})[source.name] = chain[-1]

    def rounds(self, node: fx.Node) -> bool:
        """Return whether a node owns any rounding."""
        return node.name in self.outputs or node.name in self.inputs

    def run(
        self, samples: Sequence[Sequence[Any]], in_float: Set[str], watch: Watcher | None = None
    ) -> list[list[Any]]:
        """Return for each flat sample the flat outputs and the written inputs, with the named nodes left in float."""
        evaluator = self._evaluator(in_float, watch)
        rows = []
        for sample in samples:
            inputs = fresh(list(sample))
            with torch.no_grad():
                outputs = pytree.tree_leaves(evaluator.run(self, inputs))
            rows.append(fresh([*outputs, *(inputs[at] for at in self._written)]))
        return rows

    def _evaluator(self, in_float: Set[str], watch: Watcher | None) -> Evaluator:
        """Return an evaluator in which each node applies its own roundings, unless it is in float.

        The hooks leave branches and loops alone. Those still have their pairs, and their nodes reuse our names.
        """
        buffers = fresh(dict(self._module.named_buffers(remove_duplicate=False)))  # a model may change them

        def is_switched_on(node: fx.Node) -> bool:
            return node.graph is self.graph and node.name not in in_float

        def output_rounding(node: fx.Node) -> Rounding | None:
            return self.outputs.get(node.name) if is_switched_on(node) else None

        def fetch(module: Any, node: fx.Node) -> Any:
            if module is not self:
                return fetch_attribute(module, node)
            if node.target in buffers:
                return buffers[node.target]
            return fetch_attribute(self._module, node)

        def round_input(node: fx.Node, source: fx.Node, value: Any) -> Any:
            rounding = self.inputs.get(node.name, {}).get(source.name)
            if rounding is None or not is_switched_on(node):
                return value
            applied = output_rounding(source)
            if applied and applied.quantize is rounding.quantize:
                return value
            return rounding(value)

        def round_output(node: fx.Node, _: list[Any], exact: Any) -> Any:
            rounding = output_rounding(node)
            rounded = rounding(exact) if rounding else exact
            if watch and node.graph is self.graph:
                watch(node, exact, rounded)
            return rounded

        return Evaluator(fetch=fetch, read=round_input, adjust=round_output)


def _rounds(spec: Any) -> bool:
    """Return whether a quantizer's spec asks for anything but float32."""
    return spec is not None and getattr(spec, "dtype", None) != torch.float32


def _without(graph: fx.Graph, dequantizes: Set[str], original: Set[str]) -> fx.Graph:
    """Return a copy of a graph without the pairs that end in these dequantize nodes."""
    plain = copy.deepcopy(graph)
    for node in plain.nodes:
        if node.name in dequantizes:
            node.replace_all_uses_with(node.args[0].args[0])
    for node in reversed(list(plain.nodes)):
        if node.name not in original and node.op != "output" and not node.users:
            plain.erase_node(node)
    return plain
