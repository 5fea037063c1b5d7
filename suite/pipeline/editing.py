"""A flow's stages for one module, which a test can add to, replace and drop."""

from collections.abc import Callable
from typing import Self

from etsuite.flow.definition import Stage, Trial
from etsuite.flow.registry import suggest
from etsuite.pipeline.job import DEFAULT_STAGES, StageList
from etsuite.reports.results.record import Result


class Pipeline:
    """A stage is a function of the `Trial`. It runs in the worker, and fails the case by raising."""

    def __init__(self, run: Callable[[StageList], Result]) -> None:
        self._run = run
        self._stages = list(DEFAULT_STAGES)

    @property
    def stages(self) -> list[str]:
        return [name for name, _ in self._stages]

    def add(self, name: str, stage: Stage, *, after: str | None = None, before: str | None = None) -> Self:
        if (after is None) == (before is None):
            raise ValueError("give one of after= and before=")
        if name in self.stages:
            raise ValueError(f"there is already a stage {name!r}: use replace(), or another name")
        self._stages.insert(self._index(after) + 1 if after is not None else self._index(before), (name, stage))
        return self

    def replace(self, name: str, stage: Stage) -> Self:
        self._stages[self._index(name)] = (name, stage)
        return self

    def drop(self, name: str) -> Self:
        del self._stages[self._index(name)]
        return self

    def check(self, after: str, *checks: Stage) -> Self:
        """Add the checks as a stage of their own, named `check_<after>`."""
        name = f"check_{after}"
        earlier = [stage for known, stage in self._stages if known == name and stage]

        def run_checks(trial: Trial) -> None:
            for check in (*earlier, *checks):
                check(trial)

        return self.replace(name, run_checks) if earlier else self.add(name, run_checks, after=after)

    def run(self) -> Result:
        return self._run(tuple(self._stages))

    def _index(self, name: str | None) -> int:
        if name not in self.stages:
            hint = suggest(str(name), self.stages)
            raise ValueError(f"there is no stage {name!r}.{hint} The stages are {', '.join(self.stages)}.")
        return self.stages.index(name)
