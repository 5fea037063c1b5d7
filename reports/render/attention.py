"""What in a run needs a look: its causes of failure, its alarms, and what changed or was not checked."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from etsuite.reports.catalogue.causes import Cause, causes_in
from etsuite.reports.render.layout import Table
from etsuite.reports.results.changes import BETTER, LOSSES, WORSE
from etsuite.reports.results.record import FAILING, Result
from etsuite.reports.results.text import count, first_line, outcome_in_words, printable, suite_fault_in_words
from etsuite.reports.store.folder import Run, why_partial

_WHY_UPDATE = "A fixed failure that stays listed would be excused when it comes back. To record the fixes:"


def new_and_known(run: Run) -> tuple[list[Cause], list[Cause]]:
    """Return the causes of the run's new failures, and those of its known ones."""
    failures = [result for result in run.results if result.verdict in FAILING and result.verdict != "not_run"]
    new = [result for result in failures if result.is_new_failure]
    known = [result for result in failures if result.is_known_failure]
    return causes_in(run, new), causes_in(run, known)


def alarms(run: Run) -> list[str]:
    """What a reader must not miss, even where nothing failed."""
    flows = {r.flow for r in run.results if r.conclusive}
    # A backend that rewrites operators has no delegate, and passes only where it rewrote one.
    acted = {r.flow for r in run.results if r.delegates or r.taken or r.verdict == "pass"}
    idle = flows - acted - set(run.info.non_delegating)
    lines = [f"{flow} DELEGATED NOTHING in this run: no result here tests its backend" for flow in sorted(idle)]
    return [*lines, *run.info.warnings, *run.info.gaps, *(f"The run {reason}" for reason in why_partial(run))]


def changes(run: Run) -> dict[str, Table]:
    """Return the tables of the results that need a look though they are no new failures, by heading."""
    sections = regressions(run) | gains(run)
    gaps = not_checked(run)
    if gaps.rows:
        sections["Not checked here"] = gaps
    return sections


def regressions(run: Run) -> dict[str, Table]:
    """What fails the run beside its new failures, by heading."""
    sections = _sections(run, {"failing_worse": WORSE["failing_worse"], **LOSSES})
    ours = [[r.case, r.flow, outcome_in_words(r), suite_fault_in_words(r)] for r in run.results if r.suite_fault]
    if ours:
        title = f"Faults of etsuite, not of the backend: {count(len(ours), 'case')}"
        sections[title] = Table(["case", "flow", "now", "why"], ours)
    return sections


def gains(run: Run) -> dict[str, Table]:
    """What is better than in the baseline, by heading."""
    return _sections(run, BETTER)


def update_commands(results: Sequence[Result]) -> list[str]:
    """Return the paragraph that says how to bring the user's expectations up to date, if they list fixed failures."""
    commands = sorted({result.update_command for result in results} - {""})
    if not commands:
        return []
    lines = [_WHY_UPDATE, *(f"    {printable(command)}" for command in commands)]
    if any(result.has_change(*WORSE.keys() - {"outdated"}) for result in results):
        lines.append("That would also accept what got worse in this run. Mend that first, and record the next run.")
    return ["\n".join(lines)]


def _sections(run: Run, titles: Mapping[str, str]) -> dict[str, Table]:
    """Make a table for each of these kinds of change that the run has."""
    rows = defaultdict(list)
    for result in run.results:
        for change in result.changes:
            rows[change.kind].append([result.case, result.flow, change.old, change.new])
    sections = {}
    for kind, title in titles.items():
        if cases := {(case, flow) for case, flow, *_ in rows[kind]}:
            sections[f"{title}: {count(len(cases), 'case')}"] = Table(["case", "flow", "baseline", "now"], rows[kind])
    return sections


def not_checked(run: Run) -> Table:
    """What the verdicts do not cover, and the cases that were skipped: a row per flow and sentence."""
    cases = defaultdict(list)
    for r in run.results:
        for sentence in [f"The whole case: {first_line(r.message)}"] if r.skipped else r.unchecked:
            cases[r.flow, sentence].append(r.case)
    commonest_first = sorted(cases.items(), key=lambda item: (-len(item[1]), item[0]))
    rows = [[sentence, flow, len(ids), min(ids)] for (flow, sentence), ids in commonest_first]
    return Table(["what", "flow", "cases", "example"], rows)
