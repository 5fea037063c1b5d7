"""The text of a failure, with as much of its traceback as pytest's --tb style asks for."""

import re
import shlex

from etsuite.pipeline.frames import Owner, owner_of
from etsuite.reports.results.record import FAILING, Result
from etsuite.reports.results.text import clip, count, describe, printable

_SHORT_FRAMES = 8
_WRAPPER_WIDTH = 200
_ETSUITE = (Owner.SUITE, Owner.BUILT_IN_CASE)
_PLUMBING = (*_ETSUITE, Owner.PYTHON, Owner.TORCH, Owner.SHARED)  # their frames lie between those of the backend
_CAUSE = "\n\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
_FRAME = re.compile(r'  File "(.*)", line \d+.*\n(?:(?:    |  \[Previous line).*\n)*')
_MARKERS = re.compile(r"(?m)^ *[~^]+ *\n")


def explain_command(target: str, flow: str, seed: int) -> str:
    return shlex.join(["etsuite", "explain", target, "--flow", flow, *([f"--seed={seed}"] if seed else [])])


def can_be_explained(result: Result) -> bool:
    went_wrong = result.verdict in FAILING or result.has_change("delegation_lost", "quantization_lost", "snr_down")
    return went_wrong and not (result.verdict == "invalid" or result.suite_fault or result.lost_execution)


def failure_text(result: Result, style: str, explain: str = "") -> str:
    text = describe(result, _traceback(result, style))
    if explain and can_be_explained(result):
        text += f"\n  find the cause: {printable(explain)}"
    return text


def _traceback(result: Result, style: str) -> str:
    if style in ("no", "line"):
        return ""
    if style in ("long", "native") or result.at_fault == "etsuite":
        return result.traceback
    # Python prints the innermost exception first. One that was handled on the way is not the cause.
    innermost, *wrappers = [_split(part) for part in result.traceback.rpartition(_CONTEXT)[2].split(_CAUSE)]
    frames = innermost[0]
    shown = [frame for frame in frames[:-1] if owner_of(frame[1]) not in _PLUMBING]
    shown = (shown + [frame for frame in frames[-1:] if owner_of(frame[1]) not in _ETSUITE])[-_SHORT_FRAMES:]
    lines = [_MARKERS.sub("", frame[0]) for frame in shown]
    if shown and len(shown) < len(frames):
        lines.insert(0, f"  ({count(len(frames) - len(shown), 'frame')} left out; --tb=long shows all)\n")
    return "".join(lines + [f"  wrapped in {clip(message, _WRAPPER_WIDTH)}\n" for _, message in wrappers])


def _split(traceback: str) -> tuple[list[re.Match[str]], str]:
    """The frames under the heading, and the line after them. An exception's message may quote other frames."""
    text, frames = traceback + "\n", []
    position = text.index("\n") + 1
    while frame := _FRAME.match(text, position):
        frames.append(frame)
        position = frame.end()
    return frames, text[position if frames else 0 :].partition("\n")[0]
