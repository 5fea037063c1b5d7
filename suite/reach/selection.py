"""Chooses the cases that the changes since a recorded run can break, and says why."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from etsuite.reach.changes import Changes
from etsuite.reach.checks import Checks, key_of_test
from etsuite.reach.store import Part, load_parts
from etsuite.reports.results.record import FAILING, Key, Result
from etsuite.reports.results.text import count, some
from etsuite.reports.store.folder import load_run

_LINES_OF_A_KIND = 8
_WITNESSES = 3


@dataclass
class Recording:
    """What the selection needs of a run. A test's later calls are counted to the test."""

    folder: str
    parts: list[Part]
    seconds: dict[Key, float] = field(default_factory=dict)  # of every case that it planned
    about: dict[Key, list[str]] = field(default_factory=dict)
    failing: set[Key] = field(default_factory=set)
    unknown: dict[Key, str] = field(default_factory=dict)  # cases whose lines are not known, and why
    existing: set[str] | None = None  # the ids of all the cases of that day, if the run can tell

    @classmethod
    def load(cls, folder: Path, flows: Collection[str]) -> Self:
        run = load_run(folder, lean=True)
        self = cls(str(folder), [part for part in load_parts(folder) if part.header.flow in flows])
        traced = {(part.header.flow, case) for part in self.parts for case in part.cases}
        untraced = {(part.header.flow, case) for part in self.parts for case in part.untraced}
        for result in run.results:
            key = result.key if result.key in traced else key_of_test(result)
            self.seconds[key] = self.seconds.get(key, 0.0) + result.seconds
            self.about.setdefault(key, result.about)
            if result.verdict in FAILING:
                self.failing.add(key)
            if reason := _why_unknown(result, key in traced, key in untraced):
                self.unknown.setdefault(key, reason)
        if not run.info.narrowed_by:
            self.existing = {case for _, case in self.seconds} | set(run.info.deselected)
        return self

    def parts_of(self, flow: str) -> list[Part]:
        return [part for part in self.parts if part.header.flow == flow]

    def calls_for(self, key: Key) -> bool:
        """Whether a case is a candidate in any tier: the run held it, or it has been written since."""
        return key in self.seconds or (self.existing is not None and key[1] not in self.existing)


def _why_unknown(result: Result, has_entry: bool, is_untraced: bool) -> str:
    if result.verdict in ("crash", "timeout", "flaky"):
        return "crashed, timed out or flaked in that run, so the lines are not known"
    if not result.conclusive or result.stage == "test":
        return "not run to the end in that run"
    if not has_entry:
        return "run without --et-coverage"
    return "may have run the backend outside a worker, where nothing is traced" if is_untraced else ""


@dataclass
class Choice:
    cases: list[Key]  # in the order in which to run them
    lines: list[str]  # what was chosen, and why
    warnings: list[str]  # what is left out
    checks: Checks = field(default_factory=Checks)
    places: list[str] = field(default_factory=list)  # that were edited


def choose(
    recording: Recording,
    changes: Mapping[str, Changes],
    candidates: Mapping[Key, str],
    again: Collection[Key] = (),
    added: Collection[Key] = (),
) -> Choice:
    """`changes` are by flow. `candidates` has the digest of each case's file, the most telling case first.

    Those of `again` run first, whatever has changed. Those of `added` were added because the edits point to them.
    """
    choice, chosen = Choice([], [], []), set[Key]()
    for flow, found in changes.items():
        own = {case: digest for (name, case), digest in candidates.items() if name == flow}
        wanted = {case: "" for name, case in added if name == flow}
        wanted |= {case: "failed after the last save" for name, case in again if name == flow}
        chosen.update((flow, case) for case in _choose_for_flow(recording, flow, found, own, wanted, choice))
    choice.cases = sorted((key for key in candidates if key in chosen), key=lambda key: key not in again)

    places = dict.fromkeys(place for found in changes.values() for place in found.reaching)
    choice.places = list(places)
    unreached = [
        p for p in places if not any(c.reaching.get(p) or p in c.shared | c.at_import for c in changes.values())
    ]
    choice.warnings += _few([f"NO RECORDED CASE REACHES the edit at {place}" for place in unreached], "such edit")
    for flow, found in changes.items():
        choice.checks.add(flow, found, {case for name, case in chosen if name == flow})
        for name, copy in found.borrowed.items():
            choice.warnings.append(f"{name} is deleted, and Python would import {copy} in its place")
    return choice


def _choose_for_flow(
    recording: Recording,
    flow: str,
    found: Changes,
    candidates: Mapping[str, str],
    wanted: Mapping[str, str],
    choice: Choice,
) -> list[str]:
    """Return the chosen cases, and add the reasons to `choice`. `wanted` has those that are to run in any event."""
    concerned: set[str] = set()
    reached, for_all = [], []
    for place, cases in found.reaching.items():
        concerned |= cases
        if cases and place not in found.shared:
            reached.append(f"{place} is reached by {count(len(cases), 'case')}: {some(sorted(cases), 3)}")
    for reason, cases in found.for_all.items():
        concerned |= cases
        for_all.append(reason)
    lines = [*_few(reached, "reached edit"), *_few([f"every case: {reason}" for reason in for_all], "such change")]
    lines += _few(
        [f"{name} has changed only in comments or layout" for name in sorted(found.only_comments)], "such file"
    )

    digests = {case: file for part in recording.parts_of(flow) for case, file in part.files.items()}
    chosen, others = [], Counter[str]()
    for case, digest in candidates.items():
        if case in wanted:
            reason = wanted[case]
        elif (flow, case) not in recording.seconds:
            reason = "not in that run"
        elif case in digests and digests[case] != digest:
            reason = "in a test file that has changed"
        else:
            reason = recording.unknown.get((flow, case), "")
        if reason:
            others[reason] += 1
        if reason or case in concerned or case in wanted:
            chosen.append(case)
    # An import or a definition that no case reads can still raise.
    if found.at_import:
        working = [case for case in candidates if (flow, case) not in recording.failing]
        witnesses = [case for case in working[:_WITNESSES] if case not in chosen]
        if witnesses:
            others["to show that the backend still imports"] += len(witnesses)
            chosen += witnesses
    lines += [f"{count(number, 'case')}: {reason}" for reason, number in others.items()]

    choice.lines.append(
        f"{len(chosen):,} of {count(len(candidates), 'case')} on {flow}, by the changes since {recording.folder}"
    )
    if not (lines or found.reaching or found.borrowed):
        lines = ["nothing has changed"]
    choice.lines += [f"  {line}" for line in lines]
    if left_out := concerned - candidates.keys():
        choice.warnings.append(
            f"The changes concern {count(len(left_out), 'recorded case')} on {flow} that this command does not "
            f"collect: {some(sorted(left_out), 3)}"
        )
    return chosen


def _few(lines: Sequence[str], noun: str) -> list[str]:
    rest = len(lines) - _LINES_OF_A_KIND
    return [*lines[:_LINES_OF_A_KIND], f"... and {count(rest, f'more {noun}')}"] if rest > 1 else list(lines)
