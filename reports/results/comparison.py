"""The one comparison of an earlier verdict with a later one.

The gate, `expect`, `history` and the second run of a failure all ask here, so that they cannot disagree.
"""

import enum
from typing import NamedTuple, Protocol

from etsuite.reports.results.record import FAILING, TAKEN, WRONG_NUMBERS

EXECUTION_STAGES = ("run", "compare")
_SUPPORT = {"unsupported": 0, "fallback": 1, "lowered": 2, "pass": 2}


class Judged(Protocol):
    """A result, or an entry of a baseline."""

    @property
    def verdict(self) -> str: ...
    @property
    def stage(self) -> str: ...
    @property
    def quantized_ops(self) -> int | None: ...
    @property
    def float_ops(self) -> int | None: ...
    @property
    def processor(self) -> str: ...


class Outcome(NamedTuple):
    verdict: str
    stage: str = ""
    quantized_ops: int | None = None
    float_ops: int | None = None
    processor: str = ""


class VerdictChange(enum.StrEnum):
    """The values are keys of `etsuite diff --json`."""

    SAME = "same"
    NEWLY_FAILING = "newly_failing"
    FAILING_DIFFERENTLY = "failing_differently"
    FIXED = "fixed"
    NOW_UNSUPPORTED = "now_unsupported"  # it failed, and now it is not tried: neither a fix nor a regression
    DELEGATION_LOST = "delegation_lost"
    DELEGATION_GAINED = "delegation_gained"
    NOT_EXECUTED = "not_executed"  # it was executed, and now it is only lowered
    NOT_RUN = "not_run"


def agree(first: Judged, second: Judged) -> bool:
    """Whether two runs of a case gave the same outcome."""
    # A slower run meets the same time limit at an earlier stage.
    stage_counts = first.verdict in FAILING and first.verdict not in ("timeout", "flaky", "not_run")
    return first.verdict == second.verdict and (first.stage == second.stage or not stage_counts)


def _was_executed(judged: Judged) -> bool:
    """Whether it takes a runner to reach this verdict."""
    return judged.verdict == "pass" or (judged.verdict in FAILING and judged.stage in EXECUTION_STAGES)


def compare(old: Judged, new: Judged) -> VerdictChange:
    """What it means that a case went from one verdict to the other. The old one is never `not_run`."""
    if new.verdict == "not_run":
        return VerdictChange.NOT_RUN
    if new.verdict == "lowered" and _was_executed(old):
        return VerdictChange.NOT_EXECUTED
    if old.verdict in FAILING:
        if new.verdict == "unsupported":
            return VerdictChange.NOW_UNSUPPORTED
        # Undefined behaviour crashes one night, gives wrong numbers the next, and passes on the third.
        if old.verdict == "flaky" or agree(old, new):
            return VerdictChange.SAME
        return VerdictChange.FAILING_DIFFERENTLY if new.verdict in FAILING else VerdictChange.FIXED
    if new.verdict in FAILING:
        return VerdictChange.NEWLY_FAILING
    if _SUPPORT[new.verdict] < _SUPPORT[old.verdict]:
        return VerdictChange.DELEGATION_LOST
    return VerdictChange.DELEGATION_GAINED if _SUPPORT[new.verdict] > _SUPPORT[old.verdict] else VerdictChange.SAME


def lost_quantization(old: Judged, new: Judged) -> bool:
    """Whether a case that the backend takes both times now has less of it quantized."""
    if not old.quantized_ops or old.verdict not in TAKEN or new.verdict not in TAKEN:
        return False
    if not new.quantized_ops:
        return new.float_ops != 0
    # One count alone also moves when an operator is merely decomposed in another way.
    more_in_float = old.float_ops is not None and (new.float_ops or 0) > old.float_ops
    return new.quantized_ops < old.quantized_ops and more_in_float


def processor_explains(old: Judged, new: Judged) -> bool:
    """Whether both gave numbers, on processors for which the flow is known to give different ones."""
    only_numbers = all(one.verdict in ("pass", *WRONG_NUMBERS) and one.stage != "quantize" for one in (old, new))
    return only_numbers and bool(old.processor and new.processor) and old.processor != new.processor
