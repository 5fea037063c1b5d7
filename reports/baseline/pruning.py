"""Which cases `expect --prune` may drop: only those that the runs show to exist no longer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from etsuite.reports.results.text import some
from etsuite.reports.store.folder import Run
from etsuite.reports.store.merge import missing_shards


@dataclass
class Pruning:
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
        deselected = {case for run in self._own for case in run.info.deselected}
        families = tuple(case.removesuffix("*") for case in deselected if case.endswith("*"))
        # A run can collect a user's tests ("file.py::test") and no declared case, or the reverse, unasked.
        collected = {"::" in case for case in held | deselected if not case.endswith("*")}

        def may_exist(case: str) -> bool:
            if case in held or case in deselected or case.startswith(families) or ("::" in case) not in collected:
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
