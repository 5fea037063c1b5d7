"""Tries smaller sketches, and keeps each one that still fails in the same way."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from etsuite.reduce import cuts, tensors
from etsuite.reports.results.record import Result
from etsuite.reports.results.signatures import signature
from etsuite.sketch.graph import Sketch

_DAMAGED_HEAP = re.compile(r"free\(\)|malloc|corrupt")  # the C library says so only in its last words


class NotFaithful(Exception):
    """The sketch of the whole model does not fail as the model did. Holds the result that it gave."""


def same_failure(known: Result, found: Result) -> bool:
    if known.verdict == "imprecise" and found.verdict == "mismatch":
        return True  # the layers after a fault can dilute it
    if (known.verdict, known.stage) != (found.verdict, found.stage):
        return False
    if known.verdict == "crash" and any(map(_damaged_memory, (known, found))):
        # Where that comes to light is chance. A sanitizer reports it with an exit status, and no signal.
        return all(_damaged_memory(result) or not result.signal for result in (known, found))
    if known.wrong_before_lowering != found.wrong_before_lowering:
        return False
    return known.verdict not in ("error", "crash") or signature(known.message) == signature(found.message)


def _damaged_memory(result: Result) -> bool:
    return result.signal in ("SIGSEGV", "SIGBUS") or bool(_DAMAGED_HEAP.search(result.message))


class Search:
    """`sketch` and `result` are always the best so far, so the search can be abandoned at any point."""

    def __init__(
        self, sketch: Sketch, result: Result, attempt: Callable[[Sketch], Result], improved: Callable[[Sketch], None]
    ) -> None:
        self.sketch, self.result = sketch, result
        self.graph_is_minimal = self._has_failed_again = False
        self._attempt, self._improved = attempt, improved
        self._tried: set[object] = set()

    def run(self) -> None:
        self.shrink_graph()
        self.shrink_tensors()

    def keep_only(self, names: Collection[str]) -> bool:
        """Tries a guess at the operators that matter. True if they fail alone."""
        others = [step.name for step in self.sketch.operators if step.name not in names]
        return not others or self._remove(others)

    def shrink_graph(self) -> None:
        # The whole model is the costliest attempt, and a half that fails makes it needless.
        names = [step.name for step in self.sketch.operators]
        half = len(names) // 2
        halved = half and (self._remove(names[half:]) or self._remove(names[:half]))
        if (
            not halved
            and not self._has_failed_again
            and not same_failure(self.result, result := self._attempt(self.sketch))
        ):
            raise NotFaithful(result)
        self._remove_operators()
        while self._take_any(self._simpler_graphs()):
            self._remove_operators()
        self.graph_is_minimal = True

    def shrink_tensors(self) -> None:
        for candidates in (tensors.smaller_shapes, tensors.plainer_values):
            while self._take_any(candidates(self.sketch)):
                pass

    def _remove_operators(self) -> None:
        """Delta debugging. Later operators go first, so that of two faults the earlier one stays."""
        size = len(self.sketch.operators)
        while size > 1:
            size = (min(size, len(self.sketch.operators)) + 1) // 2
            names = [step.name for step in self.sketch.operators]
            for end in range(len(names), 0, -size):
                self._remove(names[max(end - size, 0) : end])
        # With some gone, one that was needed may be so no longer.
        while any(self._remove([step.name]) for step in reversed(self.sketch.operators)):
            pass

    def _remove(self, names: list[str]) -> bool:
        if len(names) >= len(self.sketch.operators):
            return False
        candidate = cuts.without(self.sketch, names)
        return self._take_any([(_outline(candidate), candidate)])

    def _simpler_graphs(self) -> Iterator[tuple[object, Sketch]]:
        sketch = self.sketch
        for number, candidate in enumerate(cuts.fewer_samples(sketch)):
            yield (_outline(candidate), _outline(sketch), number), candidate
        # Cutting nothing still drops what is unused, and sizes that have become constant.
        for candidate in (cuts.without(sketch, ()), *cuts.fewer_outputs(sketch), *cuts.bypasses(sketch)):
            if _outline(candidate) != _outline(sketch):
                yield _outline(candidate), candidate

    def _take_any(self, candidates: Iterable[tuple[object, Sketch]]) -> bool:
        for key, candidate in candidates:
            if key in self._tried:
                continue
            self._tried.add(key)
            # A value fed in as a constant, and then changed in place, would be state that the model never had.
            if not candidate.is_valid() or not set(candidate.trace.state) <= set(self.sketch.trace.state):
                continue
            if same_failure(self.result, result := self._attempt(candidate)):
                self.sketch, self.result, self._has_failed_again = candidate, result, True
                self._improved(candidate)
                return True
        return False


def _outline(sketch: Sketch) -> str:
    steps = [(step.name, step.reads) for step in sketch.steps]
    return repr((steps, sketch.outputs, list(sketch.samples[0]), len(sketch.samples), len(sketch.calibration)))
