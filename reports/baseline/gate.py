"""The one gate: from what was accepted of a case, and its result now, to a list of changes.

A run's exit code, `etsuite diff`, `etsuite accept` and every report come from `judge`, so they cannot disagree.
"""

from collections.abc import Iterator
from typing import NamedTuple

from etsuite.reports.baseline.figures import ERRORS, Move, Thresholds, is_garbage, moves
from etsuite.reports.results.changes import Change
from etsuite.reports.results.comparison import VerdictChange, compare, lost_quantization, processor_explains
from etsuite.reports.results.record import FAILING, STAGES, TAKEN, Figures, Result
from etsuite.reports.results.signatures import WRONG_VALUES, fingerprint, has_message
from etsuite.reports.results.text import clip, outcome_in_words, quantized_share, verdict_at

_STRENGTH = {"reference": 1, "emulator": 2, "runtime": 3, "device": 3}
_EXCUSED_BY_A_MARK = ("newly_failing", "failing_differently", "failing_worse")


class Accepted(NamedTuple):
    """What a baseline holds of one case. What it leaves empty is not compared."""

    verdict: str
    stage: str = ""
    quantized_ops: int | None = None
    float_ops: int | None = None
    message: str = ""  # a part of the failure's message or of its fingerprint
    processor: str = ""
    evidence: str = ""
    earliest_stage: str = ""  # at which a flaky case may fail
    figures: Figures | None = None
    best: Figures | None = None  # of the runs that led up to it
    borrowed: bool = False  # it was recorded for another version of executorch, or for the flow without its options
    may_lack_runner: bool = False  # it was recorded elsewhere, maybe with a runner that this machine lacks
    must_be_current: bool = False  # it is in a file that the user keeps, and that no later run replaces

    @property
    def is_garbage(self) -> bool:
        held = [figures for figures in (self.figures, self.best) if figures]
        return self.verdict in FAILING and any(is_garbage(figures.snr_db) for figures in held)

    @property
    def steady_message(self) -> str:
        """What a later failure's message must hold. Garbage is out of bounds in one run, and NaN in the next."""
        if self.is_garbage and self.message.startswith(WRONG_VALUES):
            return WRONG_VALUES
        return self.message

    @property
    def in_words(self) -> str:
        if self.verdict in TAKEN and self.quantized_ops == 0 and self.float_ops != 0:
            return f"{self.verdict} (in float)"
        return verdict_at(self.verdict, self.stage if self.verdict in FAILING else "")


def judge(old: Accepted | None, new: Result, figures: Figures, thresholds: Thresholds) -> list[Change]:
    """List how a result, whose figures are `figures`, differs from what was accepted."""
    was = old.in_words if old else ""
    now = outcome_in_words(new)
    if new.suite_fault:
        return [Change("suite_fault", was, now)]
    if not new.conclusive:
        return [Change("not_checked" if new.skipped else "not_run", was, now)]
    if old is None:
        changes = [Change("newly_failing", was, now)] if new.verdict in FAILING else []
    else:
        changes = [*_outcome_changes(old, new), *_share_changes(old, new, figures)]
        changes += _figure_changes(old, new, figures, thresholds, {change.kind for change in changes})
    if new.marked and any(change.kind in _EXCUSED_BY_A_MARK for change in changes):
        return [Change("marked", was, now)]
    return changes


def is_too_early(earliest_stage: str, stage: str) -> bool:
    """Whether a failure comes before the stage from which a flaky case was seen to fail."""
    return earliest_stage in STAGES and stage in STAGES[: STAGES.index(earliest_stage)]


def earliest_stage(stage: str) -> str:
    """Return the stage from which a flaky case may fail, if it failed at this one."""
    if stage == "compare":
        return "run"  # what gives wrong numbers one night may crash the next
    return stage if stage in STAGES else STAGES[0]


def _outcome_changes(old: Accepted, new: Result) -> Iterator[Change]:
    was, now = old.in_words, outcome_in_words(new)
    change = compare(old, new)
    if change is VerdictChange.NOT_EXECUTED and old.may_lack_runner:
        return
    # A failure may show on one kind of processor alone. A pass is owed on every kind.
    if change is not VerdictChange.SAME and old.verdict in FAILING and processor_explains(old, new):
        yield Change("other_processor", was, now)
        return
    # A pass on a weaker runner does not show that a failure is fixed, and a fallback needs no runner of the flow's.
    ran_on_the_runner = new.verdict == "pass" and (old.verdict == "pass" or old.verdict in FAILING)
    is_weaker = 0 < _strength(new.evidence) < _strength(old.evidence)
    if ran_on_the_runner and is_weaker and not old.may_lack_runner:
        yield Change("weaker_evidence", f"{was}, by {old.evidence}", f"{now}, by {new.evidence}")
    elif change is not VerdictChange.SAME:
        yield Change(change.value, was, now)
        # An entry that outlives its failure would excuse it when it comes back.
        no_longer_fails = change in (VerdictChange.FIXED, VerdictChange.NOW_UNSUPPORTED)
        if no_longer_fails and old.must_be_current and old.verdict != "flaky":
            yield Change("outdated", was, now)
    elif new.verdict in FAILING:
        if is_too_early(old.earliest_stage, new.stage):
            yield Change("failing_differently", f"flaky from {old.earliest_stage} on", now)
        elif not has_message(new, old.steady_message):
            yield Change("failing_differently", clip(old.message, 200), clip(fingerprint(new), 200))


def _strength(evidence: str) -> int:
    return _STRENGTH.get(evidence, 0)


def _share_changes(old: Accepted, new: Result, figures: Figures) -> Iterator[Change]:
    """Compare how much of a case is quantized, and how much of it the backend takes."""
    if lost_quantization(old, new):
        yield Change("quantization_lost", quantized_share(old), quantized_share(new))
    elif old.quantized_ops is not None and lost_quantization(new, old):
        yield Change("quantization_gained", quantized_share(old), quantized_share(new))

    before = old.figures
    if not before or old.verdict not in TAKEN or new.verdict not in TAKEN:
        return
    if before.delegated_ops is not None and figures.delegated_ops is not None:
        words = _delegated_share(before), _delegated_share(figures)
        if _takes_less(figures, before):
            yield Change("delegation_lost", *words)
        elif _takes_less(before, figures):
            yield Change("delegation_gained", *words)


def _takes_less(one: Figures, other: Figures) -> bool:
    # One count alone also moves when an operator is merely decomposed in another way.
    moved_to_cpu = one.cpu_ops > other.cpu_ops and (one.delegated_ops or 0) < (other.delegated_ops or 0)
    return moved_to_cpu or not set(one.not_taken) <= set(other.not_taken)


def _delegated_share(figures: Figures) -> str:
    taken = figures.delegated_ops or 0
    return f"{taken} of {taken + figures.cpu_ops} operators"


def _figure_changes(
    old: Accepted, new: Result, figures: Figures, thresholds: Thresholds, found: set[str]
) -> list[Change]:
    """`found` has the kinds of the changes so far."""
    both_right = old.verdict not in FAILING and new.verdict not in FAILING
    same_failure = new.verdict in FAILING and (compare(old, new) is VerdictChange.SAME or "other_processor" in found)
    if not old.figures or not (both_right or same_failure) or "delegation_lost" in found:
        return []
    alike = not (old.borrowed or processor_explains(old, new) or "delegation_gained" in found)
    moved = {move.name: move for move in moves(old.figures, figures, new.better, thresholds, alike=alike)}
    if old.best:
        for move in moves(old.best, figures, new.better, thresholds, alike=alike):
            if move.kind != "figure_better":
                moved[move.name] = move
    kinds = [(_kind_of(move, old, new, found), move) for move in moved.values()]
    return [Change(kind, *move.in_words) for kind, move in kinds if kind]


def _kind_of(move: Move, old: Accepted, new: Result, found: set[str]) -> str:
    """Say what a figure's move means beside the rest of the result. It is empty if the move means nothing."""
    if old.is_garbage and not move.is_cost:
        return ""
    if move.kind == "figure_better":
        return "" if processor_explains(old, new) else move.kind
    if move.new is None and (old.verdict != new.verdict or old.evidence not in ("", new.evidence)):
        return ""  # another runner, or none, measures other things
    if move.is_cost and found & {"delegation_gained", "quantization_gained"}:
        return "cost_of_gain"
    if move.name in ERRORS:
        # The old figure was that of the CPU's kernels, or of arithmetic in float.
        if "quantization_gained" in found or (old.verdict == "fallback" and new.verdict == "pass"):
            return "cost_of_gain"
        if new.verdict in FAILING:
            return "failing_worse"
    return move.kind
