"""In a process that runs cases: joins what workers trace to what this process knows, into entries for the store."""

import ast
import functools
import importlib.metadata
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from etsuite.flow.definition import TestFlow
from etsuite.reach import files
from etsuite.reach.reads import take_reads
from etsuite.reach.snapshot import Snapshot, version_of
from etsuite.reach.store import UNSTEADY, Header, Reached
from etsuite.reach.tracer import Reach


@dataclass
class _Sent:
    """What a part holds so far."""

    stamps: dict[str, tuple[Path, files.Stamp]]  # of the files that have not been edited since
    part: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    modules: set[Path] = field(default_factory=set)
    reads: set[Path] = field(default_factory=set)
    installed: set[str] = field(default_factory=set)
    shared: dict[str, int] = field(default_factory=dict)


class Tracker:
    def __init__(self, snapshots: Mapping[str, Snapshot], names: files.Names, ignored: Collection[Path]) -> None:
        """`snapshots` are by flow. Make it once the flows are loaded, and before tests are collected."""
        self._snapshots, self._names, self._ignored = snapshots, names, ignored
        self._started = time.time_ns()
        self._paths = {path for snapshot in snapshots.values() for path in snapshot.paths.values()}
        self._imports = files.Imports()
        self._before_tests = self._imported()
        self._by_tests: dict[Path, str] = {}
        self._reads: set[Path] = set()  # of this process
        self._workers: dict[str, Reach] = defaultdict(Reach)  # what counts for all the cases of a backend
        self._sent: dict[str, _Sent] = {}
        self._version_of = functools.cache(version_of)
        self.case_files: set[Path] = set()  # the collector adds them

    def entry(self, flow: TestFlow, case: str, file: Path, built_in: bool, reaches: Sequence[Reach]) -> Reached:
        """`reaches` come from the runs of one job. There is none if its worker died."""
        snapshot, workers, start = self._snapshots[flow.name], self._workers[flow.backend], None
        if flow.name not in self._sent:
            start = Header(flow.name, snapshot.settings, snapshot.data, borrowed=[*snapshot.borrowed]), snapshot.sources
            self._sent[flow.name] = _Sent({name: (p, snapshot.stamps[name]) for name, p in snapshot.paths.items()})
        sent = self._sent[flow.name]
        entry = Reached(sent.part, start, case, self._steady_digest(file))

        self._by_tests |= self._imported()
        self._reads |= take_reads()
        starts = [reach.at_start for reach in reaches if reach.at_start]
        for reach in (*starts, *reaches):
            workers.modules |= reach.modules
            workers.reads |= reach.reads
            workers.installed |= reach.installed
            workers.untraced |= reach.untraced
        workers.lines = _union([workers.lines, *(reach.lines for reach in starts)])
        shared = {name: lines for name, lines in workers.lines.items() if name in snapshot.sources}
        entry.shared, sent.shared = dict(shared.items() - sent.shared.items()), shared

        # A test that has imported the backend here, outside any worker, may have called any line of it.
        if reaches and (built_in or not any(snapshot.paths[name] in self._by_tests for name in snapshot.sources)):
            lines = _union([reach.lines for reach in reaches])
            entry.lines = {name: lines[name] for name in lines.keys() & snapshot.sources.keys()}

        whole = self._counting_whole(snapshot, workers)
        new = {path: self._names.of_module(whole[path], path) for path in whole.keys() - sent.modules}
        reads = (self._reads | workers.reads) - sent.reads
        sent.reads |= reads
        for path, name in (self._data_among(reads, flow) | new).items():
            sent.modules.add(path)
            sent.stamps.setdefault(name, (path, files.stamp(path)))
            entry.modules[name] = self._steady_digest(path)
        for name, (path, stamp) in list(sent.stamps.items()):
            if files.stamp(path) != stamp:
                entry.modules[name] = UNSTEADY
                del sent.stamps[name]
        for package in workers.installed - sent.installed:
            sent.installed.add(package)
            entry.versions |= {name: self._version_of(name) for name in self._providers.get(package, ())}
        return entry

    def paths(self) -> set[Path]:
        return {path for sent in self._sent.values() for path in sent.modules}

    def _imported(self) -> dict[Path, str]:
        found = self._imports.take().items()
        return {
            p: name for name, p in found if p not in self._ignored and (p in self._paths or files.is_hashed(name, p))
        }

    def _data_among(self, reads: set[Path], flow: TestFlow) -> dict[Path, str]:
        """Name the files that were read, but for those of a snapshot and the temporary files of this run."""
        temporary, named = Path(tempfile.gettempdir()).resolve(), {}
        for path in reads - self._paths:
            stamp = files.stamp(path)
            if not stamp or (path.is_relative_to(temporary) and stamp[0] >= self._started):
                continue
            if name := self._names.of_data(path, files.backend_packages(flow)):
                named[path] = name
        return named

    def _counting_whole(self, snapshot: Snapshot, workers: Reach) -> dict[Path, str]:
        """The imported files whose lines are not traced, with their modules' names."""
        traced = {snapshot.paths[name] for name in snapshot.sources.keys() - workers.untraced}
        later = self._by_tests | {path: module for module, path in workers.modules.items()}
        apart = traced | self._lone_case_files
        return {path: module for path, module in later.items() if path not in apart} | self._before_tests

    @functools.cached_property
    def _lone_case_files(self) -> set[Path]:
        """Those that no other file imports, so that an edit of one concerns only its own cases."""
        folders = {path.parent for path in self.case_files}
        importers = [
            path
            for path, module in (self._before_tests | self._by_tests).items()
            if path.suffix == ".py" and (path.parent in folders or not module.startswith(("executorch.", "etsuite.")))
        ]
        imported = {pair for path in importers for pair in _imports_of(path)}
        return {
            path for path in self.case_files if imported.isdisjoint([("", path.stem), (path.parent.name, path.stem)])
        }

    @functools.cached_property
    def _providers(self) -> Mapping[str, list[str]]:
        return importlib.metadata.packages_distributions()

    def _steady_digest(self, path: Path) -> str:
        digest, stamp = files.digest(path), files.stamp(path)
        return digest if digest and stamp and not self._started <= stamp[0] <= time.time_ns() else UNSTEADY


def _imports_of(path: Path) -> Iterator[tuple[str, str]]:
    """For each name that may be a module: its package, or "" if that can be any, and the name."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (("", alias.name.rpartition(".")[2]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            *parents, last = (node.module or "").split(".")
            yield (parents[-1] if parents else ""), last
            yield from ((last, alias.name) for alias in node.names)


def _union(maps: Sequence[Mapping[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for lines in maps:
        for name, mask in lines.items():
            total[name] = total.get(name, 0) | mask
    return total
