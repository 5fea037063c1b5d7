"""Weighs the pass or visitor in which a failure shows against the other code that could have caused it."""

from collections.abc import Iterable

from etsuite.explain.capture.messages import Evidence, Rival, operator_key
from etsuite.explain.explanation import Explanation, NodeInfo, suspect


def weigh(explanation: Explanation, rivals: Iterable[Rival]) -> None:
    """Add the rivals to the suspects. The first that has evidence of its own takes the culprit's place."""
    for rival in rivals:
        shown = explanation.culprit
        if not rival.is_likely or explanation.shows_in:
            explanation.suspects.append(suspect(rival.code, rival.reason))
            continue
        if shown:
            reason = explanation.sentence.removeprefix("Suspected: ")
            explanation.suspects.insert(0, suspect(shown, reason[:1].upper() + reason[1:]))
        explanation.culprit, explanation.shows_in = rival.code, shown
        explanation.sentence = f"Suspected: {rival.reason[:1].lower()}{rival.reason[1:]}"
        explanation.node = rival.node or explanation.node


def rules_for(evidence: Evidence, operators: Iterable[str], proof: str = "") -> list[Rival]:
    """Return the partitioner's rules that let these operators into a delegate. `proof` makes them likely."""
    rivals = []
    for operator in dict.fromkeys(operators):
        if rule := evidence.rules.get(operator_key(operator)):
            reason = f"This rule of the partitioner accepted {operator}, {proof or 'and perhaps should not have'}."
            rivals.append(Rival(rule, reason, is_likely=bool(proof)))
    return rivals


def oddities_at(evidence: Evidence, node: NodeInfo | None) -> list[Rival]:
    """Return the quantizer's unusual choices. Only one at the failing node's line of the model is likely."""

    def source(node: NodeInfo | None) -> tuple[str, str, int] | None:
        return (node.module, node.file, node.line) if node and node.file else None

    return [
        Rival(odd.code, odd.reason, source(node) is not None and source(odd.node) == source(node), odd.node)
        for odd in evidence.oddities
    ]
