"""Where an exception or a crash happened: its traceback, and the pass and line to look at first."""

import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

from etsuite.pipeline.frames import Owner, owner_of, package_path
from etsuite.reports.results.record import Culprit

Frame = tuple[str, int, str]  # the file, the line and the function

_MAX_TRACEBACK = 30_000  # characters: a message can quote a whole graph
_PASS_BASES = {"PassBase", "ExportedProgramPassBase"}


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
    particular = [at for at in real if owner_of(frames[at][0]) in (Owner.EXECUTORCH, Owner.USER)]
    return (particular or real)[-1] if real else None


def _pass_in(frame: FrameType) -> str:
    kind = type(frame.f_locals.get("self"))
    return kind.__name__ if _PASS_BASES.intersection(base.__name__ for base in kind.__mro__) else ""
