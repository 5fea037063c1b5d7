"""--et-coverage and --et-changed, in a process that collects and runs cases. Without them it is not imported."""

import functools
import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import pytest

from etsuite.flow.definition import TestFlow
from etsuite.pipeline.job import Listener
from etsuite.plugin.options import DATA_VARIABLES
from etsuite.reach import REACH, files
from etsuite.reach.aim import Aim, take_aim
from etsuite.reach.changes import Changes, find_changes, needs_trace
from etsuite.reach.selection import Choice, Recording, choose
from etsuite.reach.snapshot import take_snapshot
from etsuite.reach.tracer import Reach
from etsuite.reach.tracker import Tracker
from etsuite.reports.results.record import FAILING, Key, Result
from etsuite.workers.old_text import OldText

_OPTIONS = ("--et-seed", "--et-stock", *DATA_VARIABLES)  # these can change a verdict
_MOST_EDITS = 5  # that a result lists


def _data_listings() -> dict[str, str]:
    """Return a digest of the names in each folder of data. The files that were read do not show a new one."""
    listings = {}
    for variable in DATA_VARIABLES.values():
        if folder := os.environ.get(variable):
            names = sorted(os.fsencode(path.relative_to(folder)) for path in Path(folder).rglob("*"))
            listings[f"the list of files in {variable}"] = hashlib.sha256(b"\0".join(names)).hexdigest()[:8]
    return listings


class ReachListener(Listener):
    def __init__(self) -> None:
        super().__init__()
        self.reaches: list[Reach] = []

    def attached(self, name: str, value: Reach) -> None:
        if name == REACH:
            self.reaches.append(value)


class EditLoop:
    def __init__(self, config: pytest.Config, flows: Sequence[TestFlow], recording: Recording | None) -> None:
        """Make it before any zygote starts, so that what is compared or recorded is what then runs."""
        self._config, self.recording = config, recording
        options = {flag: str(config.getoption(flag)) for flag in _OPTIONS if config.getoption(flag) is not None}
        options |= _data_listings()
        self._snapshots = {flow.name: take_snapshot(flow, options) for flow in flows}
        self._names = files.Names(config.invocation_params.dir)
        # The conftest.py of etsuite's own checkout only finds the built-in cases, as `etsuite run` does anywhere.
        checkout = getattr(config.option, "et_checkout", None)
        self._ignored = [Path(checkout, "conftest.py").resolve()] if checkout else []
        self.tracker: Tracker | None = None
        if config.option.et_coverage or any(map(self._needs_trace, self._snapshots)):
            self.tracker = Tracker(self._snapshots, self._names, self._ignored)
        self._paths = {path for snapshot in self._snapshots.values() for path in snapshot.paths.values()}
        self._to_see: list[tuple[str, int]] = []
        if recording:
            modules = {name for part in recording.parts for name in part.modules}
            files.drop_doubtful_bytecode(filter(None, map(self._names.locate, modules)))

    def _needs_trace(self, flow: str) -> bool:
        assert self.recording
        failing = {case for name, case in self.recording.failing if name == flow}
        return needs_trace(self.recording.parts_of(flow), self._snapshots[flow], failing)

    def paths(self) -> set[Path]:
        """The files that this run is known to depend on."""
        return self._paths | (self.tracker.paths() if self.tracker else set())

    def traced(self) -> dict[str, dict[Path, str]] | None:
        """Return for each flow the files that its workers are to trace, or None if nothing is traced."""
        if not self.tracker:
            return None
        return {flow: snapshot.traced for flow, snapshot in self._snapshots.items()}

    @functools.cached_property
    def changes(self) -> dict[str, Changes]:
        """What has changed on each flow. Ask once the tests are collected, so that every conftest.py is known."""
        assert self.recording
        found = files.Imports().take(lambda module: module.endswith("conftest") or module.startswith("_etsuite_file_"))
        setup = {
            path: name for name, path in found.items() if path not in self._ignored and files.is_hashed(name, path)
        }
        changes = {
            flow: find_changes(self.recording.parts_of(flow), now, self._names, setup)
            for flow, now in self._snapshots.items()
        }
        self._paths.update(*(found.paths for found in changes.values()))
        return changes

    def aim(self, flow: str) -> Aim:
        assert self.recording
        about = {case: ops for (name, case), ops in self.recording.about.items() if name == flow}
        parts = self.recording.parts_of(flow)
        return take_aim(self.changes[flow].edits, parts, self._snapshots[flow].sources, about)

    def old_texts(self) -> dict[str, OldText]:
        """Return the recorded text of the files that differ, for each flow on which nothing else has changed."""
        assert self.recording
        texts: dict[str, OldText] = {}
        for flow, now in self._snapshots.items():
            parts = self.recording.parts_of(flow)
            if self.changes[flow].edits and not self.changes[flow].beyond_text:
                old = dict.fromkeys(now.sources, "") | parts[0].sources  # a new file was as good as empty
                differing = [name for name, text in old.items() if now.sources.get(name) != text]
                texts[flow] = {
                    name: (now.paths.get(name) or self._names.place_for(name), old[name]) for name in differing
                }
        return texts

    def choose(self, candidates: dict[Key, Path], added: Collection[Key]) -> Choice:
        """Choose the cases that the edits can break. `candidates` has each case's file, the most telling case first."""
        assert self.recording
        digest = functools.cache(files.digest)
        digests = {key: digest(path) or "" for key, path in candidates.items()}
        choice = choose(self.recording, self.changes, digests, getattr(self._config.option, "et_again", ()), added)
        self._to_see = choice.checks.lines_to_see()
        return choice

    @property
    def wants_trace(self) -> bool:
        """Whether the next case is to be traced. To check an edit, that is so only until all its lines have run."""
        return self._config.option.et_coverage or bool(self._to_see)

    def note_trace(self, result: Result, reaches: Sequence[Reach]) -> None:
        """Strike off the lines that a case has run, unless it failed."""
        traces = [reach.at_start for reach in reaches if reach.at_start]
        if result.verdict not in FAILING:
            traces += reaches
        for trace in traces:
            self._to_see = [(file, lines) for file, lines in self._to_see if not trace.lines.get(file, 0) & lines]

    def edits_reached(self, key: Key, reaches: Sequence[Reach]) -> list[str]:
        """Return the edited places that a case comes to, by its trace or by the record. The rarest is first."""
        found = self.changes[key[0]]
        places = []
        for place, cases in found.reaching.items():
            file, lines = found.edited[place]
            if key[1] in cases or any(reach.lines.get(file, 0) & lines for reach in reaches):
                places.append(place)
        return sorted(places, key=lambda place: (place in found.shared, len(found.reaching[place])))[:_MOST_EDITS]
