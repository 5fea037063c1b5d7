"""Two flows side by side, on the cases that both ran: `etsuite diff RUN:FLOW RUN:FLOW`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from etsuite.reports.render.layout import Table
from etsuite.reports.results.record import FAILING, TAKEN, Result
from etsuite.reports.results.text import count, outcome_in_words, printable
from etsuite.reports.store.folder import Run, why_partial


@dataclass
class Side:
    label: str
    results: dict[str, Result]  # by case


@dataclass
class SideBySide:
    """Neither flow is the right one, so a difference is no regression."""

    first: Side
    second: Side
    gaps: list[str]  # why the comparison is not whole

    @cached_property
    def pairs(self) -> list[tuple[Result, Result]]:
        others = self.second.results
        return [(result, others[case]) for case, result in self.first.results.items() if case in others]

    def sections(self) -> dict[str, Table]:
        labels = [self.first.label, self.second.label]
        return {
            "verdicts": Table(["case", *labels], list(self._verdicts())),
            "operators": Table(["operator", "taken by", "cases", "example"], list(self._operators())),
            "totals": Table(["figure", "cases", *labels, "ratio"], list(self._totals())),
            "figures": Table(["case", "figure", *labels, "ratio"], self._figures()),
        }

    def as_dict(self) -> dict[str, object]:
        tables = {name: table.records() for name, table in self.sections().items()}
        return {"flows": [self.first.label, self.second.label], "cases": len(self.pairs), "gaps": self.gaps, **tables}

    def terminal(self, width: int, limit: int | None) -> str:
        titles = {
            "verdicts": "Verdicts that differ",
            "operators": "Operators that one backend takes and the other does not",
            "totals": "Over the cases that both took: the median SNR, and the sum of each other figure",
            "figures": "The figures that differ, the largest ratio first",
        }
        tables = {name: table for name, table in self.sections().items() if table.rows}
        if len(self.pairs) == 1:
            tables.pop("figures", None)  # the totals are its figures
        # The flows' names would leave little room for the cells.
        letters = {self.first.label: "A", self.second.label: "B"}
        parts = ["\n".join(printable(f"{letter} is {label}") for label, letter in letters.items())]
        for name, table in tables.items():
            lettered = Table([letters.get(heading, heading) for heading in table.header], table.rows)
            parts.append(f"{titles[name]}\n{lettered.terminal(width, limit)}")
        alone = len(self.first.results) + len(self.second.results) - 2 * len(self.pairs)
        ending = [f"Compared {count(len(self.pairs), 'case')}.", *self.gaps]
        if alone:
            ending.append(f"Left out {count(alone, 'case')} that only one of the flows checked.")
        return "\n\n".join([*parts, printable(" ".join(ending))])

    def _verdicts(self) -> Iterator[list[str]]:
        for first, second in self.pairs:
            if (words := outcome_in_words(first)) != (others := outcome_in_words(second)):
                yield [first.case, words, others]

    def _operators(self) -> Iterator[list[object]]:
        counts: Counter[tuple[str, str]] = Counter()
        examples: dict[tuple[str, str], str] = {}
        for first, second in self.pairs:
            if first.verdict in FAILING or second.verdict in FAILING:
                continue  # a failure does not show what a backend would take
            for side, own, other in ((self.first, first, second), (self.second, second, first)):
                for operator in set(own.taken) - set(other.taken):
                    counts[operator, side.label] += 1
                    examples.setdefault((operator, side.label), own.case)
        for key in sorted(counts, key=lambda key: (-counts[key], key)):
            yield [*key, counts[key], examples[key]]

    def _measured(self) -> Iterator[tuple[str, str, float, float]]:
        for first, second in self.pairs:
            if first.verdict in TAKEN and second.verdict in TAKEN:
                own, others = _figures(first), _figures(second)
                yield from ((first.case, name, own[name], others[name]) for name in own if name in others)

    def _totals(self) -> Iterator[list[object]]:
        by_figure: dict[str, list[tuple[float, float]]] = {}
        for _, name, first, second in self._measured():
            by_figure.setdefault(name, []).append((first, second))
        for name, pairs in by_figure.items():
            sides = [sorted(side) for side in zip(*pairs, strict=True)]
            if name == _SNR:
                yield [name, len(pairs), *(side[len(side) // 2] for side in sides), None]
            elif name.endswith(_ADDED_UP):
                first, second = map(sum, sides)
                yield [name, len(pairs), first, second, _ratio(name, first, second)]

    def _figures(self) -> list[list[object]]:
        differing = [row for row in self._measured() if row[2] != row[3]]
        differing.sort(key=lambda row: -_distance(*row[1:]))
        return [[*row, _ratio(*row[1:])] for row in differing]


_SNR = "SNR dB"
_ADDED_UP = ("_cycles", "_bytes", "_ops")


def _figures(result: Result) -> dict[str, float]:
    counts = {"delegated_ops": sum(result.delegated_ops.values()), "cpu_ops": sum(result.cpu_ops.values())}
    figures = {_SNR: None if result.left_in_float else result.snr_db, "program_bytes": result.pte_bytes}
    return {name: value for name, value in (figures | counts | result.metrics).items() if value is not None}


def _ratio(name: str, first: float, second: float) -> float | None:
    return second / first if first and name != _SNR else None


def _distance(name: str, first: float, second: float) -> float:
    """How many times the one figure is the other. Decibels count as the ratio of the errors that they stand for."""
    if name == _SNR:
        return 10 ** (abs(first - second) / 20)
    small, large = sorted((abs(first), abs(second)))
    return large / small if small else large + 1


def side_by_side(first: tuple[Run, str], second: tuple[Run, str]) -> SideBySide:
    """Each is a run and the name of one of its flows."""
    sides = [_side(*first), _side(*second)]
    runs = {run.folder.resolve(): run for run, _ in (first, second)}
    gaps = [f"The run {run.folder} {reason}." for run in runs.values() for reason in why_partial(run)]
    found = SideBySide(sides[0], sides[1], gaps)
    if not found.pairs:
        gaps.append("The two flows have NO CASE IN COMMON.")
    return found


def _side(run: Run, flow: str) -> Side:
    return Side(flow, {result.case: result for result in run.results if result.flow == flow and result.conclusive})
