"""A program is its methods and a list of calls. These steps let all the calls be handled as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from etsuite.evaluator.core import fresh
from etsuite.steps.eager import call_model, split_arguments

if TYPE_CHECKING:
    import torch


def method_of(model: torch.nn.Module, name: str) -> torch.nn.Module:
    """Return a module whose `forward` is that method, with its signature. A buffer has one name in all of them."""
    import torch

    method = getattr(model, name)
    wrapper = torch.nn.Module()
    wrapper.add_module("model", model)
    wrapper.forward = method.forward if isinstance(method, torch.nn.Module) else method
    return wrapper.eval()


def all_calls(model: torch.nn.Module, calls: Sequence[str]) -> torch.nn.Module:
    """Return a module that makes these calls in order. Its arguments are their samples, and it returns a list."""

    def forward(*samples: Any) -> list[Any]:
        outputs = []
        for name, sample in zip(calls, samples, strict=True):
            args, kwargs = split_arguments(sample)
            outputs.append(fresh(method_of(model, name)(*args, **kwargs)))  # a later call may write to it
        return outputs

    wrapper = method_of(model, calls[0])
    wrapper.forward = forward
    return wrapper


def observe_method(
    prepared: torch.nn.Module, name: str, model: torch.nn.Module, calls: Sequence[Any], state: Sequence[str]
) -> None:
    """Show a prepared method each of its calls, with the state that the float model has by then.

    `calls` holds the method and the sample of each call, and `state` the names of the buffers that they write.
    """
    in_model = method_of(model, name)

    def load(module: torch.nn.Module, values: Mapping[str, torch.Tensor]) -> None:
        for key, buffer in module.named_buffers():
            if key in values:
                buffer.detach().copy_(values[key])

    def current_state() -> dict[str, torch.Tensor]:
        return {key: fresh(in_model.get_buffer(key)) for key in state}

    initial = current_state()
    for method, sample in calls:
        if method == name:
            before = current_state()
            load(prepared, before)
            call_model(prepared, [fresh(sample)])
            load(in_model, before)  # the two may share their buffers
        call_model(method_of(model, method), [fresh(sample)])
    load(in_model, initial)
    load(prepared, initial)


def as_one_graph(programs: Mapping[str, Any], calls: Sequence[str], state: Sequence[str]) -> Any:
    """Join the calls into one graph, which has the inputs and the outputs of them all.

    The methods share the buffers that `state` names. Each has its other weights to itself, since passes may change
    them. The result has as much of an ExportedProgram as it takes to evaluate one. An operator's `meta["call"]`
    is the number of its call.
    """
    import torch
    from torch.export.graph_signature import ExportGraphSignature, TensorArgument

    if len(calls) == 1:
        return programs[calls[0]]
    graph = torch.fx.Graph()
    output = graph.output(())
    root = torch.nn.Module()
    input_specs, output_specs, returned = [], [], []
    stored = {}
    latest: dict[str, Any] = {}  # the node that holds each stored tensor now

    def add_placeholder(old: torch.fx.Node, spec: Any, target: str | None) -> torch.fx.Node:
        first_other = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first_other):
            new = graph.placeholder(old.name)
        new.target = new.name
        new.meta = dict(old.meta)
        input_specs.append(dataclasses.replace(spec, arg=TensorArgument(new.name), target=target))
        return new

    for number, method in enumerate(calls):
        program = programs[method]
        signature = program.graph_signature
        tensors = {**program.constants, **program.state_dict}
        copies = {}
        for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
            if spec.kind.name == "USER_INPUT":
                copies[node] = add_placeholder(node, spec, None)
                continue
            name = spec.target if spec.target in state else f"{method}:{spec.target}"
            if name not in latest:
                latest[name] = add_placeholder(node, spec, name)
                stored[name] = tensors[spec.target]
            copies[node] = latest[name]

        with graph.inserting_before(output):
            for node in program.graph.nodes:
                if node.op == "get_attr":  # a branch or a delegate
                    name = f"{method}_{node.target}"
                    setattr(root, name, getattr(program.graph_module, node.target))
                    copies[node] = graph.create_node("get_attr", name)
                elif node.op == "call_function":
                    copies[node] = graph.node_copy(node, copies.__getitem__)
                    copies[node].meta["call"] = number

        values: Any = torch.fx.node.map_arg(program.graph.output_node().args[0], copies.__getitem__)
        for spec, value in zip(signature.output_specs, values, strict=True):
            if spec.kind.name == "BUFFER_MUTATION":
                latest[spec.target] = value
            elif spec.kind.name == "USER_OUTPUT":
                output_specs.append(spec)
                returned.append(value)

    output.args = (tuple(returned),)
    module = torch.fx.GraphModule(root, graph)
    signature = ExportGraphSignature(input_specs, output_specs)
    return SimpleNamespace(graph_module=module, graph=graph, graph_signature=signature, state_dict=stored, constants={})
