"""Puts cases in the order of what each is likely to tell, for the time that it takes.

A case is worth more the nearer it is to the edit, and the less it has in common with those before it. So the first
few cover many operators, and the first few of an operator cover many of its choices.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy

from etsuite.cases.case import MOST_NAMES, split_id
from etsuite.reach.aim import Aim, words_of
from etsuite.reports.results.record import FAILING

_FADING = 0.3  # of a feature's worth, each time that a case has it
_WORD_FADING = 0.9  # the same for a word of the edit. Many, such as `first` or `tensor`, are in an id by chance
_HALF_AFTER = 12  # cases of a topic, its next one is worth half as much
_CHOICE_WORTH = 2.5  # of a generated call's choice, where any other feature has 1
_OF_ITS_START = 0.25  # the share that a generated call has in the nearness of the case that it starts from
_ALMOST_ALONE = 3.0  # is added for a case that alone runs an edited line, and for the calls that start from it
_ANY_CASE, _SMOKE_CASE = 0.005, 0.03  # the weight of one that nothing points to
_NAMED_DTYPE = 0.2  # is added for a dtype of the edit, whatever the operator

# A case with such a tag is often declined, or is about a corner. A word of the edit makes up for that.
_BY_TAG = {
    "empty": 0.3, "nonfinite": 0.3, "float64": 0.2, "bfloat16": 0.35, "float16": 0.7, "int8": 0.4, "uint8": 0.4,
    "int16": 0.4, "int32": 0.6, "int64": 0.4, "bool": 0.5, "dynamic": 0.7, "high_rank": 0.8, "large_int": 0.5,
    "big": 0.4,
}  # fmt: skip
_DTYPES = frozenset({"float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"})
_GENERATED = 0.6  # someone had a reason to write any other case
_BY_VERDICT: dict[str, float] = {**dict.fromkeys(FAILING, 0.03), "unsupported": 0.1, "fallback": 0.6}
_BY_VERDICT_IF_PARTITIONING = {**_BY_VERDICT, "unsupported": 1.5, "fallback": 1.5}


@dataclass(frozen=True)
class Prospect:
    """What is known of a case before it runs."""

    id: str
    ops: tuple[str, ...] = ()
    tags: frozenset[str] = frozenset()
    smoke: bool = False
    seconds: float = 1.0
    verdict: str = ""  # in a baseline. For a generated call, that of the case which it starts from


@dataclass(frozen=True)
class _Choice:
    """That a generated call makes a choice: from this start, or from any."""

    label: str
    start: str = ""


class _Fading:
    """The sum of what each case has, where a thing is worth less each time that a case with it is taken."""

    def __init__(self, rows: Sequence[Mapping[Hashable, float]], fading: float) -> None:
        self._rows, self._fading, self._holders = rows, fading, _positions(rows)
        self._left = {thing: worth for row in rows for thing, worth in row.items()}
        self.sums = numpy.array([sum(row.values(), 0.0) for row in rows])

    def take(self, at: int) -> None:
        for thing in self._rows[at]:
            self.sums[self._holders[thing]] -= self._left[thing] * (1 - self._fading)
            self._left[thing] *= self._fading


def most_telling_first(prospects: Sequence[Prospect], aim: Aim) -> list[str]:
    """Return the ids in order. The same input gives the same order in every process."""
    prospects = sorted(prospects, key=lambda prospect: prospect.id)
    operators = [max(prospect.ops, key=aim.weight_of, default="") for prospect in prospects]
    pairs = list(zip(prospects, operators, strict=True))
    worth = numpy.array([_weight(*pair, aim) for pair in pairs])
    topics = _topics(prospects, operators)
    features = [_features(*pair) for pair in zip(prospects, topics, strict=True)]
    shares = numpy.array([len(own) ** -0.5 for own in features])
    novelty = _Fading(features, _FADING)
    words = _Fading([_shared_words(*pair, aim) for pair in pairs], _WORD_FADING)
    of_topic = _positions([[topic] for topic in topics])

    taken = dict.fromkeys(of_topic, 0)
    order = []
    for _ in prospects:
        scores = worth * (0.1 + novelty.sums * shares) * (1 + numpy.minimum(2.0, words.sums))
        best = int(scores.argmax())
        order.append(prospects[best].id)
        novelty.take(best)
        words.take(best)
        count = taken[topics[best]] = taken[topics[best]] + 1
        worth[of_topic[topics[best]]] *= (_HALF_AFTER + count - 1) / (_HALF_AFTER + count)
        worth[best] = -numpy.inf
    return order


def _topics(prospects: Sequence[Prospect], operators: Sequence[str]) -> list[str]:
    """Return what each case counts as a try of: its main operator, as a rule.

    The variants of a case of several operators count against that case. Or else they would use up one operator's turns.
    """
    of_several = {prospect.id for prospect in prospects if len(prospect.ops) > MOST_NAMES}
    starts = (split_id(prospect.id) for prospect in prospects)
    pairs = zip(starts, operators, strict=True)
    return [start if choices and start in of_several else operator for (start, choices), operator in pairs]


def _weight(prospect: Prospect, operator: str, aim: Aim) -> float:
    start, choices = split_id(prospect.id)
    nearness = aim.cases.get(start, 0.0)
    weight = _SMOKE_CASE if prospect.smoke else _ANY_CASE
    weight += nearness * (_OF_ITS_START if choices else 1) + _ALMOST_ALONE * nearness**4
    weight += aim.weight_of(operator) ** 2
    if not aim.dtypes.isdisjoint(prospect.tags):
        weight += _NAMED_DTYPE
    by_verdict = (_BY_VERDICT_IF_PARTITIONING if aim.is_partitioning else _BY_VERDICT).get(prospect.verdict, 1.0)
    if choices:
        by_verdict = _GENERATED * by_verdict**0.5
    return weight * _by_tags(prospect, aim) * by_verdict / prospect.seconds


def _by_tags(prospect: Prospect, aim: Aim) -> float:
    """Return the share of its weight that a case keeps, for the unusual tags that the edit does not speak of."""
    unusual = (tag for tag in sorted(prospect.tags - aim.dtypes) if aim.words.get(tag, 0.0) < 1)
    share = math.prod(_BY_TAG.get(tag, 1.0) for tag in unusual)
    _, choices = split_id(prospect.id)
    is_taken = prospect.verdict == "pass" and _BY_TAG.keys().isdisjoint(words_of(" ".join(choices)))
    is_about_its_dtype = aim.words.get("dtype", 0.0) >= 1 and not _DTYPES.isdisjoint(prospect.tags)
    return share**0.5 if aim.is_partitioning or is_taken or is_about_its_dtype else share


def _shared_words(prospect: Prospect, operator: str, aim: Aim) -> dict[Hashable, float]:
    """Return the edit's words that a case has too, with their weights. The word `dtype` stands for each dtype."""
    own = words_of(f"{prospect.id} {' '.join(prospect.tags)}") - words_of(operator) - {"dtype"}
    weights = {word: aim.words.get(word, 0.0) for word in sorted(own)}
    for dtype in sorted(_DTYPES & prospect.tags):
        weights[dtype] = max(weights[dtype], aim.words.get("dtype", 0.0))
    return {word: weight for word, weight in weights.items() if weight}


def _features(prospect: Prospect, topic: str) -> dict[Hashable, float]:
    """Return what a case shows: its operators, and for its topic its declaration, its choices and their pairs."""
    start, choices = split_id(prospect.id)
    stem, _, label = start.removesuffix("]").partition("[")
    made: list[Hashable] = [_Choice(choice, owner) for choice in choices for owner in (start, "")]
    if len(choices) > 1:  # the others may hide what one of them does
        made = made[::2]
    if not choices:  # someone wrote it for a reason of its own
        choices = [*re.split(r"-(?=[A-Za-z])", label), prospect.id]
    own = [stem, *prospect.ops, *choices, *itertools.combinations(choices, 2), *sorted(prospect.tags)]
    features = [*prospect.ops, *made, *((topic, feature) for feature in own)]
    return {feature: _CHOICE_WORTH if isinstance(feature, _Choice) else 1.0 for feature in features}


def _positions(rows: Sequence[Iterable[Hashable]]) -> dict[Hashable, numpy.ndarray]:
    found = defaultdict(list)
    for at, row in enumerate(rows):
        for item in row:
            found[item].append(at)
    return {item: numpy.array(positions) for item, positions in found.items()}
