"""Turns an item's verdicts into its pytest outcome. Only a `pass` is shown as passed."""

from collections.abc import Generator
from typing import Any

import pytest

from etsuite.plugin.execution import SLOT
from etsuite.reports.record import FAILING, Result
from etsuite.reports.text import describe, first_line, printable, verdict_at

_LETTERS = {"fallback": "b", "lowered": "l", "unsupported": "u"}
_DECIDED = pytest.StashKey[str]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """The outcome is raised once the test has ended, so that one failing call of the runner hides no later one."""
    returned = yield
    if slot := item.stash.get(SLOT, None):
        if not slot.results:
            pytest.fail("the test takes test_runner and runs nothing with it", pytrace=False)
        _decide(item, slot.results)
    return returned


def _decide(item: pytest.Item, results: list[Result]) -> None:
    if failed := [result for result in results if result.fails_run]:
        item.stash[_DECIDED] = failed[0].verdict
        pytest.fail("\n".join(map(describe, failed)), pytrace=False)
    for result in results:
        if result.verdict in FAILING:
            item.stash[_DECIDED] = result.verdict
            reason = result.known or first_line(result.message)
            pytest.xfail(printable(f"{verdict_at(result.verdict, result.stage)}: {reason}"))
    for result in results:
        if result.verdict != "pass":
            item.stash[_DECIDED] = result.verdict
            pytest.skip(f"{result.verdict}: {first_line(result.message)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "call" and _DECIDED in item.stash:
        report.etsuite_verdict = item.stash[_DECIDED]  # type: ignore[attr-defined]
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, Any] | None:
    verdict = getattr(report, "etsuite_verdict", None)
    if report.skipped and verdict in _LETTERS:
        return verdict, _LETTERS[verdict], (verdict.upper(), {"yellow": True})
    return None
