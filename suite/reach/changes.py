"""What differs between a recorded part and the files and packages as they are now."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from etsuite.reach import files
from etsuite.reach.edits import EVERY_LINE, Edit, Statement, compiles, find_edits
from etsuite.reach.snapshot import Snapshot, version_of
from etsuite.reach.store import UNSTEADY, Part

_find_edits = functools.cache(find_edits)  # the shards of a run hold the same text


@dataclass
class Changes:
    """Of one flow. A place is "FILE:LINE", in the file as it is now."""

    reaching: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by place: the cases that ran it
    for_all: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by reason: the cases concerned
    shared: set[str] = field(default_factory=set)  # places that ran before any case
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
        reasons = [*_other_settings(part, now, version), *_other_files(part, now)]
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

        for place in _add_edits(part, now, changes):
            reasons.append(f"{place} runs at import or in the warm-up, so any case may use its result")
        for reason in reasons:
            changes.for_all[reason].update(part.cases)
    return changes


def needs_trace(parts: Collection[Part], now: Snapshot, failing: set[str]) -> bool:
    """Return whether only a trace of the cases can show that they check the edits. Those of `failing` do not count."""
    changes = Changes()
    for part in parts:
        _add_edits(part, now, changes)
    is_unreached = any(cases <= failing for place, cases in changes.reaching.items() if place not in changes.shared)
    return is_unreached or any(changes.added.values())


def _add_edits(part: Part, now: Snapshot, changes: Changes) -> list[str]:
    """Add the edits of the backend's Python files, and return the places that ran before any case."""
    shared = []
    for place, file, edit in _edits(part, now, changes):
        touched = {i for i, (name, lines) in enumerate(part.sets) if name == file and lines & edit.old_lines}
        changes.reaching[place].update(case for case, sets in part.cases.items() if not touched.isdisjoint(sets))
        changes.edited[place] = file, edit.new_lines
        changes.added[file].update(edit.added)
        if touched & part.shared:
            shared.append(place)
    changes.shared.update(shared)
    for file in now.sources.keys() - part.sources.keys():
        for edit in _find_edits("", now.sources[file]):
            changes.added[file].update(edit.added)
    return shared


def _edits(part: Part, now: Snapshot, changes: Changes) -> Iterator[tuple[str, str, Edit]]:
    for name, old in part.sources.items():
        if name not in now.sources:
            yield f"{name} (deleted)", name, Edit(0, EVERY_LINE)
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


def _other_files(part: Part, now: Snapshot) -> Iterator[str]:
    # A package may find its modules by listing a folder, so a new one needs no edited import to take effect.
    for name in sorted(now.paths.keys() - part.sources.keys() - part.header.data.keys()):
        yield f"{name} is new"
    for name, text in part.sources.items():
        if now.sources.get(name) != text and not compiles(text):  # no trace shows who tried to import it
            yield f"{name} had a syntax error in that run"
    for name, then in part.header.data.items():
        if now.data.get(name) != then:
            yield f"{name} has changed, and is no Python source" if name in now.paths else f"{name} is gone"
