"""What in a run needs a look: its causes of failure, its alarms, and what changed or was not checked."""

from collections import defaultdict
from collections.abc import Callable

from .causes import Cause, group_causes
from .layout import Table
from .record import FAILING, Result
from .store import Run, why_partial
from .text import count, first_line, outcome_in_words, quantized_share, suite_fault_in_words, verdict_at


def is_known(result: Result) -> bool:
    return result.expected and result.verdict in FAILING and not result.suite_fault


def new_and_known(run: Run) -> tuple[list[Cause], list[Cause]]:
    failures = [r for r in run.results if r.verdict in FAILING and r.verdict != "not_run"]
    new, known = ([r for r in failures if is_known(r) is known] for known in (False, True))
    return group_causes(new, run.results), group_causes(known, run.results)


def alarms(run: Run) -> list[str]:
    """What a reader must not miss, even where nothing failed."""
    flows = {r.flow for r in run.results if r.conclusive}
    # A backend that rewrites operators has no delegate, and passes only where it rewrote one.
    acted = {r.flow for r in run.results if r.delegates or r.taken or r.verdict == "pass"}
    idle = flows - acted - set(run.info.non_delegating)
    lines = [f"{flow} DELEGATED NOTHING in this run: no result here tests its backend" for flow in sorted(idle)]
    return [*lines, *run.info.warnings, *(f"The run {reason}" for reason in why_partial(run))]


def changes(run: Run) -> dict[str, Table]:
    """Results that need a look though they are no new failures, by heading."""
    gaps = not_checked(run)
    return regressions(run) | fixes(run) | ({"Not checked here": gaps} if gaps.rows else {})


def regressions(run: Run) -> dict[str, Table]:
    """What fails the run whatever the verdict is, by heading."""
    results = run.results
    sections = _against_baseline("Lost delegation", [r for r in results if r.lost_delegation])
    sections |= _against_baseline("Lost quantization", [r for r in results if r.lost_quantization], quantized_share)
    sections |= _against_baseline("No longer executed, only lowered", [r for r in results if r.lost_execution])
    if ours := [[r.case, r.flow, outcome_in_words(r), suite_fault_in_words(r)] for r in results if r.suite_fault]:
        title = f"Faults of etsuite, not of the backend: {count(len(ours), 'case')}"
        sections[title] = Table(["case", "flow", "now", "why"], ours)
    return sections


def fixes(run: Run) -> dict[str, Table]:
    fixed = [result for result in run.results if result.fixed]
    return _against_baseline("Fixed since the baseline (etsuite expect records them)", fixed)


def _against_baseline(
    title: str, results: list[Result], in_words: Callable[[Result], str] = outcome_in_words
) -> dict[str, Table]:
    """One section, or none if there are no results."""
    rows = [[r.case, r.flow, verdict_at(r.baseline, r.baseline_stage), in_words(r)] for r in results]
    return {f"{title}: {count(len(rows), 'case')}": Table(["case", "flow", "baseline", "now"], rows)} if rows else {}


def not_checked(run: Run) -> Table:
    """What the verdicts do not cover, and the cases that were skipped: a row per flow and sentence."""
    cases = defaultdict(list)
    for r in run.results:
        for sentence in [f"The whole case: {first_line(r.message)}"] if r.skipped else r.unchecked:
            cases[r.flow, sentence].append(r.case)
    commonest_first = sorted(cases.items(), key=lambda item: (-len(item[1]), item[0]))
    rows = [[sentence, flow, len(ids), min(ids)] for (flow, sentence), ids in commonest_first]
    return Table(["what", "flow", "cases", "example"], rows)
