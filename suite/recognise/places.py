"""Finds the places of a graph where a known fault could be, and cuts a failing graph down to one of them."""

import itertools
from collections.abc import Iterable, Sequence

from etsuite.operator_facts import short_op
from etsuite.recognise.twins import has_trigger
from etsuite.reduce.search import Search
from etsuite.reports.catalogue.faults import Catalogue, Fault
from etsuite.reports.catalogue.patterns import Graph, Node, Pattern
from etsuite.reports.results.record import WRONG_NUMBERS
from etsuite.sketch.graph import GETITEM, Step, names_in

_GUESSES = 4  # places that are tried alone, before the graph is shrunk
_GUESSES_OF_A_PATTERN = 3
_NEED_NEIGHBOURS = {"neighbour", "second_reader"}  # with these triggers, a fault's own operators pass alone


def graph_of(steps: Sequence[Step]) -> dict[str, Node]:
    """Return the operators among these steps, each with those whose results it reads."""
    graph: dict[str, Node] = {}
    made_by: dict[str, str] = {}
    for step in steps:
        sources = tuple(dict.fromkeys(made_by[name] for name in step.reads if name in made_by))
        if step.is_operator:
            operator = short_op(step.target.removeprefix("torch.ops.higher_order."))
            graph[step.name], made_by[step.name] = Node(operator, sources), step.name
        elif step.target == GETITEM and sources:
            made_by[step.name] = sources[0]
    return graph


def possible_faults(catalogue: Catalogue, search: Search) -> list[Fault]:
    """Return the faults that fit the search's failure, and whose operators and trigger its graph has."""
    graph = graph_of(search.sketch.steps)
    return [
        fault
        for fault in catalogue.candidates(search.result, graph)
        if not fault.triggers or any(has_trigger(search.sketch, trigger) for trigger in fault.triggers)
    ]


def cut_to_likely_place(search: Search, faults: Sequence[Fault], met_before: Sequence[Pattern] = ()) -> None:
    """Cut the graph down to the operators of a known fault, if they fail alone. One small attempt shows that.

    `met_before` has graphs that were seen to fail alike, which are tried first.
    """
    graph, upstream = graph_of(search.sketch.steps), _behind_wrong_output(search)

    def places_of(pattern: Pattern) -> Iterable[frozenset[str]]:
        places = (frozenset(place) for place in pattern.places(graph) if not upstream.isdisjoint(place))
        return itertools.islice(places, _GUESSES_OF_A_PATTERN)

    guesses = [place for pattern in met_before for place in places_of(pattern)]
    for fault in sorted(faults, key=lambda fault: -fault.graphs):
        for place in places_of(fault.operators) if fault.operators else ():
            is_enough = _NEED_NEIGHBOURS.isdisjoint(fault.triggers)
            guesses.append(place if is_enough else _with_neighbours(place, graph))
    smaller = [guess for guess in dict.fromkeys(guesses) if len(guess) < len(graph)]
    if not any(map(search.keep_only, smaller[:_GUESSES])):
        search.keep_only(upstream)


def _with_neighbours(place: frozenset[str], graph: Graph) -> frozenset[str]:
    sources = {source for name in place for source in graph[name].sources}
    readers = {name for name, node in graph.items() if not place.isdisjoint(node.sources)}
    return place | sources | readers


def _behind_wrong_output(search: Search) -> set[str]:
    """Return the steps that the wrong output depends on. If no output is named, that is all of them."""
    sketch, at = search.sketch, search.result.output
    if search.result.verdict not in WRONG_NUMBERS or at is None or at >= len(sketch.outputs):
        return {step.name for step in sketch.steps}
    needed = set(names_in(sketch.outputs[at]))
    for step in reversed(sketch.steps):
        if step.name in needed:
            needed.update(step.reads)
    return needed
