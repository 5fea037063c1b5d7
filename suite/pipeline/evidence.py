"""Where an exception or a crash happened: its traceback, and the pass and line to look at first."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

from etsuite.reports.results.record import Culprit

Frame = tuple[str, int, str]  # the file, the line and the function

_MAX_TRACEBACK = 30_000  # characters: a message can quote a whole graph
_PASS_BASES = {"PassBase", "ExportedProgramPassBase"}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# Code that every backend calls. An error that is raised in there is seldom its fault.
_SHARED = re.compile(
    r"(torch|numpy|sympy|_pytest|pytest|pluggy|xdist|execnet)/|executorch/exir/(pass_base\.py|pass_manager\.py|dialects/)"
)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The exception, and then each that it was raised from."""
    seen: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen:
        seen.add(id(current))
        yield current
        current = current.__cause__


def innermost(error: BaseException) -> BaseException:
    """Pass managers wrap an exception in one that names only the pass."""
    return list(causes(error))[-1]


def format_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    if len(text) <= _MAX_TRACEBACK:
        return text
    half = _MAX_TRACEBACK // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


@cache
def is_etsuite_file(path: str) -> bool:
    return _in_etsuite(path) is not None


@cache
def package_path(file: str) -> str:
    """A file's path from its top-level package on, which is the same on every machine."""
    if own := _in_etsuite(file):
        return own
    path = Path(file)
    roots = [root for entry in sys.path if entry and path.is_relative_to(root := Path(entry).absolute())]
    if roots:
        return path.relative_to(max(roots, key=lambda root: len(root.parts))).as_posix()
    if "executorch" in path.parts:  # an editable install, which is on no path
        return "/".join(path.parts[len(path.parts) - 1 - path.parts[::-1].index("executorch") :])
    packages = 0
    while (path.parents[packages] / "__init__.py").is_file():
        packages += 1
    return "/".join(path.parts[-1 - packages :])


def culprit_of_frames(frames: Sequence[Frame]) -> Culprit | None:
    """The frame to look at first, of a stack that is listed outermost first."""
    at = _telling(frames)
    return None if at is None else Culprit(frames[at][2], package_path(frames[at][0]), frames[at][1], confirmed=False)


def culprit_of_error(error: BaseException) -> Culprit | None:
    """Where the root cause was raised. It is named after the innermost pass that was running, if one was."""
    live = [entry for cause in causes(error) for entry in traceback.walk_tb(cause.__traceback__)]
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_qualname) for frame, line in live]
    if (at := _telling(frames)) is None:
        return None
    running = (_pass_in(frame) for frame, _ in reversed(live))
    return Culprit(next(filter(None, running), frames[at][2]), package_path(frames[at][0]), frames[at][1], False)


def _telling(frames: Sequence[Frame]) -> int | None:
    """The innermost frame of a backend or a user, or else the innermost of all."""
    real = [at for at, (file, _, _) in enumerate(frames) if Path(file).is_absolute()]
    particular = [at for at in real if not is_etsuite_file(frames[at][0]) and not _is_shared(frames[at][0])]
    return (particular or real)[-1] if real else None


def _is_shared(file: str) -> bool:
    path = Path(file)
    standard = path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts
    return standard or bool(_SHARED.match(package_path(file)))


def _pass_in(frame: FrameType) -> str:
    kind = type(frame.f_locals.get("self"))
    return kind.__name__ if _PASS_BASES.intersection(base.__name__ for base in kind.__mro__) else ""


def _in_etsuite(file: str) -> str | None:
    folders = _etsuite_folders()
    return next((f"{name}/{Path(file).relative_to(f)}" for name, f in folders if Path(file).is_relative_to(f)), None)


@cache
def _etsuite_folders() -> list[tuple[str, Path]]:
    """In a checkout they lie side by side."""
    names = [f"etsuite.{name}" for name in ("flows", "models", "operators", "reports")] + ["etsuite"]
    specs = zip(names, map(find_spec, names), strict=True)
    return [(name.replace(".", "/"), Path(spec.origin).parent) for name, spec in specs if spec and spec.origin]
