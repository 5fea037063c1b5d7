"""The stages `run` and `compare`."""

import dataclasses

from etsuite.cases.case import STRETCH, ZERO_OUTPUT
from etsuite.evaluator.replay import with_same_strides
from etsuite.flow.definition import Runner, Trial
from etsuite.flow.products import Comparison, Execution
from etsuite.flow.progress import Stop
from etsuite.flow.runners import HostRuntime, run_on
from etsuite.oracle.finding import Finding
from etsuite.oracle.judge import Oracle
from etsuite.oracle.stretch import StretchOracle
from etsuite.pipeline import quantized_io, reporting, sizes
from etsuite.pipeline.own_code import own_code
from etsuite.pipeline.root_cause import root_cause
from etsuite.steps.eager import in_model_order


def runner_for(trial: Trial) -> Runner:
    """With nothing delegated there is nothing for the flow's own runner to do, and the real runtime can take it."""
    return trial.flow.runner if trial.delegates or trial.backend_acted else HostRuntime()


def run(trial: Trial) -> None:
    runner, reference, returned = runner_for(trial), trial.reference, trial.lowered.written
    if reason := runner.unavailable(trial):
        raise Stop("lowered", reason)
    trial.execution = Execution(runner.evidence, list(map(sizes.shapes_of, reference.samples)))
    trial.note_runner(runner)
    reporting.report_execution(trial)
    inputs = [quantized_io.quantize_inputs(trial, with_same_strides(list(sample))) for sample in reference.samples]
    try:
        rows = [list(row) for row in run_on(runner, trial, inputs)]
    finally:
        reporting.report_execution(trial)  # the runner may have had to take another way
    for at, (row, sample) in enumerate(zip(rows, reference.samples, strict=False)):
        if len(row) == reference.returned + len(returned):  # or else the oracle says what is wrong
            rows[at] = in_model_order(row, sample, returned, reference.written_inputs)
    trial.outputs = [quantized_io.dequantize_outputs(trial, row) for row in rows]


def oracle_for(trial: Trial) -> Oracle:
    flow = trial.flow
    is_quantized_stretch = STRETCH in trial.case.tags and trial.traits.came_quantized
    kind = StretchOracle if is_quantized_stretch else Oracle
    return kind(trial.reference, flow.precision, trial.quantized_reference, flow.output_dtypes, flow.rounds_like_graph)


def compare(trial: Trial) -> None:
    compare_with(trial, oracle_for(trial))


def compare_with(trial: Trial, oracle: Oracle) -> None:
    if (outputs := trial.outputs) is None:
        raise Stop("lowered", "the program was not run")
    reference, count = trial.reference, None
    if reference.written_inputs and all(len(row) == reference.returned for row in outputs):
        count = reference.returned
        trial.result.unchecked.append("The inputs that the program writes were not judged: the runner omits them.")
    with own_code():
        trial.comparison = Comparison(judgement := oracle.judge(outputs, count))
        right = judgement.finding.verdict == "pass"
        proves_nothing = right and ZERO_OUTPUT not in trial.case.tags and oracle.zeros_would_pass()
        reporting.report_judgement(trial.result, judgement)
    if trial.subject.score and judgement.has_values:
        trial.result.better.update(trial.subject.better)
        try:
            trial.result.metrics.update(trial.subject.score(outputs, trial.float_outputs or reference.native))
        except Exception as error:
            if right:
                raise Stop("invalid", f"the case's score raised {root_cause(error)}") from error
    if trial.execution and (objection := trial.execution.objection):
        raise Stop("mismatch", objection.message, at_fault="backend", culprit=objection.culprit)
    if not right:
        raise _wrong_numbers(trial, judgement.finding)
    if proves_nothing:
        raise Stop("invalid", "an all-zero output would pass, so the case proves nothing: give it livelier inputs")
    if trial.execution and (reason := trial.execution.unproven):
        trial.result.unchecked.insert(0, f"{reason[0].upper()}{reason[1:]}.")  # which the run's summary shows
    trial.comparison = dataclasses.replace(trial.comparison, passed=True)


def _wrong_numbers(trial: Trial, finding: Finding) -> Stop:
    if len(trial.traits.calls) > 1 and finding.output is not None:
        number, _ = trial.traits.call_of_output(finding.output)
        message = f"{finding.message}, in call {number + 1} ({trial.traits.called[number]})"
        finding = dataclasses.replace(finding, message=message)
    if finding.in_quantized_graph:
        return Stop(finding.verdict, finding.message, at_fault="quantizer")
    ran_the_plan = trial.execution is not None and trial.execution.followed_plan
    if trial.serialized and trial.serialized.plan_fault and ran_the_plan:
        return Stop(finding.verdict, f"{trial.serialized.plan_fault}, and {finding.message}", at_fault="export")
    return Stop(finding.verdict, finding.message)
