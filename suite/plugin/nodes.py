"""The pytest nodes of cases."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from etsuite.cases.case import Case, Cases
from etsuite.flow.definition import TestFlow
from etsuite.graphs.ids import GraphId


def item_name(case: Case, flow: TestFlow) -> str:
    """As pytest names a parametrized test: `softmax[dim=0-FLOW]`."""
    return f"{case.id[:-1]}-{flow.name}]" if case.id.endswith("]") else f"{case.id}[{flow.name}]"


class CaseItem(pytest.Item):
    def __init__(self, *, source: object, run: Callable[[pytest.Item], object], **options: Any) -> None:
        super().__init__(**options)
        self.source = source  # the Case or Cases that it came from
        self._run = run

    def runtest(self) -> None:
        self._run(self)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class BuiltInModule(pytest.Module):
    """Imported by its real name, so that a worker can import the same module."""

    def __init__(self, *, module: str, **options: Any) -> None:
        super().__init__(**options)
        self._module = module

    def _getobj(self) -> ModuleType:
        return importlib.import_module(self._module)


class GeneratedGraphs(BuiltInModule):
    """Holds the graphs that --et-case names. There is no list of them, so they have no file of their own."""

    def __init__(self, *, graphs: Sequence[GraphId], **options: Any) -> None:
        super().__init__(module="etsuite.graphs.generator", **options)
        self._graphs = graphs

    def collect(self) -> list[pytest.Item]:
        cases = Cases(lambda: map(self.obj.graph_case, self._graphs))
        return self.ihook.pytest_pycollect_makeitem(collector=self, name="graphs", obj=cases)
