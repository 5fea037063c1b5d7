"""Finds the first node at which the program fails, by running it cut short."""

from dataclasses import dataclass

from etsuite.explain.evidence import CutPoint, CutPoints, Visit
from etsuite.explain.jobs import Probe, Runs, Watched
from etsuite.reports.record import Result

WRONG_NUMBERS = ("mismatch", "imprecise")
_RAN = ("pass", "fallback", "quant_loss", "invalid", *WRONG_NUMBERS)
_MAX_CUTS, _MAX_CUTS_THAT_MAY_HANG = 14, 4


@dataclass
class FirstFailure:
    point: CutPoint
    run: Watched  # of the program that ends at it
    cleared: list[Visit]  # of the cuts that worked
    inputs_work: bool  # every node that it is computed from was shown to work


def fails_alike(result: Result, plain: Result) -> bool | None:
    """None if it failed in another way, which says nothing."""
    if plain.verdict in WRONG_NUMBERS:
        return result.verdict in WRONG_NUMBERS if result.verdict in _RAN and result.stage == "compare" else None
    if (result.verdict, result.stage) == (plain.verdict, plain.stage):
        return True
    return False if result.stage == "compare" or result.verdict == "lowered" else None


def _ancestry(cuts: CutPoints, ends: tuple[str, ...]) -> list[str]:
    """With the ends themselves, in the graph's order."""
    found = set(ends)
    for name in reversed(cuts.points):
        if name in found:
            found.update(cuts.points[name].inputs)
    return [name for name in cuts.points if name in found]


def first_failure(runs: Runs, whole: Watched) -> FirstFailure | None:
    if not (cuts := whole.cut_points):
        return None
    at = runs.plain.output
    outputs = cuts.outputs[at : at + 1] if at is not None and at < len(cuts.outputs) else cuts.outputs
    ends = tuple(dict.fromkeys(name for nearest in outputs for name in nearest))
    open_points, working = _ancestry(cuts, ends), set[str]()
    failing, cleared = None, []
    if len(cuts.outputs) == len(ends) == 1:
        failing = open_points.pop(), whole
    for _ in range(_MAX_CUTS_THAT_MAY_HANG if runs.plain.verdict == "timeout" else _MAX_CUTS):
        if not open_points:
            break
        name = open_points.pop(len(open_points) // 2)
        runs.progress(f"running the program as far as {name}")
        run = runs.run(Probe(cut=name))
        fails, earlier = fails_alike(run.result, runs.plain), _ancestry(cuts, (name,))
        if fails:
            failing, open_points = (name, run), [other for other in open_points if other in earlier]
        elif fails is False:
            cleared += run.evidence.visits if run.evidence else []
            working.update(earlier)
            open_points = [other for other in open_points if other not in working]
    if failing is None:
        return None
    point = cuts.points[failing[0]]
    return FirstFailure(point, failing[1], cleared, working.issuperset(point.inputs))
