"""A quantized graph that can be run with any of its nodes left in float, without quantizing it again.

A quantize and dequantize pair between two nodes may belong to the first, as its output, to the second, as its
input, or to both. It is gone only when all its owners are in float. So each pair is taken out of the graph, and
given to its owners to apply.
"""

import copy
import functools
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.replay import fresh
from etsuite.oracle import qdq

ANNOTATION = "quantization_annotation"

# Gets each node, its value, and that value after the node's own output rounding.
Watcher = Callable[[fx.Node, Any, Any], None]


@dataclass(frozen=True)
class Rounding:
    """A quantize node, the dequantize node after it, and whatever chooses their scale."""

    dequantize: Any
    module: fx.GraphModule

    @property
    def quantize(self) -> Any:
        return self.dequantize.args[0]

    @property
    def scale(self) -> float | None:
        """The largest step, or None if it is chosen at run time."""
        names = [argument.name for argument in self.quantize.target._schema.arguments]
        scale = next(value for name, value in zip(names, self.quantize.args, strict=False) if name.startswith("scale"))
        if not isinstance(scale, fx.Node):
            return float(scale)
        return float(self._attribute(scale).max()) if scale.op == "get_attr" else None

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        return self._evaluate(self.dequantize, {self.quantize.args[0]: value})

    def _evaluate(self, node: Any, known: dict[fx.Node, Any]) -> Any:
        if node not in known and node.op == "get_attr":
            known[node] = self._attribute(node)
        elif node not in known:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: self._evaluate(source, known))
            known[node] = node.target(*args, **kwargs)
        return known[node]

    def _attribute(self, node: fx.Node) -> Any:
        return functools.reduce(getattr, str(node.target).split("."), self.module)


class SwitchableGraph:
    """`converted` must still hold its float weights, and `original` names its nodes from before it was converted.

    `written` has the positions of the inputs that the model writes to.
    """

    def __init__(self, converted: fx.GraphModule, original: Set[str], written: Sequence[int]) -> None:
        self.module, self._written = converted, written
        self.outputs: dict[str, Rounding] = {}  # by node
        self.inputs: dict[str, dict[str, Rounding]] = {}  # by node, and then by the node that feeds it
        self.rounded_weights: dict[fx.Node, torch.Tensor] = {}  # by quantize node, since they never change
        pairs = {
            node.name: Rounding(node, converted)
            for node in converted.graph.nodes
            if node.name not in original and qdq.is_dequantize(node) and qdq.is_quantize(node.args[0])
        }
        self.graph = _without(converted.graph, pairs.keys(), original)
        kept = {node.name for node in self.graph.nodes}
        for node in converted.graph.nodes:
            for source in node.all_input_nodes if node.name in kept else ():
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
        return node.name in self.outputs or node.name in self.inputs

    def run(
        self, samples: Sequence[Sequence[Any]], in_float: Set[str], watch: Watcher | None = None
    ) -> list[list[Any]]:
        """For each flat sample, the flat outputs and then the written inputs, with the named nodes left in float."""
        running, rows = _Run(self, in_float, watch), []
        for sample in samples:
            inputs = fresh(list(sample))
            with torch.no_grad():
                outputs = pytree.tree_leaves(running.run(*inputs, enable_io_processing=False))
            rows.append(fresh([*outputs, *(inputs[at] for at in self._written)]))
        return rows


def _rounds(spec: Any) -> bool:
    return spec is not None and getattr(spec, "dtype", None) != torch.float32


def _without(graph: fx.Graph, dequantizes: Set[str], original: Set[str]) -> fx.Graph:
    plain = copy.deepcopy(graph)
    for node in plain.nodes:
        if node.name in dequantizes:
            node.replace_all_uses_with(node.args[0].args[0])
    for node in reversed(list(plain.nodes)):
        if node.name not in original and node.op != "output" and not node.users:
            plain.erase_node(node)
    return plain


class _Run(fx.Interpreter):
    def __init__(self, switchable: SwitchableGraph, in_float: Set[str], watch: Watcher | None) -> None:
        super().__init__(switchable.module, graph=switchable.graph)
        self.extra_traceback = False
        self._switchable, self._in_float, self._watch = switchable, in_float, watch
        self._buffers = fresh(dict(switchable.module.named_buffers(remove_duplicate=False)))  # a model may change them

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._buffers[target] if target in self._buffers else self.fetch_attr(target)

    def run_node(self, node: fx.Node) -> Any:
        exact = super().run_node(node)
        rounding = self._output_rounding(node)
        rounded = self._round(rounding, exact) if rounding else exact
        if self._watch:
            self._watch(node, exact, rounded)
        return rounded

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        roundings = {} if node.name in self._in_float else self._switchable.inputs.get(node.name, {})

        def operand(source: fx.Node) -> Any:
            rounding, applied = roundings.get(source.name), self._output_rounding(source)
            if rounding is None or (applied and applied.quantize is rounding.quantize):
                return self.env[source]
            return self._round(rounding, self.env[source])

        return fx.map_arg(node.args, operand), fx.map_arg(node.kwargs, operand)

    def _output_rounding(self, node: fx.Node) -> Rounding | None:
        return None if node.name in self._in_float else self._switchable.outputs.get(node.name)

    def _round(self, rounding: Rounding, value: torch.Tensor) -> torch.Tensor:
        if not isinstance(value, torch.nn.Parameter):
            return rounding(value)
        weights = self._switchable.rounded_weights
        if rounding.quantize not in weights:
            weights[rounding.quantize] = rounding(value)
        return weights[rounding.quantize]
