"""The stages `quantize` and `export`, and what a flow's own quantize stage builds on."""

import dataclasses
from functools import partial

import torch
from torch.export import ExportedProgram

from etsuite.evaluator import nodes
from etsuite.evaluator.replay import Replay, input_nodes, is_float, with_same_strides
from etsuite.flow.products import Exported, Quantization
from etsuite.flow.trial import Stop, Trial
from etsuite.oracle import qdq
from etsuite.oracle.judge import Oracle, QuantizedReference
from etsuite.oracle.reference import Reference
from etsuite.pipeline import quantized_io, reporting
from etsuite.pipeline.job import REWRITTEN_OUTPUTS
from etsuite.pipeline.own_code import own_code
from etsuite.pipeline.stages.preparing import export_module, require_the_model
from etsuite.steps.quantizing import before_rounding, observe, observers


def float_module(trial: Trial) -> torch.fx.GraphModule:
    """The exported float model, as quantizers want it."""
    return _float_program(trial).module(check_guards=False)


def _float_program(trial: Trial) -> ExportedProgram:
    if not trial.flow.strict:
        return trial.float_program
    program, known = export_module(trial, trial.subject.module, strict=True), trial.reference
    require_the_model(trial, Reference(program, known.samples, known.native, known.written_inputs))
    return program


def calibrate(trial: Trial, prepared: torch.nn.Module) -> None:
    """Run a module with observers over the case's calibration inputs, and check that it is still the model."""
    values = [value for row in trial.reference.native for value in row if is_float(value)]
    nan_input = any(value.isnan().any() for row in trial.reference.samples for value in row if is_float(value))
    if observers(prepared) and (nan_input or not all(value.isfinite().all() for value in values)):
        raise Stop("unsupported", "quantized integers cannot hold NaN or an infinity")
    observe(prepared, map(with_same_strides, trial.subject.calibration or trial.subject.samples))
    _check_rewrites(trial, prepared)


def _check_rewrites(trial: Trial, prepared: torch.nn.Module) -> None:
    """A quantizer folds and decomposes operators before it rounds. A fault in that would hide in the rounding."""
    outputs = before_rounding(prepared, map(with_same_strides, trial.subject.samples), trial.reference.written_inputs)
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
    if trial.flow.quantizer or "quantize" in trial.flow.steps:
        given = {"module": float_module(trial), "calibrate": partial(calibrate, trial), "workdir": trial.workdir}
        trial.quantized_module = trial.flow.call_step("quantize", **given)


def export(trial: Trial) -> None:
    if trial.quantized_module is None:
        trial.exported = Exported(_float_program(trial))
    else:
        trial.exported = Exported(export_module(trial, trial.quantized_module, strict=trial.flow.strict))


def after_export(trial: Trial) -> None:
    """Evaluate the quantized graph before any backend pass can touch it."""
    if trial.quantized_module is None and not trial.traits.came_quantized:
        return
    replay = Replay(trial.program, trial.reference.written_inputs)
    reference = QuantizedReference(replay, trial.reference.samples, came_quantized=trial.traits.came_quantized)
    with own_code():
        quantized = qdq.quantized_nodes(replay.graph)
        in_float = [n for n in nodes.operators_of(replay.module) if n not in quantized and qdq.works_on_floats(n)]
        inputs = [qdq.static_params(next(iter(node.users), None)) for node in input_nodes(trial.program)]
    found = Quantization(reference, len(quantized), in_float, inputs, reference.params[: trial.reference.returned])
    assert trial.exported
    trial.exported = dataclasses.replace(trial.exported, quantization=found)
    if trial.flow.quantized_io:
        quantized_io.strip(trial)
    reporting.report_quantization(trial)
