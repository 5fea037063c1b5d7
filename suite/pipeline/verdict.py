"""What follows the stages: the verdict, the user's requirements, and the stretches of a deep model."""

import time
from collections.abc import Callable

from etsuite.flow.definition import Trial
from etsuite.pipeline import stages
from etsuite.pipeline.job import Job
from etsuite.pipeline.own_code import own_code
from etsuite.pipeline.stretches import saved
from etsuite.pipeline.stretches.judging import Findings, StretchJudge
from etsuite.pipeline.stretches.layers import LayeredGraph
from etsuite.reports.results.record import OUT_OF_BOUNDS, STRETCHES, Result, Verdict
from etsuite.reports.results.requirements import missed_goals
from etsuite.reports.results.text import count, some

_BACKEND_STAGES = ("lower", "serialize", "run")


def conclusion(trial: Trial) -> tuple[Verdict, str]:
    """Return the verdict and the message of a trial that no stage has ended."""
    if not trial.compared:
        if trial.lowering is None:
            return "not_run", "the pipeline ends before the program is lowered"
        return "lowered", "the program's outputs did not go before the oracle"
    if trial.execution and trial.execution.unproven:
        return "lowered", trial.execution.unproven
    if trial.backend_acted:
        return "pass", ""
    return "fallback", "the backend took none of the graph"


def hold_to_requirements(job: Job, trial: Trial) -> None:
    """Change the verdict of a program in which nothing was found wrong, if it misses a requirement."""
    result = trial.result
    if result.verdict not in ("pass", "fallback", "lowered") or result.skipped:
        return
    try:
        missed = missed_goals(result, [*trial.subject.require, *job.require])
    except LookupError as error:
        why = f". The program did not run: {result.message}" if trial.outputs is None else ""
        result.verdict, result.message, result.at_fault = "invalid", f"{error}{why}", "case"
        return
    if missed:
        if result.verdict == "lowered":
            result.unchecked.append(f"Nothing shows that the program is right: {result.message}.")
        result.verdict, result.at_fault, result.unmet = "unmet", "case", list(map(str, missed))
        result.message = "; ".join(
            f"{goal.figure} is {value:.12g}, which misses {goal}" for goal, value in missed.items()
        )


def judge_stretches(
    job: Job, trial: Trial, run_stage: Callable[[Trial, str], None], announce: Callable[[Result], None]
) -> None:
    """Judge a deep model layer by layer. That can fail a model or name the layer of a failure, but never pass one."""
    result = trial.result
    if not _is_worth_cutting(job, trial):
        return
    with own_code():
        quantized = trial.quantized_reference
        graph = LayeredGraph(quantized.replay if quantized else trial.reference.replay, trial.mutated_buffers)
        if not graph.is_deep:
            return
        is_wrong = result.verdict in OUT_OF_BOUNDS
        hidden = stages.oracle_for(trial).hidden_share()

    def note_gap(gap: str) -> None:
        if not is_wrong:
            result.unchecked.append(f"{gap} An error there that moves the output by up to {hidden:.1%} could hide.")

    obstacle = _obstacle(job, trial)
    if obstacle:
        note_gap(f"The layers of this deep model were not judged one by one, since {obstacle}.")
        return

    # If the worker dies from here on, the result stands as it is announced now.
    stage, unchecked, started = result.stage, list(result.unchecked), time.perf_counter()
    note_gap("The layers of this deep model were not judged one by one, since by themselves they crash or hang.")
    result.stage = STRETCHES
    announce(result)
    result.stage, result.unchecked = stage, unchecked

    def execute(stretches: Trial) -> None:
        for name in _BACKEND_STAGES:
            run_stage(stretches, name)

    with own_code():
        found = StretchJudge(trial, graph, execute).judge(with_moves=is_wrong)
        if found.wrong and found.widened and job.cuts == "also_float":
            trial.attach(saved.WRONG_STRETCHES, [saved.save(found.wrong), saved.save(found.widened)])
    result.stretches, result.stage_seconds[STRETCHES] = found.judged, round(time.perf_counter() - started, 4)
    if found.wrong:
        _report_wrong_layer(result, found)
        return
    if found.unjudged:
        names = some([layer.name for layer in found.unjudged], 2)
        layers = count(len(found.unjudged), "layer")
        note_gap(f"The backend fails {layers} when cut out, which does not show in the whole model: {names}.")
    if graph.hides_layers:
        note_gap("The layers inside branches and loops were not judged one by one.")


def _is_worth_cutting(job: Job, trial: Trial) -> bool:
    """Return whether the oracle has judged the backend's numbers, and whatever else is known leaves a question."""
    result = trial.result
    if job.cuts == "nothing" or not trial.comparison or not trial.backend_acted or result.suite_fault:
        return False
    if result.verdict in OUT_OF_BOUNDS:  # the layer is still to be named, unless someone else was found at fault
        return not result.at_fault and (trial.quantized_reference is not None or job.cuts == "also_float")
    is_quantized = trial.quantized_reference is not None and bool(result.quantized_ops or trial.is_shipped)
    return is_quantized and result.verdict in ("pass", "quant_loss", "unmet")


def _obstacle(job: Job, trial: Trial) -> str:
    """Say why stretches would not take the way that the model took, if they would not."""
    if trial.is_shipped:
        return "a finished .pte cannot be cut"
    names = [name for name, _ in job.stages]
    if not {"export", *_BACKEND_STAGES} <= set(names):
        return "the test leaves out a stage"
    between = names[names.index("export") + 1 : names.index("run")]
    added = [name for name in between if name not in _BACKEND_STAGES and not name.startswith("check_")]
    if added:
        return f"the test adds the stage {added[0]}"
    if dict(job.stages)["export"] or "export" in trial.flow.stages:
        return "the export stage is replaced"
    return ""


def _report_wrong_layer(result: Result, found: Findings) -> None:
    assert found.wrong
    result.layer = found.wrong.layers[0].name
    in_layer = f"in the layer {result.layer}, {found.finding.message}"
    if result.verdict in OUT_OF_BOUNDS:
        result.message = f"{result.message}; first {in_layer}"
        return
    result.verdict, result.message = found.finding.verdict, in_layer
    result.at_fault, result.unmet, result.output = "", [], None
    result.bound_ratio, result.unequal_elements = found.finding.ratio, found.finding.unequal_elements
    result.worst = found.finding.worst and f"the layer's {found.finding.worst}"
