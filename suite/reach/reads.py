"""Notices the files that a process reads or runs, other than the modules that it imports."""

import contextlib
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/", "/usr/bin/", "/lib/", "/bin/")
_CACHES = {".cache", ".git", ".hypothesis", ".pytest_cache", "__pycache__"}
_METADATA = (".dist-info", ".egg-info")
# These read baselines, catalogues and records, and start workers and scripts. No verdict depends on that.
_BOOKKEEPERS = ("etsuite.reports", "etsuite.reach", "etsuite.fuzz", "etsuite.reduce", "etsuite.workers.launching")

_read: set[str] = set()
_written: set[str] = set()
_taken: set[str] = set()
_is_watching = False


def watch_reads() -> None:
    """Start to notice files. Python has no way to stop that again."""
    global _is_watching
    if not _is_watching:
        _is_watching = True
        sys.addaudithook(_hear)


def take_reads() -> set[Path]:
    """Return the files that were read or run since the last call, less those that this process wrote."""
    new = _read - _written - _taken
    _taken.update(new)
    paths = {Path(name).resolve() for name in new if os.path.isfile(name)}
    return {path for path in paths if _may_be_data(path)}


def _may_be_data(path: Path) -> bool:
    in_cache = not _CACHES.isdisjoint(path.parts)
    return not (in_cache or str(path).startswith(_SYSTEM) or path.parent.name.endswith(_METADATA))


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        file, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_RDWR):
            _note(file, _written)
        elif not str(file).endswith((".py", ".pyc")):
            _note(file, _read)
    elif event == "ctypes.dlopen":
        _note(arguments[0], _read)
    elif event == "subprocess.Popen":
        for word in arguments[1]:
            _note(word, _read)


def _note(file: Any, files: set[str]) -> None:
    # A descriptor has no name, and the working folder may be gone. Neither may fail the call that is being heard.
    with contextlib.suppress(TypeError, OSError):
        if files is _written or not _nearest_own_module(sys._getframe(1).f_back).startswith(_BOOKKEEPERS):
            files.add(os.path.abspath(os.fsdecode(file)))


def _nearest_own_module(frame: FrameType | None) -> str:
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("etsuite."):
            return module
        frame = frame.f_back
    return ""
