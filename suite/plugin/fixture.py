"""The `test_runner` fixture: any test that takes it is crossed with the chosen flows."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pytest

from etsuite.cases.case import Case, Subject, case_seed
from etsuite.cases.given import given_subject
from etsuite.flow.definition import TestFlow
from etsuite.pipeline.editing import Pipeline
from etsuite.plugin.execution import SLOT, Executor, Slot
from etsuite.plugin.naming import case_id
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
