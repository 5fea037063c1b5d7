"""Adds the cases that an edit points to, from any tier and generated, and ranks all of a flow's cases."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import pytest

from etsuite.cases.case import MOST_NAMES, Case, split_id
from etsuite.operator_facts import short_op
from etsuite.plugin.messages import Shared
from etsuite.plugin.planning import MODEL_COST
from etsuite.reach.aim import Aim
from etsuite.reach.order import Prospect, most_telling_first
from etsuite.reports.results.record import FAILING
from etsuite.reports.results.text import count, some

if TYPE_CHECKING:
    from etsuite.plugin.edit_loop import EditLoop

_AIMED = 0.2  # the weight from which an operator counts as one that the edit is about
_PAIRED_OPERATORS = 3  # at most so many get calls with every pair of choices
_VARIED_OPERATORS = 8  # and so many more get each choice once
_VARIED_CASES = 6  # as do so many of the recorded cases that come nearest to the edit
_NEAR = 0.1  # the weight from which a recorded case counts as near
_MOST_ADDED = 300  # without --et-minutes
_MOST_ADDED_A_MINUTE = 400  # with it, and for each worker. No flow runs as many


@dataclass
class Ranking:
    """Of one flow."""

    order: list[str] = field(default_factory=list)  # of all its cases, the most telling first
    added: list[Case] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # what was added, and why


@dataclass(frozen=True)
class Knowledge:
    """What earlier runs say about the cases of one flow."""

    seconds: Mapping[str, float]
    about: Mapping[str, Sequence[str]]
    verdict_of: Callable[[str], str]

    def prospects(self, cases: Mapping[str, Case | None]) -> list[Prospect]:
        """A test that takes `test_runner` has no `Case`."""
        usual = statistics.median(self.seconds.values()) if self.seconds else 1.0
        by_operator = self._seconds_by_operator()
        prospects = []
        for case_id, case in cases.items():
            ops = tuple(map(short_op, case.ops if case and case.ops else self.about.get(case_id, ())))
            tags, smoke = (case.tags, case.smoke) if case else (frozenset(), True)
            start = split_id(case_id)[0]
            if self.seconds.get(start):
                cost = max(self.seconds[start] / usual, 0.7)
            elif "model" in tags and not smoke:
                cost = MODEL_COST
            else:
                cost = max([1.0, *(by_operator.get(op, 0.0) / usual for op in ops)]) + 0.1 * len(ops)
            prospects.append(Prospect(case_id, ops, tags, smoke, cost, self.verdict_of(start)))
        return prospects

    def _seconds_by_operator(self) -> dict[str, float]:
        """Return the time of each operator's quickest case, among those that are about little else."""
        quickest: dict[str, float] = {}
        for case_id, ops in self.about.items():
            if len(ops) <= MOST_NAMES and self.seconds.get(case_id) and self.verdict_of(case_id) == "pass":
                for op in map(short_op, ops):
                    quickest[op] = min(quickest.get(op, math.inf), self.seconds[case_id])
        return quickest


def rank_flow(
    config: pytest.Config,
    flow: str,
    collected: Mapping[str, Case | None],
    spare: Mapping[str, Case] | None,
    shared: Shared,
    edit_loop: "EditLoop | None",
) -> Ranking:
    """Rank a flow's cases as this run's options ask. `spare` is None if the user has said which cases are to run."""
    recording = shared.recording
    # Only what every shard reads alike may decide the order.
    seconds, about = (recording.seconds, recording.about) if recording else (shared.shard_durations, {})
    known = Knowledge(
        {case: taken for (name, case), taken in seconds.items() if name == flow},
        {case: ops for (name, case), ops in about.items() if name == flow},
        partial(shared.baseline.verdict_of, flow),
    )
    if not recording or not edit_loop or not edit_loop.changes[flow].edits:
        return rank(collected, known)
    if spare is None:
        return rank(collected, known, edit_loop.aim(flow))

    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    minutes = config.option.et_minutes and config.option.et_minutes * workers
    beyond_text = edit_loop.changes[flow].beyond_text
    ranking = rank_and_add(collected, spare, known, edit_loop.aim(flow), minutes, generates=not beyond_text)
    if beyond_text:
        ranking.lines.append(f"no call is generated and no old fault is told from a new one, since {beyond_text[0]}")
    return ranking


def rank(collected: Mapping[str, Case | None], known: Knowledge, aim: Aim | None = None) -> Ranking:
    """Rank the cases that were collected, and add none."""
    return Ranking(most_telling_first(known.prospects(collected), aim or Aim()))


def rank_and_add(
    collected: Mapping[str, Case | None],
    spare: Mapping[str, Case],
    known: Knowledge,
    aim: Aim,
    worker_minutes: float | None,
    generates: bool,
) -> Ranking:
    """Rank the collected cases together with the `spare` ones of the aimed operators, and with generated calls.

    With a time limit, the spare cases of every operator that reaches the edit are there to fill it.
    """
    declared = [case for case in (*collected.values(), *spare.values()) if case]
    operators = sorted({short_op(op) for case in declared for op in case.ops}, key=lambda op: (-aim.weight_of(op), op))
    aimed = [op for op in operators if aim.weight_of(op) >= _AIMED]
    wanted = set(aimed if worker_minutes is None else (op for op in operators if aim.weight_of(op) > 0))
    extra = {case.id: case for case in spare.values() if not wanted.isdisjoint(map(short_op, case.ops))}
    calls = _generated(aimed, declared, aim, _poor_starts(declared, known, aim)) if generates else ()
    generated = {case.id: case for case in calls if case.id not in collected}
    extra |= generated

    ranking = rank({**collected, **extra}, known, aim)
    most = _MOST_ADDED if worker_minutes is None else max(_MOST_ADDED, int(worker_minutes * _MOST_ADDED_A_MINUTE))
    ranking.added = [extra[case_id] for case_id in ranking.order if case_id in extra][:most]
    if ranking.added:
        made = sum(case.id in generated for case in ranking.added)
        others = count(len(ranking.added) - made, "case")
        target = some(aimed, 6) or "no operator in particular"
        ranking.lines.append(
            f"the edits point to {target}: added {others} of other tiers and {count(made, 'generated call')}"
        )
    if len(extra) > most and worker_minutes is None:
        ranking.lines.append(f"{len(extra) - most:,} more could be added. --et-minutes runs as many as fit")
    return ranking


def _poor_starts(declared: Sequence[Case], known: Knowledge, aim: Aim) -> set[str]:
    """Return the cases whose variants would seldom get to the edit: those that fail, or that the backend declines."""
    verdicts = FAILING if aim.is_partitioning else {*FAILING, "fallback", "unsupported"}
    return {case.id for case in declared if known.verdict_of(case.id) in verdicts}


def _generated(aimed: Sequence[str], declared: Sequence[Case], aim: Aim, poor_starts: set[str]) -> Iterator[Case]:
    """Yield pairs of choices for the likeliest operators, and single choices for the next and for the nearest cases."""
    from etsuite.cases.generated.crossing import generated_calls, single_choices

    cases_of: dict[str, list[Case]] = defaultdict(list)
    for case in declared:
        for operator in dict.fromkeys(map(short_op, case.ops)):
            cases_of[operator].append(case)
    starts: set[str] = set()

    def calls_for(operator: str, pairs: bool) -> list[Case]:
        made = list(generated_calls(operator, cases_of[operator], pairs=pairs, without=starts, poor_starts=poor_starts))
        starts.update(split_id(call.id)[0] for call in made)  # an operator may come again, under its other name
        return made

    likeliest = [operator for operator in aimed if aim.weight_of(operator) >= aim.weight_of(aimed[0]) / 2]
    yield from _first_that_give((calls_for(operator, True) for operator in likeliest), _PAIRED_OPERATORS)

    # Where the edit points to no operator, those with many cases are the ones that backends do most with.
    reaching = [operator for operator in sorted(cases_of) if aim.weight_of(operator) > 0]
    reaching.sort(key=lambda operator: -aim.weight_of(operator) * len(cases_of[operator]) ** 0.25)
    yield from _first_that_give((calls_for(operator, False) for operator in reaching), _VARIED_OPERATORS)

    near = [case for case in declared if aim.cases.get(case.id, 0.0) >= _NEAR and case.id not in starts]
    near.sort(key=lambda case: (-aim.cases[case.id] / (1 + len(case.ops)) ** 0.25, case.id))
    yield from _first_that_give((list(single_choices(case)) for case in near), _VARIED_CASES)


def _first_that_give(groups: Iterator[list[Case]], most: int) -> Iterator[Case]:
    """Yield the calls of the first so many groups that have any."""
    for group in itertools.islice(filter(None, groups), most):
        yield from group
