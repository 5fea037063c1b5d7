"""Read expectations files and earlier runs into a baseline, and hold results against it."""

import difflib
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from packaging.version import InvalidVersion, Version

from .record import FAILING, VERDICTS, ReportError, Result
from .store import INFO_FILE, RESULTS_FILE, load_run
from .text import first_line

EXECUTION_STAGES = ("run", "compare")
ENTRY_HEADER = re.compile(r"""^[ \t]*\[\[\s*["']?expect["']?\s*\]\]""", re.MULTILINE)


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    """One `[[expect]]` table, as people write it."""

    flow: str
    verdict: str
    cases: list[str]
    stage: str | None = None
    reason: str = ""
    executorch: list[str] | None = None


@dataclass(eq=False)
class Entry:
    """What is expected of some cases of one flow, for one cause."""

    flow: str
    verdict: str
    stage: str
    reason: str
    versions: frozenset[Version] | None  # None: every version
    cases: list[str]
    where: str = ""  # file and line

    @property
    def outcome(self) -> tuple[str, str]:
        return outcome(self.verdict, self.stage)

    @property
    def needs_execution(self) -> bool:
        return self.verdict in FAILING and self.stage in EXECUTION_STAGES

    def holds_for(self, version: Version | None) -> bool:
        return self.versions is None or version in self.versions

    def foresees(self, result: Result) -> bool:
        # Undefined behaviour crashes one night and gives wrong numbers the next.
        if self.verdict == "flaky":
            return result.verdict in FAILING and result.verdict != "not_run"
        return self.outcome == outcome(result.verdict, result.stage)

    def is_silent_on(self, result: Result) -> bool:
        """A good night does not fix a flaky case, nor does one that could not run it fix a failure to run."""
        if self.verdict == "flaky":
            return result.verdict not in FAILING
        return result.verdict == "lowered" and self.needs_execution


@dataclass
class Baseline:
    entries: dict[tuple[str, str], Entry] = field(default_factory=dict)  # by flow and case
    notes: list[str] = field(default_factory=list)

    def apply(self, result: Result) -> Result:
        """A copy of the result that says what the baseline makes of it."""
        entry = self.entries.get(result.key)
        if entry is None or entry.is_silent_on(result):
            return msgspec.structs.replace(result, expected=False, known="", baseline="")
        expected = entry.foresees(result)
        known = entry.reason if expected else ""
        return msgspec.structs.replace(result, expected=expected, known=known, baseline=entry.verdict)


def outcome(verdict: str, stage: str) -> tuple[str, str]:
    """What must be equal for two verdicts to count as the same."""
    return verdict, stage if verdict in FAILING and verdict != "flaky" else ""


def release(version: str) -> Version | None:
    """A version without its local suffix, such as +cpu. None if it is no version."""
    try:
        return Version(Version(version).public)
    except InvalidVersion:
        return None


def load_baseline(paths: Sequence[Path], executorch: str) -> Baseline:
    """Each path is an expectations file, a folder of them, or a run's folder."""
    entries = [entry for path in paths for entry in _read_path(Path(path))]
    check_conflicts(entries)
    by_flow = defaultdict(list)
    for entry in entries:
        by_flow[entry.flow].append(entry)

    baseline = Baseline()
    for flow, own in by_flow.items():
        version = release(executorch)
        if not any(entry.holds_for(version) for entry in own):
            version = _nearest(version, {recorded for entry in own for recorded in entry.versions or ()})
            baseline.notes.append(f"{flow}: no expectations for executorch {executorch}; using those for {version}")
        for entry in own:
            if entry.holds_for(version):
                baseline.entries.update({(flow, case): entry for case in entry.cases})
    return baseline


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ReportError(f"{path}: {error.strerror}. Give an expectations file or a run's folder.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ReportError(f"{path}:{line}: not UTF-8. Save the file as UTF-8.") from None


def parse_entries(text: str, path: Path) -> list[Entry]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = int(found[1]) if found else len(text.splitlines())
        raise ReportError(f"{path}:{line}: not valid TOML: {error}. Mend that line.") from None

    tables = document.pop("expect", [])
    starts = [text.count("\n", 0, header.start()) + 1 for header in ENTRY_HEADER.finditer(text)]
    lines = text.split("\n")
    if document or not isinstance(tables, list) or len(tables) != len(starts):
        key = next(iter(document), "expect")
        raise ReportError(
            f"{path}:{_line_of(key, lines, 1, len(lines) + 1)}: unexpected `{key}`. "
            "The file holds only entries that start with [[expect]]."
        )

    entries = []
    for table, start, end in zip(tables, starts, [*starts[1:], len(lines) + 1], strict=False):
        try:
            entries.append(_entry(table, f"{path}:{start}"))
        except _BadKey as error:
            key, problem = error.args
            raise ReportError(f"{path}:{_line_of(key, lines, start, end)}: {problem}") from None
    return entries


def check_conflicts(entries: list[Entry]) -> None:
    listed: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        for case in entry.cases:
            earlier = listed[entry.flow, case]
            for other in earlier:
                overlap = entry.versions is None or other.versions is None or entry.versions & other.versions
                if overlap and other.outcome != entry.outcome:
                    raise ReportError(
                        f"{entry.where}: {case} on {entry.flow} is {_in_words(entry)} here, and {_in_words(other)} "
                        f"in {other.where}, for the same executorch version. Remove it from one of them."
                    )
            earlier.append(entry)


class _BadKey(Exception):
    """The key at fault, and what is wrong with it."""


def _entry(raw: dict[str, Any], where: str) -> Entry:
    try:
        table = msgspec.convert(raw, _Table)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:field `|`\$\.)([^`\[]+)", str(error))
        mend = "An entry has the texts flow, verdict, stage and reason, and the lists of texts executorch and cases."
        raise _BadKey(named[1] if named else "", f"{error}. {mend}") from None

    verdict = table.verdict.lower()
    allowed = [name for name in VERDICTS if name != "not_run"]
    if verdict not in allowed:
        choices = difflib.get_close_matches(verdict, allowed, n=1) or allowed
        raise _BadKey("verdict", f"{table.verdict!r} is no verdict to expect. Use {' or '.join(choices)}.")
    if verdict in FAILING and verdict != "flaky" and table.stage is None:
        raise _BadKey("verdict", f'an expected {verdict} needs its stage. Add one, such as stage = "compare".')

    versions = None
    if table.executorch is not None:
        versions = frozenset(filter(None, map(release, table.executorch)))
        if not versions or not all(map(release, table.executorch)):
            raise _BadKey("executorch", 'list exact versions, such as ["1.6.0"], or leave the key out to mean all.')
    return Entry(table.flow, verdict, table.stage or "", table.reason, versions, table.cases, where)


def _line_of(key: str, lines: list[str], start: int, end: int) -> int:
    pattern = re.compile(rf"""\s*\[*\s*["']?{re.escape(key)}["']?\s*[=\].]""")
    return next((number for number in range(start, end) if key and pattern.match(lines[number - 1])), start)


def _read_path(path: Path) -> Iterator[Entry]:
    if not path.is_dir():
        yield from parse_entries(read_text(path), path)
    elif not (path / INFO_FILE).exists() and (files := sorted(path.glob("*.toml"))):
        for file in files:
            yield from parse_entries(read_text(file), file)
    else:
        run = load_run(path)
        version = release(run.info.packages.get("executorch", ""))
        versions = frozenset([version]) if version else None
        where = str(path / RESULTS_FILE)
        for result in run.results:
            if result.verdict != "not_run":
                reason = result.known or first_line(result.message)
                verdict = "flaky" if result.baseline == "flaky" else result.verdict
                yield Entry(result.flow, verdict, result.stage, reason, versions, [result.case], where)


def _nearest(running: Version | None, recorded: set[Version]) -> Version:
    if running is None:
        return max(recorded)

    def position(version: Version) -> int:
        return (version.major * 1000 + version.minor) * 1000 + version.micro

    return min(sorted(recorded), key=lambda version: abs(position(version) - position(running)))


def _in_words(entry: Entry) -> str:
    return " at ".join(filter(None, entry.outcome))
