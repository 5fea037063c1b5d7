"""Calls of several methods as one graph, so that the oracle can treat them as it treats one call of one method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind, TensorArgument


@dataclass
class CallSequence:
    """As much of an ExportedProgram as a `Replay` reads. It has the inputs and outputs of all the calls."""

    graph_module: fx.GraphModule
    graph_signature: ExportGraphSignature
    state_dict: dict[str, Any]
    constants: dict[str, Any]

    @property
    def graph(self) -> fx.Graph:
        return self.graph_module.graph


def in_sequence(programs: Mapping[str, ExportedProgram], calls: Sequence[str], state: Sequence[str]) -> Any:
    """The methods share the buffers that `state` names. Each has the other weights to itself, as it may change them."""
    graph, root = fx.Graph(), torch.nn.Module()
    stored: dict[str, Any] = {}
    held: dict[str, fx.Node] = {}  # the latest value of each
    inputs, outputs, returned = [], [], []
    start = graph.output(())

    def placeholder(old: fx.Node, spec: Any, target: str | None) -> fx.Node:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            new = graph.placeholder(old.name)
        new.target, new.meta = new.name, dict(old.meta)
        inputs.append(replace(spec, arg=TensorArgument(new.name), target=target))
        return new

    for method in calls:
        program, copies = programs[method], dict[fx.Node, Any]()
        signature, tensors = program.graph_signature, {**program.constants, **program.state_dict}
        for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
            if spec.kind == InputKind.USER_INPUT:
                copies[node] = placeholder(node, spec, None)
                continue
            if (name := spec.target if spec.target in state else f"{method}:{spec.target}") not in held:
                held[name], stored[name] = placeholder(node, spec, name), tensors[spec.target]
            copies[node] = held[name]
        with graph.inserting_before(start):
            for node in program.graph.nodes:
                if node.op == "get_attr":  # a branch or a delegate
                    setattr(root, name := f"{method}_{node.target}", getattr(program.graph_module, node.target))
                    copies[node] = graph.create_node("get_attr", name)
                elif node.op == "call_function":
                    copies[node] = graph.node_copy(node, copies.__getitem__)
        values: Any = fx.node.map_arg(program.graph.output_node().args[0], copies.__getitem__)
        for spec, value in zip(signature.output_specs, values, strict=True):
            if spec.kind == OutputKind.BUFFER_MUTATION:
                held[spec.target] = value
            elif spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(spec)
                returned.append(value)
    start.args = (tuple(returned),)
    return CallSequence(fx.GraphModule(root, graph), ExportGraphSignature(inputs, outputs), stored, {})
