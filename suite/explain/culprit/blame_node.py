"""Where no graph is wrong: finds the node that fails, and the visitor or kernel that it went to."""

from etsuite.explain.capture.messages import Evidence, Ignored, Visit, operator_key
from etsuite.explain.culprit import rivals
from etsuite.explain.culprit.runs import FirstFailure, Runs, Watched, first_failure
from etsuite.explain.explanation import Explanation, NodeInfo, Suspect, suspect
from etsuite.reports.results.record import OUT_OF_BOUNDS, Culprit

_NOT_ONLY_THE_VISITOR = "The fault is in this code, in a helper that it calls, or in the kernel that runs the node."


def from_nodes(runs: Runs, watched: Watched, evidence: Evidence) -> Explanation:
    explanation = evidence.found or _at_node(runs, watched, evidence)
    if not (explanation.culprit and explanation.culprit.confirmed):
        rivals.weigh(explanation, rivals.oddities_at(evidence, None if evidence.found else explanation.node))
    return explanation


def _at_node(runs: Runs, watched: Watched, evidence: Evidence) -> Explanation:
    graphs_right = bool(evidence.graphs) and not evidence.changes
    all_right = "every graph is right" if graphs_right else "no graph is known to be wrong"
    if evidence.ignored:
        return _ignored(evidence.ignored, evidence)
    if visit := evidence.first_wrong:
        sentence = f"{all_right}, and this is the first node to which the backend gives another value than eager."
        explanation = _visited(visit, evidence, sentence)
        explanation.suspects += _helpers_of(visit)
        return explanation
    if (failure := first_failure(runs, watched)) is None:
        explanation = Explanation(sentence=f"No culprit was found: {all_right}, and no one node was shown to fail.")
        explanation.suspects = [suspect(visit.code, f"It serialized {visit.node.op}.") for visit in evidence.visits]
        return explanation

    point, shown = failure.point, failure.run.evidence or Evidence()
    fails = "is wrong" if runs.plain.verdict in OUT_OF_BOUNDS else "fails"
    sentence = f"{all_right}. The program {fails} when it ends at this node"
    if point.inputs:
        sentence += ", and works when it ends at the node's inputs" if failure.inputs_work else ", or perhaps before it"
    if (point.node.name, point.node.op) in shown.on_cpu:
        # What a delegate or a pass of the flow hands to the kernel may be at fault, and so may what a kernel refuses.
        alone = failure.inputs_work and not shown.visits and not evidence.own_passes
        is_operator = point.node.op.count(".") == 2
        given_right = graphs_right and evidence.program_is_faithful and not evidence.oddities
        confirmed = alone and is_operator and given_right and runs.plain.verdict in OUT_OF_BOUNDS
        sentence = f"{'Confirmed' if confirmed else 'Suspected'}: {sentence}. The node runs on the CPU"
        sentence += ", and the .pte holds its arguments as the graph has them." if evidence.program_is_faithful else "."
        kernel = Culprit(f"the CPU kernel of {point.node.op}", "", 0, confirmed)  # its source is not installed
        explanation = Explanation(culprit=kernel, sentence=sentence, node=point.node, nodes=[point.line])
        feeding = [visit for visit in shown.visits[::-1] if not visit.inserted][:1]
        explanation.suspects = [suspect(visit.code, "Its delegate feeds the kernel.") for visit in feeding]
        explanation.suspects += [suspect(code, "It changed the graph.") for code in evidence.own_passes]
        return explanation
    if not (visits := _likely_visits(failure)):
        sentence = f"No culprit was found: {sentence}."
        return Explanation(sentence=sentence, node=point.node, nodes=[point.line])
    if _was_fused_into(point.node, visits[0]):
        explanation = _visited(visits[0], evidence, f"{sentence}. The backend has fused {point.node.op} into it.")
    else:
        explanation = _visited(visits[0], evidence, f"{sentence}.")
        explanation.node = point.node
    explanation.suspects += _visitors(visits[1:])
    explanation.suspects += _helpers_of(visits[0])
    return explanation


def add_node(runs: Runs, watched: Watched, explanation: Explanation) -> None:
    """For a failure that came from no node, such as one of a compiler that takes a whole partition."""
    if failure := first_failure(runs, watched):
        explanation.node, explanation.nodes = failure.point.node, [failure.point.line]
        explanation.sentence += " The shortest part of the program that fails in this way ends at this node."
        explanation.suspects += [
            suspect(visit.code, f"It serialized {visit.node.op} for this node.")
            for visit in _likely_visits(failure)[:2]
        ]


def _visitors(visits: list[Visit]) -> list[Suspect]:
    return [suspect(visit.code, f"It serialized {visit.node.op} for this node.") for visit in visits]


def passes_behind(visit: Visit) -> list[Suspect]:
    return [suspect(code, "It made or changed this node.") for code in visit.passes]


def _likely_visits(failure: FirstFailure) -> list[Visit]:
    """The nodes that the backend made of the failing one: those that no working part of the program had."""
    cleared, point = {visit.signature for visit in failure.cleared}, failure.point.node
    working = {visit.code for visit in failure.cleared}
    visits = failure.run.evidence.visits[::-1] if failure.run.evidence else []

    def rank(visit: Visit) -> tuple[bool, ...]:
        op = visit.node.op
        return not _same_operator(op, point.op), _is_plumbing(op), visit.inserted, visit.code in working

    return sorted([visit for visit in visits if visit.signature not in cleared] or visits, key=rank)


def _same_operator(first: str, second: str) -> bool:
    return operator_key(first) == operator_key(second)


def _was_fused_into(node: NodeInfo, visit: Visit) -> bool:
    """Return whether the likeliest visit is of another operator of the model, so that the node has none of its own."""
    return not visit.inserted and not _is_plumbing(visit.node.op) and not _same_operator(visit.node.op, node.op)


def _is_plumbing(op: str) -> bool:
    words = ("quantize", "qparams", "permute", "view", "transpose", "reshape", "copy", "const", "getitem")
    return any(word in op.lower() for word in words)


def _visited(visit: Visit, evidence: Evidence, sentence: str) -> Explanation:
    explanation = _at_visit(visit, f"Suspected: {sentence} {_NOT_ONLY_THE_VISITOR}")
    explanation.suspects = passes_behind(visit)
    rivals.weigh(explanation, rivals.rules_for(evidence, [visit.node.op]))
    return explanation


def _at_visit(visit: Visit, sentence: str) -> Explanation:
    return Explanation(culprit=visit.code, sentence=sentence, node=visit.node, nodes=[visit.line])


def _helpers_of(visit: Visit) -> list[Suspect]:
    return [suspect(helper, f"{visit.code.name} relies on it.") for helper in visit.helpers]


def _ignored(ignored: Ignored, evidence: Evidence) -> Explanation:
    """No experiment tells a visitor that should pass an argument on from a partitioner that should refuse it."""
    visit = ignored.visit
    arguments = " and ".join(f"{name}={value}" for name, value in ignored.arguments.items())
    if not ignored.same_bytes:
        sentence = (
            f"every graph is right, and the last gives the backend's wrong answer when this node loses {arguments}"
        )
        return _visited(visit, evidence, f"{sentence}.")
    sentence = (
        f"Suspected: this code drops {arguments}. The last graph is right, and without that it gives the backend's "
        "wrong answer. The delegate's bytes are the same either way."
    )
    explanation = _at_visit(visit, sentence)
    proof = "" if ignored.mentioned else f"though {visit.code.name} knows nothing of {arguments}"
    rules = rivals.rules_for(evidence, [visit.node.op], proof)
    if not rules and evidence.partitioner:
        explanation.suspects.append(suspect(evidence.partitioner, "It took the node, and could leave it to the CPU."))
    rivals.weigh(explanation, rules)
    if ignored.mentioned:
        explanation.suspects += _helpers_of(visit)
    return explanation
