"""The `test_runner` fixture: any test that takes it is crossed with the chosen flows."""

import dataclasses
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from etsuite.cases.case import Case, Subject, case_seed
from etsuite.cases.given import given_subject
from etsuite.flow.definition import TestFlow
from etsuite.pipeline.editing import Pipeline
from etsuite.plugin.execution import SLOT, Executor, Slot
from etsuite.reports.results.record import Result

_NAME = "test_runner"
_EXTRA_DRAWS = 2


class TestRunner:
    """Each call gives one result. A failing verdict fails the test when the test ends."""

    __test__ = False

    def __init__(self, item: pytest.Item, executor: Executor) -> None:
        self._item, self._executor = item, executor
        self.flow = self._flow = item.stash[SLOT].flow

    def lower_and_run_model(
        self,
        model: Any,
        inputs: Any = (),
        generate_random_test_inputs: bool = False,
        dynamic_shapes: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> Result:
        return self.pipeline(model, inputs, generate_random_test_inputs, dynamic_shapes, kwargs=kwargs).run()

    def pipeline(
        self,
        model: Any,
        inputs: Any = (),
        generate_random_test_inputs: bool = False,
        dynamic_shapes: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> Pipeline:
        """The flow's stages for this module or `Subject`, to edit and then `run()`."""
        draws = _EXTRA_DRAWS if generate_random_test_inputs else 0
        build: Callable[[], Subject] = partial(given_subject, model, inputs, dynamic_shapes, draws, kwargs)
        if isinstance(model, Subject):
            build = partial(dataclasses.replace, model)
        slot = self._item.stash[SLOT]
        return Pipeline(lambda stages: self._executor.run(self._item, Case(slot.next_id, build), stages))


class Fixture:
    def __init__(self, flows: Sequence[TestFlow], executor: Executor) -> None:
        self._flows, self._executor = flows, executor

    @pytest.fixture
    def test_runner(self, request: pytest.FixtureRequest) -> TestRunner:
        """Lowers and runs modules on the flow under test."""
        if SLOT not in request.node.stash:
            pytest.fail("take test_runner as an argument of a test function, so that it is crossed with the flows")
        return TestRunner(request.node, self._executor)

    @pytest.hookimpl(trylast=True)  # so that the flow is the last part of the test's id
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        definitions = metafunc._arg2fixturedefs.get(_NAME, ())
        if definitions and getattr(definitions[-1].func, "__self__", None) is self:
            metafunc.parametrize(_NAME, self._flows, indirect=True, ids=str)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        flow = item.callspec.params.get(_NAME) if hasattr(item, "callspec") else None
        if isinstance(flow, TestFlow) and isinstance(item, pytest.Function):
            item.stash[SLOT] = Slot(flow, case_id(item, flow))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        _seed(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        _seed(item, "call")  # again: a fixture of wider scope draws only for the first test that uses it


def _seed(item: pytest.Item, phase: str = "setup") -> None:
    if (slot := item.stash.get(SLOT, None)) and not slot.case:
        from etsuite.cases.given import seed_everything

        seed_everything(case_seed(item.config.option.et_seed, f"{slot.case_id}:{phase}"))


_PROJECT_FILES = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
_NOT_SOURCES = ("build", "dist", "node_modules", "site-packages", "__pycache__", "etsuite-runs")


def case_id(item: pytest.Function, flow: TestFlow) -> str:
    """Return the id of a `test_runner` test, such as `test_add.py::test_add[2]`.

    The file has its folders too if another of that name has such a test. So the id follows from the files on disk,
    and never from what else is collected.
    """
    name = item.nodeid.partition("::")[2].removesuffix(f"{flow.name}]")
    name = f"{name[:-1]}]" if name.endswith("-") else name[:-1]
    return f"{_file_label(item.path, item.originalname, item.config.invocation_params.dir)}::{name}"


@functools.cache
def _file_label(file: Path, function: str, working_folder: Path) -> str:
    root = _project_folder(file, working_folder)
    relative = file.relative_to(root)
    # Of two files at different depths, it is enough that the deeper one has its folders. That keeps the search small.
    for other in _files_by_name(root, len(relative.parts))[file.name]:
        if other != file and _mentions(other, function):
            return relative.as_posix()
    return file.name


def _mentions(file: Path, word: str) -> bool:
    return os.access(file, os.R_OK) and word in re.findall(r"\w+", file.read_text(errors="replace"))


def _project_folder(file: Path, working_folder: Path) -> Path:
    """Not pytest's rootdir, which moves with the arguments."""
    for folder in file.parents:
        if any(os.path.exists(folder / name) for name in _PROJECT_FILES):
            return folder
    return working_folder if file.is_relative_to(working_folder) else file.parent


@functools.cache
def _files_by_name(root: Path, depth: int) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for folder, subfolders, names in os.walk(root):
        for name in names:
            if name.endswith(".py"):
                found[name].append(Path(folder, name))
        go_deeper = len(Path(folder).relative_to(root).parts) + 1 < depth and "pyvenv.cfg" not in names
        subfolders[:] = [name for name in subfolders if go_deeper and name[0] != "." and name not in _NOT_SOURCES]
    return found
