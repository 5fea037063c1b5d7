"""What differs between a recorded part and the files and packages as they are now."""

import functools
import importlib.metadata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from etsuite.reach import files
from etsuite.reach.edits import EVERY_LINE, Edit, compiles, find_edits
from etsuite.reach.snapshot import Snapshot
from etsuite.reach.store import UNSTEADY, Part

_find_edits = functools.cache(find_edits)  # the shards of a run hold the same text


@dataclass
class Changes:
    """Of one flow. A place is "FILE:LINE", in the file as it is now."""

    reaching: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by place: the cases that ran it
    for_all: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by reason: the cases concerned
    shared: set[str] = field(default_factory=set)  # places that ran before any case
    only_comments: set[str] = field(default_factory=set)  # files
    paths: set[Path] = field(default_factory=set)  # all that were looked at


def find_changes(parts: Collection[Part], now: Snapshot, names: files.Names, setup: Mapping[Path, str]) -> Changes:
    """`setup` holds the conftest.py and flow files in use now, with their modules' names."""
    changes = Changes(paths=set(now.paths.values()))
    locate, digest, version = functools.cache(names.locate), functools.cache(files.digest), functools.cache(_version)
    for part in parts:
        reasons = [*_other_settings(part, now, version), *_other_files(part, now)]
        for name, then in part.modules.items():
            if path := locate(name):
                changes.paths.add(path)
            if then == UNSTEADY:
                reasons.append(f"{name} was edited while that run was going")
            elif digest(path) != then:
                reasons.append(f"{name} has changed, and its lines are not traced" if path else f"{name} is gone")
        known = set(map(locate, part.modules))
        reasons += [f"{names.of_module(module, path)} is new" for path, module in setup.items() if path not in known]

        for place, file, edit in _edits(part, now, changes):
            touched = {i for i, (name, lines) in enumerate(part.sets) if name == file and lines & edit.old_lines}
            changes.reaching[place].update(case for case, sets in part.cases.items() if not touched.isdisjoint(sets))
            if touched & part.shared:
                changes.shared.add(place)
                reasons.append(f"{place} runs at import or in the warm-up, so any case may use its result")
        for reason in reasons:
            changes.for_all[reason].update(part.cases)
    return changes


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


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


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
