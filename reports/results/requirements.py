"""What a user asks of a right program, such as `accuracy>=0.95`."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from etsuite.reports.results.record import Result

_FORM = re.compile(r"\s*([^<>=]*[^<>=\s])\s*(>=|<=)\s*(\S+)\s*")


class Goal(NamedTuple):
    """One requirement."""

    figure: str
    relation: str  # ">=" or "<="
    limit: float

    def holds_for(self, value: float) -> bool:
        """Return whether a value meets the goal. NaN meets none."""
        if self.relation == ">=":
            return value >= self.limit
        return value <= self.limit

    def __str__(self) -> str:
        return f"{self.figure}{self.relation}{self.limit:.12g}"


def parse_goal(text: str) -> Goal:
    """Read a requirement, or raise a ValueError that shows the right form."""
    found = _FORM.fullmatch(text)
    try:
        limit = float(found[3]) if found else math.nan
    except ValueError:
        limit = math.nan
    if not found or not math.isfinite(limit):
        raise ValueError(
            f"{text!r} is no requirement. Give a metric, then >= or <=, then a number without a unit: 'accuracy>=0.95'"
        )
    return Goal(found[1], found[2], limit)


def missed_goals(result: Result, requirements: Iterable[str]) -> dict[Goal, float]:
    """Return each goal that the result misses, with its figure. Raise a LookupError if it has no such figure."""
    figures = {"snr_db": result.snr_db, "pte_bytes": result.pte_bytes, **result.metrics}
    measured = {name: value for name, value in figures.items() if value is not None}
    missed = {}
    for goal in map(parse_goal, requirements):
        name = _name_among(measured, goal)
        if not goal.holds_for(measured[name]):
            missed[goal._replace(figure=name)] = measured[name]
    return missed


def _name_among(measured: Mapping[str, float], goal: Goal) -> str:
    if goal.figure in measured:
        return goal.figure
    alike = [name for name in measured if name.lower() == goal.figure.lower()]
    if len(alike) == 1:
        return alike[0]
    listed = ", ".join(sorted(measured)) or "none"
    raise LookupError(f"{goal} cannot be checked, since there is no metric {goal.figure}. This result has: {listed}")
