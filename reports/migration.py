"""Bring a run of an earlier format up to the current one, as it is loaded.

Format 1 kept some facts only in messages. This is the one place that reads them from there.
"""

import re

from .record import AFTER_QUANTIZING, Result, RunInfo
from .verdicts import WRONG_NUMBERS

_OUTPUT = re.compile(r"output (\d+)\b")
_SIGNAL = re.compile(r"died of (SIG[A-Z0-9]+)")


def info_from_format_1(info: RunInfo) -> None:
    info.narrowed_by = ["a selection that format 1 did not record"]


def result_from_format_1(result: Result) -> Result:
    """Fields that are set stay: a resume that was killed may have rewritten the results, and not yet run.json."""
    if result.verdict in WRONG_NUMBERS:
        if result.message.startswith(AFTER_QUANTIZING):
            result.at_fault = result.at_fault or "quantizer"
        message = result.message.removeprefix(AFTER_QUANTIZING).lstrip()
        if result.output is None and (found := _OUTPUT.match(message) or _OUTPUT.match(result.worst)):
            result.output = int(found[1])
    elif result.verdict == "crash" and (found := _SIGNAL.search(result.message)):
        result.signal = result.signal or found[1]
    return result
