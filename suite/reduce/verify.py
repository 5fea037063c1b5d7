"""Runs a script where etsuite cannot be imported, to see that it fails as the case does."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from etsuite.reports.results.record import Result
from etsuite.reports.results.signatures import signature
from etsuite.reports.results.text import printable_lines

_WITHOUT_ETSUITE = "import runpy, sys; sys.modules['etsuite'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
_STARTUP = 180.0  # seconds: the script imports everything anew, and has none of the suite's shortcuts
_SHOWN_LINES = 12


@dataclass(frozen=True)
class Verification:
    problem: str  # empty if the script shows the failure
    output: str  # its last lines


def verify(script: Path, failure: Result, env: Mapping[str, str], timeout: float) -> Verification:
    command = [sys.executable, "-P", "-X", "faulthandler", "-c", _WITHOUT_ETSUITE, str(script.resolve())]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+", errors="replace") as log:
        env = {**os.environ, **env, "PYTHONUNBUFFERED": "1"}
        try:
            ended = subprocess.run(command, cwd=folder, env=env, stdout=log, stderr=log, timeout=timeout + _STARTUP)
            status: int | None = ended.returncode
        except subprocess.TimeoutExpired:
            status = None
        log.seek(0)
        output = log.read()
    lines = [line for line in printable_lines(output) if line.strip() and not line.startswith("Extension modules")]
    return Verification(_problem(failure, status, output), "\n".join(_telling(lines, status)))


def _problem(failure: Result, status: int | None, output: str) -> str:
    if status is None:
        return "" if failure.verdict == "timeout" else "it does not end"
    if status == 0:
        return "it passes"
    raised = status > 0 and "Traceback (most recent call last)" in output
    if failure.verdict == "crash":
        same = status < 0 or not (failure.signal or raised)
    elif failure.verdict == "timeout":
        same = "Timeout (" in output
    elif failure.stage == "serialize" and failure.at_fault:  # a missing kernel, which etsuite puts in its own words
        same = raised and (", in serialize\n" in output or ", in run_pte\n" in output)
    elif failure.verdict == "error" or failure.stage == "lower":
        same = raised and _mentions(output, failure.message)
    else:
        same = raised and ", in check\n" in output and "AssertionError" in output
    how = f"it dies of {signal.Signals(-status).name}" if status < 0 else "it fails in another way"
    return "" if same else how


def _mentions(output: str, message: str) -> bool:
    """The root cause may be a line of the runtime's log, or an exception anywhere in a chain."""
    cause = signature(message.partition(": ")[2] or message)[:40].rpartition(" (")
    wanted = cause[0] if len(cause[0]) > 10 else "".join(cause)
    lines = re.sub(r"(?s)\nRepro command:.*?Stderr:", "", output).splitlines()  # as `root_cause` leaves it out
    texts = (" ".join(lines[at : at + 4]) for at in range(len(lines)))
    ends = (text.partition(mark)[2] for text in texts for mark in (": ", "] "))
    verbatim = {message.strip(), message.rpartition(" (")[0]} - {""}
    return not verbatim.isdisjoint(map(str.strip, lines)) or any(signature(end).startswith(wanted) for end in ends)


def _telling(lines: list[str], status: int | None) -> list[str]:
    if status and status < 0:
        start = next((at for at, line in enumerate(lines) if line.startswith("Fatal Python error")), len(lines))
        return [
            line for line in lines[max(start - 2, 0) : start + 6] if "<frozen" not in line and "<string>" not in line
        ]
    frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
    return lines[frames[-1] :][:_SHOWN_LINES] if frames else lines[-_SHOWN_LINES:]
