"""Makes generated calls: all those of an operator, in which every two choices meet, or the one that an id names."""

import functools
import itertools
import random
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from etsuite.cases.calls import Call
from etsuite.cases.case import GENERATED, MOST_NAMES, Case, split_id
from etsuite.cases.generated.aten_call import as_aten_call, declared_call, live_output, name_of
from etsuite.cases.generated.choices import Choice, chosen, offered

Row = tuple[int, ...]  # positions among the choices, in the order in which they apply

_ORDINARY_TAGS = frozenset({"scalar", "constant", "size1", "unbatched"})  # a case with any other has made a choice
_DTYPE_TAGS = frozenset({"bool", "int32", "int64"})  # some overloads are declared with no other
_RELATIVES = 10  # declared cases that lend their arguments to single choices
_MAX_STARTS = 8  # declared cases of one operator, each with other operands


def call_with_id(case_id: str, declared: Mapping[str, Case]) -> Case | None:
    """Return the generated call with this id, or None if no declared case and choices give it."""
    start_id, labels = split_id(case_id)
    if not labels or start_id not in declared:
        return None
    call = _call_of(declared[start_id])
    return _case(declared[start_id], call, labels) if call else None


def _call_of(case: Case) -> Call | None:
    return as_aten_call(case) or declared_call(case)


def _case(start: Case, call: Call, labels: Sequence[str]) -> Case | None:
    made = chosen(call, labels)
    if made is None or live_output(made) is None:
        return None
    case_id = f"{start.id[:-1]}+{'+'.join(labels)}]"
    ops = tuple(dict.fromkeys((*start.ops, *made.extra_ops)))
    return Case(case_id, made.build, ops=ops, tags=made.tags | {GENERATED}, smoke=False)


def generated_calls(
    operator: str,
    declared: Iterable[Case],
    *,
    pairs: bool = True,
    without: Container[str] = (),
    poor_starts: Container[str] = (),
) -> Iterator[Case]:
    """Yield calls for the declared cases of one operator.

    The first case of each overload meets each choice alone, and then every pair of the paired ones. The others, which
    have other operands, meet each paired choice alone. Without `pairs`, there are only the single choices of the very
    first. No call starts from a case in `without`. One in `poor_starts` gives way to any other with such operands.
    """
    calls = _aten_calls(operator, declared, None if pairs else _RELATIVES, poor_starts)
    overloads: set[str] = set()
    for start, call in _starts(calls)[: _MAX_STARTS if pairs else 1]:
        is_first = name_of(call) not in overloads
        overloads.add(name_of(call))
        if start.id in without:
            continue
        choices = offered(call, list(calls.values()))
        crossing = _Crossing(start, call, [choice for choice in choices if is_first or choice.is_paired])
        yield from crossing.singles()
        if is_first and pairs:
            yield from crossing.pairs()


def single_choices(start: Case) -> Iterator[Case]:
    """Yield a case with each choice alone. If it is no single ATen call, only its operands and neighbours vary."""
    call = _call_of(start)
    if call and "state" not in start.tags:  # trying a call would move the state
        yield from _Crossing(start, call, offered(call)).singles()


def random_call(declared: Sequence[Case], number: int) -> Case:
    """Return a generated call that follows from the number alone."""
    chooser = random.Random(number)
    while True:
        start = chooser.choice(declared)
        call = as_aten_call(start) if start.tags <= _ORDINARY_TAGS else None
        if call is None:
            continue
        choices = offered(call)
        for _ in range(len(choices)):
            row = sorted(chooser.sample(range(len(choices)), chooser.randint(2, 3)))
            case = _Crossing(start, call, choices).case(tuple(row))
            if case:
                return case


def _aten_calls(operator: str, declared: Iterable[Case], most: int | None, last: Container[str]) -> dict[Case, Call]:
    """Return the cases that are one ATen call, the plainest first."""
    plain = [case for case in declared if len(case.ops) <= MOST_NAMES and case.tags <= _ORDINARY_TAGS | _DTYPE_TAGS]
    plain.sort(key=lambda case: (not case.tags <= _ORDINARY_TAGS, not case.id.startswith(f"{operator}[")))
    plain.sort(key=lambda case: case.id in last)
    calls = {case: as_aten_call(case) for case in plain[:most]}
    return {case: call for case, call in calls.items() if call}


def _starts(calls: Mapping[Case, Call]) -> list[tuple[Case, Call]]:
    """Return the first case with each set of operands. The overloads and the declarations take turns."""
    distinct: dict[Any, tuple[Case, Call]] = {}
    for case, call in calls.items():
        operands = tuple((spec.role, spec.shape) for spec in call.tensors)
        distinct.setdefault((name_of(call), operands), (case, call))
    groups: dict[tuple[str, str], list[tuple[Case, Call]]] = {}
    for case, call in distinct.values():
        groups.setdefault((name_of(call), case.id.partition("[")[0]), []).append((case, call))
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*groups.values()))
    return [start for start in in_turn if start]


class _Crossing:
    """The calls that start from one declared case."""

    def __init__(self, start: Case, call: Call, choices: Sequence[Choice]) -> None:
        self._start, self._call, self._choices = start, call, choices
        self.case = functools.cache(self._make)

    def _make(self, row: Row) -> Case | None:
        if len({self._choices[at].factor for at in row}) < len(row):
            return None
        return _case(self._start, self._call, [self._choices[at].label for at in row])

    def _declined(self, row: Iterable[int]) -> list[int]:
        return [at for at in row if self._choices[at].is_often_declined]

    def singles(self) -> Iterator[Case]:
        """Yield a call for each choice alone."""
        return filter(None, (self.case((at,)) for at in range(len(self._choices))))

    def pairs(self) -> Iterator[Case]:
        """Yield calls of up to three paired choices, in which every two meet.

        A choice that is often declined is never the third, since it would hide what the backend does with the pair.
        """
        alone = [at for at, choice in enumerate(self._choices) if choice.is_paired and self.case((at,))]
        # A rank may fit only together with a dimension, and the other way round.
        usable = [at for at, choice in enumerate(self._choices) if at in alone or choice.factor == "rank"]
        pairs = list(itertools.combinations(usable, 2))
        missing = set(pairs)
        for pair in sorted(pairs, key=lambda pair: len(self._declined(pair))):
            if pair not in missing:
                continue
            missing.discard(pair)
            row = self._widened(pair, alone, missing)
            case = self.case(row)
            if case:
                missing.difference_update(self._met(row))
                yield case

    def _met(self, row: Row) -> list[tuple[int, int]]:
        """Return the pairs that a row shows. Beside a choice that is often declined, only those with that one count."""
        declined = self._declined(row)
        return [pair for pair in itertools.combinations(row, 2) if set(declined) <= set(pair)]

    def _widened(self, pair: tuple[int, int], thirds: list[int], missing: set[tuple[int, int]]) -> Row:
        """Return the pair with the third choice that makes most new pairs, if one fits."""
        if not self.case(pair):
            return pair
        rows = [tuple(sorted((*pair, third))) for third in thirds if third not in pair and not self._declined([third])]
        gains = {row: len(missing.intersection(self._met(row))) for row in rows}
        helpful = sorted((row for row in rows if gains[row]), key=lambda row: -gains[row])
        return next((row for row in helpful if self.case(row)), pair)
