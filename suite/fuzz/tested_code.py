"""Records the code that a fuzzing run tests, as --et-coverage does, so that it goes on only with the same code."""

from pathlib import Path

from etsuite import graphs
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError
from etsuite.reach import files
from etsuite.reach.changes import find_changes
from etsuite.reach.snapshot import take_snapshot
from etsuite.reach.store import PartWriter, has_parts, load_parts
from etsuite.reach.tracer import Reach
from etsuite.reach.tracker import Tracker
from etsuite.reports.results.text import some


class TestedCode:
    __test__ = False

    def __init__(self, flow: TestFlow, folder: Path) -> None:
        """Make it before a worker imports the backend."""
        self._flow, self._folder = flow, folder
        self._snapshot, self._names = take_snapshot(flow, {}), files.Names(Path.cwd())
        self._tracker = Tracker({flow.name: self._snapshot}, self._names, ())
        self._writer: PartWriter | None = None
        self.traced = {flow.name: {self._snapshot.paths[name]: name for name in self._snapshot.sources}}

    def record(self, case: str, reach: Reach | None) -> None:
        """Store what a graph has run and read. `reach` is None if it was not traced."""
        entry = self._tracker.entry(self._flow, case, Path(graphs.__file__), True, [reach] if reach else [])
        self._writer = self._writer or PartWriter(self._folder, entry)
        self._writer.add(entry)

    def require_unchanged(self) -> None:
        """Raise a UsageError if the verdicts in the folder are about other code."""
        differences = ["it has no record of the code that it tested"]
        if has_parts(self._folder):
            changes = find_changes(load_parts(self._folder), self._snapshot, self._names, {})
            differences = [
                *(f"{place} was edited" for place in changes.reaching),
                *(f"{name} is deleted" for name in changes.borrowed),
                *changes.for_all,
            ]
        if differences:
            raise UsageError(f"cannot resume {self._folder}: {some(differences, 1)}. Choose another folder.")
