"""Lay tables and causes out as terminal text, Markdown and CSV."""

import csv
import io
import itertools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from etsuite.reports.catalogue.causes import Cause
from etsuite.reports.results.text import clip, count, csv_text, markdown, printable, some

ROWS = 20  # of a table in the terminal, without -v
_GAP = "  "


@dataclass
class Table:
    """Cells are text, numbers or None. The text is not yet escaped."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]] = field(default_factory=list)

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
            return f"| {' | '.join(_cell(cell, markdown) for cell in row)} |\n"

        text = line(self.header) + "|---" * len(self.header) + "|\n" + "".join(map(line, self.rows[:limit]))
        return text + self._more(limit, end="\n")

    def without_empty_columns(self) -> "Table":
        kept = [at for at in range(len(self.header)) if any(row[at] is not None for row in self.rows)]
        return Table([self.header[at] for at in kept], [[row[at] for at in kept] for row in self.rows])

    def terminal(self, width: int, limit: int | None = None, keys: int = 1) -> str:
        """A row is never split: cells wrap to fit. If even their words do not fit, each row becomes a paragraph.

        That starts with the first `keys` cells.
        """
        shown = self.rows[:limit]
        cells = [[_cell(cell, printable) for cell in row] for row in (self.header, *shown)]
        widths = _fit(list(zip(*cells, strict=True)), width)
        if widths:
            is_text = [any(isinstance(row[at], str) for row in shown) for at in range(len(widths))]
            lines = [_row_lines(row, widths, is_text) for row in cells]
            lines.insert(1, [_GAP.join("-" * size for size in widths)])
        else:
            lines = [_paragraph(cells[0], row, keys, width) for row in cells[1:]]
        text = "\n".join(line for row in lines for line in row)
        return text + self._more(limit)

    def _more(self, limit: int | None, end: str = "") -> str:
        """Return the line that counts the rows beyond the limit, if there are any."""
        left = len(self.rows) - len(self.rows[:limit])
        return f"\n... and {count(left, 'more row')}{end}" if left else ""


def _fit(columns: list[tuple[str, ...]], width: int) -> list[int]:
    """The widths of the columns, or none if they cannot fit. Each column starts with its heading."""
    least = [min(max(len(word) for cell in col for word in cell.split() or [""]), width * 3 // 5) for col in columns]
    widths = [max(map(len, column)) for column in columns]
    of_cells = [max(size, *map(len, column[1:]), 1) for size, column in zip(least, columns, strict=True)]
    for floors in (of_cells, least):  # headings wrap before cells do
        while sum(widths) + len(_GAP) * (len(widths) - 1) > width:
            wider = [at for at, floor in enumerate(floors) if widths[at] > max(floor, 1)]
            if not wider:
                break
            at = max(wider, key=widths.__getitem__)
            widths[at] = min(widths[at] - 1, width)
        else:
            return widths
    return []


def _row_lines(row: list[str], widths: list[int], is_text: list[bool]) -> list[str]:
    parts = [
        [cell] if len(cell) <= size else textwrap.wrap(cell, size, break_on_hyphens=False)
        for cell, size in zip(row, widths, strict=True)
    ]
    return [
        _GAP.join(
            part.ljust(size) if text else part.rjust(size)
            for part, size, text in zip(line, widths, is_text, strict=True)
        ).rstrip()
        for line in itertools.zip_longest(*parts, fillvalue="")
    ]


def _paragraph(header: list[str], row: list[str], keys: int, width: int) -> list[str]:
    facts = "; ".join(f"{name}: {cell}" for name, cell in zip(header[keys:], row[keys:], strict=True) if cell)
    return [*wrapped(", ".join(row[:keys]), width), *wrapped(facts, width, "    ", "    ")]


def wrapped(text: str, width: int, first: str = "", rest: str = "") -> list[str]:
    """`first` and `rest` start the lines."""
    return textwrap.wrap(
        printable(text), max(width, 40), initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _cell(value: str | float | None, escape: Callable[[str], str]) -> str:
    if isinstance(value, str):
        return escape(value)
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
        lines += wrapped(cause.sentence, width, number, indent)
        lines += wrapped(f"{cause.label}, on {some(cause.flows)}", width, indent, indent)
        # Never clipped or wrapped: it is there to be pasted.
        example = cause.example
        lines.append(indent + printable(example.explain_command or example.command or example.case))
    if rest := causes[len(causes[:limit]) :]:
        lines.append(f"        ... and {count(len(rest), 'more cause')}, {count(total(rest), 'case')}")
    return lines


def total(causes: list[Cause]) -> int:
    return sum(len(cause.results) for cause in causes)


def distinct(causes: list[Cause]) -> list[list[Cause]]:
    """A catalogued fault counts once, even if it gives several verdicts."""
    groups: dict[str | int, list[Cause]] = {}
    for at, cause in enumerate(causes):
        groups.setdefault(cause.catalogued or at, []).append(cause)
    return list(groups.values())


def tally(causes: list[Cause]) -> str:
    return f"{count(total(causes), 'case')}, {count(len(distinct(causes)), 'cause')}"
