"""A run's folder: run.json, and results.jsonl with one line per result."""

import gc
import math
import os
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from etsuite.reports.results.record import FORMAT_VERSION, Key, ReportError, Result, RunInfo
from etsuite.reports.results.text import count
from etsuite.reports.store.files import (
    INFO_FILE,
    RESULTS_FILE,
    append_lines,
    as_json_file,
    refuse_device,
    replace_file,
    writing,
)
from etsuite.reports.store.migration import info_from_format_1, result_from_format_1, result_from_format_2

_Record = TypeVar("_Record", Result, RunInfo)


@dataclass
class Run:
    folder: Path
    info: RunInfo
    results: list[Result]
    warnings: list[str] = field(default_factory=list)


class RunWriter:
    """Writes a run as it goes, so that a killed process loses no finished result.

    A result that could not be written, for a full disk or a Ctrl-C, is written by the next `add` or `finish`.
    """

    def __init__(self, folder: Path, info: RunInfo) -> None:
        self._attach(folder, info, [])
        _claim(self.folder, info)

    @classmethod
    def resume(cls, folder: Path) -> Self:
        """Reopen an interrupted run. `results` holds what it had finished."""
        run = load_run(folder)
        writer = cls.__new__(cls)
        writer._attach(folder, run.info, [result for result in run.results if result.verdict != "not_run"])
        writer.info.complete = False
        # The results go first: run.json must not claim a format that they do not have yet.
        replace_file(writer.folder / RESULTS_FILE, map(_line, writer.results))
        writer.save_info()
        return writer

    def _attach(self, folder: Path, info: RunInfo, results: list[Result]) -> None:
        self.folder = Path(folder).absolute()  # a test may change the working directory
        self.info = info
        self.results = results
        self._written = len(results)
        self._lock = threading.RLock()

    def save_info(self) -> None:
        with self._lock:
            replace_file(self.folder / INFO_FILE, [_info_bytes(self.info)])

    def add(self, result: Result) -> None:
        result = _storable(result)
        with self._lock:
            self.results.append(result)
            self._write_results()

    def forget(self, keys: Collection[Key]) -> None:
        """Drop the results with these keys, for a test that starts again."""
        with self._lock:
            kept = [result for result in self.results if result.key not in keys]
            if len(kept) < len(self.results):
                replace_file(self.folder / RESULTS_FILE, map(_line, kept))
                self.results, self._written = kept, len(kept)

    def finish(self, interrupted: bool = False) -> Run:
        """Account for every planned case, and say whether the run is complete. If it raises, it can be called again."""
        with self._lock:
            self.results += _unreached(_storable(self.info), self.results)
            self._write_results()
            results = _latest(self.results)
            self.info.complete = not interrupted and all(result.verdict != "not_run" for result in results)
            self.save_info()
            return Run(self.folder, self.info, results)

    def _write_results(self) -> None:
        # After a failed attempt this may repeat a line, of which a reader keeps the later.
        append_lines(self.folder / RESULTS_FILE, map(_line, self.results[self._written :]))
        self._written = len(self.results)


def save_run(run: Run) -> None:
    """Store a whole run, made of loaded results, in a folder that holds none."""
    _claim(run.folder, run.info)
    with _released_on_failure(run.folder):
        replace_file(run.folder / RESULTS_FILE, map(_line, run.results))
        replace_file(run.folder / INFO_FILE, [_info_bytes(run.info)])


def why_partial(run: Run, *, shard_is_whole: bool = False) -> list[str]:
    """Why the run cannot stand for a whole selection of cases. Each reason follows the words "the run"."""
    reasons = []
    if not run.info.complete:
        unreached = sum(result.verdict == "not_run" for result in run.results)
        if unreached:
            reasons.append(f"is INCOMPLETE: {unreached:,} of {count(len(run.results), 'case')} not run")
        elif run.results:
            reasons.append("is INCOMPLETE: it was cut short, or lacks a shard or a test file")
        else:
            reasons.append("is INCOMPLETE: it ended before its first case")
    elif not any(result.conclusive for result in run.results):
        reasons.append("CHECKED NO CASE")
    if run.info.shard and run.info.is_one_of_several and not shard_is_whole:
        reasons.append("is only shard {}/{}: etsuite merge joins it with the others".format(*run.info.shard))
    return reasons


def load_run(folder: Path, *, lean: bool = False) -> Run:
    """Read a run, finished or not. A planned case that has no line is `not_run`.

    `lean` leaves out the bulky fields that no report shows: `ops`, `shapes`, `stage_seconds` and the I/O quantization.
    """
    folder = Path(folder)
    run = Run(folder, load_info(folder), [])
    with gc_paused():
        results = _read_results(folder / RESULTS_FILE, run.warnings)
        if run.info.format_version < 2:
            results = map(result_from_format_1, results)
        if run.info.format_version < 3:
            results = map(result_from_format_2, results)
        run.info.format_version = FORMAT_VERSION
        run.results = _latest(map(_lean, results) if lean else results)
        run.results += _unreached(run.info, run.results)
    unreached = sum(result.verdict == "not_run" for result in run.results)
    if unreached or not run.info.complete:
        run.info.complete = False
        detail = f": {unreached} of {len(run.results)} cases were not run" if unreached else ""
        run.warnings.append(f"{folder}: the run is incomplete{detail}")
    return run


def load_info(folder: Path) -> RunInfo:
    path = folder / INFO_FILE
    with _reading(path):
        data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            line = data.partition(b'"format_version"')[0].count(b"\n") + 1
            raise ReportError(
                f"{path}:{line}: this run has format {version}, and this etsuite reads up to {FORMAT_VERSION}. "
                "Upgrade etsuite."
            )
        info = msgspec.json.decode(data, type=RunInfo)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ReportError(
            f"{path}:{_error_line(data, error)}: not a description of a run: {error}. Restore the file, or run again."
        ) from None
    if version < 2:
        info_from_format_1(info)
    return info


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        refuse_device(path)
        yield
    except OSError as error:
        raise ReportError(
            f"{path.parent} is not a run: {path}: {error.strerror}. "
            f"Give the folder that holds a run's {INFO_FILE} and {RESULTS_FILE}."
        ) from None


@contextmanager
def gc_paused() -> Iterator[None]:
    """Results hold no cycles, and scanning them over and over doubles the time that a large run takes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Versioned(msgspec.Struct):
    format_version: int


def _claim(folder: Path, info: RunInfo) -> None:
    taken = ReportError(f"{folder} already holds a run, which is never overwritten. Choose another folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(folder / INFO_FILE):
            raise taken
        try:
            (folder / RESULTS_FILE).touch(exist_ok=False)  # of two runs that race for the folder, one gets here
        except FileExistsError:
            raise taken from None
    with _released_on_failure(folder):
        replace_file(folder / INFO_FILE, [_info_bytes(msgspec.structs.replace(info, complete=False))])


@contextmanager
def _released_on_failure(folder: Path) -> Iterator[None]:
    """For a folder that we just claimed, and that holds no result of its own: the same command can then be repeated."""
    try:
        yield
    except BaseException:
        for name in (INFO_FILE, RESULTS_FILE):
            (folder / name).unlink(missing_ok=True)
        raise


def _read_results(path: Path, warnings: list[str]) -> Iterator[Result]:
    decode = msgspec.json.Decoder(Result).decode
    with _reading(path), open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if line.isspace():
                    continue
                if line.endswith(b"\n"):
                    raise ReportError(f"{path}:{number}: not a result: {error}. Fix or delete that line.") from None
                warnings.append(f"{path}:{number}: the last line is cut off, and was left out")


def _lean(result: Result) -> Result:
    result.ops, result.stage_seconds, result.input_quant, result.output_quant = [], {}, [], []
    result.shapes = []
    return result


def _error_line(data: bytes, error: Exception) -> int:
    """msgspec gives a byte offset for bad syntax, and a key for a bad value."""
    text = str(error)
    if "(byte " in text:
        data = data[: int(text.rpartition("(byte ")[2].rstrip(")"))]
    elif "`$." in text:
        key = text.rpartition("`$.")[2].rstrip("`").partition("[")[0]
        data = data.partition(f'"{key}"'.encode())[0]
    elif "truncated" not in text:
        return 1
    return data.count(b"\n") + 1


def _latest(results: Iterable[Result]) -> list[Result]:
    """A resumed run may repeat a test that it had half done: the later line counts."""
    return list({result.key: result for result in results}.values())


def _unreached(info: RunInfo, results: list[Result]) -> list[Result]:
    seen = {result.key for result in results}
    return [
        Result(case=case, flow=flow, verdict="not_run", message="the run ended before this case")
        for flow, cases in info.plan.items()
        for case in dict.fromkeys(cases)
        if (flow, case) not in seen
    ]


def _line(result: Result) -> bytes:
    return msgspec.json.encode(result) + b"\n"


def _info_bytes(info: RunInfo) -> bytes:
    return as_json_file(_storable(info))


def _storable(record: _Record) -> _Record:
    """A copy that strict JSON can hold, and that reads back the same."""
    return msgspec.convert(_clean(record), type(record))


def _clean(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_clean(item) for item in value]
    if isinstance(value, msgspec.Struct):
        fields = _clean(msgspec.structs.asdict(value))
        # A frozen record, such as a scale and zero point, has no defaults: it is whole or it is null.
        return None if value.__struct_config__.frozen and len(fields) < len(value.__struct_fields__) else fields
    if isinstance(value, dict):
        # Leaving a key out gives a field its default, and drops a metric that is not a number.
        return {_clean(key): cleaned for key, item in value.items() if (cleaned := _clean(item)) is not None}
    return value
