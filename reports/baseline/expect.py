"""Record what runs found as expectations, with one entry for each cause, and prune the cases that are gone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgspec
from packaging.version import Version

from etsuite.reports.baseline.entries import Details, Entry, outcome, release
from etsuite.reports.baseline.expectations_file import ExpectationsFile
from etsuite.reports.baseline.figures import Thresholds, is_garbage
from etsuite.reports.baseline.recorded import Policy, combine
from etsuite.reports.catalogue.causes import group_causes
from etsuite.reports.results.comparison import VerdictChange, agree, compare
from etsuite.reports.results.record import FAILING, WRONG_NUMBERS, Key, ReportError, Result
from etsuite.reports.results.signatures import has_message
from etsuite.reports.results.text import count, some
from etsuite.reports.store.files import INFO_FILE
from etsuite.reports.store.folder import Run
from etsuite.reports.store.merge import missing_shards

_Setting = tuple[Version, str]  # executorch's version and the kind of processor: each has entries of its own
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
    unmatched: list[Entry] = field(default_factory=list)  # the runs neither hold nor left out any of their cases
    not_pruned: list[str] = field(default_factory=list)  # why pruning was asked for and not done


def record_expectations(
    runs: Sequence[Run],
    out: Path,
    prune: bool = False,
    *,
    figures: bool = True,
    thresholds: Thresholds | None = None,
) -> list[Update]:
    """Write or update `out`: one file, or a folder with a file per flow.

    A case is flaky if runs on the same version and kind of processor disagree about its failure.
    With `prune`, cases that no longer exist are dropped, for the flows and versions on which the runs can show that.
    Without `figures`, the only ones that are recorded are those that say how wrong a failure's numbers are.
    """
    seen: dict[_Setting, dict[Key, list[Result]]] = defaultdict(lambda: defaultdict(list))
    runs_on = defaultdict(list)
    for run in runs:
        version = release(run.info.packages.get("executorch", ""))
        if version is None:
            raise ReportError(f'{run.folder / INFO_FILE}: "packages" gives no version of executorch. Run again.')
        runs_on[version].append(run)
        for result in run.results:
            seed = run.info.seed_of(result)
            seen[version, result.processor][result.key].append(msgspec.structs.replace(result, seed=seed, best=None))
    found = {setting: {key: combine(results) for key, results in held.items()} for setting, held in seen.items()}

    flows_of = defaultdict(set)
    for flow in sorted({flow for held in found.values() for flow, _ in held}):
        flows_of[_file_of(flow, out)].add(flow)

    files = [ExpectationsFile(path) for path in flows_of]  # a malformed file stops us before any is written
    non_delegating = frozenset(flow for run in runs for flow in run.info.non_delegating)
    policy = Policy(figures, thresholds or Thresholds(), non_delegating)
    left_out = _LeftOut(runs)
    return [_update(file, flows_of[file.path], found, left_out, runs_on if prune else {}, policy) for file in files]


class _LeftOut:
    """The cases that exist, and that runs left out on purpose."""

    def __init__(self, runs: Iterable[Run]) -> None:
        deselected = {case for run in runs for case in run.info.deselected}
        self.ids = {case for case in deselected if not case.endswith("*")}
        self._families = tuple(family.removesuffix("*") for family in deselected - self.ids)

    def __contains__(self, case: str) -> bool:
        return case in self.ids or case.startswith(self._families)


def _file_of(flow: str, out: Path) -> Path:
    if out.is_file() or (out.suffix and not out.is_dir()):
        return out
    name = re.sub(r"[^\w.-]", "_", flow) + ".toml"
    return next((path for path in sorted(out.glob("*.toml")) if path.name.casefold() == name.casefold()), out / name)


def _update(
    file: ExpectationsFile,
    flows: set[str],
    found: dict[_Setting, dict[Key, Result]],
    left_out: _LeftOut,
    prune_by: dict[Version, list[Run]],
    policy: Policy,
) -> Update:
    update = Update(file.path)
    before = list(file.entries)
    keys = {setting: {(flow.casefold(), case) for flow, case in held} for setting, held in found.items()}
    for entry in before:
        if any(case in left_out for case in entry.ids):
            continue
        runs = [held for (version, kind), held in keys.items() if entry.holds_for(version) and entry.holds_on(kind)]
        named = any((entry.flow.casefold(), case) in held for held in runs for case in entry.ids)
        if runs and not named and not (entry.globs and any(entry.covers(*key) for held in runs for key in held)):
            update.unmatched.append(replace(entry, cases=list(entry.cases)))

    for (version, processor), held in found.items():
        everything = list(held.values())
        for flow in sorted(flows):
            if results := {result.case: result for result in everything if result.flow == flow}:
                pruning = _Pruning(flow, prune_by[version]) if prune_by else None
                _FlowUpdate(file, flow, version, processor, results, update, policy).apply(everything, pruning)

    alive = {(entry.flow.casefold(), entry.outcome, entry.reason) for entry in file.entries if entry.cases}
    update.removed = [entry for entry in before if (entry.flow.casefold(), entry.outcome, entry.reason) not in alive]
    update.written = file.save()
    return update


@dataclass
class _Pruning:
    """Tells which cases `--prune` may drop: only those that the runs show to exist no longer."""

    flow: str
    runs: Sequence[Run]  # all that are on one version of executorch

    @cached_property
    def _own(self) -> list[Run]:
        return [run for run in self.runs if any(result.flow == self.flow for result in run.results)]

    def obstacles(self) -> list[str]:
        """Why a case may be absent from the runs although it exists. Empty if one run or one set of shards is whole."""
        reasons = [self._obstacles_of(run) for run in self._own]
        return list(dict.fromkeys(reason for own in reasons for reason in own)) if all(reasons) else []

    def gone(self, cases: Iterable[str]) -> set[str]:
        """Those of the cases that the runs neither hold nor left out on purpose."""
        held = {result.case for run in self._own for result in run.results if result.flow == self.flow}
        left_out = _LeftOut(self._own)
        # A run can collect a user's tests ("file.py::test") and no declared case, or the reverse, unasked.
        collected = {"::" in case for case in held | left_out.ids}

        def may_exist(case: str) -> bool:
            if case in held or case in left_out or ("::" in case) not in collected:
                return True
            # A test's later calls, "id#2", are reached only if the test runs to its end, which no result shows.
            test, _, call = case.rpartition("#")
            return call.isdigit() and may_exist(test)

        return {case for case in cases if not may_exist(case)}

    def _obstacles_of(self, run: Run) -> list[str]:
        parts = [run]
        if run.info.shard:
            split = run.info.selection, run.info.shard[1]
            parts = [p for p in self.runs if p.info.shard and (p.info.selection, p.info.shard[1]) == split]
        return [
            *missing_shards(list({part.info.shard: part for part in parts}.values())),
            *(f"{part.folder} is incomplete" for part in parts if not part.info.complete),
            *(f"{p.folder} was narrowed by {some(p.info.narrowed_by)}" for p in parts if p.info.narrowed_by),
        ]


@dataclass
class _FlowUpdate:
    """Brings a file's entries for one flow, version and kind of processor in line with results."""

    file: ExpectationsFile
    flow: str
    version: Version
    processor: str
    results: dict[str, Result]
    update: Update
    policy: Policy

    def apply(self, everything: list[Result], pruning: _Pruning | None) -> None:
        current = [entry for entry in self.file.entries if self._is_ours(entry) and entry.holds_for(self.version)]
        had = {case: entry for entry in current for case in entry.ids}
        with_globs = [entry for entry in current if entry.globs]
        recordable = {case: _to_record(result, had.get(case)) for case, result in self.results.items()}
        usable = {case: result for case, result in recordable.items() if result}
        changed = {case for case, result in usable.items() if case in had and not _still_holds(had[case], result)}
        holding = (usable.keys() & had.keys()) - changed
        details = {case: self.policy.details(usable[case], had[case]) for case in holding}
        recounted = {case: details[case] for case in holding if details[case] != had[case].details}
        by_glob = {
            case
            for case in usable.keys() - had.keys()
            if any(entry.covers(self.flow, case) and entry.expects(usable[case]) for entry in with_globs)
        }
        fresh = (usable.keys() - had.keys() - by_glob) | changed | recounted.keys()
        gone = self._gone(set(had), pruning) if pruning else set()
        touched = set(fresh)

        for entry in self._entries():
            by_hand = (
                entry.reason or entry.issue or entry.owner or entry.versions is None or self.file.has_comment(entry)
            )
            if by_hand and entry.holds_for(self.version):
                fresh -= self._recount(entry, recounted)

        # "Every version but this one" cannot be written down: the versions that the file knows stand in for it.
        recorded = frozenset(version for entry in self._entries() for version in entry.versions or ())
        for entry in self._entries():
            if entry.holds_for(self.version):
                self._move(entry, fresh | gone, (entry.versions or recorded) - {self.version})
        for entry in self._entries():
            agreeing = {case for case in entry.cases if case in fresh and self._is_listed(usable[case], entry)}
            if entry.versions and agreeing:
                self._move(entry, agreeing, entry.versions | {self.version})
                fresh -= agreeing
        self._add(fresh, list(usable.values()), everything)
        for entry in self._entries():
            if entry.holds_for(self.version):
                touched |= self._set_figures(entry, usable)
        self._merge_twins()
        self.update.added += len(touched - had.keys())
        self.update.changed += len(touched & had.keys())
        self.update.unchanged += len(usable) - len(touched)
        self.update.pruned += len(gone)

    def _is_listed(self, result: Result, entry: Entry) -> bool:
        same = agree(entry, result) and has_message(result, entry.message)
        return same and entry.details == self.policy.details(result, entry)

    def _set_figures(self, entry: Entry, usable: dict[str, Result]) -> set[str]:
        """Bring the figures of an entry's cases up to date. Returns the cases whose figures changed."""
        new = {}
        for case in entry.ids:
            # A case that was only lowered has too few figures to replace those of a pass.
            if case in usable and usable[case].verdict == self.results[case].verdict:
                figures = self.policy.figures(usable[case], entry)
                if figures != entry.figures.get(case):
                    new[case] = figures
        if new and entry.versions and len(entry.versions) > 1:  # the other versions keep theirs
            own = replace(entry, versions=frozenset([self.version]), cases=list(new))
            self._move(entry, set(new), entry.versions - {self.version})
            self.file.entries.insert(self.file.entries.index(entry) + 1, own)
            entry = own
        entry.figures = {case: figures for case, figures in {**entry.figures, **new}.items() if figures}
        return set(new)

    def _entries(self) -> list[Entry]:
        """Those that name cases of this flow. Globs are left as people wrote them."""
        return [entry for entry in self.file.entries if self._is_ours(entry) and entry.ids]

    def _is_ours(self, entry: Entry) -> bool:
        return entry.is_for(self.flow) and entry.holds_on(self.processor)

    def _gone(self, cases: set[str], pruning: _Pruning) -> set[str]:
        gone = pruning.gone(cases)
        if gone and (obstacles := pruning.obstacles()):
            self.update.not_pruned.append(
                f"{self.flow}: kept {count(len(gone), 'case')} that the runs do not hold, since {'; '.join(obstacles)}"
            )
            return set()
        return gone

    def _recount(self, entry: Entry, counts: dict[str, Details]) -> set[str]:
        """Split an entry by its cases' details, keeping its comment and reason. Returns the cases that this settles."""
        groups = defaultdict(list)
        for case in entry.cases:
            if case in counts:
                groups[counts[case]].append(case)
        cases = {case for group in groups.values() for case in group}
        versions = frozenset([self.version]) if entry.versions else None
        position = self.file.entries.index(entry) + 1
        self._move(entry, cases, (entry.versions or frozenset()) - {self.version})
        for details, group in groups.items():
            if entry.cases:
                self.file.entries.insert(position, replace(entry, versions=versions, cases=group, **details._asdict()))
                position += 1
            else:
                entry.cases, entry.details = group, details
        return cases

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

    def _add(self, fresh: set[str], usable: list[Result], everything: list[Result]) -> None:
        notes = {
            case: (entry.reason, entry.issue, entry.owner)
            for entry in self._entries()
            if entry.holds_for(self.version)
            for case in entry.cases
        }
        for reason, group in _groups(usable, everything, self.policy):
            # New cases of a cause that is on file take the reason, issue and owner that it has there.
            on_file = Counter(notes[result.case] for result in group if result.case in notes)
            issue = owner = ""
            if on_file and group[0].verdict not in _NEEDS_NO_REASON:
                reason, issue, owner = on_file.most_common(1)[0][0]
            if cases := sorted(result.case for result in group if result.case in fresh):
                verdict, stage = outcome(group[0].verdict, group[0].stage)
                entry = Entry(self.flow, verdict, stage, reason, frozenset([self.version]), cases)
                entry.details, entry.issue, entry.owner = self.policy.details(group[0]), issue, owner
                self.file.entries.append(entry)

    def _merge_twins(self) -> None:
        first: dict[object, Entry] = {}
        for entry in sorted(self._entries(), key=lambda entry: not self.file.has_comment(entry)):
            notes = entry.reason, entry.issue, entry.owner
            twin = first.setdefault((entry.outcome, entry.details, notes, entry.versions), entry)
            if twin is not entry and not self.file.has_comment(entry):
                moving = {case: entry.figures[case] for case in entry.cases if case in entry.figures}
                staying = {case: twin.figures[case] for case in twin.cases if case in twin.figures}
                twin.figures = staying | moving
                twin.cases, entry.cases = sorted({*twin.cases, *entry.cases}), []


def _still_holds(entry: Entry, result: Result) -> bool:
    """No run can show that a case has stopped being flaky: only a person removes such an entry."""
    if entry.verdict == "flaky":
        return compare(entry, result) is VerdictChange.SAME
    return agree(entry, result) and has_message(result, entry.message)


def _to_record(result: Result, entry: Entry | None) -> Result | None:
    """The result as it is to be recorded, or None if it does not say what to expect."""
    if not result.conclusive:
        return None
    if entry and compare(entry, result) is VerdictChange.NOT_EXECUTED:
        # Lowering does not overrule a verdict that took a runner, but it does show what is quantized.
        evidence = entry.evidence or "none"
        as_executed = msgspec.structs.replace(result, verdict="pass", processor=entry.processor, evidence=evidence)
        return as_executed if entry.verdict == "pass" else None
    held = entry.figures.get(result.case) if entry and agree(entry, result) else None
    if held and result.verdict in WRONG_NUMBERS and is_garbage(held.snr_db):
        return msgspec.structs.replace(result, snr_db=held.snr_db)  # one night's luck does not make garbage steady
    return result


def _groups(results: list[Result], everything: list[Result], policy: Policy) -> Iterator[tuple[str, list[Result]]]:
    """Failures first: they are what people open the file for."""
    for wanted in (FAILING, {"unsupported"}):
        own = [result for result in results if result.verdict in wanted]
        for cause in group_causes(own, everything, policy.non_delegating):
            yield from ((cause.reason, group) for group in _by_details(cause.results, policy))
    for verdict in reversed(_NEEDS_NO_REASON):
        own = [result for result in results if result.verdict == verdict]
        yield from (("", group) for group in _by_details(own, policy))


def _by_details(results: list[Result], policy: Policy) -> list[list[Result]]:
    alike = defaultdict(list)
    for result in results:
        alike[policy.details(result), result.verdict].append(result)
    order = sorted(alike, key=lambda key: (key[0].quantized_ops or 0, key[0].float_ops or 0, key[0].message, key[1]))
    return [alike[key] for key in order]
