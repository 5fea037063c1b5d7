"""The eight stages. A flow, or a test, can put its own function in the place of any."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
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
from etsuite.oracle.finding import Finding
from etsuite.oracle.judge import Oracle, QuantizedReference
from etsuite.oracle.reference import Reference
from etsuite.oracle.replay import Replay, input_nodes, is_float, returned_inputs, with_same_strides
from etsuite.pipeline import faithfulness, kernels, memory_plan, operators, quantized_io, samples, sizes
from etsuite.pipeline.root_cause import root_cause
from etsuite.pipeline.trial import Stop, Trial
from etsuite.reports.record import short_op

_STATEFUL_CALLS = 3


class SuiteError(Exception):
    """etsuite's own code raised the cause of this, and the case cannot go on."""


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """Around code that no backend and no case has a part in."""
    try:
        yield
    except Stop:
        raise
    except Exception as error:
        raise SuiteError(root_cause(error)) from error


def build(trial: Trial) -> None:
    subject = trial.case.build()
    if not isinstance(subject, Subject) or not isinstance(subject.module, torch.nn.Module) or not subject.samples:
        raise TypeError("a case must build a Subject with a torch.nn.Module and at least one sample")
    with contextlib.suppress(NotImplementedError):  # an exported module refuses, and has no training mode
        subject.module.eval()
    given = [tuple(with_same_strides(sample)) for sample in (*subject.samples, *subject.calibration)]
    if any(isinstance(leaf, str) for leaf in pytree.tree_leaves(given[0])):
        trial.result.unchecked.append("The runtime takes no string, so the program gets None in the place of each.")
    inputs, split = samples.bind_strings(subject.module, given), len(subject.samples)
    trial.subject = dataclasses.replace(subject, samples=inputs[:split], calibration=inputs[split:])


def export_module(trial: Trial, module: torch.nn.Module, strict: bool = False) -> ExportedProgram:
    subject = trial.subject
    # State that a trainable weight flows into would need a gradient, which ExecuTorch refuses.
    writes = trial.mutated_buffers or trial.extras.get("written")
    with samples.restoring_buffers(module, trial.mutated_buffers), torch.set_grad_enabled(not writes):
        return torch.export.export(
            module, with_same_strides(subject.samples[0]), dynamic_shapes=subject.dynamic_shapes, strict=strict
        )


def reference(trial: Trial) -> None:
    module, inputs = trial.subject.module, list(trial.subject.samples)
    attributes = faithfulness.python_state(module)
    with samples.restoring_buffers(module) as mutated:
        calls = samples.call_each(module, inputs)
    stateful = bool(mutated) or faithfulness.python_state(module) != attributes
    written = sorted({at for _, given in calls for at, value in enumerate(given) if samples.was_written(value)})
    trial.mutated_buffers, trial.extras["written"] = tuple(mutated), written
    program = trial.float_program = export_module(trial, module)
    if trial.subject.dynamic_shapes is not None:
        inputs += _other_sizes(trial, program)
    if stateful and len(inputs) == 1:
        inputs *= _STATEFUL_CALLS
    if len(inputs) != len(calls):
        with samples.restoring_buffers(module):
            calls = samples.call_each(module, inputs)
    native = [outputs + [given[at] for at in written] for outputs, given in calls]
    trial.subject = dataclasses.replace(trial.subject, samples=inputs)
    trial.reference = Reference(program, [pytree.tree_leaves(sample) for sample in inputs], native, written)
    _require_the_model(trial, trial.reference)

    nodes = list(operators.nodes_of(program.graph, program.graph_module))
    trial.came_quantized = any(map(qdq.is_dequantize, nodes))
    if trial.came_quantized:
        trial.result.unchecked.append("The model came quantized, so there is no float model to judge its loss against.")
    result, exported = trial.result, operators.count(nodes)
    result.ops = sorted({*exported, *operators.core_ops(trial.reference)})
    if not result.about and "model" not in result.tags:
        result.about = sorted({short_op(name) for name in exported})
    result.tags = sorted({*result.tags, *_observed_tags(trial)})
    for limit in trial.flow.limits:
        if limit.applies(trial):
            raise Stop("unsupported", limit.reason)


def _require_the_model(trial: Trial, reference: Reference) -> None:
    with own_code():
        difference = faithfulness.export_difference(reference)
    if difference:
        reason = faithfulness.likely_reason(trial.subject.module, trial.subject.samples)
        raise Stop("invalid", f"the exported graph is not the model: {difference}. {reason}")


def _other_sizes(trial: Trial, program: ExportedProgram) -> list[Inputs]:
    subject = trial.subject

    def model_takes(sample: Inputs) -> bool:
        with contextlib.suppress(Exception), samples.restoring_buffers(subject.module):
            samples.run_eager(subject.module, [sample])
            return True
        return False

    with own_code():
        found = sizes.Sizes(program)
        declared = sizes.declared_dynamic(subject.module, subject.samples[0], subject.dynamic_shapes)
        fixed = found.fixed(declared)
        if fixed and len(fixed) == len(declared):
            raise Stop("invalid", f"export fixed {', '.join(fixed)}, so the program takes no other size")
        added = found.missing(subject.samples, model_takes)
    trial.result.unchecked += [*(f"Export fixed {size}, so no other size was run." for size in fixed), *found.notes]
    return added


def _observed_tags(trial: Trial) -> set[str]:
    """The axes that can be read off any case, declared or not."""
    tensors = [value for value in trial.reference.samples[0] if isinstance(value, torch.Tensor)]
    tags = {str(t.dtype).removeprefix("torch.") for t in tensors if t.is_floating_point()} - {"float32"}
    facts = {
        "channels_last": any(not t.is_contiguous() and samples.is_dense(t) for t in tensors),
        "strided": not all(map(samples.is_dense, tensors)),
        "empty": any(t.numel() == 0 for t in tensors),
        "dynamic": not sizes.one_size(trial.subject.samples),
        "state": bool(trial.mutated_buffers),
    }
    return tags | {tag for tag, holds in facts.items() if holds}


def calibrate(trial: Trial, prepared: torch.nn.Module) -> None:
    """Run a module with observers over the case's calibration inputs."""
    values = [value for row in trial.reference.native for value in row if is_float(value)]
    nan_input = any(value.isnan().any() for row in trial.reference.samples for value in row if is_float(value))
    if faithfulness.observers(prepared) and (nan_input or not all(value.isfinite().all() for value in values)):
        raise Stop("unsupported", "quantized integers cannot hold NaN or an infinity")
    with samples.restoring_buffers(prepared, faithfulness.own_buffers(prepared)):
        samples.run_eager(prepared, trial.subject.calibration or trial.subject.samples)
    _check_rewrites(trial, prepared)


def _check_rewrites(trial: Trial, prepared: torch.nn.Module) -> None:
    """A quantizer folds and decomposes operators before it rounds. A fault in that would hide in the rounding."""
    with faithfulness.without_observers(prepared), samples.restoring_buffers(prepared):
        outputs = samples.run_eager(prepared, trial.subject.samples, trial.reference.written_inputs)
    with own_code():
        finding = Oracle(trial.reference, "float32", None, trial.flow.output_dtypes).judge(outputs).finding
    if finding.verdict == "pass":
        return
    if intended := [rewrite.reason for rewrite in trial.flow.intended_rewrites if rewrite.applies(trial)]:
        trial.result.unchecked.append(f"The quantizer's rewrites count as quantization loss, since {intended[0]}.")
        return
    _record(trial, finding)
    message = f"the quantizer's rewrites change the model before any rounding: {finding.message}"
    raise Stop(finding.verdict, message, at_fault="quantizer")


def _record(trial: Trial, finding: Finding) -> None:
    result = trial.result
    result.bound_ratio, result.worst = finding.ratio, finding.worst
    result.output = None if finding.verdict == "pass" else finding.output


def _strictly_exported(trial: Trial) -> ExportedProgram:
    program, known = export_module(trial, trial.subject.module, strict=True), trial.reference
    _require_the_model(trial, Reference(program, known.samples, known.native, known.written_inputs))
    return program


def float_module(trial: Trial) -> torch.fx.GraphModule:
    """The exported float model, as quantizers want it."""
    return (_strictly_exported(trial) if trial.flow.strict else trial.float_program).module(check_guards=False)


def quantize(trial: Trial) -> None:
    if trial.flow.quantizer is None:
        return
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(float_module(trial), trial.flow.quantizer())
    calibrate(trial, prepared)
    trial.quantized_module = convert_pt2e(prepared)


def export(trial: Trial) -> None:
    if trial.quantized_module is None:
        trial.program = _strictly_exported(trial) if trial.flow.strict else trial.float_program
    else:
        trial.program = export_module(trial, trial.quantized_module, strict=trial.flow.strict)


def after_export(trial: Trial) -> None:
    """Evaluate the quantized graph before any backend pass can touch it."""
    if trial.quantized_module is None and not trial.came_quantized:
        return
    replay, result = Replay(trial.program, trial.reference.written_inputs), trial.result
    trial.quantized_reference = QuantizedReference(replay, trial.reference.samples, came_quantized=trial.came_quantized)
    quantized = qdq.quantized_nodes(replay.graph)
    nodes = operators.computing(operators.nodes_of(replay.graph, replay.module))
    trial.extras["unquantized"] = [node for node in nodes if node not in quantized and qdq.works_on_floats(node)]
    result.quantized_ops, result.float_ops = len(quantized), len(trial.extras["unquantized"])
    result.output_quant = trial.quantized_reference.params[: trial.reference.returned]
    users = [next(iter(node.users), None) for node in input_nodes(trial.program)]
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
    trial.lowered = Replay(program, returned_inputs(program))
    trial.delegates = operators.delegates_of(program.graph_module)
    inside = [delegate.original_module.graph_module for delegate in trial.delegates]
    taken = operators.computing(node for module in inside for node in operators.nodes_of(module.graph, module))
    left = operators.computing(operators.nodes_of(program.graph, program.graph_module))
    result.delegates, result.delegated_ops, result.cpu_ops = len(inside), operators.count(taken), operators.count(left)
    if trial.flow.is_delegated and trial.acted is None:
        result.credited = operators.credited(result.about, taken, left)
    elif trial.acted is None:
        result.credited = list(result.about)
    if result.float_ops:
        stayed = operators.in_float(result.credited, [*taken, *left], trial.extras["unquantized"])
        result.credited_in_float = stayed if result.quantized_ops else result.credited
        result.credited = [op for op in result.credited if op not in result.credited_in_float]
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
        if absent := kernels.without_out_variant(error):
            _stop_for_kernels(trial, absent)
        raise
    trial.pte = bytes(program.buffer)
    trial.result.pte_sha256, trial.result.pte_bytes = hashlib.sha256(trial.pte).hexdigest(), len(trial.pte)
    with own_code():
        trial.plan_fault = memory_plan.overwritten_result(program.exported_program().graph_module)
    needed = {f"{op.name}.{op.overload}".rstrip(".") for op in program.executorch_program.execution_plan[0].operators}
    absent = sorted(needed - Runtime.get().operator_registry.operator_names)
    # Another runner may have kernels of the backend's own, which the runtime here knows nothing of.
    runner = _runner(trial)
    on_host = isinstance(runner, HostRuntime) and not runner.unavailable(trial)
    if absent := [op for op in absent if on_host or op.startswith("aten::")]:
        _stop_for_kernels(trial, absent)


def _stop_for_kernels(trial: Trial, absent: list[str]) -> None:
    if added := kernels.put_in(absent, trial.result.ops, lambda: export_module(trial, trial.subject.module)):
        by_quantizer = trial.quantized_reference and not kernels.not_among(added, trial.quantized_reference.ops)
        who = "quantizer" if by_quantizer else "backend"
        raise Stop("error", f"the {who} put in {', '.join(added)}, for which there is no kernel", at_fault=who)
    raise Stop("unsupported", f"no kernel for {', '.join(absent)}")


def _runner(trial: Trial) -> Any:
    """With nothing delegated there is nothing for the flow's own runner to do, and the real runtime can take it."""
    return trial.flow.runner if trial.delegates or trial.backend_acted else HostRuntime()


def run(trial: Trial) -> None:
    runner, reference = _runner(trial), trial.reference
    if reason := runner.unavailable(trial):
        raise Stop("lowered", reason)
    trial.result.evidence, trial.result.shapes = runner.evidence, list(map(sizes.shapes_of, reference.samples))
    stripped = "input_formats" in trial.extras
    inputs = [with_same_strides(list(sample)) for sample in reference.samples]
    rows = runner.run(trial, [quantized_io.quantize_inputs(trial, s) for s in inputs] if stripped else inputs)
    outputs = [list(row) for row in rows]
    outputs[: len(inputs)] = map(functools.partial(_in_reference_order, trial), outputs, reference.samples)
    trial.outputs = [quantized_io.dequantize_outputs(trial, row) for row in outputs] if stripped else outputs


def _in_reference_order(trial: Trial, row: list[Any], sample: Sequence[Any]) -> list[Any]:
    """The runtime returns the written inputs first. One that the program does not write keeps the value it had."""
    returned = trial.lowered.written
    if len(row) != trial.reference.returned + len(returned):
        return row
    new = dict(zip(returned, row, strict=False))
    return row[len(returned) :] + [new.get(at, sample[at]) for at in trial.reference.written_inputs]


def oracle_for(trial: Trial) -> Oracle:
    return Oracle(trial.reference, trial.flow.precision, trial.quantized_reference, trial.flow.output_dtypes)


def compare(trial: Trial) -> None:
    if trial.outputs is None:
        raise Stop("lowered", "the program was not run")
    reference, result, count = trial.reference, trial.result, None
    if reference.written_inputs and all(len(row) == reference.returned for row in trial.outputs):
        count = reference.returned
        result.unchecked.append("The inputs that the program writes were not judged: the runner omits them.")
    with own_code():
        oracle = oracle_for(trial)
        judgement = oracle.judge(trial.outputs, count)
        finding = judgement.finding
        proves_nothing = finding.verdict == "pass" and ZERO_OUTPUT not in trial.case.tags and oracle.zeros_would_pass()
    _record(trial, finding)
    for name, value in judgement.figures.items():
        setattr(result, name, value)
    if trial.subject.score and judgement.figures:
        try:
            result.metrics.update(trial.subject.score(trial.outputs, reference.native))
        except Exception as error:
            if finding.verdict == "pass":
                raise Stop("invalid", f"the case's score raised {root_cause(error)}") from error
    if finding.in_quantized_graph:
        raise Stop(finding.verdict, finding.message, at_fault="quantizer")
    if finding.verdict != "pass" and trial.plan_fault and result.evidence != "reference":
        raise Stop(finding.verdict, f"{trial.plan_fault}, and {finding.message}", at_fault="export")
    if finding.verdict != "pass":
        raise Stop(finding.verdict, finding.message)
    if proves_nothing:
        raise Stop("invalid", "an all-zero output would pass, so the case proves nothing: give it livelier inputs")
    trial.compared = True
