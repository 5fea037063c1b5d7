"""Write files so that nothing is lost: not the old contents, not a link or a mode, and never a run."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from etsuite.reports.results.record import ReportError

INFO_FILE = "run.json"
RESULTS_FILE = "results.jsonl"
PAGE_FILE = "report.html"  # which `etsuite report` may write again, with a baseline
STORED_TABLES = ("verdicts", "operators", "accuracy", "delegation")
EDIT_SUMMARY = "changes.md"  # of a run with --et-changed
TABLE_FILES = ("summary.md", EDIT_SUMMARY, *(f"{name}.{kind}" for name in STORED_TABLES for kind in ("md", "csv")))
COVERAGE_FOLDER = "coverage"
_ARTIFACTS = "artifacts"


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a file so that a reader sees the old contents or the new, never a part. Its links and mode stay."""
    with writing(path):
        if path.exists() and not path.is_file():  # such as /dev/stdout, which a rename would destroy
            path.write_bytes(b"".join(chunks))
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            with open(draft, "wb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.writelines(chunks)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def as_json_file(value: object) -> bytes:
    """Return a value as indented JSON, with a line break at its end."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Add lines to a file. First drop a last line that was cut off, so that it cannot spoil the next."""
    with writing(path), open(path, "r+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.seek(0)
            file.seek(sum(len(line) for line in file if line.endswith(b"\n")))
            file.truncate()
        file.writelines(lines)


def refuse_device(path: Path) -> None:
    """Raise if reading `path` might never end, as with /dev/zero or a link to it."""
    if (path.is_char_device() or path.is_block_device()) and not path.samefile(os.devnull):
        raise ReportError(f"{path} is a device, which cannot be read as a file. Give an ordinary file.")


def refuse_run_file(path: Path) -> None:
    """Raise if writing to `path` would overwrite a file of a run, whichever run and however it is spelled."""
    target = Path(os.path.realpath(path))
    # A run's file may itself be a link to somewhere else.
    for spelling in (target, Path(os.path.realpath(path.parent), path.name)):
        name = spelling.name.casefold()
        folders = [spelling.parent] if name in (INFO_FILE, RESULTS_FILE) else []
        if os.path.exists(spelling):
            if name in TABLE_FILES:
                folders.append(spelling.parent)
            folders += [parent.parent for parent in spelling.parents if parent.name in (_ARTIFACTS, COVERAGE_FOLDER)]
        for folder in folders:
            if os.path.exists(folder / RESULTS_FILE):
                raise ReportError(
                    f"{path} is a file of the run in {folder}, which is never overwritten. Choose another name."
                )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReportError(f"{path}: cannot be written: {error.strerror}. Choose a place that can.") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of a folder. The system drops the lock when this process ends, even by SIGKILL."""
    with contextlib.ExitStack() as afterwards:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            afterwards.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ReportError(f"the run in {folder} is still going. Wait for it, or stop it first.") from None
        except OSError:
            pass  # some file systems have no locks, and whoever reads a missing folder has the message for that
        yield
