"""From a failing graph to its cause: one that the run has met, or a new one with a script and a bug report."""

import threading
from collections.abc import Callable
from pathlib import Path

from etsuite.cases.case import Case
from etsuite.explain.explanation import Explanation
from etsuite.flow.definition import TestFlow
from etsuite.fuzz.state import Cause, State
from etsuite.pipeline.job import Job
from etsuite.recognise.places import cut_to_likely_place, graph_of, possible_faults
from etsuite.recognise.triggers import Twins
from etsuite.reduce.bug_report import render_report
from etsuite.reduce.reduction import NotReduced, Reducer
from etsuite.reduce.search import Search, same_failure
from etsuite.reduce.verify import verify
from etsuite.reports.catalogue.faults import TRIGGERS, Catalogue, Takes
from etsuite.reports.catalogue.patterns import Graph, Pattern
from etsuite.reports.results.record import WRONG_NUMBERS, Result
from etsuite.reports.store.files import replace_file
from etsuite.sketch.graph import Sketch

SEED = 0  # of every graph's inputs, so that its id alone repeats a failure
_GRAPH_BUDGET, _EXPLAIN_BUDGET, _TENSOR_BUDGET = 150.0, 90.0, 10.0  # seconds


class Triage:
    """Several jobs have one each. They share the state, which only the holder of `lock` may touch."""

    def __init__(
        self,
        flow: TestFlow,
        reducer: Reducer,
        state: State,
        lock: threading.Lock,
        catalogue: Catalogue,
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        self._flow, self._reducer, self._state, self._lock = flow, reducer, state, lock
        self._catalogue, self._folder, self._say = catalogue, folder, say

    def cause_of(self, case: Case, sketch: Sketch, result: Result) -> Cause:
        search = self._reducer.start_search(case, SEED, sketch, result)
        if met := self._known_by_message(result):
            return met
        cut_to_likely_place(search, possible_faults(self._catalogue, search), self._patterns_met(result))
        self._say(f"shrinking {case.id}")
        try:
            finished = self._reducer.within(_GRAPH_BUDGET, search.shrink_graph)
        except NotReduced as reason:
            found = _as_cause(search, Explanation())
            found.problem = str(reason)
            _look_up(found, self._catalogue, None)
            return self._add(found)[0]
        twins = Twins(self._reducer.pool, Job(case, self._flow, SEED), result.stage, search.sketch)
        if search.graph_is_minimal and (met := self._met_before(search, twins)):
            return met

        explanation = self._explain(case, search)
        found = _as_cause(search, explanation)
        _look_up(found, self._catalogue, twins.takes)
        if found.is_minimal and not found.fault:  # a later entry of the catalogue may ask for any of them
            for trigger in TRIGGERS:
                twins.takes(trigger)
        found.triggers = twins.shown
        cause, is_new = self._add(found)
        if is_new:
            cause.problem = "The run was stopped before its script was written and checked."
            try:
                cause.problem = self._write_files(cause, case, sketch, result, search, explanation, finished)
            except NotReduced as reason:
                cause.problem = str(reason)
        return cause

    def _known_by_message(self, result: Result) -> Cause | None:
        """Return the run's cause for an error that the catalogue knows whatever the operators."""
        fault = self._catalogue.recognise(result)
        if not fault or fault.operators or fault.tags:
            return None
        return self._cause_with(fault.id)

    def _cause_with(self, fault: str) -> Cause | None:
        with self._lock:
            return next((cause for cause in self._state.causes if cause.fault == fault), None)

    def _met_before(self, search: Search, twins: Twins) -> Cause | None:
        """Return the run's cause for a shrunken graph, if that can be told without a search for its culprit."""
        graph = graph_of(search.sketch.steps)
        with self._lock:
            with_graph = [cause for cause in self._state.causes if _has_graph(cause, graph)]
        alike = [cause for cause in with_graph if _fail_alike(cause.result, search.result)]
        # The same operators are taken to have the same culprit. They need not have the same trigger.
        for cause in alike:
            fault = self._catalogue.recognise(search.result, _blamed(cause), graph, twins.takes)
            if cause.fault == (fault.id if fault else ""):
                return cause
        if search.result.verdict in WRONG_NUMBERS:
            return None
        fault = self._catalogue.recognise(search.result, (), graph, twins.takes)
        return self._cause_with(fault.id) if fault else None

    def _explain(self, case: Case, search: Search) -> Explanation:
        """On a graph that did not shrink, the experiments could take many minutes."""
        found = [Explanation(culprit=search.result.culprit, sentence="The search for a culprit ran out of time.")]
        self._reducer.within(_EXPLAIN_BUDGET, lambda: found.append(self._reducer.explain(case, SEED, search)))
        return found[-1]

    def _patterns_met(self, result: Result) -> list[Pattern]:
        """Return the shrunken graphs of the run that fail alike, the commonest first."""
        with self._lock:
            alike = [cause for cause in self._state.causes if _fail_alike(cause.result, result)]
            return [pattern for cause in sorted(alike, key=lambda c: -len(c.cases)) for pattern in cause.patterns]

    def _add(self, found: Cause) -> tuple[Cause, bool]:
        """Return the run's cause, and whether the run meets it for the first time."""
        with self._lock:
            if known := next((cause for cause in self._state.causes if _are_one(cause, found)), None):
                known.graphs += found.graphs
                return known, False
            found.number = max((cause.number for cause in self._state.causes), default=0) + 1
            self._state.causes.append(found)
        return found, True

    def _write_files(
        self,
        cause: Cause,
        case: Case,
        whole: Sketch,
        original: Result,
        search: Search,
        explanation: Explanation,
        finished: bool,
    ) -> str:
        """Returns what is wrong with the script, if anything. Only that of a new fault is shrunk further, and run."""
        if not cause.fault:
            self._say(f"{case.id} shows a new cause: writing and running its script")
            finished &= self._reducer.within(_TENSOR_BUDGET, search.shrink_tensors)
        reduction = self._reducer.conclude(case, SEED, whole, original, search, finished)
        reduction.explanation = explanation
        path = self._folder / f"cause-{cause.number}.py"
        script, cause.script = reduction.write_script(path), path.name
        checked = None if cause.fault else verify(path, reduction.result, reduction.flow.env(), reduction.timeout)
        replace_file(path.with_suffix(".md"), [render_report(reduction, path, script, checked).encode()])
        return f"The script does NOT show the failure: {checked.problem}." if checked and checked.problem else ""


def relabel(state: State, catalogue: Catalogue) -> None:
    """Look each cause up again, since the catalogue may have grown. Causes that are now one fault become one."""
    first_of: dict[str, Cause] = {}
    for cause in state.causes:
        _look_up(cause, catalogue, cause.triggers.__contains__)
        first = first_of.setdefault(cause.key, cause)
        if first is not cause:
            first.graphs += cause.graphs
            first.cases += cause.cases
    state.causes = list(first_of.values())


def _as_cause(search: Search, explanation: Explanation) -> Cause:
    return Cause(
        number=0,
        result=search.result,
        graphs=[graph_of(search.sketch.steps)],
        culprit=explanation.culprit,
        shows_in=explanation.shows_in,
        suspects=[other.name for other in explanation.suspects],
        is_minimal=search.graph_is_minimal,
    )


def _look_up(cause: Cause, catalogue: Catalogue, takes: Takes | None) -> None:
    """Give the cause its catalogued fault. In a graph that did not shrink, that fault's operators may be bystanders."""
    fault = catalogue.recognise(cause.result, _blamed(cause), cause.graphs[0], takes)
    if fault and fault.operators and not cause.is_minimal:
        fault = None
    cause.fault, cause.title = (fault.id, fault.title) if fault else ("", "")


def _blamed(cause: Cause) -> list[str]:
    """A suspect does not count: most passes that touch a graph are suspects, and some have a known fault."""
    return [code.name for code in (cause.culprit, cause.shows_in) if code]


def _has_graph(cause: Cause, graph: Graph) -> bool:
    return any(len(known) == len(graph) and Pattern.of(known).is_in(graph) for known in cause.graphs)


def _are_one(first: Cause, second: Cause) -> bool:
    """By the culprit and the shrunken graph together. A message never decides, since several faults can share one."""
    if first.fault or second.fault:
        return first.fault == second.fault
    places = {(cause.culprit.name, cause.culprit.file) if cause.culprit else None for cause in (first, second)}
    if len(places) > 1 or not _fail_alike(first.result, second.result):
        return False
    return first.families <= second.families or second.families <= first.families


def _fail_alike(first: Result, second: Result) -> bool:
    return same_failure(first, second) or same_failure(second, first)
