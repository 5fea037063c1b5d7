"""The eight stages. A flow, or a test, can put its own function in the place of any."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.error import InternalError
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.cases.case import ZERO_OUTPUT, Inputs, Subject
from etsuite.flow.runners import HostRuntime
from etsuite.oracle import qdq
from etsuite.oracle.judge import Oracle, QuantizedReference
from etsuite.oracle.reference import Reference
from etsuite.oracle.replay import Replay, fresh, is_float
from etsuite.pipeline import operators, quantized_io, samples
from etsuite.pipeline.trial import Stop, Trial
from etsuite.reports.record import short_op

_STATEFUL_CALLS = 3


def build(trial: Trial) -> None:
    subject = trial.case.build()
    if not isinstance(subject, Subject) or not isinstance(subject.module, torch.nn.Module) or not subject.samples:
        raise TypeError("a case must build a Subject with a torch.nn.Module and at least one sample")
    with contextlib.suppress(NotImplementedError):  # an exported module refuses, and has no training mode
        subject.module.eval()
    inputs = samples.bind_strings(subject.module, [samples.dense(s) for s in (*subject.samples, *subject.calibration)])
    split = len(subject.samples)
    trial.subject = dataclasses.replace(subject, samples=inputs[:split], calibration=inputs[split:])


def export_module(trial: Trial, module: torch.nn.Module, strict: bool = False) -> ExportedProgram:
    subject = trial.subject
    with samples.restoring_buffers(module, trial.mutated_buffers):
        return torch.export.export(
            module, fresh(subject.samples[0]), dynamic_shapes=subject.dynamic_shapes, strict=strict
        )


def reference(trial: Trial) -> None:
    module, inputs = trial.subject.module, list(trial.subject.samples)
    with samples.restoring_buffers(module) as mutated:
        native = samples.run_eager(module, inputs)
    trial.mutated_buffers = tuple(mutated)
    program = trial.float_program = export_module(trial, module)
    if trial.subject.dynamic_shapes is not None and samples.one_size(inputs):
        inputs += [sample for sample in samples.other_sizes(program, inputs[0]) if _accepts(program, module, sample)]
    if mutated and len(inputs) == 1:
        inputs *= _STATEFUL_CALLS
    if len(inputs) != len(native):
        with samples.restoring_buffers(module):
            native = samples.run_eager(module, inputs)
    trial.subject = dataclasses.replace(trial.subject, samples=inputs)
    trial.reference = Reference(program, [pytree.tree_leaves(sample) for sample in inputs], native)

    result, exported = trial.result, operators.count(operators.nodes_of(program.graph, program.graph_module))
    result.ops = sorted({*exported, *operators.core_ops(trial.reference)})
    if not result.about and "model" not in result.tags:
        result.about = sorted({short_op(name) for name in exported})
    result.tags = sorted({*result.tags, *_observed_tags(trial)})
    for limit in trial.flow.limits:
        if limit.applies(trial):
            raise Stop("unsupported", limit.reason)


def _accepts(program: ExportedProgram, module: torch.nn.Module, sample: Inputs) -> bool:
    """A size inside the declared ranges may still break a guard, or the model itself."""
    with contextlib.suppress(Exception), samples.restoring_buffers(module):
        samples.run_eager(program.module(), [sample])
        return True
    return False


def _observed_tags(trial: Trial) -> set[str]:
    """The axes that can be read off any case, declared or not."""
    tensors = [value for value in trial.reference.samples[0] if isinstance(value, torch.Tensor)]
    tags = {str(t.dtype).removeprefix("torch.") for t in tensors if t.is_floating_point()} - {"float32"}
    facts = {
        "channels_last": any(not t.is_contiguous() for t in tensors),
        "empty": any(t.numel() == 0 for t in tensors),
        "dynamic": not samples.one_size(trial.subject.samples),
        "state": bool(trial.mutated_buffers),
    }
    return tags | {tag for tag, holds in facts.items() if holds}


def calibrate(trial: Trial, prepared: torch.nn.Module) -> None:
    """Run a module with observers over the case's calibration inputs."""
    values = [value for row in trial.reference.native for value in row if is_float(value)]
    nan_input = any(value.isnan().any() for row in trial.reference.samples for value in row if is_float(value))
    observed = any(hasattr(module, "calculate_qparams") for module in prepared.modules())
    if observed and (nan_input or not all(value.isfinite().all() for value in values)):
        raise Stop("unsupported", "quantized integers cannot hold NaN or an infinity")
    with samples.restoring_buffers(prepared, trial.mutated_buffers):
        samples.run_eager(prepared, trial.subject.calibration or trial.subject.samples)


def float_module(trial: Trial) -> torch.fx.GraphModule:
    """The exported float model, as quantizers want it."""
    program = export_module(trial, trial.subject.module, strict=True) if trial.flow.strict else trial.float_program
    return program.module(check_guards=False)


def quantize(trial: Trial) -> None:
    if trial.flow.quantizer is None:
        return
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(float_module(trial), trial.flow.quantizer())
    calibrate(trial, prepared)
    trial.quantized_module = convert_pt2e(prepared)


def export(trial: Trial) -> None:
    if trial.quantized_module is None:
        strict = trial.flow.strict
        trial.program = export_module(trial, trial.subject.module, strict=True) if strict else trial.float_program
    else:
        trial.program = export_module(trial, trial.quantized_module, strict=trial.flow.strict)


def after_export(trial: Trial) -> None:
    """Evaluate the quantized graph before any backend pass can touch it."""
    if trial.quantized_module is None:
        return
    replay, result = Replay(trial.program), trial.result
    trial.quantized_reference = QuantizedReference(replay, trial.reference.samples)
    result.quantized_ops = len(qdq.quantized_nodes(replay.graph))
    result.float_ops = len(operators.computing(operators.nodes_of(replay.graph, replay.module))) - result.quantized_ops
    result.output_quant = trial.quantized_reference.params
    users = [next(iter(node.users), None) for node in quantized_io.input_nodes(trial.program)]
    result.input_quant = [qdq.static_params(user) for user in users]
    if trial.flow.quantized_io:
        quantized_io.strip(trial)


def lower_with(trial: Trial, partitioner: Any) -> None:
    flow = trial.flow
    partitioners = list(partitioner) if isinstance(partitioner, Sequence) else [partitioner]
    trial.edge = to_edge_transform_and_lower(
        trial.program,
        transform_passes=list(flow.passes()) if flow.passes else None,
        partitioner=partitioners,
        # An operator outside the core set is not an error yet: it may have a kernel all the same.
        compile_config=flow.compile_config() if flow.compile_config else EdgeCompileConfig(_check_ir_validity=False),
    )


def lower(trial: Trial) -> None:
    lower_with(trial, trial.flow.partitioner() if trial.flow.partitioner else [])


def after_lower(trial: Trial) -> None:
    program, result = trial.edge.exported_program(), trial.result
    trial.lowered = Replay(program)
    trial.delegates = operators.delegates_of(program.graph_module)
    inside = [delegate.original_module.graph_module for delegate in trial.delegates]
    taken = operators.computing(node for module in inside for node in operators.nodes_of(module.graph, module))
    left = operators.computing(operators.nodes_of(program.graph, program.graph_module))
    result.delegates, result.delegated_ops, result.cpu_ops = len(inside), operators.count(taken), operators.count(left)
    if trial.flow.is_delegated and trial.acted is None:
        result.credited = operators.credited(result.about, taken, left)
    elif trial.acted is None:
        result.credited = list(result.about)
    if inside and left and not trial.flow.portable_fallback:
        raise Stop("unsupported", f"the flow has no portable kernels for what is left: {', '.join(result.cpu_ops)}")


def serialize(trial: Trial) -> None:
    if trial.delegates and not trial.flow.serialize:
        return
    # Without this pass, a mutated buffer starts as whatever its memory held.
    signature = trial.edge.exported_program().graph_signature
    state = [
        name for name, buffer in signature.inputs_to_buffers.items() if buffer in signature.buffers_to_mutate.values()
    ]
    passes = [InitializedMutableBufferPass(state)] if state else []
    try:
        program = trial.edge.to_executorch(ExecutorchBackendConfig(passes=passes))
    except InternalError as error:
        if absent_loop := re.search(r"Unsupported control flow operator: (\w+)", str(error)):
            raise Stop("unsupported", f"no kernel for {absent_loop[1]}") from error
        raise
    except RuntimeError as error:
        # One that the backend put in, and left behind, is its fault.
        own = ("aten::", *("'{}::{}'".format(*op.split(".")) for op in trial.result.ops if "." in op))
        if "Missing out variants" in str(error) and any(name in str(error) for name in own):
            raise Stop("unsupported", f"no kernel: {error}") from error
        raise
    trial.pte = bytes(program.buffer)
    trial.result.pte_sha256, trial.result.pte_bytes = hashlib.sha256(trial.pte).hexdigest(), len(trial.pte)
    needed = {f"{op.name}.{op.overload}".rstrip(".") for op in program.executorch_program.execution_plan[0].operators}
    if absent := sorted(
        op for op in needed - Runtime.get().operator_registry.operator_names if op.startswith("aten::")
    ):
        raise Stop("unsupported", f"no kernel for {', '.join(absent)}")


def run(trial: Trial) -> None:
    # With nothing delegated there is nothing for the flow's own runner to do, and the real runtime can take it.
    runner = trial.flow.runner if trial.delegates or trial.backend_acted else HostRuntime()
    if reason := runner.unavailable(trial):
        raise Stop("lowered", reason)
    trial.result.evidence = runner.evidence
    stripped = "input_formats" in trial.extras
    inputs = [fresh(list(sample)) for sample in trial.reference.samples]
    outputs = runner.run(trial, [quantized_io.quantize_inputs(trial, s) for s in inputs] if stripped else inputs)
    # The runtime returns the inputs that the model mutated ahead of its outputs.
    mutated = len(trial.edge.exported_program().graph_signature.user_inputs_to_mutate)
    wanted = len(trial.reference.native[0])
    outputs = [list(row[mutated:] if len(row) == wanted + mutated else row) for row in outputs]
    trial.outputs = [quantized_io.dequantize_outputs(trial, row) for row in outputs] if stripped else outputs


def compare(trial: Trial) -> None:
    if trial.outputs is None:
        raise Stop("lowered", "the program was not run")
    oracle, result = Oracle(trial.reference, trial.flow.precision, trial.quantized_reference), trial.result
    judgement = oracle.judge(trial.outputs)
    finding = judgement.finding
    result.bound_ratio, result.worst = finding.ratio, finding.worst
    for name, value in judgement.figures.items():
        setattr(result, name, value)
    if trial.subject.score and judgement.figures:
        result.metrics.update(trial.subject.score(trial.outputs, trial.reference.native))
    if finding.verdict != "pass":
        raise Stop(finding.verdict, finding.message)
    if ZERO_OUTPUT not in trial.case.tags and oracle.zeros_would_pass():
        raise Stop("invalid", "an all-zero output would pass, so the case proves nothing: give it livelier inputs")
    trial.compared = True
