"""Tells which changes a run of --et-changed has left unchecked.

A change is checked by a case that comes to it, and does not fail. The record says which cases come to an edit. Only a
trace of the run itself shows that they ran the statements that it adds.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from etsuite.reach.changes import Changes
from etsuite.reach.edits import Statement
from etsuite.reach.store import has_parts, load_parts
from etsuite.reports.results.record import FAILING, Key, Result
from etsuite.reports.store.folder import Run


@dataclass
class Checks:
    cases: dict[str, set[Key]] = field(default_factory=dict)  # by change: the chosen cases that are known to come to it
    edited: dict[str, tuple[str, int]] = field(default_factory=dict)  # by change: its file, and its lines now
    added: dict[str, set[Statement]] = field(default_factory=dict)  # by file

    def add(self, flow: str, found: Changes, chosen: set[str]) -> None:
        """Add the changes of one flow, and the cases that were chosen for it."""
        for place, cases in found.reaching.items():
            if place in found.at_import and not cases:
                self.cases.setdefault(_edit_at(place), set()).update((flow, case) for case in chosen)
            elif place not in found.shared:
                self.cases.setdefault(_edit_at(place), set()).update((flow, case) for case in cases & chosen)
                self.edited[_edit_at(place)] = found.edited[place]
        for reason in found.for_all:
            self.cases.setdefault(f"that {reason}", set()).update((flow, case) for case in chosen)
        for name in found.borrowed:
            self.cases[f"the deletion of {name}"] = set()
        for file, statements in found.added.items():
            self.added.setdefault(file, set()).update(statements)

    def lines_to_see(self) -> list[tuple[str, int]]:
        """Return the sets of lines, each with its file, of which a trace must show one to have run."""
        unreached = [self.edited[change] for change, cases in self.cases.items() if not cases and change in self.edited]
        return unreached + [(file, each.lines) for file, statements in self.added.items() for each in statements]

    def unchecked(self, run: Run | None) -> list[str]:
        """Return the changes that no case of the run has checked. There is no run if no case was chosen."""
        results = run.results if run else []
        useless = {result.key for result in results if result.verdict in FAILING or not result.conclusive}
        useful = {key_of_test(result) for result in results} - useless  # the time may have left out the others
        ran = _lines_run(run, useless)
        unchecked = []
        for change, cases in self.cases.items():
            file, lines = self.edited.get(change, ("", 0))
            if cases.isdisjoint(useful) and not ran[file] & lines:
                unchecked.append(change)
        for file, statements in sorted(self.added.items()):
            unchecked += [_edit_at(f"{file}:{line}") for line in _starts_of_gaps(statements, ran[file])]
        return list(dict.fromkeys(unchecked))


def key_of_test(result: Result) -> Key:
    """Return the key of the test that a result belongs to. The ids of its later calls end in #2, #3 and so on."""
    return result.flow, re.sub(r"#\d+$", "", result.case)


def _edit_at(place: str) -> str:
    return f"the edit at {place}"


def _lines_run(run: Run | None, useless: set[Key]) -> dict[str, int]:
    """Return, by file, the lines that the run's other cases have run. There are none if it was not traced."""
    ran: dict[str, int] = defaultdict(int)
    if not run or not has_parts(run.folder):
        return ran
    for part in load_parts(run.folder):
        positions = set(part.shared)
        for case, sets in part.cases.items():
            if (part.header.flow, case) not in useless:
                positions.update(sets)
        for position in positions:
            file, lines = part.sets[position]
            ran[file] |= lines
    return ran


def _starts_of_gaps(statements: set[Statement], ran: int) -> list[int]:
    """Return the first line of each stretch of statements that did not run."""
    starts, is_in_gap = [], False
    for statement in sorted(statements):
        has_run = bool(statement.lines & ran)
        if not has_run and not is_in_gap:
            starts.append(statement.line)
        is_in_gap = not has_run
    return starts
