"""What can be learnt about a fault that no graph shows, as it lies in how a node was serialized."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.capture import answers
from etsuite.explain.capture.answers import Answer
from etsuite.explain.capture.evaluation import Evaluation, NodeFailed
from etsuite.explain.capture.listing import Listing, list_graph, signature
from etsuite.explain.capture.messages import Ignored, Visit
from etsuite.explain.capture.recorder import Partition, State
from etsuite.explain.capture.snapshot import Snapshot
from etsuite.explain.capture.source import code_of, describe_node, target_name
from etsuite.explain.capture.walk import Walk
from etsuite.explain.dialect import Dialect
from etsuite.explain.explanation import Explanation, suspect
from etsuite.reports.results.record import Culprit

_MAX_ARGUMENT_TRIALS = 40


def _names_when_visited(partition: Partition) -> dict[fx.Node, str]:
    """A pass that only traced the graph has no snapshot of its own, but it may have renamed the nodes."""
    nodes = list(partition.steps[-1].graph.graph.nodes)
    names = partition.names if len(partition.names) == len(nodes) else [node.name for node in nodes]
    return dict(zip(nodes, names, strict=True))


def visits_of(partition: Partition) -> dict[fx.Node, Visit]:
    listing: Listing | None = None
    passes: dict[str, list[Culprit]] = {}
    handed: dict[str, fx.Node] = {}
    for step in partition.steps:
        earlier, listing = listing, list_graph(step.graph, listing)
        handed = handed or {name: node for node, name in listing.names.items()}
        old = {earlier.names[node]: signature(node) for node in earlier.names} if earlier else {}
        for node, name in listing.names.items():
            if earlier and step.is_pass and old.get(name) != signature(node):
                passes.setdefault(name, []).insert(0, step.code)
    if listing is None:
        return {}
    seen_as = _names_when_visited(partition)
    given = {target_name(node) for node in handed.values()}
    helpers = {name: tracer.helpers() for name, tracer in partition.helpers.items()}
    uses = Counter(helper for used in helpers.values() for helper in used)
    visits = {}
    for node, name in listing.names.items():
        if node.op == "call_function":
            described = describe_node(node)
            source = described if described.file or name not in handed else describe_node(handed[name])
            visits[node] = Visit(
                msgspec.structs.replace(source, name=seen_as[node], op=described.op),
                partition.visitors.get(seen_as[node]) or code_of(partition.preprocess),
                signature(node),
                listing.lines[node],
                passes.get(name, []),
                inserted=target_name(node) not in given,
                helpers=sorted(helpers.get(seen_as[node], []), key=uses.__getitem__),
            )
    return visits


def _delegates(walk: Walk, state: State) -> Iterator[tuple[Any, Partition]]:
    for graph in state.methods.values():
        for delegate in graph.delegates():
            if partition := walk.partition_of(delegate):
                yield delegate, partition


def _calls(walk: Walk, state: State) -> Iterator[tuple[Any, Partition, list[list[Any]]]]:
    """Yield each delegate, with the inputs that eager mode gives it in each of its calls."""
    whole = walk.evaluation(state)
    walk.subject.run(whole, state)
    for delegate, partition in _delegates(walk, state):
        yield delegate, partition, whole.delegate_inputs.get(id(delegate.processed_bytes), [])


def look_inside(walk: Walk, state: State) -> Explanation | None:
    """Return the first fault that the dialect finds in a delegate."""
    look, trial = walk.subject.dialect.look_inside, walk.subject.trial
    if look is None:
        return None
    for delegate, partition, calls in _calls(walk, state):
        found = look(trial, delegate, calls)
        if found and found.miscompiled and not found.node:
            nodes = (visit.node for visit in visits_of(partition).values())
            found.node = next((node for node in nodes if node.name == found.miscompiled.result), None)
        if found:
            return found
    return None


def lost_value(
    partitions: list[Partition], visits: dict[fx.Node, Visit], ignored: Ignored | None
) -> Explanation | None:
    """Find a number that a visitor handed to one of the backend's data classes, which did not keep it."""
    for partition in partitions:
        for node, name in _names_when_visited(partition).items():
            if node not in visits or name not in partition.helpers or not partition.helpers[name].lost:
                continue
            visit, lost = visits[node], partition.helpers[name].lost[0]
            dropped = ignored.arguments.values() if ignored and ignored.same_bytes and ignored.visit is visit else ()
            confirmed = repr(lost.given) in dropped
            keeps = "does not keep it" if lost.kept is None else f"keeps {lost.kept!r}"
            sentence = f"{visit.code.name} hands this class {lost.field}={lost.given!r}, and it {keeps}."
            if confirmed:
                sentence = f"Confirmed: {sentence} Without that value the last graph gives the backend's wrong answer."
            return Explanation(
                culprit=msgspec.structs.replace(lost.record, confirmed=confirmed),
                shows_in=visit.code,
                sentence=sentence if confirmed else f"Suspected: {sentence}",
                node=visit.node,
                nodes=[visit.line],
                suspects=[] if confirmed else [suspect(visit.code, f"It serialized {visit.node.op}.")],
            )
    return None


def wrong_constant(walk: Walk, state: State) -> Explanation | None:
    """Find a constant whose value in the backend is not the one in the delegate's last graph."""
    dialect, trial = walk.subject.dialect, walk.subject.trial
    if dialect.read_values is None:
        return None
    for delegate, partition, calls in _calls(walk, state):
        graph, read = partition.steps[-1].graph, dialect.read_values(trial, delegate, calls[0]) if calls else {}
        for node, name in _names_when_visited(partition).items():
            constant, theirs = graph.constants.get(node.name), read.get(name)
            if constant and theirs is not None and _has_other_values(constant.value, theirs):
                sentence = "every graph is right, but the backend's copy of this constant has other values."
                return Explanation(
                    culprit=partition.constant_writers.get(name) or code_of(partition.preprocess),
                    sentence=f"Suspected: {sentence} The fault is in this code, or in a helper that it calls.",
                    nodes=[list_graph(graph).lines[node]],
                )
    return None


def _has_other_values(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.dtype, ours.numel()) != (theirs.dtype, theirs.numel()):
        return False  # a backend may store it in a type or a packing of its own
    return not torch.allclose(ours.flatten().double(), theirs.flatten().double(), 0, 0, equal_nan=True)


def first_wrong_node(walk: Walk, state: State) -> fx.Node | None:
    """The first node whose value in the backend is not what eager makes of the backend's own values of its inputs."""
    dialect, trial = walk.subject.dialect, walk.subject.trial
    if dialect.read_values is None:
        return None
    graphs_of = walk.evaluation(state).graphs_of
    for delegate, partition, calls in _calls(walk, state):
        for inputs in calls:
            read, wrong = dialect.read_values(trial, delegate, inputs), list[fx.Node]()
            theirs = {node: read[name] for node, name in _names_when_visited(partition).items() if name in read}

            def compare(node: fx.Node, args: Any, kwargs: Any, theirs: Any = theirs, wrong: Any = wrong) -> Any:
                ours = dialect.evaluate(node, args, kwargs)
                if node in theirs and not answers.same_value(ours, theirs[node]):
                    wrong.append(node)
                return theirs.get(node, ours)

            Evaluation(Dialect(evaluate=compare), graphs_of).run_delegate(delegate, inputs)
            if wrong:
                return wrong[0]
    return None


def _optional_arguments(node: fx.Node) -> dict[str, Any]:
    """Those that have a default, and another value that is no tensor."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = {**dict(zip((argument.name for argument in schema), node.args, strict=False)), **node.kwargs}
    return {
        argument.name: given[argument.name]
        for argument in schema
        if argument.has_default_value()
        and given.get(argument.name, argument.default_value) != argument.default_value
        and not isinstance(given[argument.name], fx.Node)
    }


def _without(node: fx.Node, names: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    positional = [a.default_value if a.name in names else value for a, value in zip(schema, args, strict=False)]
    return tuple(positional), {name: value for name, value in kwargs.items() if name not in names}


def _argument_trials(graph: Snapshot) -> Iterator[tuple[fx.Node, dict[str, Any]]]:
    for node in filter(op_name, graph.graph.nodes):
        optional = _optional_arguments(node)
        yield from ((node, {name: value}) for name, value in optional.items())
        if len(optional) > 1:
            yield node, optional


def ignored_arguments(walk: Walk, state: State, wrong: Answer, visits: dict[fx.Node, Visit]) -> Ignored | None:
    """Tries the last graph with an argument left out, to see whether that gives the backend's answer."""
    subject, right = walk.subject, walk.outcome(state).answer
    trials = [(d, p, *trial) for d, p in _delegates(walk, state) for trial in _argument_trials(p.steps[-1].graph)]
    for delegate, partition, chosen, arguments in trials[:_MAX_ARGUMENT_TRIALS] if right else ():

        def evaluate(node: fx.Node, args: Any, kwargs: Any, chosen: Any = chosen, names: Any = arguments) -> Any:
            return subject.dialect.evaluate(
                node, *(_without(node, names, args, kwargs) if node is chosen else (args, kwargs))
            )

        evaluation = Evaluation(
            Dialect(evaluate=evaluate), walk.evaluation(state).graphs_of, subject.trial.mutated_buffers
        )
        with contextlib.suppress(NodeFailed):
            if answers.same_answer(subject.run(evaluation, state), wrong, right or (), subject.output):
                shown = {name: repr(value) for name, value in arguments.items()}
                ran = partition.helpers.get(visits[chosen].node.name)
                mentioned = ran is not None and any(map(ran.mentions, arguments))
                with contextlib.chdir(subject.trial.workdir):
                    return Ignored(
                        visits[chosen], shown, _same_bytes(delegate, partition, chosen, arguments), mentioned
                    )
    return None


def _same_bytes(delegate: Any, partition: Partition, chosen: fx.Node, arguments: dict[str, Any]) -> bool:
    """Whether the backend writes the same bytes for the partition without these arguments."""
    program = copy.deepcopy(delegate.original_module)
    alike = [node for node in program.graph.nodes if op_name(node) == op_name(chosen)]
    alike = [node for node in alike if all(_optional_arguments(node).get(k) == v for k, v in arguments.items())]
    for node in alike:
        node.args, node.kwargs = _without(node, arguments, node.args, node.kwargs)
    program.graph_module.recompile()
    with contextlib.suppress(Exception):  # the backend need not take the edited graph
        return bool(alike) and partition.preprocess(program, partition.specs).processed_bytes == partition.processed
    return False
