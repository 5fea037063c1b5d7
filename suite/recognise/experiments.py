"""The experiments that tell whether a model fails of a known fault. They run in a worker that is then thrown away.

The model is shrunk until it fails only with all the operators that it has left. Those must be the fault's. For wrong
numbers, the culprit must be the fault's too, and the rest of the model must be right.
"""

from etsuite.pipeline.job import Job
from etsuite.recognise.places import cut_to_likely_place, graph_of, possible_faults
from etsuite.recognise.triggers import Twins
from etsuite.reduce.reduction import Reducer
from etsuite.reduce.search import NotFaithful, Search
from etsuite.reports.catalogue.faults import Catalogue, Fault
from etsuite.reports.catalogue.patterns import Graph
from etsuite.reports.results.record import WRONG_NUMBERS, Result
from etsuite.sketch.graph import Sketch


class Experiments:
    def __init__(self, reducer: Reducer, job: Job, catalogue: Catalogue) -> None:
        self._reducer, self._job, self._catalogue = reducer, job, catalogue

    def fault_of(self, sketch: Sketch, result: Result) -> Fault | None:
        """Return the fault that gives this result, unless a part of the failure is left unexplained."""
        search = self._start_search(sketch, result)
        fault = self._shrink_to_fault(search)
        if not fault or result.verdict not in WRONG_NUMBERS:
            return fault
        # An error is the first that was raised. But wrong numbers add up, and a known fault could hide a new one.
        graph = graph_of(sketch.steps)
        others = graph.keys() - _places_like(fault, graph_of(search.sketch.steps), graph)
        rest = self._start_search(sketch, result)
        if others and rest.keep_only(others) and not self.fault_of(rest.sketch, rest.result):
            return None
        return fault

    def _start_search(self, sketch: Sketch, result: Result) -> Search:
        return self._reducer.start_search(self._job.case, self._job.seed, sketch, result)

    def _shrink_to_fault(self, search: Search) -> Fault | None:
        faults = possible_faults(self._catalogue, search)
        if not faults:
            return None
        is_error = search.result.verdict not in WRONG_NUMBERS
        if is_error and not any(fault.operators for fault in faults):  # then no operator can be a bystander
            fault = self._look_up(search, [])
            if fault:
                return fault
        cut_to_likely_place(search, faults)
        try:
            search.shrink_graph()
        except NotFaithful:
            return None
        if not possible_faults(self._catalogue, search):
            return None
        if is_error:
            return self._look_up(search, [])
        return self._look_up(search, self._reducer.explain(self._job.case, self._job.seed, search).blamed)

    def _look_up(self, search: Search, blamed: list[str]) -> Fault | None:
        twins = Twins(self._reducer.pool, self._job, search.result.stage, search.sketch)
        return self._catalogue.recognise(search.result, blamed, graph_of(search.sketch.steps), twins.takes)


def _places_like(fault: Fault, shrunken: Graph, whole: Graph) -> set[str]:
    """Return the fault's operators in the shrunken graph, and wherever else the whole model repeats them."""
    if not fault.operators:
        return set(shrunken)
    place = next(fault.operators.places(shrunken))
    operators = [shrunken[name].operator for name in place]
    repeats = (other for other in fault.operators.places(whole) if [whole[n].operator for n in other] == operators)
    return set(place).union(*repeats)
