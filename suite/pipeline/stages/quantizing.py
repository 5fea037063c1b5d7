"""The stages `quantize` and `export`, and what a flow's own quantize stage builds on."""

from functools import partial

import torch

from etsuite.evaluator import nodes
from etsuite.evaluator.nodes import input_nodes, is_float
from etsuite.evaluator.replay import Replay, with_same_strides
from etsuite.flow.definition import Trial
from etsuite.flow.products import Exported, Quantization
from etsuite.flow.progress import Stop
from etsuite.oracle import qdq
from etsuite.oracle.judge import Oracle
from etsuite.oracle.quantized_reference import QuantizedReference
from etsuite.oracle.reference import Reference
from etsuite.pipeline import calls, quantized_io, reporting
from etsuite.pipeline.job import REWRITTEN_OUTPUTS
from etsuite.pipeline.own_code import own_code, own_time
from etsuite.pipeline.stages.preparing import export_model, require_the_model
from etsuite.steps.methods import observe_method
from etsuite.steps.quantizing import before_rounding, observe, observers

_REWRITES_UNCHECKED = "The quantizer's rewrites count as quantization loss, since there are several methods."


def float_module(trial: Trial) -> torch.fx.GraphModule:
    """Return the exported float model, as quantizers want it."""
    methods = _float_export(trial).methods
    if list(methods) != [calls.FORWARD]:
        raise Stop("unsupported", "the flow has its own way to quantize, and that is for one method")
    return methods[calls.FORWARD].module(check_guards=False)


def _float_export(trial: Trial) -> Exported:
    """Return the float model as the flow exports it."""
    if not trial.flow.strict:
        return trial.float_export
    exported = export_model(trial, strict=True)
    known = trial.reference
    require_the_model(trial, Reference(exported.program, known.samples, known.native, known.written_inputs))
    return exported


def calibrate(trial: Trial, prepared: torch.nn.Module, method: str = calls.FORWARD) -> None:
    """Run a module with observers over the case's calibration inputs, and check that it is still the model."""
    values = [value for row in trial.reference.native for value in row if is_float(value)]
    nan_input = any(value.isnan().any() for row in trial.reference.samples for value in row if is_float(value))
    if observers(prepared) and (nan_input or not all(value.isfinite().all() for value in values)):
        raise Stop("unsupported", "quantized integers cannot hold NaN or an infinity")
    subject = trial.subject
    if subject.methods:
        every_call = list(zip(subject.methods, subject.samples, strict=True))
        observe_method(prepared, method, subject.module, every_call, trial.mutated_buffers)
        if _REWRITES_UNCHECKED not in trial.result.unchecked:
            trial.result.unchecked.append(_REWRITES_UNCHECKED)
        return
    observe(prepared, map(with_same_strides, subject.calibration or subject.samples))
    _check_rewrites(trial, prepared)


def _check_rewrites(trial: Trial, prepared: torch.nn.Module) -> None:
    """A quantizer folds and decomposes operators before it rounds. A fault in that would hide in the rounding."""
    with own_time():
        given = map(with_same_strides, trial.subject.samples)
        outputs = before_rounding(prepared, given, trial.reference.written_inputs)
    with own_code():
        finding = Oracle(trial.reference, "float32", None, trial.flow.output_dtypes).judge(outputs).finding
    if finding.verdict == "pass":
        return
    if intended := [rewrite.reason for rewrite in trial.flow.intended_rewrites if rewrite.applies(trial)]:
        trial.result.unchecked.append(f"The quantizer's rewrites count as quantization loss, since {intended[0]}.")
        return
    trial.attach(REWRITTEN_OUTPUTS, outputs)
    reporting.report_finding(trial.result, finding)
    message = f"the quantizer's rewrites change the model before any rounding: {finding.message}"
    raise Stop(finding.verdict, message, at_fault="quantizer")


def quantize(trial: Trial) -> None:
    if not trial.flow.quantizer and "quantize" not in trial.flow.steps:
        return
    for name, program in _float_export(trial).methods.items():
        trial.quantized_methods[name] = trial.flow.call_step(
            "quantize",
            module=program.module(check_guards=False),
            calibrate=partial(calibrate, trial, method=name),
            workdir=trial.workdir,
        )


def export(trial: Trial) -> None:
    if trial.quantized_methods:
        trial.exported = export_model(trial, trial.flow.strict, trial.quantized_methods)
    else:
        trial.exported = _float_export(trial)


def after_export(trial: Trial) -> None:
    """Evaluate the quantized graph before any backend pass can touch it."""
    if not trial.quantized_methods and not trial.traits.came_quantized:
        return
    with own_time():
        replay = Replay(trial.program, trial.reference.written_inputs)
        reference = QuantizedReference(
            replay,
            trial.reference.samples,
            came_quantized=trial.traits.came_quantized,
            float_outputs=trial.float_outputs,
        )
    with own_code():
        quantized = qdq.quantized_nodes(replay.graph)
        in_float = [n for n in nodes.operators_of(replay.module) if n not in quantized and qdq.works_on_floats(n)]
        inputs = [qdq.static_params(next(iter(node.users), None)) for node in input_nodes(trial.program)]
    outputs = reference.params[: trial.reference.returned]
    trial.note_quantization(Quantization(reference, len(quantized), in_float, inputs, outputs))
    if trial.flow.quantized_io:
        quantized_io.strip(trial)
    reporting.report_quantization(trial)
