"""Edit an expectations file without disturbing what people wrote in it."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit
from packaging.version import Version

from .expectations import ENTRY_HEADER, Entry, check_conflicts, parse_entries, read_text
from .files import refuse_run_file, replace_file, writing

_PREAMBLE = "# Written by `etsuite expect`, which keeps your comments and reasons.\n"
_ARRAY_TOKEN = re.compile(r"""\"\"\".*?\"\"\"|'''.*?'''|"(?:[^"\\]|\\.)*"|'[^']*'|#[^\n]*|\n""", re.DOTALL)


@dataclass
class _Source:
    """An entry as it was read."""

    versions: frozenset[Version] | None
    cases: list[str]
    quantization: tuple[int | None, int | None]
    above: str  # the comment that touches its header
    body: str
    below: str = ""  # comments that stand apart, and outlive the entry


@dataclass
class _CaseComments:
    above: list[str] = field(default_factory=list)
    beside: str = ""


class ExpectationsFile:
    """Change `entries`, then `save`. An entry that did not change is written back as it was.

    tomlkit sees one changed entry at a time: it files a comment under the table before it, and its arrays take
    quadratic time to edit.
    """

    def __init__(self, path: Path) -> None:
        refuse_run_file(path)
        self.path = path
        self._text = read_text(path) if path.exists() else ""
        self.entries = parse_entries(self._text, path)
        check_conflicts(self.entries)
        self._sources: dict[Entry, _Source] = {}
        self._comments: dict[tuple[str, tuple[str, str], str], _CaseComments] = defaultdict(_CaseComments)

        starts = [header.start() for header in ENTRY_HEADER.finditer(self._text)]
        self._preamble, above = _detach_comment(self._text[: starts[0]] if starts else self._text + "\n")
        if not self._preamble:  # a comment that opens the file is about the file
            self._preamble, above = above, ""
        for entry, start, end in zip(self.entries, starts, [*starts[1:], None], strict=False):
            rest, next_above = _detach_comment(self._text[start:end]) if end else (self._text[start:], "")
            body, below = _detach_tail(rest)
            self._sources[entry] = _Source(entry.versions, list(entry.cases), entry.quantization, above, body, below)
            above = next_above

    def has_comment(self, entry: Entry) -> bool:
        source = self._sources.get(entry)
        return bool(source and (source.above or "#" in _ARRAY_TOKEN.sub(_only_comments, source.body)))

    def save(self) -> bool:
        """Write the file if anything changed, and say whether it did. An entry with no cases goes."""
        changed = [entry for entry in self.entries if self._changed(entry)]
        if not changed:
            return False
        for entry in changed:
            if self.has_comment(entry):
                self._collect_comments(entry)

        blocks = []
        for entry in self.entries:
            source = self._sources.get(entry)
            if entry.cases:
                blocks.append((source.above if source else "") + self._body(entry, source))
            if source and source.below:
                blocks.append(source.below)
        preamble = self._preamble if self._text else _PREAMBLE
        text = "\n".join(block.strip("\n") + "\n" for block in [preamble, *blocks] if block.strip())
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(self.path, [text.encode()])
        return True

    def _changed(self, entry: Entry) -> bool:
        source = self._sources.get(entry)
        if source is None:
            return bool(entry.cases)
        return (source.versions, source.cases, source.quantization) != (entry.versions, entry.cases, entry.quantization)

    def _body(self, entry: Entry, source: _Source | None) -> str:
        if source and not self._changed(entry):
            return source.body
        document = tomlkit.parse(source.body if source else "[[expect]]\n")
        table = document["expect"][0]
        if source is None:
            table.update(flow=entry.flow, verdict=entry.verdict)
            if entry.stage:
                table["stage"] = entry.stage
            if entry.reason:
                table["reason"] = entry.reason
        if entry.versions and (source is None or source.versions != entry.versions):
            table["executorch"] = [str(version) for version in sorted(entry.versions)]
        if source is None or source.cases != entry.cases:
            table["cases"] = tomlkit.array(self._case_list(entry))
        if entry.quantization != (source.quantization if source else (None, None)):
            cases = table.item("cases")
            del table["cases"]  # the long list stays last
            for key, number in zip(("quantized_ops", "float_ops"), entry.quantization, strict=True):
                if number is None:
                    table.pop(key, None)
                else:
                    table[key] = number
            table["cases"] = cases
        return tomlkit.dumps(document)

    def _case_list(self, entry: Entry) -> str:
        lines = []
        for case in entry.cases:
            comments = self._comments[entry.flow.casefold(), entry.outcome, case]
            # Spelled out here, since tomlkit writes ESC as \e, which tomllib does not read.
            quoted = re.sub(r'["\\\x00-\x1f\x7f]', lambda found: f"\\u{ord(found[0]):04x}", case)
            lines += [*comments.above, f'"{quoted}",  {comments.beside}'.rstrip()]
        return "[\n" + "".join(f"    {line}\n" for line in lines) + "]"

    def _collect_comments(self, entry: Entry) -> None:
        """Comments inside a list of cases follow their case to whichever entry now has it."""
        source = self._sources[entry]
        array = tomlkit.parse(source.body)["expect"][0]["cases"].as_string()
        cases = iter(source.cases)
        waiting: list[str] = []
        last, same_line = None, False
        for token in _ARRAY_TOKEN.findall(array):
            if token == "\n":
                same_line = False
            elif not token.startswith("#"):
                last, same_line = self._comments[entry.flow.casefold(), entry.outcome, next(cases)], True
                last.above, waiting = waiting, []
            elif last and same_line:
                last.beside = token
            else:
                waiting.append(token)
        if last:
            last.above += waiting


def _only_comments(token: re.Match[str]) -> str:
    return token[0] if token[0].startswith("#") else ""


def _detach_comment(text: str) -> tuple[str, str]:
    """Split off the comment lines that end the text."""
    lines = text.splitlines(keepends=True)
    cut = len(lines)
    while cut and lines[cut - 1].lstrip().startswith("#"):
        cut -= 1
    return "".join(lines[:cut]), "".join(lines[cut:])


def _detach_tail(text: str) -> tuple[str, str]:
    """Split off the comments and blank lines that end the text."""
    lines = text.splitlines(keepends=True)
    cut = len(lines)
    while cut and lines[cut - 1].lstrip()[:1] in ("", "#"):
        cut -= 1
    return "".join(lines[:cut]), "".join(lines[cut:])
