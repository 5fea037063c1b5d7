"""Makes small programs of a graph's layers. Their inputs are the values that the graph has there in eager mode."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from etsuite.evaluator.core import Evaluator
from etsuite.evaluator.nodes import schema_of
from etsuite.oracle import qdq
from etsuite.pipeline.samples import is_channels_last
from etsuite.pipeline.stretches.layers import Layer, LayeredGraph, is_rounding

Values = Mapping[fx.Node, Any]  # of the nodes of the whole graph, in one call

# Calls are recorded until they hold this many elements. One is enough for the layers of a large image model.
_ENOUGH_ELEMENTS, _MAX_CALLS = 2**21, 8


def record_calls(graph: LayeredGraph, samples: Sequence[Sequence[Any]]) -> dict[int, Values]:
    """Return the values that stretches can start from, by the number of their sample. All have the same shapes."""
    calls = _record(graph, samples[:1])
    elements = sum(value.numel() for value in calls[0].values() if torch.is_tensor(value))
    wanted = min(_MAX_CALLS, _ENOUGH_ELEMENTS // max(elements, 1), len(samples))
    if wanted > 1:
        calls = _record(graph, samples[:wanted])
    return {number: call for number, call in enumerate(calls) if _shapes(call) == _shapes(calls[0])}


def _record(graph: LayeredGraph, samples: Sequence[Sequence[Any]]) -> list[Values]:
    needed = {_start_for(source) for layer in graph.layers for node in layer.nodes for source in node.all_input_nodes}
    needed -= graph.constants
    # A permuted view can look channels_last in eager, where ExecuTorch would have made a contiguous copy.
    has_formats = any(torch.is_tensor(value) and not value.is_contiguous() for value in samples[0])
    calls: list[dict[fx.Node, Any]] = [{}]

    def keep(node: fx.Node, inputs: list[Any], value: Any) -> Any:
        if node in needed and torch.is_tensor(value):
            layout = torch.preserve_format if has_formats and is_channels_last(value) else torch.contiguous_format
            calls[-1][node] = value.detach().clone(memory_format=layout)
        elif node in needed:
            calls[-1][node] = value
        elif node is graph.replay.graph.output_node():
            calls.append({})
        return value

    graph.replay.run(samples, Evaluator(adjust=keep))
    return list(calls[:-1])


def _start_for(source: fx.Node) -> fx.Node:
    """Return the node whose value a stretch needs to read `source`. A scale chosen at run time is chosen again."""
    while is_rounding(source) and not _is_on_grid(source):
        source = source.all_input_nodes[0]
    return source


def _is_on_grid(node: fx.Node) -> bool:
    """Return whether a node ends a pair with a fixed scale. Rounding its value again changes nothing."""
    return qdq.is_dequantize(node) and qdq.static_params(node) is not None and qdq.is_quantize(node.args[0])


def _shapes(call: Values) -> list[Any]:
    return [getattr(value, "shape", None) for value in call.values()]


class Stretch:
    """Some layers as a program. It has as much of an ExportedProgram as it takes to evaluate one."""

    def __init__(self, whole: LayeredGraph, layers: Sequence[Layer], calls: Collection[Values]) -> None:
        self.layers = layers
        self.results = whole.results_of(layers)  # nodes of the whole graph
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}  # by the node of the whole graph
        self.state_dict: dict[str, torch.Tensor] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self._whole = whole
        self._inside = {node for layer in layers for node in layer.nodes}
        self._first_call = next(iter(calls))
        self._inputs: dict[fx.Node, fx.Node] = {}
        self._specs: list[InputSpec] = []

        outputs = tuple(map(self._copy, self.results))
        self.graph.output(outputs)
        self.graph_module = fx.GraphModule({}, self.graph)
        output_specs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in outputs]
        self.graph_signature = ExportGraphSignature(self._specs, output_specs)
        self.samples = [[call[node] for node in self._inputs] for call in calls]

    def _copy(self, node: fx.Node) -> Any:
        if node not in self.copies:
            if node.op == "placeholder":
                self.copies[node] = self._weight(node)
            else:
                self.copies[node] = self.graph.node_copy(node, lambda source: self._argument(node, source))
                self.copies[node].target = _out_of_place(node)
        return self.copies[node]

    def _argument(self, reader: fx.Node, source: fx.Node) -> Any:
        """Return what stands for `source` in the stretch."""
        if source in self._whole.constants or self._is_computed_inside(source):
            return self._copy(source)
        if not is_rounding(source):
            return self._input(source)
        if not _is_on_grid(source):
            return self._copy(source)
        if reader not in self._whole.quantized:
            return self._input(source)
        return self._rounded_input(source)

    def _is_computed_inside(self, node: fx.Node) -> bool:
        while is_rounding(node):
            node = node.all_input_nodes[0]
        return node in self._inside

    def _rounded_input(self, dequantize: fx.Node) -> fx.Node:
        """Return an input that goes through its pair of nodes again, since that tells the backend its scale."""
        if dequantize not in self.copies:
            quantized = self.graph.node_copy(dequantize.all_input_nodes[0], lambda _: self._input(dequantize))
            self.copies[dequantize] = self.graph.node_copy(dequantize, lambda _: quantized)
        return self.copies[dequantize]

    def _input(self, node: fx.Node) -> Any:
        value = self._first_call[node]
        if not torch.is_tensor(value):  # such as a dynamic size
            return value
        if node not in self._inputs:
            spec = InputSpec(InputKind.USER_INPUT, TensorArgument("given"), None)
            self._inputs[node] = self._placeholder(spec, value)
        return self._inputs[node]

    def _weight(self, node: fx.Node) -> fx.Node:
        replay = self._whole.replay
        spec = next(spec for spec in replay.graph_signature.input_specs if spec.arg.name == node.name)
        self.state_dict[str(spec.target)] = replay.state[spec.target]
        return self._placeholder(spec, replay.state[spec.target])

    def _placeholder(self, spec: InputSpec, value: torch.Tensor) -> fx.Node:
        last = self.graph.find_nodes(op="placeholder")[-1:]
        with self.graph.inserting_after(last[0]) if last else self.graph.inserting_before():
            node = self.graph.placeholder(spec.arg.name)
        node.target = node.name
        node.meta["val"] = value.to("meta")
        self._specs.append(dataclasses.replace(spec, arg=TensorArgument(node.name)))
        return node


def _out_of_place(node: Any) -> Any:
    """Return a node's operator in the form that writes to no input."""
    schema = schema_of(node)
    if schema is None or not schema.name.endswith("_"):
        return node.target
    packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::").removesuffix("_"), None)
    return getattr(packet, schema.overload_name or "default", node.target)


def side_by_side(stretches: Sequence[Stretch]) -> tuple[fx.GraphModule, list[tuple[Any, ...]]]:
    """Return one module with the inputs and the outputs of all the stretches, and its samples.

    That costs one lowering, where a program for each stretch would cost as many as there are stretches.
    """
    root, graph = torch.nn.Module(), fx.Graph()
    counts = [len(stretch.samples[0]) for stretch in stretches]
    inputs = iter([graph.placeholder(f"given_{number}") for number in range(sum(counts))])
    outputs: list[fx.Node] = []
    for stretch in stretches:
        copies = {}
        for spec, node in zip(stretch.graph_signature.input_specs, stretch.graph.nodes, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                copies[node] = next(inputs)
            else:
                copies[node] = graph.get_attr(_store(root, spec, stretch.state_dict[str(spec.target)]))
        outputs += graph.graph_copy(stretch.graph, copies)  # type: ignore[arg-type]
    graph.output(tuple(outputs))
    for node in graph.nodes:
        node.meta.pop("val", None)  # it may have the dynamic sizes of the whole graph
    by_call = zip(*(stretch.samples for stretch in stretches), strict=True)
    # Export takes one tensor that is given twice for one input.
    samples = [tuple(value.clone() for sample in call for value in sample) for call in by_call]
    return fx.GraphModule(root, graph), samples


def _store(root: torch.nn.Module, spec: InputSpec, value: torch.Tensor) -> str:
    """Give a weight to a module, under the name from which export makes the one that it has in the whole graph."""
    name = spec.arg.name.partition("_")[2]
    if not name[:1].isalpha() and not name.startswith("_"):
        name = f"_{name}"
    value = value.clone()  # a backend's pass may change it in place
    if spec.kind == InputKind.PARAMETER:
        root.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))
    else:
        root.register_buffer(name, value)
    return name
