"""Record what runs found as expectations: one entry per cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
from packaging.version import Version

from .causes import group_causes
from .expectations import EXECUTION_STAGES, Entry, outcome, release
from .expectations_file import ExpectationsFile
from .record import FAILING, ReportError, Result
from .store import INFO_FILE, Run
from .text import verdict_at

_NEEDS_NO_REASON = ("pass", "lowered", "fallback")


@dataclass
class Update:
    """What happened to one file. The counts are of cases, per executorch version."""

    path: Path
    written: bool = False
    added: int = 0
    changed: int = 0
    unchanged: int = 0
    pruned: int = 0
    removed: list[Entry] = field(default_factory=list)  # none of their cases is so any more
    unmatched: list[Entry] = field(default_factory=list)  # the runs hold none of their cases


def record_expectations(runs: Sequence[Run], out: Path, prune: bool = False) -> list[Update]:
    """Write or update `out`: one file, or a folder with a file per flow.

    A case that fails in one run, and passes or fails differently in another on the same version, is flaky.
    With `prune`, cases that the runs do not hold are dropped, for the runs' own flows and versions.
    """
    seen: dict[Version, dict[tuple[str, str], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        version = release(run.info.packages.get("executorch", ""))
        if version is None:
            raise ReportError(f'{run.folder / INFO_FILE}: "packages" gives no version of executorch. Run again.')
        for result in run.results:
            seen[version][result.key].append(result)
    found = {version: {key: _sum_up(results) for key, results in held.items()} for version, held in seen.items()}

    flows_of = defaultdict(set)
    for flow in sorted({flow for held in found.values() for flow, _ in held}):
        name = re.sub(r"[^\w.-]", "_", flow)
        flows_of[out / f"{name}.toml" if out.is_dir() or not out.suffix else out].add(flow)

    files = [ExpectationsFile(path) for path in flows_of]  # a malformed file stops us before any is written
    return [_update(file, flows_of[file.path], found, prune) for file in files]


def _sum_up(results: list[Result]) -> Result:
    """What several runs say of one case. Where none of them fails, the last counts."""
    told = [result for result in results if result.verdict != "not_run" and not result.suite_fault] or results
    failures = [result for result in told if result.verdict in FAILING]
    if all(result.stage in EXECUTION_STAGES for result in failures):
        told = [result for result in told if result.verdict != "lowered"] or told
    outcomes = sorted({verdict_at(*outcome(result.verdict, result.stage)) for result in told})
    if not failures or len(outcomes) == 1:
        return told[-1]
    return msgspec.structs.replace(failures[-1], verdict="flaky", message=f"from run to run: {', '.join(outcomes)}")


def _update(
    file: ExpectationsFile, flows: set[str], found: dict[Version, dict[tuple[str, str], Result]], prune: bool
) -> Update:
    update = Update(file.path)
    before = list(file.entries)
    for entry in before:
        runs = [held for version, held in found.items() if entry.holds_for(version)]
        if runs and not any((entry.flow, case) in held for held in runs for case in entry.cases):
            update.unmatched.append(replace(entry, cases=list(entry.cases)))

    for version, held in found.items():
        everything = list(held.values())
        for flow in sorted(flows):
            if results := {result.case: result for result in everything if result.flow == flow}:
                _FlowUpdate(file, flow, version, results, update).apply(everything, prune)

    alive = {(entry.flow, entry.outcome, entry.reason) for entry in file.entries if entry.cases}
    update.removed = [entry for entry in before if (entry.flow, entry.outcome, entry.reason) not in alive]
    update.written = file.save()
    return update


@dataclass
class _FlowUpdate:
    """Brings a file's entries for one flow and one version in line with results."""

    file: ExpectationsFile
    flow: str
    version: Version
    results: dict[str, Result]
    update: Update

    def apply(self, everything: list[Result], prune: bool) -> None:
        had = {case: entry for entry in self._entries() if entry.holds_for(self.version) for case in entry.cases}
        telling = {case: r for case, r in self.results.items() if _tells(r, had.get(case))}
        outcomes = {case: outcome(result.verdict, result.stage) for case, result in telling.items()}
        fresh = {case for case, result in telling.items() if case not in had or not _stands(had[case], result)}
        gone = had.keys() - self.results.keys() if prune else set()
        self.update.added += len(fresh - had.keys())
        self.update.changed += len(fresh & had.keys())
        self.update.unchanged += len(telling) - len(fresh)
        self.update.pruned += len(gone)

        # "Every version but this one" cannot be written down: the versions that the file knows stand in for it.
        recorded = frozenset(version for entry in self._entries() for version in entry.versions or ())
        for entry in self._entries():
            if entry.holds_for(self.version):
                self._move(entry, fresh | gone, (entry.versions or recorded) - {self.version})
        for entry in self._entries():
            agreeing = {case for case in entry.cases if case in fresh and outcomes[case] == entry.outcome}
            if entry.versions and agreeing:
                self._move(entry, agreeing, entry.versions | {self.version})
                fresh -= agreeing
        self._add(fresh, list(telling.values()), everything)
        self._merge_twins()

    def _entries(self) -> list[Entry]:
        return [entry for entry in self.file.entries if entry.flow == self.flow and entry.cases]

    def _move(self, entry: Entry, cases: set[str], versions: frozenset[Version]) -> None:
        """Make the entry hold for other versions, as far as these cases go."""
        moving = [case for case in entry.cases if case in cases]
        if versions and len(moving) == len(entry.cases):
            entry.versions = versions
        elif moving:
            entry.cases = [case for case in entry.cases if case not in cases]
            if versions:
                position = self.file.entries.index(entry) + 1
                self.file.entries.insert(position, replace(entry, versions=versions, cases=moving))

    def _add(self, fresh: set[str], telling: list[Result], everything: list[Result]) -> None:
        reasons = {case: e.reason for e in self._entries() if e.holds_for(self.version) for case in e.cases}
        for reason, group in _groups(telling, everything):
            # New cases of a cause that is on file take the reason that it has there.
            on_file = Counter(reasons[result.case] for result in group if result.case in reasons)
            if on_file and group[0].verdict not in _NEEDS_NO_REASON:
                reason = on_file.most_common(1)[0][0]
            if cases := sorted(result.case for result in group if result.case in fresh):
                verdict, stage = outcome(group[0].verdict, group[0].stage)
                self.file.entries.append(Entry(self.flow, verdict, stage, reason, frozenset([self.version]), cases))

    def _merge_twins(self) -> None:
        first: dict[object, Entry] = {}
        for entry in sorted(self._entries(), key=lambda entry: not self.file.has_comment(entry)):
            twin = first.setdefault((entry.outcome, entry.reason, entry.versions), entry)
            if twin is not entry and not self.file.has_comment(entry):
                twin.cases, entry.cases = sorted({*twin.cases, *entry.cases}), []


def _stands(entry: Entry, result: Result) -> bool:
    """No run can show that a case has stopped being flaky: only a person removes such an entry."""
    return entry.foresees(result) or (entry.verdict == "flaky" and result.verdict != "unsupported")


def _tells(result: Result, entry: Entry | None) -> bool:
    """Whether a result says what to expect. One that could only be lowered does not overrule one that ran."""
    if result.verdict == "lowered" and entry and (entry.verdict == "pass" or entry.needs_execution):
        return False
    return result.verdict != "not_run" and not result.suite_fault


def _groups(results: list[Result], everything: list[Result]) -> Iterator[tuple[str, list[Result]]]:
    """Failures first: they are what people open the file for."""
    for wanted in (FAILING, {"unsupported"}):
        for cause in group_causes([result for result in results if result.verdict in wanted], everything):
            yield cause.reason, cause.results
    for verdict in reversed(_NEEDS_NO_REASON):
        yield "", [result for result in results if result.verdict == verdict]
