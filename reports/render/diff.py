"""What the gate finds between a baseline and a run, as a report."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from etsuite.reports.baseline.accepted import Baseline
from etsuite.reports.catalogue.causes import Cause, group_causes
from etsuite.reports.render.attention import update_commands
from etsuite.reports.render.layout import Table, cause_lines, cause_table, tally
from etsuite.reports.results.changes import KINDS, WORSE, Change
from etsuite.reports.results.record import Result, RunInfo
from etsuite.reports.results.text import count, in_a_sentence, markdown, outcome_in_words, printable, verdict_at
from etsuite.reports.store.folder import Run, why_partial

# With a backend's own tools, these are the differences between two runs that most often change a verdict.
_MAIN_SETUP = ("executorch", "torch", "torchao", "etsuite", "python", "seed", "shortcuts", "host cpu", "host machine")


class Row(NamedTuple):
    case: str
    flow: str
    old: str
    new: str
    result: Result | None  # None for a case that only the baseline has


@dataclass
class Diff:
    run: Run  # the new one
    setup: Table  # without a header, if the baseline is no run
    changes: dict[str, list[Row]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    gaps: list[str] = field(default_factory=list)  # why these two runs cannot show that nothing regressed
    judged: list[Result] = field(default_factory=list)  # the run's results, as the baseline has them

    @property
    def regressed(self) -> bool:
        """Also true if the runs cannot show otherwise, so that a gate on this never opens for lack of results."""
        return bool(self.gaps) or self._has_regressions

    @property
    def _has_regressions(self) -> bool:
        return any(self.changes[kind] for kind in WORSE)

    @cached_property
    def causes(self) -> list[Cause]:
        return group_causes(self.results("newly_failing", "failing_differently", "failing_worse"), self.run.results)

    def results(self, *kinds: str) -> list[Result]:
        """Return each result that has a change of one of these kinds, once."""
        rows = (row for kind in kinds for row in self.changes[kind])
        return list({row.result.key: row.result for row in rows if row.result}.values())

    def _cases(self, kind: str) -> int:
        return len({(row.flow, row.case) for row in self.changes[kind]})

    @property
    def conclusion(self) -> str:
        counts = [f"{KINDS[kind]}: {self._cases(kind):,}." for kind, rows in self.changes.items() if rows]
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
            f"{self._cases(kind):,} {in_a_sentence(title)}" for kind, title in WORSE.items() if self.changes[kind]
        ]
        parts = counts or ["No verdict on regressions" if self.gaps else "Nothing regressed"]
        parts += [count(len(self.causes), "cause")] if self.causes else []
        versions = [f"{name} {old} to {new}" for name, old, new in self.setup.rows if name == "executorch"]
        return ", ".join(parts + versions)

    def tables(self) -> dict[str, Table]:
        return {
            f"{KINDS[kind]}: {count(self._cases(kind), 'case')}": _table(changes)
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
        parts = []
        if self.setup.header:
            parts.append("\n".join(lines) or "Packages, seed and host are the same.")
        if self.causes:
            parts.append("\n".join([f"Causes: {tally(self.causes)}", *cause_lines(self.causes, width, limit)]))
        parts += [f"{title}\n{table.terminal(width, limit)}" for title, table in self.tables().items()]
        if commands := update_commands(self.judged):
            parts.append("\n".join(commands))
        return "\n\n".join([*parts, printable(self.conclusion)])

    def markdown(self, limit: int | None) -> str:
        tables = {"Set-up": self.setup, f"Causes: {tally(self.causes)}": cause_table(self.causes), **self.tables()}
        parts = [f"### {title}\n\n{table.markdown(limit)}" for title, table in tables.items() if table.rows]
        return "\n".join([f"## Against the baseline\n\n{markdown(self.conclusion)}\n", *parts])


def diff_against(baseline: Baseline, run: Run, old: RunInfo | None = None, flows: Collection[str] = ()) -> Diff:
    """Hold a run against a baseline, as `--et-baseline` does. `old` describes the run that the baseline was made of.

    With `flows`, only those are compared. Otherwise the run must have every flow of the baseline.
    """
    chosen = {flow.casefold() for flow in flows}
    if chosen:
        run = replace(run, results=[result for result in run.results if result.flow.casefold() in chosen])
    baseline = replace(baseline, seed=run.info.seed, folder=str(run.folder))
    diff = Diff(run, _setup(old, run.info) if old else Table([]))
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


def _table(rows: list[Row]) -> Table:
    return Table(["case", "flow", "old", "new"], [row[:4] for row in rows])


def _setup(old: RunInfo, new: RunInfo) -> Table:
    def facts(info: RunInfo) -> dict[str, str]:
        host = {f"host {name}": value for name, value in info.host.items()}
        return {**info.packages, "seed": str(info.seed), "shortcuts": ", ".join(sorted(info.shortcuts)), **host}

    was, now = facts(old), facts(new)
    rows = [[name, was.get(name, ""), now.get(name, "")] for name in was | now if was.get(name) != now.get(name)]
    return Table(["differs", "old", "new"], rows)
