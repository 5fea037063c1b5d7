"""What can be learnt about a fault that no graph shows, as it lies in how a node was serialized."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import msgspec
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
            )
    return visits


def _delegates(walk: Walk, state: State) -> Iterator[tuple[Any, Partition]]:
    for graph in state.methods.values():
        for delegate in graph.delegates():
            if partition := walk.partition_of(delegate):
                yield delegate, partition


def first_wrong_node(walk: Walk, state: State) -> fx.Node | None:
    """The first node whose value in the backend is not what eager makes of the backend's own values of its inputs."""
    dialect, trial = walk.subject.dialect, walk.subject.trial
    if dialect.read_values is None:
        return None
    whole = walk.evaluation(state)
    walk.subject.run(whole, state)
    for delegate, partition in _delegates(walk, state):
        for inputs in whole.delegate_inputs.get(id(delegate.processed_bytes), ()):
            read, wrong = dialect.read_values(trial, delegate, inputs), list[fx.Node]()
            theirs = {node: read[name] for node, name in _names_when_visited(partition).items() if name in read}

            def compare(node: fx.Node, args: Any, kwargs: Any, theirs: Any = theirs, wrong: Any = wrong) -> Any:
                ours = dialect.evaluate(node, args, kwargs)
                if node in theirs and not answers.same_value(ours, theirs[node]):
                    wrong.append(node)
                return theirs.get(node, ours)

            Evaluation(Dialect(evaluate=compare), whole.graphs_of).run_delegate(delegate, inputs)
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
                with contextlib.chdir(subject.trial.workdir):
                    return Ignored(visits[chosen], shown, _same_bytes(delegate, partition, chosen, arguments))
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
