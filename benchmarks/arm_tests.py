"""Runs ExecuTorch's own Ethos-U operator tests on the emulator, and counts those that Arm's simulator would pass.

    python benchmarks/arm_tests.py CHECKOUT [--board=Corstone-320] [--every=N] [PYTEST_FLAG...]

The tests come from the checkout, and run against the installed ExecuTorch. It takes those that need the board's
simulator and are not marked to fail: Corstone-300 has a U55, and Corstone-320 a U85. One that fails before it has a
program for the simulator says nothing about the emulator: the checkout is another version than the installed backend.
Those are counted apart.

This file is also the pytest plugin that selects the tests and records their outcomes.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

_OUTCOMES = "outcomes.jsonl"
_BAR = 0.98


def pytest_addoption(parser):
    parser.addoption("--board", choices=["Corstone-300", "Corstone-320"], default="Corstone-300")
    parser.addoption("--every", type=int, default=1, metavar="N", help="run only every N-th test")


def pytest_configure():
    from etsuite.workers import loading

    os.environ["PATH"] = loading.search_path()
    loading.load(stock=False, quantized=True)  # the shortcuts change no program, and save most of the time


def pytest_collection_modifyitems(config, items):
    def is_expected_to_pass(item):
        marks = list(item.iter_markers("xfail"))
        needs_simulator = any(f"{config.option.board} FVP" in mark.kwargs.get("reason", "") for mark in marks)
        return needs_simulator and not any(mark.kwargs.get("condition", True) for mark in marks)

    expected = list(filter(is_expected_to_pass, items))
    items[:] = expected[:: config.option.every]
    print(f"Running {len(items):,} of the {len(expected):,} tests that are expected to pass on {config.option.board}")


def pytest_collectreport(report):
    if report.failed:
        _record(report.nodeid, "file that cannot be imported", report.longreprtext.splitlines()[-1])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    from etsuite.flows.arm.in_arm_tests import PROPERTY

    report = yield
    if call.when == "call":
        emulated = PROPERTY in dict(item.user_properties)
        outcome = f"{report.outcome} {'on' if emulated else 'without reaching'} the emulator"
        _record(item.nodeid, outcome, call.excinfo.exconly() if call.excinfo else "")
    return report


def _record(test, outcome, message):
    with open(_OUTCOMES, "a") as file:
        print(json.dumps([test, outcome, " ".join(message.split())[:300]]), file=file)


def main(checkout, flags):
    tests = Path(checkout, "backends/arm/test")
    if not (tests / "ops").is_dir():
        sys.exit(f"{checkout} is no checkout of ExecuTorch: it has no backends/arm/test/ops")
    with tempfile.TemporaryDirectory() as folder:
        # A copy, so that the tests import the installed backend and not the checkout's.
        shutil.copytree(tests / "ops", Path(folder, "ops"))
        shutil.copy(tests / "conftest.py", folder)
        shutil.copy(__file__, folder)
        command = [sys.executable, "-m", "pytest", "-p", Path(__file__).stem, "--et-corstone", "ops", "-q", "--tb=no"]
        options = ["--continue-on-collection-errors", "-W", "ignore", "-rN", *flags]
        subprocess.run([*command, *options], cwd=folder)
        rows = {tuple(json.loads(line)) for line in Path(folder, _OUTCOMES).read_text().splitlines()}

    for test, outcome, message in sorted(rows, key=lambda row: row[1::-1]):
        if not outcome.startswith("passed"):
            print(f"{outcome}: {test}\n    {message}")
    counts = Counter(outcome for _, outcome, _ in rows)
    for outcome, count in counts.most_common():
        print(f"{count:6}  {outcome}")
    emulated = sum(count for outcome, count in counts.items() if outcome.endswith("on the emulator"))
    share = counts["passed on the emulator"] / max(emulated, 1)
    print(f"{share:.1%} of the {emulated} tests that reached the emulator pass")
    return int(share < _BAR)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]) if sys.argv[1:] else __doc__)
