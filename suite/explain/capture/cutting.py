"""Makes the edge program end at one of its nodes, so that the flow's own runner shows that node's value."""

import copy
import dataclasses
from collections.abc import Mapping
from itertools import islice

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind, OutputSpec, TensorArgument
from torch.utils import _pytree as pytree

from etsuite.evaluator.nodes import input_nodes, producer
from etsuite.evaluator.replay import Replay
from etsuite.explain.capture.listing import list_graph
from etsuite.explain.capture.messages import CutPoint, CutPoints
from etsuite.explain.capture.snapshot import Camera
from etsuite.explain.capture.source import describe_node
from etsuite.explain.dialect import Dialect
from etsuite.flow.definition import Trial
from etsuite.flow.products import Exported, Traits
from etsuite.oracle import qdq
from etsuite.oracle.quantized_reference import QuantizedReference
from etsuite.oracle.reference import Reference
from etsuite.pipeline import quantized_io
from etsuite.pipeline.calls import FORWARD


def _end_for(node: fx.Node) -> fx.Node | None:
    """A quantized operator ends with its dequantize. One that is fused with the next cannot be an end."""
    if qdq.is_quantize(node) and not qdq.static_params(node):  # it takes its scales from other nodes
        return next(filter(qdq.is_dequantize, node.users), None)
    if node.op != "call_function" or qdq.is_qdq(producer(node)) or not isinstance(node.meta.get("val"), torch.Tensor):
        return None
    for user in node.users:
        if qdq.is_quantize(user) and qdq.static_params(user):
            return next(filter(qdq.is_dequantize, user.users), user)
    followers = [after for user in node.users if not qdq.is_qdq(user) for after in user.users]
    fused = len(node.users) == 1 and any(map(qdq.static_params, followers))
    return None if fused and any(map(qdq.static_params, node.all_input_nodes)) else node


def cut_points(programs: Mapping[str, ExportedProgram], traits: Traits, dialect: Dialect) -> CutPoints:
    """Return the points of every method. An output also leads to those from which other methods write the state."""
    points: dict[str, CutPoint] = {}
    outputs: dict[str, list[tuple[str, ...]]] = {}
    writes: dict[str, list[str]] = {}
    for method, program in programs.items():
        nearest = _add_points(points, method, program, dialect)
        outputs[method], writes[method] = [], []
        for spec, node in zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs[method].append(nearest.get(node, ()))
            elif spec.kind == OutputKind.BUFFER_MUTATION:
                writes[method] += nearest.get(node, ())
    ends = []
    for method in traits.called:
        of_others = [label for other in programs if other != method for label in writes[other]]
        ends += [(*of_others, *own) for own in outputs[method]]
    return CutPoints(points, ends)


def _add_points(
    points: dict[str, CutPoint], method: str, program: ExportedProgram, dialect: Dialect
) -> dict[fx.Node, tuple[str, ...]]:
    """Add the points of one method. Return, for each node, the labels of the nearest points at it or before it."""
    snapshot = Camera(dialect.ignored_metadata).take(program.graph_module, [program])
    lines = {node.name: line for node, line in list_graph(snapshot).lines.items()}
    nearest: dict[fx.Node, tuple[str, ...]] = {}
    live = set(input_nodes(program))
    for node in program.graph.nodes:
        nearest[node] = tuple(dict.fromkeys(label for source in node.all_input_nodes for label in nearest[source]))
        if not live.intersection(node.all_input_nodes):  # a backend may fold it into a constant
            continue
        live.add(node)
        if _end_for(node):
            label = node.name if method == FORWARD else f"{node.name} in {method}"
            operator = producer(node)
            points[label] = CutPoint(method, node.name, describe_node(operator), lines[operator.name], nearest[node])
            nearest[node] = (label,)
    return nearest


def keep_only(trial: Trial, method: str) -> None:
    """Drop the other methods and their calls, so that a fault in one of those is not put down to the cut."""
    samples = []
    for sample in trial.reference.samples:
        inputs = iter(sample)
        by_call = [(call.method, list(islice(inputs, call.inputs))) for call in trial.traits.calls]
        samples.append([value for called, values in by_call if called == method for value in values])
    trial.reference = copy.copy(trial.reference)
    trial.reference.samples = samples
    calls = [dataclasses.replace(call, outputs=1) for call in trial.traits.calls if call.method == method]
    trial.traits = dataclasses.replace(trial.traits, calls=tuple(calls))
    exported = trial.require_export()
    trial.exported = dataclasses.replace(exported, methods={method: exported.methods[method]})


def cut(program: ExportedProgram, name: str) -> None:
    end = _end_for(next(node for node in program.graph.nodes if node.name == name))
    assert end is not None
    output, signature = program.graph.output_node(), program.graph_signature
    pairs = zip(signature.output_specs, output.args[0], strict=True)
    kept = [(spec, node) for spec, node in pairs if spec.kind != OutputKind.USER_OUTPUT]
    kept.append((OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(end.name), None), end))
    output.args = (tuple(node for _, node in kept),)
    output.meta.pop("val", None)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    program._graph_signature = ExportGraphSignature(signature.input_specs, [spec for spec, _ in kept])
    program._module_call_graph = copy.deepcopy(program.module_call_graph[:1])
    if call := program.module_call_graph[0].signature:
        call.out_spec = pytree.tree_structure((0,))


def expect_from(trial: Trial, method: str, edge_program: ExportedProgram) -> None:
    """Have the rest of the pipeline judge the backend against this method's graph in eager."""
    program = Exported.of({method: edge_program}, trial.traits).program
    samples = [quantized_io.quantize_inputs(trial, sample) for sample in trial.reference.samples]
    replay = Replay(program, trial.reference.written_inputs)
    # The float model has no value for a node of this graph. The graph without its rounding stands in for it.
    native = [outputs.values for outputs in replay.run(samples, qdq.UNROUNDED)]
    trial.reference = Reference(program, samples, native, replay.written)
    if trial.quantization:
        found = dataclasses.replace(trial.quantization, reference=QuantizedReference(replay, samples), integer_io=None)
        trial.note_quantization(found)
    trial.subject = dataclasses.replace(trial.subject, score=None)
