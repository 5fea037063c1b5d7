"""Decides from the graphs whether a pass is the culprit.

That a case passes without some pass is never enough. Skip a fusion, and a faulty visitor of the fused node goes unused.
So a pass is confirmed only if its own graph is wrong in eager, and holds nothing that eager could be misreading.
Even then it must have no rival: a helper that it called, or a partitioner or quantizer that may owe it another graph.
"""

import msgspec

from etsuite.explain.capture.messages import Change, Evidence, Rival
from etsuite.explain.culprit import rivals
from etsuite.explain.culprit.runs import Probe, Runs
from etsuite.explain.explanation import Explanation, suspect
from etsuite.reports.results.record import OUT_OF_BOUNDS
from etsuite.reports.results.text import some

_MAX_SKIPS = 4
_DIALECT_HINT = "A flow's `dialect` can tell explain what that means."


def explanation_of(change: Change, evidence: Evidence, sentence: str, is_shown: bool = False) -> Explanation:
    """If an experiment `is_shown` to single out the step, its code is confirmed, unless it has a rival."""
    others = _rivals_of(change, evidence)
    # A pass of torch's only drives code that is not traced, such as decompositions.
    confirmed = is_shown and not others and not change.code.file.startswith("torch/")
    if is_shown and others:
        sentence += " The fault is in this code, unless it is in one of the other suspects."
    code = msgspec.structs.replace(change.code, confirmed=confirmed)
    sentence = f"{'Confirmed' if confirmed else 'Suspected'}: {sentence}"
    explanation = Explanation(culprit=code, sentence=sentence, node=change.node, nodes=change.nodes)
    rivals.weigh(explanation, others)
    if change.code.name != change.step.name:
        explanation.shows_in = change.step
    return explanation


def _rivals_of(change: Change, evidence: Evidence) -> list[Rival]:
    oddities = rivals.oddities_at(evidence, change.node) if change.stage != "quantize" else []
    rules = rivals.rules_for(evidence, change.operators) if change.in_delegate else []
    return [*oddities, *rules, *change.rivals]


def from_graphs(runs: Runs, evidence: Evidence) -> Explanation | None:
    """None unless some graph is wrong in a way that can be held against the step that made it."""
    if not evidence.changes or (first := evidence.changes[0]).status == "unknown":
        return None
    moved = [change for change in evidence.changes[1:] if change.moves_answer and change.status != "unknown"]
    others = [change for change in moved if change.step != first.step]
    whose = "the quantizer's" if runs.plain.at_fault == "quantizer" else "the backend's"
    # The same pass may go wrong in several delegates, and only all of them together give the answer.
    if first.same_answer or (not others and any(change.same_answer for change in moved)):
        return _reproduced(first, evidence, f"{whose} wrong answer")
    if first.brought_in:
        return None

    step = "this pass" if first.is_pass else "this function"
    sentence = f"the graph is right before {step} and wrong after it ({first.problem})"
    if first.is_pass and (without := _passing_without(runs, first)):
        still_used = {visit.code for visit in evidence.visits} <= {visit.code for visit in without.visits}
        is_shown = still_used and not others and not first.unexplained
        explanation = explanation_of(first, evidence, f"{sentence}, and without it the case passes.", is_shown)
    elif runs.plain.verdict in OUT_OF_BOUNDS:
        explanation = explanation_of(first, evidence, f"{sentence}, but that is not yet {whose} answer.")
    else:
        explanation = explanation_of(first, evidence, f"{sentence}.")
    for change in sorted(others, key=lambda change: change.same_answer):
        reason = f"After it the graph gives {whose} answer." if change.same_answer else "It changes the answer again."
        explanation.suspects.insert(0, suspect(change.code, reason))
    return explanation


def _reproduced(change: Change, evidence: Evidence, answer: str) -> Explanation:
    if change.frozen_buffer:
        what = f"this line gives the buffer {change.frozen_buffer} to a delegate, which keeps its first value"
        sentence = f"{what}, though another method writes it. The graph then gives {answer}."
        return explanation_of(change, evidence, sentence)
    if not change.is_pass:
        return explanation_of(change, evidence, f"the graph first gives {answer} in this function, outside any pass.")
    if evidence.explained_by_rounding:
        sentence = "the error goes over its bound at this pass, but most of it was there before."
        return explanation_of(change, evidence, sentence)
    sentence = f"the graph is right before this pass, and after it gives {answer}."
    if not change.unexplained:
        return explanation_of(change, evidence, sentence, is_shown=True)
    doubt = f"But it holds {some(change.unexplained)}, and the fault may be in the code that handles that."
    hint = "" if evidence.has_dialect else f" {_DIALECT_HINT}"
    explanation = explanation_of(change, evidence, f"{sentence} {doubt}{hint}")
    visits = [visit for visit in evidence.visits if change.step in visit.passes]
    explanation.suspects[:0] = [suspect(visit.code, "It serialized a node that the pass changed.") for visit in visits]
    return explanation


def _passing_without(runs: Runs, change: Change) -> Evidence | None:
    runs.progress(f"running it without {change.step.name}")
    run = runs.run(Probe(skip=change.step))
    return run.evidence if run.result.verdict in ("pass", "unmet") else None


def add_unjudged_passes(runs: Runs, evidence: Evidence, explanation: Explanation) -> None:
    """The passes whose graphs eager cannot judge remain suspects. Those that the failure needs come first."""
    if not (changes := evidence.changes):
        return
    first = changes[0]
    cause = f"it adds {some(first.brought_in)}" if first.brought_in else first.problem
    hint = "" if evidence.has_dialect else f" {_DIALECT_HINT}"
    explanation.notes.append(f"The graphs from {first.step.name} on could not be judged: {cause}.{hint}")
    passes = [change for change in changes if change.is_pass and change.moves_answer and change.stage == first.stage]
    needed = [change for change in passes[:_MAX_SKIPS] if _passing_without(runs, change)]
    reason = "The case passes without it, but the fault may be in the code that takes its result."
    explanation.suspects[:0] = [suspect(change.code, reason) for change in needed]
    explanation.suspects += [suspect(change.code, "Its graph could not be judged.") for change in passes]
    if needed and not (explanation.culprit and explanation.culprit.file):
        explanation.culprit, explanation.nodes = needed[0].code, needed[0].nodes
        explanation.sentence = "Suspected: the case passes without this pass. The fault is in it, or in what it makes."
