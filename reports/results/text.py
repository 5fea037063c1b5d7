"""Results in words, and the escapes that keep other people's text as text."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath

from etsuite.reports.results.changes import LOSSES, WORSE
from etsuite.reports.results.comparison import Judged
from etsuite.reports.results.record import COLUMNS, FAILING, Column, Culprit, Result

NOT_CHECKED = "not checked here"
LOG_LINES = 15
_MESSAGE_LINES = 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, line separators, direction overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Brackets and inner underscores, which fill case ids, are left alone wherever Markdown gives them no meaning.
_MARKDOWN = re.compile(r"[\\`*~|$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


def printable(text: str) -> str:
    """One line that cannot steer a terminal: control characters are spelled out."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), _COLOUR.sub("", text))


def printable_lines(text: str) -> list[str]:
    return [printable(line.rstrip("\r").expandtabs(4)) for line in text.strip("\r\n").split("\n")] if text else []


def first_line(text: str) -> str:
    return printable(text.strip().partition("\n")[0].strip())


@lru_cache(maxsize=2**16)  # the same ids, flows and verdicts fill every table
def markdown(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def csv_text(text: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe as text, never as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: max(width - 3, 1)] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str], limit: int = 4) -> str:
    names = list(names)
    rest = len(names) - limit
    return ", ".join(names) if rest <= 1 else f"{', '.join(names[:limit])} and {rest:,} more"


def in_a_sentence(title: str) -> str:
    """Return a heading without its capital letter, unless it starts with one such as SNR."""
    return title if title[:2].isupper() else title[:1].lower() + title[1:]


def numbers_from(result: Result) -> str:
    """Return a result's kind of evidence, with its runner's name if it has one: "device (my board)"."""
    if result.runner:
        return f"{result.evidence} ({result.runner})"
    return result.evidence


def verdict_at(verdict: str, stage: str) -> str:
    return f"{verdict} at {stage}" if stage else verdict


def marked_verdict(result: Result) -> str:
    """The verdict as tables count it: apart from the rest, where the plain word would claim too much."""
    if result.skipped:
        return NOT_CHECKED
    return f"{result.verdict} (in float)" if result.left_in_float else result.verdict


def outcome_in_words(result: Result) -> str:
    """The marked verdict, with its stage if it is a failure."""
    return verdict_at(marked_verdict(result), result.stage if result.verdict in FAILING else "")


def place(culprit: Culprit) -> str:
    """For example "ConvertToClampPass, convert_to_clamp_pass.py:25"."""
    return full_place(culprit.name, PurePath(culprit.file).name, culprit.line)


def label_of_culprit(culprit: Culprit | None) -> str:
    """Return the words for the place where a catalogued fault is caused."""
    return "caused in" if culprit and culprit.confirmed else "probably caused in"


def full_place(name: str, file: str, line: int) -> str:
    """A CPU kernel has only a name, since its source is not installed."""
    return f"{name}, {file}:{line}" if file else name


def cell(result: Result, column: Column) -> str | float | None:
    """Return what a table holds for a result in a column."""
    value = getattr(result, column.name)
    if column.name == "culprit":
        return place(value) if value else ""
    if isinstance(value, list):
        return " ".join(map(str, value))
    return value


def cell_text(result: Result, column: Column) -> str:
    value = cell(result, column)
    return "" if value is None else str(value)


def suite_fault_in_words(result: Result) -> str:
    if result.suite_error:
        return f"its own code raised {first_line(result.suite_error)}"
    return "the verdict differs with its shortcuts on; --et-stock turns them off" if result.suite_fault else ""


def describe(result: Result, traceback: str = "") -> str:
    """A failure as a user reads it. `traceback` is shown under the message: the result's own, or a part of it."""
    message = printable_lines(result.message)
    if len(message) > _MESSAGE_LINES:
        message[_MESSAGE_LINES:] = [f"... and {count(len(message) - _MESSAGE_LINES, 'more line')} in results.jsonl"]
    where = f" in {place(result.culprit)}" if result.culprit else ""
    head = printable(f"{verdict_at(marked_verdict(result), result.stage)}{where}: {result.case} on {result.flow}")
    lines = [head, *(f"  {line}" for line in [*message, *printable_lines(traceback)])]

    def note(label: str, text: str) -> None:
        if text:
            lines.append(f"  {label}: {printable(text)}")

    note("worst element", result.worst)
    baseline = verdict_at(result.baseline, result.baseline_stage)
    if result.verdict in FAILING and not result.expected and not result.has_change("failing_worse"):
        note("baseline", f"{baseline}, but another: {result.baseline_message}" if result.baseline_message else baseline)
    for change in result.changes:
        if change.kind in LOSSES or change.kind == "failing_worse":
            note(in_a_sentence(WORSE[change.kind]), f"{change.new}, and the baseline has {change.old}")
    note("record it", result.update_command)
    for column in COLUMNS:
        if column.label:
            note(in_a_sentence(column.label), cell_text(result, column))
    note("fault", result.fault and f"{result.fault_title} (etsuite faults {result.fault})")
    if result.fault_culprit:
        note(label_of_culprit(result.fault_culprit), place(result.fault_culprit))
    note("workaround", result.workaround)
    for sentence in result.unchecked:
        note("not checked", sentence)
    if result.suite_fault:
        note("etsuite's fault, please report it", suite_fault_in_words(result))
    if result.verdict in ("crash", "timeout") and result.log.strip():
        lines += ["  last output:", *(f"    {line}" for line in printable_lines(result.log)[-LOG_LINES:])]
    note("repeat", result.command)
    return "\n".join(lines)


def quantized_share(result: Judged) -> str:
    if not result.quantized_ops:
        return "nothing quantized"
    return f"{result.quantized_ops} of {count(result.quantized_ops + (result.float_ops or 0), 'operator')} quantized"
