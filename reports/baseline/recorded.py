"""What `etsuite expect` records of a case: several runs as one result, and the details and figures that hold it."""

from collections import defaultdict
from dataclasses import dataclass

import msgspec

from etsuite.reports.baseline.entries import Details, Entry, outcome
from etsuite.reports.baseline.figures import WORST_DB, Thresholds, figures_of, how_wrong, is_garbage, settle
from etsuite.reports.baseline.gate import earliest_stage, is_too_early
from etsuite.reports.results.comparison import VerdictChange, agree, compare
from etsuite.reports.results.record import FAILING, STAGES, TAKEN, WRONG_NUMBERS, Figures, Result
from etsuite.reports.results.signatures import WRONG_VALUES, fingerprint
from etsuite.reports.results.text import verdict_at


@dataclass(frozen=True)
class Policy:
    """Decides what is recorded of a result."""

    all_figures: bool  # without it, only those that say how wrong a failure is
    thresholds: Thresholds
    non_delegating: frozenset[str]  # the flows that delegate nothing by design, for the reasons of failures

    def details(self, result: Result, entry: Entry | None = None) -> Details:
        """Return what an entry says of the result. `entry` is one that lists it already, and whose own words stay."""
        if entry and entry.verdict == "flaky":
            return _widened(entry.details, result)
        if result.verdict == "flaky":
            return _flaky_details(result)
        details = Details(processor=result.processor)
        if self.all_figures and result.evidence != "none" and result.verdict != "fallback":
            details = details._replace(evidence=result.evidence)
        if result.verdict in FAILING:
            message = entry.message if entry and entry.message else fingerprint(result)
            if is_garbage(result.snr_db) and message.startswith(WRONG_VALUES):
                message = WRONG_VALUES
            return details._replace(message=message)
        if result.verdict not in TAKEN or result.quantized_ops is None:
            return details
        # With nothing quantized there is nothing to lose, so all such cases share an entry.
        in_float = result.float_ops if result.quantized_ops else None
        return details._replace(quantized_ops=result.quantized_ops, float_ops=in_float)

    def figures(self, result: Result, entry: Entry) -> Figures | None:
        """Return a case's figures. The entry's own stay, unless the result is better or has moved past a threshold."""
        held = entry.figures.get(result.case)
        is_wrong = result.verdict in WRONG_NUMBERS or _depends_on_the_seed(result)
        if entry.verdict == "flaky":
            if entry.message != WRONG_VALUES:
                return None
            if not is_wrong:
                return held
        if not self.all_figures and not is_wrong:
            return None
        new = result.best or figures_of(result, 0)
        if is_wrong and is_garbage(new.snr_db):
            new = msgspec.structs.replace(new, bound_ratio=None, unequal_elements=None)
        if held:
            new = settle(held, new, result.better, self.thresholds)
        if not self.all_figures or entry.verdict == "flaky":
            new = how_wrong(new)
        return None if new == Figures(seeds=new.seeds) else new


def combine(results: list[Result]) -> Result:
    """Return what several runs say of one case. Where none of them fails, the last counts.

    Where they fail with other seeds, `best` has the worst of their figures.
    """
    kept = [result for result in results if result.conclusive]
    if not kept:
        return results[-1]
    failures = [result for result in kept if result.verdict in FAILING]
    # A run that could only lower the case does not contradict one that executed it.
    kept = [new for new in kept if all(compare(old, new) is not VerdictChange.NOT_EXECUTED for old in kept)]
    last = kept[-1]
    if not failures:
        return last
    if all(agree(last, result) for result in kept) and last.verdict != "flaky":
        if all(map(_has_wrong_values, kept)):
            return _worst(kept)
        # Damaged memory ends a process in many ways.
        if len(set(map(fingerprint, kept))) == 1 or last.verdict not in ("crash", *WRONG_NUMBERS):
            return last

    outcomes = sorted({verdict_at(*outcome(result.verdict, result.stage)) for result in kept})
    first = min(failures, key=lambda result: _position(result.stage))
    each_seed_is_steady = all(agree(one, other) for one in kept for other in kept if one.seed == other.seed)
    if each_seed_is_steady and all(_has_wrong_values(result) and result.stage == first.stage for result in failures):
        worst = _worst(failures)
        message = f"from seed to seed: {', '.join(outcomes)}"
        return msgspec.structs.replace(worst, verdict="flaky", message=message, best=worst.best or figures_of(worst, 0))
    return msgspec.structs.replace(first, verdict="flaky", message=f"from run to run: {', '.join(outcomes)}")


def _has_wrong_values(result: Result) -> bool:
    return fingerprint(result).startswith(WRONG_VALUES)


def _depends_on_the_seed(result: Result) -> bool:
    """Whether `combine` found it flaky only in that its inputs decide how wrong its numbers are."""
    return result.verdict == "flaky" and result.best is not None


def _flaky_details(result: Result) -> Details:
    if _depends_on_the_seed(result):
        return Details(message=WRONG_VALUES, earliest_stage=result.stage, processor=result.processor)
    return Details(earliest_stage=earliest_stage(result.stage), processor=result.processor)


def _widened(details: Details, result: Result) -> Details:
    """Return the details of a flaky entry, so that they also cover this result."""
    if result.verdict not in FAILING:
        return details
    if details.message == WRONG_VALUES and not (_has_wrong_values(result) or _depends_on_the_seed(result)):
        stage = min(details.earliest_stage or result.stage, result.stage, key=_position)
        return details._replace(message="", earliest_stage=earliest_stage(stage))
    if not details.earliest_stage or is_too_early(details.earliest_stage, result.stage):
        return details._replace(earliest_stage=earliest_stage(result.stage))
    return details


def _position(stage: str) -> int:
    return STAGES.index(earliest_stage(stage))


def _worst(results: list[Result]) -> Result:
    """Combine wrong values of one case. Those that differ with the same program and inputs are garbage."""
    last = results[-1]
    by_input = defaultdict(list)
    for result in results:
        by_input[result.seed, result.pte_sha256].append(result.snr_db or 0.0)
    unsteady = any(max(snrs) - min(snrs) > Thresholds().snr_db for snrs in by_input.values())
    if unsteady or len(set(map(fingerprint, results))) > 1:
        return msgspec.structs.replace(last, snr_db=WORST_DB)
    all_figures = [figures_of(result, 0) for result in results]
    seeds = tuple(sorted({seed for figures in all_figures for seed in figures.seeds}))
    if len(seeds) == 1:
        return last

    def values(name: str) -> list[float]:
        return [getattr(figures, name) for figures in all_figures if getattr(figures, name) is not None]

    worst = msgspec.structs.replace(
        all_figures[-1],
        snr_db=min(values("snr_db"), default=None),
        bound_ratio=max(values("bound_ratio"), default=None),
        unequal_elements=max(values("unequal_elements"), default=None),
        seeds=seeds,
    )
    if len({(figures.pte_bytes, *figures.metrics.items()) for figures in all_figures}) > 1:
        worst = how_wrong(worst)  # the other figures would be one seed's, under the name of all
    return msgspec.structs.replace(last, snr_db=worst.snr_db, best=worst)
