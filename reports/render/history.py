"""Many runs in order: since when a case fails, which cases are flaky, and how each flow is doing."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from etsuite.reports.render.layout import Table
from etsuite.reports.results.comparison import Outcome, VerdictChange, compare
from etsuite.reports.results.record import FAILING, Key, Result
from etsuite.reports.results.text import NOT_CHECKED, marked_verdict
from etsuite.reports.store.folder import load_info, load_run

_FLAKY_FLIPS = 3  # two are a break and its fix
_RECENT = 30  # runs shown in a case's timeline
_TREND_VERDICTS = ("pass", "pass (in float)", "fallback", "lowered", "lowered (in float)", "unsupported", NOT_CHECKED)
_TREND_FIGURES = ("failing", "not run", "partly checked", "median SNR dB")


@dataclass
class History:
    trends: Table
    failing: Table
    flaky: Table
    warnings: list[str]


@dataclass(slots=True)
class _Track:
    """One case on one flow, so far. Only this is kept of a run, so that memory does not grow with their number."""

    marks: str = ""  # per run: . fine, F failed, ~ flaky within the run, - absent, or not tried
    verdict: str = ""
    stage: str = ""
    since: str = ""
    last_good: str = ""
    first_failed: str = ""
    flips: int = 0
    setup: int = 0
    flipped_alone: bool = False  # with the same seed, packages and program

    def see(self, result: Result, run: str, position: int, setup: int) -> None:
        failing, was_failing = result.verdict in FAILING, self.verdict in FAILING
        if self.verdict and failing != was_failing:
            self.flips += 1
            self.flipped_alone |= bool(result.pte_sha256) and self.setup == hash((setup, result.pte_sha256))
        if not failing:
            self.last_good = run
        elif not was_failing:
            self.since = run
            self.first_failed = self.first_failed or run
        mark = "F" if failing else "."
        if result.verdict == "flaky":
            mark = "~"
        self.marks = self.marks.ljust(position, "-") + mark
        self.verdict, self.stage, self.setup = result.verdict, result.stage, hash((setup, result.pte_sha256))

    @property
    def flaky_because(self) -> str:
        if "~" in self.marks:
            return "differed within a run"
        if self.flips >= _FLAKY_FLIPS:
            return f"changed {self.flips} times"
        # One such change may be a runtime that was rebuilt under the same version number.
        return "came and went with the same program" if self.flipped_alone and self.flips > 1 else ""


def read_history(folders: Sequence[Path], case: str = "") -> History:
    """Runs are taken in the order in which they started. `case` keeps the cases whose id contains it."""
    ordered = sorted(dict.fromkeys(folders), key=lambda folder: load_info(folder).started)
    distinct = len({folder.name for folder in ordered}) == len(ordered)
    tracks: dict[Key, _Track] = defaultdict(_Track)
    trends, warnings = [], []
    for position, folder in enumerate(ordered):
        run = load_run(folder)
        warnings += run.warnings
        name = (distinct and folder.name) or str(folder)
        setup = hash((run.info.seed, *sorted(run.info.packages.items())))
        by_flow = defaultdict(list)
        for result in run.results:
            if case in result.case:
                by_flow[result.flow].append(result)
                if _counts_in_timeline(result, tracks.get(result.key)):
                    tracks[result.key].see(result, name, position, setup)
        for flow, results in by_flow.items():
            trends.append(
                [flow, name, run.info.started[:10], run.info.packages.get("executorch", ""), *_trend(results)]
            )

    failing, flaky = [], []
    for (flow, name), track in sorted(tracks.items(), key=lambda item: (_newest_first(item[1]), item[0])):
        timeline = track.marks.ljust(len(ordered), "-")[-_RECENT:]
        if track.verdict in FAILING:
            failing.append([name, flow, track.verdict, track.since, track.last_good, track.first_failed, timeline])
        if track.flaky_because:
            flaky.append([name, flow, track.flaky_because, timeline])
    return History(
        Table(
            ["flow", "run", "date", "executorch", "cases", *_TREND_VERDICTS, *_TREND_FIGURES],
            sorted(trends, key=lambda row: str(row[0])),
        ),
        Table(["case", "flow", "verdict", "failing since", "last good", "first failed", "timeline"], failing),
        Table(["case", "flow", "why", "timeline"], flaky),
        warnings,
    )


def _counts_in_timeline(result: Result, track: _Track | None) -> bool:
    """A night that only lowered a case, or did not try it, does not clear it of a failure."""
    if not result.conclusive:
        return False
    if track is None or track.verdict not in FAILING:
        return True
    change = compare(Outcome(track.verdict, track.stage), result)
    return change not in (VerdictChange.NOT_EXECUTED, VerdictChange.NOW_UNSUPPORTED)


def _newest_first(track: _Track) -> int:
    return -track.marks.rfind(".")


def _trend(results: list[Result]) -> list[float | None]:
    counts: Counter[str] = Counter(map(marked_verdict, results))
    # What was left in float is all but exact, and would hide the loss of what was quantized.
    snrs = [result.snr_db for result in results if result.snr_db is not None and not result.left_in_float]
    failing = sum(number for verdict, number in counts.items() if verdict in FAILING) - counts["not_run"]
    partly_checked = sum(result.partly_checked for result in results)
    fine = [counts[verdict] for verdict in _TREND_VERDICTS]
    return [len(results), *fine, failing, counts["not_run"], partly_checked, median(snrs) if snrs else None]
