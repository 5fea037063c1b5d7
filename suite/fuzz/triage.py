"""From a failing graph to its cause: one that the run has met, or a new one with a script and a bug report."""

import itertools
import threading
from collections.abc import Callable
from pathlib import Path

from etsuite.cases.case import Case
from etsuite.explain.explanation import Explanation
from etsuite.fuzz.choosing import graph_of
from etsuite.fuzz.state import Cause, State
from etsuite.reduce.bug_report import render_report
from etsuite.reduce.reduction import NotReduced, Reducer
from etsuite.reduce.search import Search, same_failure
from etsuite.reduce.verify import verify
from etsuite.reports.faults import Catalogue
from etsuite.reports.files import replace_file
from etsuite.reports.patterns import Pattern
from etsuite.reports.record import Result
from etsuite.reports.verdicts import WRONG_NUMBERS
from etsuite.sketch.graph import Sketch, names_in

SEED = 0  # of every graph's inputs, so that its id alone repeats a failure
_GRAPH_BUDGET, _EXPLAIN_BUDGET, _TENSOR_BUDGET = 150.0, 90.0, 10.0  # seconds
_SHORTCUTS = 4  # places of known patterns that are tried alone, before the graph is shrunk


class Triage:
    """Several jobs have one each. They share the state, which only the holder of `lock` may touch."""

    def __init__(
        self,
        reducer: Reducer,
        state: State,
        lock: threading.Lock,
        catalogue: Catalogue,
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        self._reducer, self._state, self._lock = reducer, state, lock
        self._catalogue, self._folder, self._say = catalogue, folder, say

    def cause_of(self, case: Case, sketch: Sketch, result: Result) -> Cause:
        search = self._reducer.start_search(case, SEED, sketch, result)
        if cause := self._catalogued(search, is_cut=False):
            return cause
        if not (is_cut := self._cut_to_known(search)):
            _cut_to_wrong_output(search)
        if cause := self._with_this_graph(search) or self._catalogued(search, is_cut):
            return cause
        self._say(f"shrinking {case.id}")
        try:
            finished = self._reducer.within(_GRAPH_BUDGET, search.shrink_graph)
        except NotReduced as reason:
            return self._add(search, Explanation(), str(reason))[0]
        if cause := self._with_this_graph(search):
            return cause

        explanation = self._explain(case, search)
        cause, is_new = self._add(search, explanation)
        if is_new:
            cause.problem = "The run was stopped before its script was written and checked."
            try:
                cause.problem = self._write_files(cause, case, sketch, result, search, explanation, finished)
            except NotReduced as reason:
                cause.problem = str(reason)
        return cause

    def _catalogued(self, search: Search, is_cut: bool) -> Cause | None:
        """The cause that the run has for its fault. If that takes certain operators, they must have failed alone."""
        fault = self._catalogue.recognise(search.result, graph=graph_of(search.sketch.steps))
        if not fault or (fault.operators and not is_cut):
            return None
        with self._lock:
            return next((cause for cause in self._state.causes if cause.fault == fault.id), None)

    def _explain(self, case: Case, search: Search) -> Explanation:
        """On a graph that did not shrink, the experiments could take many minutes."""
        found = [Explanation(culprit=search.result.culprit, sentence="The search for a culprit ran out of time.")]
        self._reducer.within(_EXPLAIN_BUDGET, lambda: found.append(self._reducer.explain(case, SEED, search)))
        return found[-1]

    def _cut_to_known(self, search: Search) -> bool:
        """Most failures are known. If the operators of a known cause fail alone, one small attempt shows that."""
        with self._lock:
            alike = [cause for cause in self._state.causes if _fail_alike(cause.result, search.result)]
            patterns = [pattern for cause in sorted(alike, key=lambda c: -len(c.cases)) for pattern in cause.patterns]
        faults = [fault for fault in self._catalogue.ranked() if fault.could_give(search.result)]
        patterns += [fault.operators for fault in faults if fault.operators and (fault.graphs or fault.message)]
        graph, upstream = graph_of(search.sketch.steps), _behind_wrong_output(search)
        places = (frozenset(place) for pattern in patterns for place in itertools.islice(pattern.places(graph), 3))
        likely = [place for place in dict.fromkeys(places) if not upstream.isdisjoint(place)]
        return any(map(search.keep_only, likely[:_SHORTCUTS]))

    def _with_this_graph(self, search: Search) -> Cause | None:
        graph = graph_of(search.sketch.steps)
        with self._lock:
            for cause in self._state.causes:
                same_size = [Pattern.of(known) for known in cause.graphs if len(known) == len(graph)]
                if _fail_alike(cause.result, search.result) and any(pattern.is_in(graph) for pattern in same_size):
                    return cause
        return None

    def _add(self, search: Search, explanation: Explanation, problem: str = "") -> tuple[Cause, bool]:
        """The cause, and whether the run meets it for the first time."""
        graph, suspects = graph_of(search.sketch.steps), [other.name for other in explanation.suspects]
        with self._lock:
            number = max((cause.number for cause in self._state.causes), default=0) + 1
            found = Cause(number=number, result=search.result, graphs=[graph], culprit=explanation.culprit)
            found.suspects, found.problem = suspects, problem
            _look_up(found, self._catalogue)
            if known := next((cause for cause in self._state.causes if _are_one(cause, found)), None):
                known.graphs.append(graph)
                return known, False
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
    """The catalogue may have grown since the run was stopped. Causes that it now knows as one fault become one."""
    first_of: dict[str, Cause] = {}
    for cause in state.causes:
        _look_up(cause, catalogue)
        if (first := first_of.setdefault(cause.fault or str(cause.number), cause)) is not cause:
            first.graphs += cause.graphs
            first.cases += cause.cases
    state.causes = list(first_of.values())


def _look_up(cause: Cause, catalogue: Catalogue) -> None:
    """A suspect does not count: most passes that touch a graph are suspects, and some have a known fault."""
    fault = catalogue.recognise(cause.result, [cause.culprit.name] if cause.culprit else [], cause.graphs[0])
    cause.fault, cause.title = (fault.id, fault.title) if fault else ("", "")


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


def _cut_to_wrong_output(search: Search) -> None:
    search.keep_only(_behind_wrong_output(search))


def _behind_wrong_output(search: Search) -> set[str]:
    """The steps that the wrong output depends on. If no output is named, all of them."""
    sketch, at = search.sketch, search.result.output
    if search.result.verdict not in WRONG_NUMBERS or at is None or at >= len(sketch.outputs):
        return {step.name for step in sketch.steps}
    needed = set(names_in(sketch.outputs[at]))
    for step in reversed(sketch.steps):
        if step.name in needed:
            needed.update(step.reads)
    return needed
