"""Lay tables and causes out as terminal text, Markdown and CSV."""

import csv
import io
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from .causes import Cause
from .text import clip, count, csv_text, markdown, printable, some


@dataclass
class Table:
    """Cells are text, numbers or None. The text is not yet escaped."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]] = field(default_factory=list)

    def head(self, limit: int | None) -> "Table":
        return Table(self.header, self.rows[:limit])

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]

    def csv(self) -> str:
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows(
            [csv_text(cell) if isinstance(cell, str) else cell for cell in row] for row in (self.header, *self.rows)
        )
        return out.getvalue()

    def markdown(self, limit: int | None = None) -> str:
        def line(row: Iterable[Any]) -> str:
            return f"| {' | '.join(markdown(cell) if isinstance(cell, str) else _number(cell) for cell in row)} |\n"

        text = line(self.header) + "|---" * len(self.header) + "|\n" + "".join(map(line, self.rows[:limit]))
        return text + (f"\n{more}\n" if (more := self._more(limit)) else "")

    def terminal(self, width: int, limit: int | None = None, keys: int = 1) -> str:
        """Columns that do not fit continue in a block below, which repeats the first `keys` of them."""
        shown = self.rows[:limit]
        columns = [
            [clip(printable(cell), max(width * 3 // 5, 20)) if isinstance(cell, str) else _number(cell) for cell in col]
            for col in zip(self.header, *shown, strict=True)
        ]
        widths = [max(len(column[0]) + 2, *map(len, column)) + 2 for column in columns]
        blocks = [list(range(keys))]
        for index in range(keys, len(columns)):
            if len(blocks[-1]) > keys and sum(widths[i] for i in [*blocks[-1], index]) - 2 > width:
                blocks.append(list(range(keys)))
            blocks[-1].append(index)
        align = ["left" if any(isinstance(row[i], str) for row in shown) else "right" for i in range(len(columns))]
        text = "\n\n".join(
            tabulate(
                list(zip(*(columns[i] for i in block), strict=True)),
                headers="firstrow",
                disable_numparse=True,
                colalign=[align[i] for i in block] if shown else None,
            )
            for block in blocks
        )
        return text + (f"\n{more}" if (more := self._more(limit)) else "")

    def _more(self, limit: int | None) -> str:
        left = len(self.rows) - len(self.rows[:limit])
        return f"... and {count(left, 'more row')}" if left else ""


def _number(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.3g}"
    # A cosine says what it has to say in its last digits.
    return f"{value:.6g}" if 0.99 < value < 1 else f"{value:.3g}"


def cause_table(causes: list[Cause]) -> Table:
    return Table(
        ["cases", "verdict", "stage", "fault", "cause", "flows", "example"],
        [[len(c.results), c.verdict, c.stage, c.fault, c.title, some(c.flows), c.example.case] for c in causes],
    )


def cause_lines(causes: list[Cause], width: int, limit: int | None = None, brief: bool = False) -> list[str]:
    lines = []
    for cause in causes[:limit]:
        number = f"{len(cause.results):>6}  "
        indent = " " * len(number)
        if brief:
            lines.append(clip(printable(f"{number}{cause.label}: {cause.title}"), width))
            continue
        lines.append(printable(f"{number}{cause.label}, on {some(cause.flows)}"))
        lines += textwrap.wrap(cause.title, max(width, 40), initial_indent=indent, subsequent_indent=indent)
        # Never clipped or wrapped: it is there to be pasted.
        lines.append(indent + printable(cause.example.command or cause.example.case))
    if rest := causes[len(causes[:limit]) :]:
        lines.append(f"        ... and {count(len(rest), 'more cause')}, {count(total(rest), 'case')}")
    return lines


def total(causes: list[Cause]) -> int:
    return sum(len(cause.results) for cause in causes)


def tally(causes: list[Cause]) -> str:
    return f"{count(total(causes), 'case')}, {count(len(causes), 'cause')}"
