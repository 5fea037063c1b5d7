"""From a failing result to its culprit. A culprit is confirmed only where an experiment leaves no other."""

from collections.abc import Callable, Sequence

from etsuite.explain.capture.messages import Evidence, Place
from etsuite.explain.culprit import blame_node, blame_pass, rivals
from etsuite.explain.culprit.runs import Probe, Runs, Watched
from etsuite.explain.explanation import Explanation, suspect
from etsuite.pipeline.job import Job
from etsuite.pipeline.stretches import saved
from etsuite.reports.results.record import OUT_OF_BOUNDS, Culprit, Result
from etsuite.workers.pool import Pool

_BEFORE_RUNNING = ("quantize", "export", "lower", "serialize")
_FOUND_BY_RUNNER = {  # by whether the culprit is confirmed
    True: "What it made contradicts the graph that it was given.",
    False: "Suspected: the graph that it was given runs, and what it made of that graph fails or gives other numbers.",
}
_NOTHING_TO_BLAME = {
    "quant_loss": "No pass is at fault. The backend agrees with the quantized graph, and that is far from the model.",
    "unmet": "The program is right, so nothing is blamed. It misses a requirement of yours.",
    "lowered": "The program was not run, so its numbers cannot be checked, and nothing is blamed.",
    "flaky": "The case does not fail in the same way each time, so no experiment on it would show anything.",
}


def find_culprit(
    pool: Pool,
    job: Job,
    result: Result,
    progress: Callable[[str], None] = lambda text: None,
    write_file: Callable[[str, bytes], None] | None = None,
    stretches: Sequence[bytes] = (),
) -> Explanation:
    """`result` is that of a plain run of `job`. `write_file`, if given, gets each graph and each backend's files.

    `stretches` hold the wrong layer of a deep model. The first that fails by itself is searched in the model's place.
    """
    for stretch in stretches:
        progress(f"running only {result.layer}")
        smaller = saved.job_for(stretch, job)
        its_result = pool.run_once(smaller)
        if its_result.verdict in OUT_OF_BOUNDS and its_result.stage == "compare":
            explanation = find_culprit(pool, smaller, its_result, progress, write_file)
            explanation.notes.append("The passes were searched on that layer, cut out of the model.")
            return explanation
    runs, dump = Runs(pool, job, result, progress, write_file), write_file is not None
    if result.at_fault == "etsuite":
        return Explanation(sentence="etsuite's own code failed, and no backend is to blame. Please report it.")
    watchable = result.stage in (*_BEFORE_RUNNING, "run", "compare")
    named_by_runner = result.stage in ("run", "compare") and result.at_fault == "backend" and result.culprit
    if named_by_runner and result.culprit:
        return _explain_objection(runs, result.culprit, dump)
    if result.verdict == "quant_loss" and job.flow.quantize and watchable:
        return _explain_loss(runs, dump)
    if result.verdict not in (*OUT_OF_BOUNDS, "error", "crash", "timeout") or not watchable:
        if dump and watchable:
            progress("lowering it again, to write its graphs")
            runs.run(Probe("serialize", dump=True))
        if result.verdict == "invalid":
            return Explanation(culprit=result.culprit, sentence="The case itself is at fault, and not the backend.")
        if result.verdict in ("error", "crash", "timeout"):
            return Explanation(culprit=result.culprit, sentence="The case fails outside the stages of a backend.")
        return Explanation(sentence=_NOTHING_TO_BLAME.get(result.verdict, "Nothing failed, so nothing is blamed."))

    progress("running it again, and watching the passes")
    died = result.verdict in ("crash", "timeout")
    if result.stage in _BEFORE_RUNNING:
        probe = Probe(failing_stage=result.stage, follow=died)
    else:
        probe = Probe("run" if result.stage == "compare" else "serialize")
    probe.walk, probe.output, probe.dump = True, result.output, dump
    watched = runs.run(probe)
    evidence = watched.evidence or Evidence()

    if died and result.stage in _BEFORE_RUNNING:
        explanation = _explain_death(runs, watched)
    elif evidence.error:
        explanation = _explain_error(runs, watched, evidence.error, evidence)
    elif watched.evidence is None and result.culprit:
        explanation = Explanation(culprit=result.culprit, sentence="The plain run failed at this line.")
    else:
        explanation = _explain_behaviour(runs, watched, evidence)
    explanation.notes += evidence.notes
    if not probe.follow:
        _note_early_end(explanation, watched)
    _drop_repeats(explanation)
    return explanation


def _explain_objection(runs: Runs, culprit: Culprit, dump: bool) -> Explanation:
    """For a failure that the runner puts down to a tool of the backend, such as its compiler."""
    runs.progress("lowering it again, to look inside its delegates")
    watched = runs.run(Probe("serialize", look_inside=True, dump=dump))
    if watched.evidence and watched.evidence.found:
        return watched.evidence.found
    explanation = Explanation(culprit=culprit, sentence=_FOUND_BY_RUNNER[culprit.confirmed])
    _note_early_end(explanation, watched)
    return explanation


def _explain_loss(runs: Runs, dump: bool) -> Explanation:
    """A loss is nobody's fault, unless the quantizer has fixed a range that does not fit."""
    runs.progress("quantizing it again, and watching the quantizer")
    evidence = runs.run(Probe("serialize" if dump else "export", walk=True, dump=dump)).evidence or Evidence()
    explanation = Explanation(sentence=_NOTHING_TO_BLAME["quant_loss"])
    rivals.weigh(explanation, evidence.misfits[:1])
    return explanation


def _note_early_end(explanation: Explanation, watched: Watched) -> None:
    if watched.result.verdict in ("error", "crash", "timeout"):
        ended = f"{watched.result.verdict}: {watched.result.message}"
        explanation.notes.append(f"The watched run ended early, so some experiments are missing ({ended}).")


def _explain_behaviour(runs: Runs, watched: Watched, evidence: Evidence) -> Explanation:
    """For wrong numbers, and for a program that fails as it runs."""
    if explanation := blame_pass.from_graphs(runs, evidence):
        return explanation
    if runs.plain.stage in _BEFORE_RUNNING:  # nothing was raised: a check of the pipeline refused the graph
        passes = [suspect(code, "It changed the graph.") for code in evidence.own_passes[1:]]
        if not evidence.own_passes:
            return Explanation(sentence="No culprit was found: no pass of the flow was seen to change the graph.")
        sentence = "Suspected: it is the last of the flow's passes to change the graph that was refused."
        return Explanation(culprit=evidence.own_passes[0], sentence=sentence, suspects=passes)
    explanation = blame_node.from_nodes(runs, watched, evidence)
    blame_pass.add_unjudged_passes(runs, evidence, explanation)
    return explanation


def _explain_error(runs: Runs, watched: Watched, place: Place, evidence: Evidence) -> Explanation:
    explanation = Explanation(culprit=place.code, node=place.node, sentence="The error came from this line.")
    if place.helper:
        explanation.suspects.append(suspect(place.helper, "It is the function that raised the error."))
    visit = next((visit for visit in evidence.visits if place.node and visit.node.name == place.node.name), None)
    if visit and place.node and visit.node.op == place.node.op:
        explanation.node, explanation.nodes = visit.node, [visit.line]
        explanation.suspects += blame_node.passes_behind(visit)
    first = evidence.changes[0] if evidence.changes else None
    if first and first.is_pass and first.moves_answer and not first.brought_in and first.status != "unknown":
        reason = f"graph is right before this pass and wrong after it ({first.problem})."
        if first.status == "broken" or first.misshapen:
            explanation = blame_pass.explanation_of(first, evidence, f"the {reason}")
            explanation.suspects.insert(0, suspect(place.code, "It raised the error, on that graph."))
            return explanation
        explanation.suspects.insert(0, suspect(first.code, f"The {reason}"))
    if not evidence.error_in_pass and evidence.last_pass:
        explanation.suspects.append(suspect(evidence.last_pass, "It is the last pass that changed the graph."))
    if explanation.node is None and runs.plain.stage in ("lower", "serialize"):
        blame_node.add_node(runs, watched, explanation)
    if evidence.error_in_pass and runs.plain.stage == "lower":
        as_accepted = not (visit and visit.passes)
        refusal = f"which {place.code.name} then refuses" if place.refused and as_accepted else ""
        rules = rivals.rules_for(evidence, [place.node.op] if place.node else [], refusal)
        rivals.weigh(explanation, [*rivals.oddities_at(evidence, explanation.node), *rules])
    return explanation


def _explain_death(runs: Runs, watched: Watched) -> Explanation:
    plain, again = runs.plain, watched.result
    what = "crashed" if plain.verdict == "crash" else "ran out of time"
    if (again.verdict, again.stage) != (plain.verdict, plain.stage):
        sentence = f"A second run did not fail in the same way. The first {what} here."
        return Explanation(culprit=plain.culprit, sentence=sentence)
    place = watched.place
    code: Culprit | None = place.code if place else plain.culprit
    sentence = f"This was running when the worker {what}." if code else f"The worker {what} outside every pass."
    explanation = Explanation(culprit=code, node=place.node if place else None, sentence=sentence)
    if plain.culprit:
        explanation.suspects.append(suspect(plain.culprit, "It is the innermost function that was running."))
    if explanation.node is None and plain.verdict == "crash":
        blame_node.add_node(runs, watched, explanation)
    return explanation


def _drop_repeats(explanation: Explanation) -> None:
    seen = {(explanation.culprit.name, explanation.culprit.file)} if explanation.culprit else set()
    suspects, explanation.suspects = explanation.suspects, []
    for other in suspects:
        if (other.name, other.file) not in seen:
            seen.add((other.name, other.file))
            explanation.suspects.append(other)
