"""Adds the cases that an edit points to, from any tier and generated, and ranks all of a flow's cases."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from etsuite.cases.case import Case, split_id
from etsuite.operator_facts import short_op
from etsuite.plugin.planning import MODEL_COST
from etsuite.reach.aim import Aim
from etsuite.reach.order import Prospect, most_telling_first
from etsuite.reports.results.text import count, some

_AIMED = 0.2  # the weight from which an operator counts as one that the edit is about
_GENERATED_FOR = 5  # operators at most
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
        prospects = []
        for case_id, case in cases.items():
            ops = tuple(map(short_op, case.ops if case and case.ops else self.about.get(case_id, ())))
            tags, smoke = (case.tags, case.smoke) if case else (frozenset(), True)
            likely = MODEL_COST if "model" in tags and not smoke else 1 + 0.1 * len(ops)
            cost = max(self.seconds[case_id] / usual, 0.7) if self.seconds.get(case_id) else likely
            prospects.append(Prospect(case_id, ops, tags, smoke, cost, self.verdict_of(split_id(case_id)[0])))
        return prospects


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
    generated = _generated(aimed, declared, aim) if generates else {}
    extra |= generated

    ranking = rank({**collected, **extra}, known, aim)
    most = _MOST_ADDED if worker_minutes is None else max(_MOST_ADDED, int(worker_minutes * _MOST_ADDED_A_MINUTE))
    ranking.added = [extra[case_id] for case_id in ranking.order if case_id in extra and case_id not in collected][
        :most
    ]
    if ranking.added:
        calls = sum(case.id in generated for case in ranking.added)
        others = count(len(ranking.added) - calls, "case")
        target = some(aimed, 6) or "no operator in particular"
        ranking.lines.append(
            f"the edits point to {target}: added {others} of other tiers and {count(calls, 'generated call')}"
        )
    if len(extra) > most and worker_minutes is None:
        ranking.lines.append(f"{len(extra) - most:,} more could be added. --et-minutes runs as many as fit")
    return ranking


def _generated(operators: Sequence[str], declared: Sequence[Case], aim: Aim) -> dict[str, Case]:
    """Return the generated calls of the likeliest operators."""
    from etsuite.cases.generated.crossing import generated_calls

    calls: dict[str, Case] = {}
    served = 0
    for operator in operators:
        if served == _GENERATED_FOR or aim.weight_of(operator) < aim.weight_of(operators[0]) / 2:
            break
        own = [case for case in declared if operator in map(short_op, case.ops)]
        is_served = any(split_id(call)[0] == case.id for call in calls for case in own[:1])  # under its other name
        new = {} if is_served else {case.id: case for case in generated_calls(operator, own)}
        served += bool(new.keys() - calls.keys())
        calls |= new
    return calls
