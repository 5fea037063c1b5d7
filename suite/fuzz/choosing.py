"""Chooses the next graph. An id always gives the same graph, so all steering is a choice among ids."""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from etsuite.cases.case import Case
from etsuite.cases.catalogue import built_in_cases
from etsuite.cases.generated.crossing import random_call
from etsuite.fuzz.state import CALLS, State
from etsuite.graphs.generator import graph_case, network_of
from etsuite.graphs.ids import GraphId
from etsuite.operator_facts import short_op
from etsuite.recognise.places import graph_of
from etsuite.reports.catalogue.faults import Fault
from etsuite.reports.catalogue.patterns import Graph, Node, Pattern

_CANDIDATES = 2
_MOST_DRAWS = 12  # for one choice, however much is to be avoided
_RISKY = 0.3  # a pattern is avoided once this share of the graphs that have it fail of it
_AVOIDED = 0.9  # of such graphs. The rest keep the count of its hits alive


@dataclass
class Candidate:
    number: int
    case: Case
    graph: Graph
    known: list[str]  # the known patterns that it has

    @property
    def features(self) -> set[str]:
        """Its operators, and the pairs of them that follow each other."""
        nodes = self.graph.values()
        pairs = {f"{self.graph[source].operator}>{node.operator}" for node in nodes for source in node.sources}
        return pairs | {node.operator for node in nodes}


class Chooser:
    def __init__(self, state: State, faults: Sequence[Fault], steer: bool, reached: Mapping[str, int]) -> None:
        """`reached` has the lines that need no graph, by file. Without `steer`, it takes the ids in order."""
        self._state, self._steer, self._reached = state, steer, reached
        self._catalogued = {fault.id: [fault.operators] for fault in faults if fault.operators and fault.graphs}

    def choose(self) -> Candidate:
        kept: list[Candidate] = []
        for _ in range(_MOST_DRAWS):
            candidate = self.look_at(self._state.draw_number())
            if not self._steer:
                return candidate
            if self._is_risky(candidate) and random.Random(candidate.number).random() < _AVOIDED:
                self._state.avoided += 1
                continue
            kept.append(candidate)
            if len(kept) == _CANDIDATES:
                break
        return max(kept or [candidate], key=self._promise)

    def look_at(self, number: int) -> Candidate:
        if CALLS in self._state.settings.options:
            case = random_call(self._declared, number)
            graph = {"call": Node(short_op(case.ops[0]), ())}
        else:
            graph_id = GraphId(number, self._state.settings.options)
            case, graph = graph_case(graph_id), graph_of(network_of(graph_id).steps)
        known = dict(self._catalogued)
        for cause in self._state.causes:
            known[cause.key] = [*known.get(cause.key, ()), *cause.patterns]
        return Candidate(number, case, graph, [key for key, patterns in known.items() if _has_any(graph, patterns)])

    @functools.cached_property
    def _declared(self) -> list[Case]:
        return sorted((case for case in built_in_cases() if case.ops), key=lambda case: case.id)

    def learn(self, candidate: Candidate, failed_of: str, lines: Mapping[str, int]) -> None:
        """`failed_of` names its cause, as `known` does. `lines` are those that it reached, if it was traced."""
        state, new = self._state, 0
        for key in {*candidate.known, failed_of} - {""}:
            had, failed = state.risks.get(key, (0, 0))
            state.risks[key] = had + 1, failed + (key == failed_of)
        for file, reached in lines.items():
            before = int(state.lines.get(file, "0"), 16)
            new += (reached & ~before & ~self._reached.get(file, 0)).bit_count()
            state.lines[file] = f"{before | reached:x}"
        # The features that have been tried least are the likeliest to have led to the new lines.
        novelty = {feature: 1 / (1 + state.tried.get(feature, 0)) for feature in candidate.features}
        for feature, share in novelty.items():
            state.tried[feature] = state.tried.get(feature, 0) + 1
            if new:
                reward = math.log1p(new) * share / sum(novelty.values())
                state.rewards[feature] = state.rewards.get(feature, 0.0) + reward

    def _is_risky(self, candidate: Candidate) -> bool:
        """A pattern names only operators. If its fault needs more than those, it soon shows as harmless."""
        counts = (self._state.risks.get(key, (0, 0)) for key in candidate.known)
        return any((failed + 0.5) / (had + 1) >= _RISKY for had, failed in counts)

    def _promise(self, candidate: Candidate) -> float:
        """Estimate how much a graph would show for each of its operators, since a larger graph costs more to run."""
        tried, rewards = self._state.tried, self._state.rewards
        total = sum((1 + rewards.get(feature, 0.0)) / (1 + tried.get(feature, 0)) for feature in candidate.features)
        return total / len(candidate.graph)


def _has_any(graph: Graph, patterns: Sequence[Pattern]) -> bool:
    return any(pattern.is_in(graph) for pattern in patterns)
