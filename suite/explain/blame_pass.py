"""Decides from the graphs whether a pass is the culprit.

That a case passes without some pass is never enough. Skip a fusion, and a faulty visitor of the fused node goes unused.
So a pass is confirmed only if its own graph is wrong in eager, and if it left no metadata that eager could be missing.
"""

import msgspec

from etsuite.explain.evidence import Change, Evidence
from etsuite.explain.explanation import Explanation, suspect
from etsuite.explain.jobs import Probe, Runs
from etsuite.explain.search import WRONG_NUMBERS
from etsuite.reports.record import Culprit

_MAX_SKIPS = 4


def _passes_without(runs: Runs, change: Change) -> bool:
    runs.progress(f"running it without {change.step.name}")
    return runs.run(Probe(skip=change.step)).result.verdict == "pass"


def _explanation(change: Change, sentence: str, confirmed: bool = False) -> Explanation:
    code: Culprit = msgspec.structs.replace(change.code, confirmed=confirmed)
    sentence = f"{'Confirmed' if confirmed else 'Suspected'}: {sentence}"
    return Explanation(culprit=code, sentence=sentence, node=change.node, nodes=change.nodes)


def from_graphs(runs: Runs, evidence: Evidence) -> Explanation | None:
    """None unless some graph is wrong in a way that can be held against the step that made it."""
    changes = evidence.changes
    if not changes or changes[0].status == "unknown" or changes[0].new_metadata:
        return None
    first = changes[0]
    moved = [change for change in changes[1:] if change.moves_answer and change.status != "unknown"]
    others = [change for change in moved if change.step != first.step]
    whose = "the backend's" if runs.plain.stage == "compare" else "the quantizer's"
    # The same pass may go wrong in several delegates, and only all of them together give the answer.
    reproduces = first.same_answer or (not others and any(change.same_answer for change in moved))
    if reproduces and not first.is_pass:
        return _explanation(first, f"the graph first gives {whose} wrong answer in this function, outside any pass.")
    if reproduces and evidence.explained_by_rounding:
        return _explanation(first, "the error passes the bound at this pass, but most of it was there before.")
    if reproduces:
        return _explanation(
            first, f"the graph is right before this pass, and after it gives {whose} wrong answer.", True
        )

    step = "this pass" if first.is_pass else "this function"
    sentence = f"the graph is right before {step} and wrong after it ({first.problem})"
    if first.is_pass and _passes_without(runs, first):
        explanation = _explanation(first, f"{sentence}, and without it the case passes.", confirmed=not others)
    elif runs.plain.verdict in WRONG_NUMBERS:
        explanation = _explanation(first, f"{sentence}, but that is not yet {whose} answer.")
    else:
        explanation = _explanation(first, f"{sentence}.")
    for change in sorted(others, key=lambda change: not change.same_answer):
        reason = f"After it the graph gives {whose} answer." if change.same_answer else "It changes the answer again."
        explanation.suspects.append(suspect(change.code, reason))
    return explanation


def add_unjudged_passes(runs: Runs, evidence: Evidence, explanation: Explanation) -> None:
    """The passes whose graphs eager cannot judge remain suspects. One that the failure needs comes first."""
    if not (changes := evidence.changes):
        return
    first = changes[0]
    if first.new_metadata:
        cause = f"it writes {', '.join(first.new_metadata)} into the nodes' metadata"
    else:
        cause = first.problem
    explanation.notes.append(
        f"The graphs from {first.code.name} on could not be judged: {cause}. A flow's `dialect` can tell how."
    )
    stage = "lower" if any(change.stage == "lower" for change in changes) else first.stage
    passes = [change for change in changes if change.is_pass and change.moves_answer and change.stage == stage]
    needed = [change for change in passes[:_MAX_SKIPS] if _passes_without(runs, change)]
    reason = "The case passes without it, but the fault may be in the code that takes its result."
    explanation.suspects[:0] = [suspect(change.code, reason) for change in needed]
    explanation.suspects += [suspect(change.code, "Its graph could not be judged.") for change in passes]
    if needed and (explanation.culprit is None or not explanation.culprit.file):
        explanation.culprit, explanation.nodes = needed[0].code, needed[0].nodes
        explanation.sentence = f"Suspected: {reason[0].lower()}{reason[1:]}"
    elif explanation.culprit:
        explanation.culprit = msgspec.structs.replace(explanation.culprit, confirmed=False)
