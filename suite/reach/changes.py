"""What differs between a recorded part and the files and packages as they are now."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from etsuite.reach import files
from etsuite.reach.edits import EVERY_LINE, Edit, Statement, compiles, find_edits
from etsuite.reach.readers import ConcernsAll, Lines, Readers
from etsuite.reach.snapshot import Snapshot, version_of
from etsuite.reach.store import UNSTEADY, Part

_find_edits = functools.cache(find_edits)  # the shards of a run hold the same text


class Found(NamedTuple):
    """An edit, with the recorded lines by which a case depends on it."""

    place: str
    file: str
    edit: Edit
    lines: Lines


@dataclass
class Changes:
    """Of one flow. A place is "FILE:LINE", in the file as it is now."""

    reaching: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by place: the cases that ran it
    for_all: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by reason: the cases concerned
    shared: set[str] = field(default_factory=set)  # places whose result any case may use
    at_import: set[str] = field(default_factory=set)  # other places that run at import, and so in any case
    edits: list[Found] = field(default_factory=list)
    beyond_text: list[str] = field(default_factory=list)  # the changes that the recorded text cannot undo
    edited: dict[str, tuple[str, int]] = field(default_factory=dict)  # by place: its file, and its lines now
    added: dict[str, set[Statement]] = field(default_factory=lambda: defaultdict(set))  # by file
    borrowed: dict[str, Path] = field(default_factory=dict)  # deleted files, and the copy that takes their place
    only_comments: set[str] = field(default_factory=set)  # files
    paths: set[Path] = field(default_factory=set)  # all that were looked at


def find_changes(parts: Collection[Part], now: Snapshot, names: files.Names, setup: Mapping[Path, str]) -> Changes:
    """`setup` holds the conftest.py and flow files in use now, with their modules' names."""
    changes = Changes(paths=set(now.paths.values()))
    locate, digest, version = functools.cache(names.locate), functools.cache(files.digest), functools.cache(version_of)
    for part in parts:
        reasons = [*_other_settings(part, now, version), *_other_data(part, now)]
        for name, then in part.modules.items():
            if path := locate(name):
                changes.paths.add(path)
            if then == UNSTEADY:
                reasons.append(f"{name} was edited while that run was going")
            elif digest(path) != then:
                reasons.append(f"{name} has changed, and any case may use it" if path else f"{name} is gone")
        known = set(map(locate, part.modules))
        reasons += [f"{names.of_module(module, path)} is new" for path, module in setup.items() if path not in known]

        for name in (now.borrowed.keys() & part.sources.keys()).difference(part.header.borrowed):
            changes.borrowed[name] = now.borrowed[name]

        # Both texts run with the seed and the options of now.
        changes.beyond_text += [reason for reason in reasons if not reason.startswith("--")]
        readers = Readers(part.sources, now.sources)
        reasons += _other_sources(part, now, readers)
        for place in _add_edits(part, now, readers, changes):
            reasons.append(f"{place} runs at import or in the warm-up, so any case may use its result")
        for reason in reasons:
            changes.for_all[reason].update(part.cases)
    return changes


def needs_trace(parts: Collection[Part], now: Snapshot, failing: set[str]) -> bool:
    """Return whether only a trace of the cases can show that they check the edits. Those of `failing` do not count."""
    changes = Changes()
    for part in parts:
        _add_edits(part, now, Readers(part.sources, now.sources), changes)
    in_any_case = changes.shared | changes.at_import
    is_unreached = any(cases <= failing for place, cases in changes.reaching.items() if place not in in_any_case)
    return is_unreached or any(changes.added.values())


def _add_edits(part: Part, now: Snapshot, readers: Readers, changes: Changes) -> list[str]:
    """Add the edits of the backend's Python files, and return the places whose result any case may use."""
    shared = []
    for place, file, edit in _edits(part, now, changes):
        lines = {file: edit.old_lines}
        touched = _sets_with(part, lines)
        is_shared = bool(touched & part.shared)
        if edit.runs_at_import and touched:
            with contextlib.suppress(ConcernsAll):
                lines = readers.of_edit(file, edit)
                by_readers = _sets_with(part, lines)
                is_shared = bool(by_readers & part.shared)
                if touched & part.shared and not is_shared:
                    changes.at_import.add(place)
                touched = touched - part.shared | by_readers
        changes.reaching[place].update(case for case, sets in part.cases.items() if not touched.isdisjoint(sets))
        changes.edited[place] = file, edit.new_lines
        changes.added[file].update(edit.added)
        changes.edits.append(Found(place, file, edit, lines))
        if is_shared:
            shared.append(place)
    changes.shared.update(shared)
    for file in sorted(now.sources.keys() - part.sources.keys()):
        for edit in _find_edits("", now.sources[file]):
            changes.added[file].update(edit.added)
            changes.edits.append(Found(f"{file}:{edit.line}", file, edit, {}))
    return shared


def _sets_with(part: Part, lines: Lines) -> set[int]:
    """Return the positions of the part's sets that have any of these lines."""
    return {at for at, (file, ran) in enumerate(part.sets) if ran & lines.get(file, 0)}


def _edits(part: Part, now: Snapshot, changes: Changes) -> Iterator[tuple[str, str, Edit]]:
    for name, old in part.sources.items():
        if name not in now.sources:
            removed = tuple(statement for edit in _find_edits(old, "") for statement in edit.old)
            yield f"{name} (deleted)", name, Edit(0, EVERY_LINE, old=removed, runs_at_import=compiles(old))
        elif now.sources[name] != old:
            edits = _find_edits(old, now.sources[name])
            yield from ((f"{name}:{edit.line}", name, edit) for edit in edits)
            if not edits:
                changes.only_comments.add(name)


def _other_settings(part: Part, now: Snapshot, version: Callable[[str], str]) -> Iterator[str]:
    then = part.versions | part.header.settings
    current = {name: version(name) for name in part.versions} | now.settings
    for name in sorted(then.keys() | current.keys()):
        if then.get(name, "") != current.get(name, ""):
            yield f"{name} was {then.get(name) or 'none'} and is {current.get(name) or 'none'}"


def _other_sources(part: Part, now: Snapshot, readers: Readers) -> Iterator[str]:
    for name in sorted(now.sources.keys() - part.sources.keys()):
        if not readers.is_inert(name):
            yield f"{name} is new, and importing it may do more than define names"
    for name, text in part.sources.items():
        if now.sources.get(name) != text and not compiles(text):  # no trace shows who tried to import it
            yield f"{name} had a syntax error in that run"


def _other_data(part: Part, now: Snapshot) -> Iterator[str]:
    for name in sorted(now.data.keys() - part.sources.keys() - part.header.data.keys()):
        yield f"{name} is new"
    for name, then in part.header.data.items():
        if now.data.get(name) != then:
            yield f"{name} has changed, and is no Python source" if name in now.paths else f"{name} is gone"
