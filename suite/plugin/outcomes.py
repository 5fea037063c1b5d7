"""Turns an item's verdicts into its pytest outcome. Only a `pass` is shown as passed."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import pytest

from etsuite.plugin.execution import SLOT, Executor, Slot
from etsuite.plugin.failure_text import failure_text
from etsuite.reports.results.record import FAILING, Result
from etsuite.reports.results.text import first_line, printable, verdict_at

_LETTERS = {"fallback": "b", "lowered": "l", "unsupported": "u"}
_IN_FLOAT = ("etsuite_left_in_float", "true")  # a property in JUnit


@dataclass(frozen=True)
class _Outcome:
    kind: str  # "failed", "xfailed" or "skipped"
    verdict: str
    text: str


_RAISED = pytest.StashKey[BaseException]()


class Outcomes:
    """Results count once their phase has ended, so that one failing call of the runner hides no later one."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if SLOT in item.stash:  # a plugin may run the item again
            item.user_properties[:] = [entry for entry in item.user_properties if entry != _IN_FLOAT]
            self._executor.begin(item)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Raises the outcome, so that --pdb, xfail marks and other plugins take it as they take any test's."""
        returned = yield
        if slot := item.stash.get(SLOT, None):
            if not slot.results:
                pytest.fail("the test takes test_runner and runs nothing with it", pytrace=False)
            if outcome := _outcome(item, slot.results):
                item.stash[_RAISED] = error = _as_exception(outcome)
                raise error
        return returned

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (slot := item.stash.get(SLOT, None)) and not (call.when == "setup" and report.passed):
            self._complete_report(item, slot, call, report)
            if call.when == "teardown":
                self._executor.end(item)
        return report

    def _complete_report(
        self, item: pytest.Item, slot: Slot, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        results = slot.results[slot.reported :]
        is_ours = call.excinfo is not None and call.excinfo.value is item.stash.get(_RAISED, None)
        if call.excinfo and not is_ours:
            own = self._executor.record_own_outcome(item, call.excinfo, report)
            if report.skipped and own.fails_run:
                results.append(own)
        slot.reported = len(slot.results)
        if any(result.left_in_float for result in results) and _IN_FLOAT not in item.user_properties:
            item.user_properties.append(_IN_FLOAT)
            report.user_properties.append(_IN_FLOAT)

        outcome = _outcome(item, results)
        if not outcome:
            return
        if report.failed:
            if not is_ours and outcome.kind == "failed":
                _add_section(report, outcome.text)
        elif outcome.kind == "failed" or report.passed or (outcome.kind == "xfailed" and not is_ours):
            # A later skip() or xfail() has hidden the outcome, or it comes from a teardown.
            _overrule(item, report, outcome)
        elif not is_ours:
            return
        report.etsuite_verdict = outcome.verdict  # type: ignore[attr-defined]

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        """Gives --pdb the exception that the backend raised, in the place of the one that reports it."""
        if call.excinfo and call.excinfo.value is node.stash.get(_RAISED, None):
            slot = node.stash[SLOT]
            failed = [result.case for result in slot.results if result.fails_run and result.case in slot.errors]
            if failed:
                call.excinfo = pytest.ExceptionInfo.from_exception(slot.errors[failed[0]])


def _outcome(item: pytest.Item, results: list[Result]) -> _Outcome | None:
    """Return the outcome that pytest is to show for these results, or None if they all pass."""
    if failed := [result for result in results if result.fails_run]:
        option, explain = item.config.option, item.stash[SLOT].explain_command
        style = "long" if option.fulltrace else option.tbstyle
        return _Outcome("failed", failed[0].verdict, "\n".join(failure_text(r, style, explain) for r in failed))
    for result in results:
        if result.verdict in FAILING:
            reason = result.known or first_line(result.message)
            text = printable(f"{verdict_at(result.verdict, result.stage)}: {reason}")
            return _Outcome("xfailed", result.verdict, text)
    for result in results:
        if result.verdict != "pass":
            return _Outcome("skipped", result.verdict, f"{result.verdict}: {first_line(result.message)}")
    return None


def _as_exception(outcome: _Outcome) -> BaseException:
    if outcome.kind == "skipped":
        return pytest.skip.Exception(outcome.text)
    if outcome.kind == "xfailed":
        return pytest.xfail.Exception(outcome.text, pytrace=False)
    return pytest.fail.Exception(outcome.text, pytrace=False)


def _overrule(item: pytest.Item, report: pytest.TestReport, outcome: _Outcome) -> None:
    vars(report).pop("wasxfail", None)
    report.outcome, report.longrepr = "failed" if outcome.kind == "failed" else "skipped", outcome.text
    if outcome.kind == "xfailed":
        report.wasxfail = outcome.text
    elif outcome.kind == "skipped":
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, outcome.text)


def _add_section(report: pytest.TestReport, text: str) -> None:
    """Under the test's own failure. JUnit gets the sections of a traceback, but not those of a report."""
    if add := getattr(report.longrepr, "addsection", None):
        add("etsuite", text)
    else:
        report.sections.append(("etsuite", text))


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, Any] | None:
    """Asked in the process that prints, which under xdist has no `Outcomes`."""
    if hasattr(report, "wasxfail"):
        return None
    verdict = getattr(report, "etsuite_verdict", None)
    if report.skipped and verdict in _LETTERS:
        return verdict, _LETTERS[verdict], (verdict.upper(), {"yellow": True})
    if report.passed and report.when == "call" and _IN_FLOAT in map(tuple, report.user_properties):
        return "left in float", "n", ("LEFT IN FLOAT", {"yellow": True})
    return None
