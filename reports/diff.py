"""What changed between two runs, loudly or quietly."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from .causes import WRONG_NUMBERS, Cause, group_causes, signature
from .expectations import EXECUTION_STAGES
from .layout import Table, cause_lines, cause_table, tally
from .record import FAILING, Result, RunInfo
from .store import Run
from .text import clip, count, first_line, markdown, verdict_at

# With the same seed the inputs are the same, and only the order of sums moves the figure. Another seed draws others.
_SNR_NOISE_DB = 3.0
_SNR_NOISE_ACROSS_SEEDS_DB = 10.0
_SNR_CEILING_DB = 120.0  # float32 rounding: above it, one last bit moves the figure by tens of dB
_GROWTH = 1.05
_SIZE_NOISE_BYTES = 256  # alignment padding

REGRESSIONS = {
    "newly_failing": "Newly failing",
    "failing_differently": "Failing differently",
    "delegation_lost": "Delegation lost",
    "snr_down": "SNR down",
    "size_up": "Program size up",
    "cycles_up": "Vela cycles up",
    "not_run": "Planned but not run",
}
KINDS = REGRESSIONS | {
    "fixed": "Fixed",
    "delegation_gained": "Delegation gained",
    "not_executed": "No longer executed, only lowered",
    "added": "Added",
    "missing": "Missing",
}
_TAKEN = {"unsupported": 0, "fallback": 1, "lowered": 2, "pass": 2}


class Change(NamedTuple):
    result: Result  # the new one; the old one of a missing case
    old: str
    new: str


@dataclass
class Diff:
    run: Run  # the new one
    setup: Table
    changes: dict[str, list[Change]] = field(default_factory=lambda: {kind: [] for kind in KINDS})

    @property
    def regressed(self) -> bool:
        return any(self.changes[kind] for kind in REGRESSIONS)

    @cached_property
    def causes(self) -> list[Cause]:
        changes = self.changes["newly_failing"] + self.changes["failing_differently"]
        return group_causes([change.result for change in changes], self.run.results)

    @property
    def conclusion(self) -> str:
        counts = [f"{KINDS[kind]}: {len(changes):,}." for kind, changes in self.changes.items() if changes]
        return " ".join(["Regressed." if self.regressed else "Nothing regressed.", *counts])

    def tables(self) -> dict[str, Table]:
        return {
            f"{KINDS[kind]}: {count(len(changes), 'case')}": _table(changes)
            for kind, changes in self.changes.items()
            if changes
        }

    def as_dict(self) -> dict[str, object]:
        return {
            "regressed": self.regressed,
            "setup": self.setup.records(),
            "causes": [cause.as_dict() for cause in self.causes],
            **{kind: _table(changes).records() for kind, changes in self.changes.items()},
        }

    def terminal(self, width: int, limit: int | None) -> str:
        parts = [self.setup.terminal(width) if self.setup.rows else "Packages, seed and host are the same."]
        if self.causes:
            parts.append("\n".join([f"Causes: {tally(self.causes)}", *cause_lines(self.causes, width, limit)]))
        parts += [f"{title}\n{table.terminal(width, limit)}" for title, table in self.tables().items()]
        return "\n\n".join([*parts, self.conclusion])

    def markdown(self, limit: int | None) -> str:
        tables = {"Set-up": self.setup, f"Causes: {tally(self.causes)}": cause_table(self.causes), **self.tables()}
        parts = [f"### {title}\n\n{table.markdown(limit)}" for title, table in tables.items() if table.rows]
        return "\n".join([f"## Against the baseline\n\n{markdown(self.conclusion)}\n", *parts])


def diff_runs(old: Run, new: Run) -> Diff:
    diff = Diff(new, _setup(old.info, new.info))
    noise = _SNR_NOISE_DB if old.info.seed == new.info.seed else _SNR_NOISE_ACROSS_SEEDS_DB
    before = {result.key: result for result in old.results if result.verdict != "not_run"}
    for result in new.results:
        for kind, was, now in _compare(before.pop(result.key, None), result, noise):
            diff.changes[kind].append(Change(result, was, now))
    diff.changes["missing"] = [Change(result, _verdict(result), "") for result in before.values()]
    return diff


def _compare(old: Result | None, new: Result, snr_noise: float) -> Iterator[tuple[str, str, str]]:
    if old and _known_flaky(old, new):
        return
    if kind := _verdict_change(old, new):
        yield kind, _verdict(old) if old else "", _verdict(new)
    elif old and new.verdict not in FAILING:
        yield from _quiet_changes(old, new, snr_noise)
    elif old and (words := _failure_change(old, new)):
        yield "failing_differently", *words


def _known_flaky(old: Result, new: Result) -> bool:
    """A case that is expected to be flaky neither regresses nor is fixed."""
    if new.verdict in FAILING:
        return new.expected and new.baseline == "flaky"
    return old.baseline == "flaky"


def _verdict_change(old: Result | None, new: Result) -> str:
    if new.verdict == "not_run":
        return "not_run"
    if old is None:
        # A new case that comes with its expectation is no regression.
        return "newly_failing" if new.verdict in FAILING and not new.expected else "added"
    if new.verdict in FAILING:
        if old.verdict not in FAILING:
            return "newly_failing"
        return "failing_differently" if (old.verdict, old.stage) != (new.verdict, new.stage) else ""
    if new.verdict == "lowered" and (
        old.verdict == "pass" or (old.verdict in FAILING and old.stage in EXECUTION_STAGES)
    ):
        return "not_executed"
    if old.verdict in FAILING:
        return "fixed"
    if _TAKEN[new.verdict] != _TAKEN[old.verdict]:
        return "delegation_lost" if _TAKEN[new.verdict] < _TAKEN[old.verdict] else "delegation_gained"
    return ""


def _failure_change(old: Result, new: Result) -> tuple[str, str] | None:
    if new.verdict in WRONG_NUMBERS or new.verdict == "flaky" or signature(old.message) == signature(new.message):
        return None
    return clip(first_line(old.message), 200), clip(first_line(new.message), 200)


def _quiet_changes(old: Result, new: Result, snr_noise: float) -> Iterator[tuple[str, str, str]]:
    if old.delegates and new.delegates:
        on_cpu = sum(old.cpu_ops.values()), sum(new.cpu_ops.values())
        taken = sum(old.delegated_ops.values()), sum(new.delegated_ops.values())
        # One count alone also moves when an operator is merely decomposed in another way.
        if (on_cpu[1] > on_cpu[0] and taken[1] < taken[0]) or set(old.credited) - set(new.credited):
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
    old_cycles, new_cycles = old.metrics.get("vela_cycles"), new.metrics.get("vela_cycles")
    if old_cycles and new_cycles and new_cycles > old_cycles * _GROWTH:
        yield "cycles_up", f"{old_cycles:,.0f} cycles", f"{new_cycles:,.0f} cycles"


def _verdict(result: Result) -> str:
    return verdict_at(result.verdict, result.stage if result.verdict in FAILING else "")


def _table(changes: list[Change]) -> Table:
    return Table(["case", "flow", "old", "new"], [[c.result.case, c.result.flow, c.old, c.new] for c in changes])


def _setup(old: RunInfo, new: RunInfo) -> Table:
    def facts(info: RunInfo) -> dict[str, str]:
        host = {f"host {name}": value for name, value in info.host.items()}
        return {**info.packages, "seed": str(info.seed), "shortcuts": ", ".join(sorted(info.shortcuts)), **host}

    was, now = facts(old), facts(new)
    rows = [[name, was.get(name, ""), now.get(name, "")] for name in was | now if was.get(name) != now.get(name)]
    return Table(["differs", "old", "new"], rows)
