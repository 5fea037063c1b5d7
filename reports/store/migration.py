"""Bring a run of an earlier format up to the current one, as it is loaded.

Formats 1 and 2 kept some facts only in messages. This is the one place that reads them from there. Format 2 had no
list of changes, which follows from what it says of the baseline.
"""

import re

from etsuite.reports.results.changes import Change
from etsuite.reports.results.comparison import Outcome, VerdictChange, compare
from etsuite.reports.results.record import AFTER_QUANTIZING, FAILING, WRONG_NUMBERS, Result, RunInfo
from etsuite.reports.results.text import outcome_in_words, quantized_share, verdict_at

_OUTPUT = re.compile(r"output (\d+)\b")
_UNEQUAL = re.compile(r"differ in (\d+) of \d+ elements")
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


def result_from_format_2(result: Result) -> Result:
    if result.verdict in WRONG_NUMBERS and result.bound_ratio is None and (found := _UNEQUAL.search(result.message)):
        result.unequal_elements = int(found[1])
    if result.changes or not result.conclusive:
        return result
    change = compare(Outcome(result.baseline, result.baseline_stage), result) if result.baseline else None
    was, now = verdict_at(result.baseline, result.baseline_stage), outcome_in_words(result)
    if result.verdict in FAILING:
        # Only a mark, or another processor, could excuse a failure that the baseline did not list.
        if result.expected and result.baseline not in (result.verdict, "flaky") and not result.processor:
            result.marked = result.known
    elif change is not None and change is not VerdictChange.SAME:
        result.changes = [Change(change.value, was, now)]
    if result.lost_quantization:
        result.changes = [*result.changes, Change("quantization_lost", "more quantized", quantized_share(result))]
    return result
