"""Results in words, and the escapes that keep other people's text as text."""

import re
from collections.abc import Iterable

from .record import Result

_LOG_LINES = 15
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


def verdict_at(verdict: str, stage: str) -> str:
    return f"{verdict} at {stage}" if stage else verdict


def describe(result: Result) -> str:
    """A failure as a user reads it."""
    message = printable_lines(result.message)
    if len(message) > _MESSAGE_LINES:
        message[_MESSAGE_LINES:] = [f"... and {count(len(message) - _MESSAGE_LINES, 'more line')} in results.jsonl"]
    head = printable(f"{verdict_at(result.verdict, result.stage)}: {result.case} on {result.flow}")
    lines = [head, *(f"  {line}" for line in message)]

    def note(label: str, text: str) -> None:
        if text:
            lines.append(f"  {label}: {printable(text)}")

    note("worst element", result.worst)
    if result.lost_delegation:
        note("lost delegation", f"the baseline has {result.baseline}")
    elif result.baseline and not result.expected:
        note("baseline", result.baseline + (" at another stage" if result.baseline == result.verdict else ""))
    note("known", result.known)
    if result.suite_fault:
        note("etsuite's fault", "the verdict differs with its shortcuts on. Run with --et-stock, and report it")
    if result.verdict in ("crash", "timeout") and result.log.strip():
        lines += ["  last output:", *(f"    {line}" for line in printable_lines(result.log)[-_LOG_LINES:])]
    note("repeat", result.command)
    return "\n".join(lines)
