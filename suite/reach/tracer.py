"""Traces the backend's lines in a zygote and its workers, with coverage.py."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from etsuite.reach import files
from etsuite.reach.edits import IMPORTED
from etsuite.reach.reads import take_reads, watch_reads
from etsuite.reach.state import BackendState


@dataclass
class Reach:
    """What ran during one job, or before any."""

    lines: dict[str, int] = field(default_factory=dict)  # by a file's name
    modules: dict[str, Path] = field(default_factory=dict)  # newly imported, and known by their contents
    installed: set[str] = field(default_factory=set)  # top-level packages that are known by their versions
    reads: set[Path] = field(default_factory=set)  # files that were newly read or run
    untraced: set[str] = field(default_factory=set)  # files of the backend that were imported before tracing began
    left_state: bool = False  # the backend kept something, so a later case might not run the lines that made it
    at_start: "Reach | None" = None  # the zygote's, which comes with a worker's first job


class Tracer:
    def __init__(self, traced: Mapping[Path, str]) -> None:
        """`traced` gives the name of each of the backend's Python files."""
        import coverage

        self._names = {str(path): name for path, name in traced.items()}
        folders = {re.sub(r"[*\[\]]", "?", os.path.dirname(path)) for path in self._names}
        # With no pattern at all, coverage.py would trace everything.
        patterns = [f"{folder}/*" for folder in sorted(folders)] or [os.devnull]
        self._coverage = coverage.Coverage(data_file=None, config_file=False, include=patterns)
        self._coverage.set_option("run:core", "ctrace")  # sys.monitoring reports a line only for the first case
        self._coverage.set_option("run:disable_warnings", ["no-data-collected"])
        self._imports = files.Imports()
        watch_reads()
        self._modules: list[str] = []  # of the backend
        self._state: BackendState | None = None
        self._at_start: Reach | None = None

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around the zygote's import and warm-up of the backend."""
        reach = Reach()
        self._add_imports(reach)
        reach.untraced = set(reach.lines)
        with self._tracing(reach):
            yield
        self._at_start = reach
        self._state = BackendState([sys.modules[name] for name in self._modules if name in sys.modules])

    @contextlib.contextmanager
    def job(self) -> Iterator[Reach]:
        """The `Reach` is filled in as the block ends."""
        reach, self._at_start = Reach(at_start=self._at_start), None
        imported = len(self._modules)
        with self._tracing(reach):
            yield reach
        reach.left_state = len(self._modules) > imported or self._state is None or self._state.has_changed()

    @contextlib.contextmanager
    def _tracing(self, reach: Reach) -> Iterator[None]:
        with self._coverage.collect():
            yield
        data = self._coverage.get_data()
        for path in data.measured_files() & self._names.keys():
            if lines := sum(1 << line for line in data.lines(path) or ()):
                reach.lines[self._names[path]] = reach.lines.get(self._names[path], 0) | lines
        data.erase()
        reach.reads = take_reads()
        self._add_imports(reach)

    def _add_imports(self, reach: Reach) -> None:
        for module, path in self._imports.take().items():
            if name := self._names.get(str(path)):
                reach.lines[name] = reach.lines.get(name, 0) | IMPORTED
                self._modules.append(module)
            if name or files.is_hashed(module, path):
                reach.modules[module] = path
            elif files.is_installed(path):
                reach.installed.add(module.partition(".")[0])
