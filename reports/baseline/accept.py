"""Make the next baseline from the last one and a run that was accepted."""

from pathlib import Path

import msgspec

from etsuite.reports.render.diff import Diff
from etsuite.reports.results.comparison import processor_explains
from etsuite.reports.results.record import Result
from etsuite.reports.store.folder import Run


def next_baseline(old: Run | None, diff: Diff, out: Path) -> Run:
    """Return the run's results, and the old ones of the cases that it did not check. It is not yet stored."""
    results: dict[tuple[str, str], Result] = {}
    if old:
        for result in old.results:
            if result.conclusive:
                seed = old.info.seed if result.seed is None else result.seed
                results[result.flow.casefold(), result.case] = msgspec.structs.replace(result, seed=seed)
    for result in diff.judged:
        key = result.flow.casefold(), result.case
        if result.conclusive and (key not in results or _replaces(results[key], result)):
            results[key] = result

    ordered = [results[key] for key in sorted(results)]
    plan: dict[str, list[str]] = {}
    for result in ordered:
        plan.setdefault(result.flow, []).append(result.case)
    info = msgspec.structs.replace(diff.run.info, plan=plan, selection="", warnings=[], gaps=[])
    return Run(out, info, ordered)


def _replaces(old: Result, new: Result) -> bool:
    """Whether a result becomes the bar for later nights. Of two processors, the bar is that of the worse."""
    if processor_explains(old, new):
        return new.fails_run
    return not new.has_change("marked")  # it was excused, and not accepted
