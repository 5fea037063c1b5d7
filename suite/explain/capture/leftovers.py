"""Finds a node that is right only by what a pass has noted on it, though it goes to a kernel that reads no notes."""

from typing import Any

from torch import fx

from etsuite.evaluator.core import fresh
from etsuite.explain.capture import answers
from etsuite.explain.capture.evaluation import Evaluation
from etsuite.explain.capture.listing import list_graph
from etsuite.explain.capture.recorder import State, Step
from etsuite.explain.capture.snapshot import Snapshot, extra_metadata
from etsuite.explain.capture.source import describe_node, target_name
from etsuite.explain.capture.walk import Walk
from etsuite.explain.dialect import Dialect, call_operator
from etsuite.explain.explanation import Explanation, suspect
from etsuite.reports.results.text import some


def unread_metadata(walk: Walk, state: State) -> Explanation | None:
    """`state` is the lowered program, and the dialect finds it right."""
    dialect = walk.subject.dialect
    graphs = {node: graph for graph in state.methods.values() for node in graph.nodes() if _notes(node, dialect)}
    if not graphs:
        return None
    misread: list[fx.Node] = []

    def evaluate(node: fx.Node, args: Any, kwargs: Any) -> Any:
        plain = _plain_value(node, args, kwargs) if node in graphs else None
        meant = dialect.evaluate(node, args, kwargs)
        if plain is not None and hasattr(meant, "shape") and not answers.same_value(meant, plain):
            misread.append(node)
        return meant

    shared = walk.subject.trial.mutated_buffers
    walk.subject.run(Evaluation(Dialect(evaluate=evaluate), walk.evaluation(state).graphs_of, shared), state)
    if not misread:
        return None
    node, name = misread[0], target_name(misread[0])
    steps = [earlier.step for earlier in walk.states[: walk.states.index(state) + 1] if not earlier.partition]
    noting, *later = _from_first_note(steps, name, dialect)
    sentence = (
        f"Suspected: this pass notes {some(_notes(node, dialect))} on {name}, which is right only with that. "
        "But the node stays on the CPU, whose kernel reads no such notes. Either this pass should have left the node "
        "alone, or a later one should have rewritten it."
    )
    reason = f"It changed the graph later, and left {name} as it was."
    return Explanation(
        culprit=noting.code,
        sentence=sentence,
        node=describe_node(node),
        nodes=[list_graph(graphs[node]).line_of(node)],
        suspects=[suspect(step.code, reason) for step in later if step.is_pass],
    )


def _notes(node: fx.Node, dialect: Dialect) -> list[str]:
    return [key for key in extra_metadata(node) if key in dialect.metadata] if node.op == "call_function" else []


def _plain_value(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Return None if the operator refuses these arguments. The program then fails with an error of its own."""
    try:
        return call_operator(node, fresh(args), fresh(kwargs))
    except Exception:
        return None


def _from_first_note(steps: list[Step], operator: str, dialect: Dialect) -> list[Step]:
    def has_note(graph: Snapshot) -> bool:
        return any(target_name(node) == operator and _notes(node, dialect) for node in graph.nodes())

    return steps[next(at for at, step in enumerate(steps) if has_note(step.graph)) :]
