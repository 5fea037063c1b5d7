"""Writes the products of the stages into the result."""

import hashlib

from etsuite.evaluator import nodes
from etsuite.flow.definition import Trial
from etsuite.oracle.finding import Finding
from etsuite.oracle.judge import Judgement
from etsuite.pipeline import operators
from etsuite.reports.results.record import Result


def report_traits(trial: Trial) -> None:
    traits, result = trial.traits, trial.result
    result.about, result.ops, result.tags = list(traits.about), list(traits.ops), sorted(traits.tags)
    if traits.came_quantized and trial.subject.float_model is None:
        result.unchecked.append(
            "The model came quantized, so there is no float model to judge its loss against. "
            "Give one as Subject(float_model=...)."
        )


def report_quantization(trial: Trial) -> None:
    if trial.quantization:
        found, result = trial.quantization, trial.result
        result.quantized_ops, result.float_ops = found.quantized, len(found.in_float)
        result.input_quant, result.output_quant = found.inputs, found.outputs


def report_lowering(trial: Trial) -> None:
    lowering, split, result = trial.require_lowering().keep(), trial.split, trial.result
    result.delegates = len(lowering.delegates)
    result.backends = sorted({str(getattr(delegate, "backend_id", "")) for delegate in lowering.delegates})
    result.delegated_ops, result.cpu_ops = nodes.count(lowering.delegated), nodes.count(lowering.on_cpu)
    if split.acted and not split.left:
        taken = list(trial.traits.about)
    else:
        taken = operators.credited(trial.traits.about, split.taken, split.left)
    result.partly_taken = operators.partly_taken((op for op in trial.traits.about if op not in taken), split.taken)
    in_float: list[str] = []
    if (found := trial.quantization) and found.in_float:
        lowered = [*lowering.delegated, *lowering.on_cpu]
        in_float = operators.in_float(taken, lowered, found.in_float) if found.quantized else taken
    result.credited, result.credited_in_float = [op for op in taken if op not in in_float], in_float


def report_program(trial: Trial) -> None:
    if trial.pte is not None:
        trial.result.pte_sha256, trial.result.pte_bytes = hashlib.sha256(trial.pte).hexdigest(), len(trial.pte)


def report_execution(trial: Trial) -> None:
    if trial.execution:
        trial.result.evidence, trial.result.shapes = trial.execution.evidence, trial.execution.shapes
        trial.result.runner = trial.execution.runner


def report_finding(result: Result, finding: Finding) -> None:
    result.bound_ratio, result.worst = finding.ratio, finding.worst
    result.unequal_elements = finding.unequal_elements
    result.output = None if finding.verdict == "pass" else finding.output


def report_judgement(result: Result, judgement: Judgement) -> None:
    report_finding(result, judgement.finding)
    for name, value in judgement.figures.items():
        setattr(result, name, value)
