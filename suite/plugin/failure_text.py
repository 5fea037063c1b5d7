"""The text of a failure, with as much of its traceback as pytest's --tb style asks for."""

import re
import shlex
import sysconfig
from pathlib import Path

from etsuite.pipeline.evidence import is_etsuite_file, package_path
from etsuite.reports.results.record import FAILING, Result
from etsuite.reports.results.text import clip, count, describe, printable

_SHORT_FRAMES = 8
_WRAPPER_WIDTH = 200
_PLUMBING = ("torch/", "executorch/exir/pass_base.py", "executorch/exir/pass_manager.py")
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
    shown = [frame for frame in frames[:-1] if not is_etsuite_file(frame[1]) and not _is_plumbing(frame[1])]
    shown = (shown + [frame for frame in frames[-1:] if not is_etsuite_file(frame[1])])[-_SHORT_FRAMES:]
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


def _is_plumbing(file: str) -> bool:
    """Frames of torch, pass managers, Python's own library and generated code lie between those of the backend."""
    if file.startswith("<") or package_path(file).startswith(_PLUMBING):
        return True
    return Path(file).is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in file
