"""Reads a TOML file that holds one array of tables, and puts each error down to its line."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from etsuite.reports.results.record import ReportError
from etsuite.reports.store.files import refuse_device

T = TypeVar("T")


class BadKey(Exception):
    """The key at fault, and what is wrong with it."""


def header(name: str) -> re.Pattern[str]:
    return re.compile(rf"""^[ \t]*\[\[\s*["']?{name}["']?\s*\]\]""", re.MULTILINE)


def read_utf8(path: Path, wanted: str) -> str:
    try:
        refuse_device(path)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ReportError(f"{path}: {error.strerror}. Give {wanted}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ReportError(f"{path}:{line}: not UTF-8. Save the file as UTF-8.") from None


def parse_tables(text: str, path: Path, name: str, make: Callable[[dict[str, Any], str], T]) -> list[T]:
    """`make` gets each table with its file and line, and may raise `BadKey`."""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = int(found[1]) if found else len(text.splitlines())
        raise ReportError(f"{path}:{line}: not valid TOML: {error}. Fix that line.") from None

    tables = document.pop(name, [])
    starts = [text.count("\n", 0, found.start()) + 1 for found in header(name).finditer(text)]
    lines = text.split("\n")
    if document or not isinstance(tables, list) or len(tables) != len(starts):
        key = next(iter(document), name)
        raise ReportError(
            f"{path}:{_line_of(key, lines, 1, len(lines) + 1)}: unexpected `{key}`. "
            f"The file holds only entries that start with [[{name}]]."
        )

    made = []
    for table, start, end in zip(tables, starts, [*starts[1:], len(lines) + 1], strict=False):
        try:
            made.append(make(table, f"{path}:{start}"))
        except BadKey as error:
            key, problem = error.args
            raise ReportError(f"{path}:{_line_of(key, lines, start, end)}: {problem}") from None
    return made


def convert(table: dict[str, Any], kind: type[T], keys: str) -> T:
    """`keys` says in a sentence which keys an entry has."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:field `|`\$\.)([^`\[.]+)", str(error))
        raise BadKey(named[1] if named else "", f"{error}. {keys}") from None


def _line_of(key: str, lines: list[str], start: int, end: int) -> int:
    pattern = re.compile(rf"""\s*\[*\s*["']?{re.escape(key)}["']?\s*[=\].]""")
    return next((number for number in range(start, end) if key and pattern.match(lines[number - 1])), start)
