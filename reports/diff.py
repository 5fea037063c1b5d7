"""What changed between two runs, loudly or quietly."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from .causes import WRONG_NUMBERS, Cause, group_causes
from .comparison import Outcome, VerdictChange, compare, lost_quantization, processor_explains
from .layout import Table, cause_lines, cause_table, tally
from .record import FAILING, Result, RunInfo
from .signatures import fingerprint, signature
from .store import Run, why_partial
from .text import clip, count, first_line, markdown, outcome_in_words, printable, quantized_share

# With the same seed the inputs are the same, and only the order of sums moves the figure. Another seed draws others.
_SNR_NOISE_DB = 3.0
_SNR_NOISE_ACROSS_SEEDS_DB = 10.0
_SNR_CEILING_DB = 120.0  # float32 rounding: above it, one last bit moves the figure by tens of dB
_GROWTH = 1.05
_SIZE_NOISE_BYTES = 256  # alignment padding
# With a backend's own tools, these are the differences between two runs that most often change a verdict.
_MAIN_SETUP = ("executorch", "torch", "torchao", "etsuite", "python", "seed", "shortcuts", "host cpu", "host machine")

REGRESSIONS = {
    "newly_failing": "Newly failing",
    "failing_differently": "Failing differently",
    "delegation_lost": "Delegation lost",
    "quantization_lost": "Quantization lost",
    "not_executed": "No longer executed, only lowered",
    "snr_down": "SNR down",
    "size_up": "Program size up",
    "cycles_up": "Cycles up",
    "not_run": "Planned but not run",
    "suite_fault": "Faults of etsuite",
}
KINDS = REGRESSIONS | {
    "fixed": "Fixed",
    "now_unsupported": "Failed, and now unsupported",
    "delegation_gained": "Delegation gained",
    "other_processor": "Differs, on a processor that gives other numbers",
    "not_checked": "Not checked here",
    "added": "Added",
    "missing": "Missing",
}


class Change(NamedTuple):
    result: Result  # the new one; the old one of a missing case
    old: str
    new: str


@dataclass
class Diff:
    run: Run  # the new one
    setup: Table
    changes: dict[str, list[Change]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    gaps: list[str] = field(default_factory=list)  # why these two runs cannot show that nothing regressed
    before: dict[tuple[str, str], str] = field(default_factory=dict)  # each old verdict in words, by flow and case

    @property
    def regressed(self) -> bool:
        """Also true if the runs cannot show otherwise, so that a gate on this never opens for lack of results."""
        return bool(self.gaps) or self._has_regressions

    @property
    def _has_regressions(self) -> bool:
        return any(self.changes[kind] for kind in REGRESSIONS)

    @cached_property
    def causes(self) -> list[Cause]:
        changes = self.changes["newly_failing"] + self.changes["failing_differently"]
        return group_causes([change.result for change in changes], self.run.results)

    @property
    def conclusion(self) -> str:
        counts = [f"{KINDS[kind]}: {len(changes):,}." for kind, changes in self.changes.items() if changes]
        otherwise = "These runs cannot show that nothing regressed." if self.gaps else "Nothing regressed."
        return " ".join(["Regressed." if self._has_regressions else otherwise, *self.gaps, *counts])

    @property
    def main_setup(self) -> Table:
        """Those of the differences that can change a verdict."""
        names = {*_MAIN_SETUP, *self.run.info.backend_tools}
        return Table(self.setup.header, [row for row in self.setup.rows if row[0] in names])

    @property
    def headline(self) -> str:
        """For example "7 newly failing, 6 causes, executorch 1.6.0 to 1.5.1"."""
        counts = [
            f"{len(self.changes[kind]):,} {words.lower()}" for kind, words in REGRESSIONS.items() if self.changes[kind]
        ]
        parts = counts or ["No verdict on regressions" if self.gaps else "Nothing regressed"]
        parts += [count(len(self.causes), "cause")] if self.causes else []
        versions = [f"{name} {old} to {new}" for name, old, new in self.setup.rows if name == "executorch"]
        return ", ".join(parts + versions)

    def tables(self) -> dict[str, Table]:
        return {
            f"{KINDS[kind]}: {count(len(changes), 'case')}": _table(changes)
            for kind, changes in self.changes.items()
            if changes
        }

    def as_dict(self) -> dict[str, object]:
        return {
            "regressed": self.regressed,
            "gaps": self.gaps,
            "setup": self.setup.records(),
            "causes": [cause.as_dict() for cause in self.causes],
            **{kind: _table(changes).records() for kind, changes in self.changes.items()},
        }

    def terminal(self, width: int, limit: int | None) -> str:
        """Without a `limit`, it also lists the packages and the facts of the host that seldom matter."""
        setup = self.setup if limit is None else self.main_setup
        lines = [setup.terminal(width)] if setup.rows else []
        if others := len(self.setup.rows) - len(setup.rows):
            lines.append(f"{count(others, 'other difference')} in packages and host: -v lists them.")
        parts = ["\n".join(lines) or "Packages, seed and host are the same."]
        if self.causes:
            parts.append("\n".join([f"Causes: {tally(self.causes)}", *cause_lines(self.causes, width, limit)]))
        parts += [f"{title}\n{table.terminal(width, limit)}" for title, table in self.tables().items()]
        return "\n\n".join([*parts, printable(self.conclusion)])

    def markdown(self, limit: int | None) -> str:
        tables = {"Set-up": self.setup, f"Causes: {tally(self.causes)}": cause_table(self.causes), **self.tables()}
        parts = [f"### {title}\n\n{table.markdown(limit)}" for title, table in tables.items() if table.rows]
        return "\n".join([f"## Against the baseline\n\n{markdown(self.conclusion)}\n", *parts])


def diff_runs(old: Run, new: Run) -> Diff:
    diff = Diff(new, _setup(old.info, new.info))
    noise = _SNR_NOISE_DB if old.info.seed == new.info.seed else _SNR_NOISE_ACROSS_SEEDS_DB
    before = {result.key: result for result in old.results if result.conclusive}
    diff.before = {key: sys.intern(outcome_in_words(result)) for key, result in before.items()}
    diff.gaps = _gaps(old, new, any(result.conclusive and result.key in before for result in new.results))
    for result in new.results:
        for kind, was, now in _compare(before.pop(result.key, None), result, noise):
            diff.changes[kind].append(Change(result, was, now))
    diff.changes["missing"] = [Change(result, outcome_in_words(result), "") for result in before.values()]
    return diff


def _gaps(old: Run, new: Run, any_in_common: bool) -> list[str]:
    same_shard = old.info.shard == new.info.shard
    gaps = [
        f"The {side} run {reason}."
        for side, run in (("old", old), ("new", new))
        for reason in why_partial(run, shard_is_whole=same_shard)
    ]
    return gaps if gaps or any_in_common else ["They have NO CASE IN COMMON that both checked on the same flow."]


def _compare(old: Result | None, new: Result, snr_noise: float) -> Iterator[tuple[str, str, str]]:
    kind, excused = _verdict_change(old, new), old is not None and new.conclusive and processor_explains(old, new)
    if kind:
        kind = "other_processor" if excused else kind
        yield kind, outcome_in_words(old) if old else "", outcome_in_words(new)
    if old is None or not new.conclusive:
        return
    if lost_quantization(old, new):
        yield "quantization_lost", quantized_share(old), quantized_share(new)
    if kind or _listed_as_flaky(old) or _listed_as_flaky(new):
        return
    if old.verdict not in FAILING and new.verdict not in FAILING:
        yield from _quiet_changes(old, new, math.inf if excused else snr_noise)
    elif old.verdict == new.verdict and (words := _failure_change(old, new)):
        yield "failing_differently", *words


def _listed_as_flaky(result: Result) -> bool:
    return result.expected and result.baseline == "flaky"


def _verdict_change(old: Result | None, new: Result) -> str:
    """One of KINDS, or nothing if the verdict is the same."""
    if not new.conclusive:
        return "suite_fault" if new.suite_fault else "not_checked" if new.skipped else "not_run"
    if old is None:
        # A new case that comes with its expectation is no regression.
        return "newly_failing" if new.verdict in FAILING and not new.expected else "added"
    # Any one night of a case that is listed as flaky stands for all of its verdicts.
    flaky = _listed_as_flaky(new) or (_listed_as_flaky(old) and new.verdict not in FAILING)
    change = compare(Outcome("flaky", old.stage) if flaky else old, new)
    return "" if change is VerdictChange.SAME else change.value


def _failure_change(old: Result, new: Result) -> tuple[str, str] | None:
    if new.verdict in WRONG_NUMBERS or new.verdict in ("flaky", "timeout"):
        return None
    # A run of format 1 does not say where an error was raised.
    same_place = not (old.culprit and new.culprit) or fingerprint(old) == fingerprint(new)
    if same_place and signature(old.message) == signature(new.message):
        return None
    return _failure_in_words(old), _failure_in_words(new)


def _failure_in_words(result: Result) -> str:
    return clip(first_line(f"{result.culprit.name}: {result.message}" if result.culprit else result.message), 200)


def _quiet_changes(old: Result, new: Result, snr_noise: float) -> Iterator[tuple[str, str, str]]:
    if old.delegates and new.delegates and (old.cpu_ops != new.cpu_ops or old.taken != new.taken):
        on_cpu = sum(old.cpu_ops.values()), sum(new.cpu_ops.values())
        taken = sum(old.delegated_ops.values()), sum(new.delegated_ops.values())
        # One count alone also moves when an operator is merely decomposed in another way.
        if (on_cpu[1] > on_cpu[0] and taken[1] < taken[0]) or set(old.taken) - set(new.taken):
            was, now = (f"{own} of {own + cpu} operators" for own, cpu in zip(taken, on_cpu, strict=True))
            yield "delegation_lost", was, now
    if old.snr_db is not None and new.snr_db is not None and new.snr_db < min(old.snr_db, _SNR_CEILING_DB) - snr_noise:
        yield "snr_down", f"{old.snr_db:.1f} dB", f"{new.snr_db:.1f} dB"
    if (
        old.pte_bytes
        and new.pte_bytes
        and new.pte_bytes > max(old.pte_bytes * _GROWTH, old.pte_bytes + _SIZE_NOISE_BYTES)
    ):
        yield "size_up", f"{old.pte_bytes:,} bytes", f"{new.pte_bytes:,} bytes"
    grown = [
        name
        for name, cycles in old.metrics.items()
        if name.endswith("_cycles") and cycles and new.metrics.get(name, 0) > cycles * _GROWTH
    ]
    if grown:
        was, now = (", ".join(f"{result.metrics[name]:,.0f} {name}" for name in grown) for result in (old, new))
        yield "cycles_up", was, now


def _table(changes: list[Change]) -> Table:
    return Table(["case", "flow", "old", "new"], [[c.result.case, c.result.flow, c.old, c.new] for c in changes])


def _setup(old: RunInfo, new: RunInfo) -> Table:
    def facts(info: RunInfo) -> dict[str, str]:
        host = {f"host {name}": value for name, value in info.host.items()}
        return {**info.packages, "seed": str(info.seed), "shortcuts": ", ".join(sorted(info.shortcuts)), **host}

    was, now = facts(old), facts(new)
    rows = [[name, was.get(name, ""), now.get(name, "")] for name in was | now if was.get(name) != now.get(name)]
    return Table(["differs", "old", "new"], rows)
