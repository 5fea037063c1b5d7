"""Hold a stored run against a baseline, and make the next baseline of a run that is accepted."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from etsuite.reports.baseline.accepted import Baseline
from etsuite.reports.catalogue.causes import Cause, causes_in
from etsuite.reports.results.changes import KINDS, WORSE, Change
from etsuite.reports.results.comparison import processor_explains
from etsuite.reports.results.record import Key, Result, RunInfo
from etsuite.reports.results.text import outcome_in_words, verdict_at
from etsuite.reports.store.folder import Run, why_partial


class Row(NamedTuple):
    case: str
    flow: str
    old: str
    new: str
    result: Result | None  # None for a case that only the baseline has


@dataclass
class Diff:
    """What the gate finds between a baseline and a run."""

    run: Run  # the new one
    old: RunInfo | None  # None if the baseline is no run
    changes: dict[str, list[Row]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    gaps: list[str] = field(default_factory=list)  # why these two runs cannot show that nothing regressed
    judged: list[Result] = field(default_factory=list)  # the run's results, as the baseline has them

    @property
    def regressed(self) -> bool:
        """Also true if the runs cannot show otherwise, so that a gate on this never opens for lack of results."""
        return bool(self.gaps) or self.has_regressions

    @property
    def has_regressions(self) -> bool:
        return any(self.changes[kind] for kind in WORSE)

    @cached_property
    def causes(self) -> list[Cause]:
        return causes_in(self.run, self.results("newly_failing", "failing_differently", "failing_worse"))

    def results(self, *kinds: str) -> list[Result]:
        """Return each result that has a change of one of these kinds, once."""
        rows = (row for kind in kinds for row in self.changes[kind])
        return list({row.result.key: row.result for row in rows if row.result}.values())

    def count(self, kind: str) -> int:
        """Return how many cases have a change of this kind."""
        return len({(row.flow, row.case) for row in self.changes[kind]})


def diff_against(baseline: Baseline, run: Run, flows: Collection[str] = ()) -> Diff:
    """Hold a run against a baseline, as `--et-baseline` does.

    With `flows`, only those are compared. Otherwise the run must have every flow of the baseline.
    """
    chosen = {flow.casefold() for flow in flows}
    if chosen:
        run = replace(run, results=[result for result in run.results if result.flow.casefold() in chosen])
    baseline = replace(baseline, seed=run.info.seed, folder=str(run.folder))
    diff = Diff(run, baseline.run_info)
    same_shard = baseline.shard == run.info.shard
    diff.gaps = [f"The new run {reason}." for reason in why_partial(run, shard_is_whole=same_shard)]
    diff.gaps += baseline.gaps(run, flows or baseline.flows)

    for result in run.results:
        judged = baseline.apply(result)
        diff.judged.append(judged)
        changes = judged.changes
        if baseline.is_run and not changes and not baseline.lists(*result.key):
            changes = [Change("added", "", outcome_in_words(result))]
        for change in changes:
            diff.changes[change.kind].append(Row(result.case, result.flow, change.old, change.new, result))

    held = {(result.flow.casefold(), result.case) for result in run.results}
    for (flow, case), entry in baseline.entries.items():
        if (flow.casefold(), case) not in held and (flow.casefold() in chosen or not chosen):
            diff.changes["missing"].append(Row(case, flow, verdict_at(*entry.outcome), "", None))
    return diff


def next_baseline(old: Run | None, diff: Diff, out: Path) -> Run:
    """Return the run's results, and the old ones of the cases that it did not check. It is not yet stored."""
    results: dict[Key, Result] = {}
    if old:
        for result in old.results:
            if result.conclusive:
                seed = old.info.seed_of(result)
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
