"""The `coverage` folder of a run.

Each process that ran a flow's cases has a part there: a gzip stream of JSON lines, flushed after every case, so that
a killed run keeps what it had. The backend's text is stored once, under its digest. Merging is copying files.
"""

import gzip
import hashlib
import itertools
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from etsuite.reports.results.record import ReportError
from etsuite.reports.store.files import COVERAGE_FOLDER, replace_file, writing

UNSTEADY = ""  # in the place of the digest of a file that was edited during the run
_FORMAT = 1
_PART, _SOURCES = ".jsonl.gz", ".sources.gz"
_GZIP = 31


class Header(msgspec.Struct):
    flow: str
    settings: dict[str, str]
    data: dict[str, str]
    sources: str = ""  # the digest that names their file
    format: int = _FORMAT
    borrowed: list[str] = []  # as in a Snapshot


class _Entry(msgspec.Struct, omit_defaults=True):
    case: str
    file: str
    sets: list[int] | None  # positions in the list of all `new_sets` so far
    new_sets: list[tuple[str, str]] = []  # a file, and its lines in hexadecimal. Most cases repeat another's
    shared: list[int] = []
    modules: dict[str, str] = {}
    versions: dict[str, str] = {}


@dataclass
class Reached:
    """One result's entry, on its way to the process that writes the run's folder."""

    part: str
    start: tuple[Header, dict[str, str]] | None  # with a part's first entry: its header and the backend's text
    case: str
    file: str  # the digest of the file that holds the case
    lines: dict[str, int] | None = None  # None if they are not known
    shared: dict[str, int] = field(default_factory=dict)  # lines that ran before any case, and count for all
    modules: dict[str, str] = field(default_factory=dict)  # the digests of files that count whole, and for all
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class Part:
    header: Header
    sources: dict[str, str]
    sets: list[tuple[str, int]] = field(default_factory=list)
    cases: dict[str, list[int]] = field(default_factory=dict)  # positions in `sets`
    files: dict[str, str] = field(default_factory=dict)  # by case
    untraced: set[str] = field(default_factory=set)  # cases
    shared: set[int] = field(default_factory=set)
    modules: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)


class PartWriter:
    def __init__(self, run: Path, first: Reached) -> None:
        assert first.start
        header, sources = first.start
        folder, text = run / COVERAGE_FOLDER, msgspec.json.encode(sources)
        header.sources = hashlib.sha256(text).hexdigest()[:16]
        with writing(folder):
            folder.mkdir(exist_ok=True)
        if not (path := folder / f"{header.sources}{_SOURCES}").exists():
            replace_file(path, [gzip.compress(text, 6)])
        self._path = folder / f"{first.part}{_PART}"
        self._stream = zlib.compressobj(wbits=_GZIP)
        self._positions: dict[tuple[str, int], int] = {}
        self._is_damaged = False
        self._write(header)

    def add(self, reached: Reached) -> None:
        entry = _Entry(reached.case, reached.file, None, modules=reached.modules, versions=reached.versions)

        def position(item: tuple[str, int]) -> int:
            if item not in self._positions:
                self._positions[item] = len(self._positions)
                entry.new_sets.append((item[0], f"{item[1]:x}"))
            return self._positions[item]

        entry.shared = sorted(map(position, reached.shared.items()))
        if reached.lines is not None:
            entry.sets = sorted(map(position, reached.lines.items()))
        self._write(entry)

    def _write(self, record: Header | _Entry) -> None:
        if self._is_damaged:  # nothing can be read after a write that failed
            return
        self._is_damaged = True
        with writing(self._path), open(self._path, "ab") as file:
            line = msgspec.json.encode(record) + b"\n"
            file.write(self._stream.compress(line) + self._stream.flush(zlib.Z_SYNC_FLUSH))
        self._is_damaged = False


def has_parts(run: Path) -> bool:
    return any((run / COVERAGE_FOLDER).glob(f"*{_PART}"))


def load_parts(run: Path) -> list[Part]:
    paths = sorted((run / COVERAGE_FOLDER).glob(f"*{_PART}"))
    if not paths:
        raise ReportError(f"{run} has no record of the lines that its cases reach. To fix: make it with --et-coverage")
    sources: dict[str, dict[str, str]] = {}
    parts = []
    for path in paths:
        try:
            # What follows the last line break is empty, or was cut off.
            if lines := zlib.decompressobj(_GZIP).decompress(path.read_bytes()).split(b"\n")[:-1]:
                header = msgspec.json.decode(lines[0], type=Header)
                if header.format > _FORMAT:
                    raise ReportError(f"{path} was written by a later etsuite. Upgrade etsuite.")
                if header.sources not in sources:
                    text = gzip.decompress(path.with_name(f"{header.sources}{_SOURCES}").read_bytes())
                    sources[header.sources] = msgspec.json.decode(text, type=dict[str, str])
                parts.append(_read_entries(Part(header, sources[header.sources]), lines[1:]))
        except (OSError, EOFError, ValueError, zlib.error, msgspec.DecodeError) as error:
            raise ReportError(f"{path} cannot be read: {error}. Restore the run, or record it again.") from None
    return parts


def _read_entries(part: Part, lines: Iterable[bytes]) -> Part:
    for entry in map(msgspec.json.Decoder(_Entry).decode, lines):
        part.sets += [(file, int(digits, 16)) for file, digits in entry.new_sets]
        part.cases.setdefault(entry.case, []).extend(entry.sets or ())  # a test has an entry for each of its calls
        part.files[entry.case] = entry.file
        if entry.sets is None:
            part.untraced.add(entry.case)
        part.shared.update(entry.shared)
        part.modules |= entry.modules
        part.versions |= entry.versions
    return part


def copy_parts(runs: Iterable[Path], out: Path) -> None:
    """Copy the runs' records of lines into another run's folder."""
    for run, kind in itertools.product(runs, (_SOURCES, _PART)):
        for path in (run / COVERAGE_FOLDER).glob(f"*{kind}"):
            with writing(out / COVERAGE_FOLDER):
                (out / COVERAGE_FOLDER).mkdir(exist_ok=True)
                shutil.copyfile(path, out / COVERAGE_FOLDER / path.name)
