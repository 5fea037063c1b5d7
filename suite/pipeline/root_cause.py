"""The one line that says why a case failed."""

import re

from etsuite.flow.definition import LogPatterns
from etsuite.pipeline.evidence import innermost
from etsuite.reports.results.record import Culprit

_MAX_LENGTH = 600
# "[op_add.cpp:41] Check failed ...", with or without a "E 00:00:01.234 executorch:" prefix
_RUNTIME_LINE = re.compile(r"(?:\[|executorch:)([\w.]+\.(?:cpp|h|cc|mm)):\d+\] *(.+)")
_NATIVE_PLACE = re.compile(r"([\w.]+\.(?:cpp|h|cc|mm)):(\d+)(?: (\w+)\(\))?")
_RUNTIME_NOISE = "cpuinfo|threadpool|InternalConsistency|Verification|Creating|Resetting|Preparing"
_OTHER_LINE = r"[Ee]rror:|Assertion|what\(\)|free\(\)|malloc\(\)|corrupt"
_ONLY_A_STATUS = re.compile(r"0x[0-9a-f]{1,2}\b|error: ?\d+")


def logged_cause(log: str, patterns: LogPatterns | None = None) -> str:
    """Native code returns only an error number, and prints the reason. The first complaint is the cause."""
    line = _first_complaint(log, patterns or LogPatterns())
    found = _RUNTIME_LINE.search(line)
    return _one_line(f"{found[1]}: {found[2]}" if found else line)


def logged_place(log: str, patterns: LogPatterns) -> Culprit | None:
    """The file and line of native code that the first complaint names."""
    found = _NATIVE_PLACE.search(_first_complaint(log, patterns))
    return Culprit(found[3] or found[1], found[1], int(found[2]), confirmed=False) if found else None


def _first_complaint(log: str, patterns: LogPatterns) -> str:
    noise = re.compile("|".join([_RUNTIME_NOISE, *patterns.noise]), re.IGNORECASE)
    other = re.compile("|".join([_OTHER_LINE, *patterns.complaints]))
    lines = log.splitlines()
    return next(
        (line for line in lines if (_RUNTIME_LINE.search(line) and not noise.search(line)) or other.search(line)), ""
    )


def root_cause(error: BaseException, log: str = "", patterns: LogPatterns | None = None) -> str:
    """The innermost exception, or what the log says where that gives no reason."""
    error, patterns = innermost(error), patterns or LogPatterns()
    # FX appends the node and its stack to whatever passes through an interpreter.
    text = re.split(r"\n+While executing |\n+Original traceback|\n+Exception raised from", str(error))[0]
    # Of a compiler that failed, keep what it complained of: its command line names only temporary files.
    text = re.sub(r"(?s)Repro command:.*?Stderr:(.*?)Stdout:.*", r"\1", text)
    message = _one_line(f"{type(error).__name__}: {text}" if text else type(error).__name__)
    without_reason = _ONLY_A_STATUS.search(text) or any(re.search(pattern, text) for pattern in patterns.errors)
    cause = logged_cause(log, patterns) if without_reason else ""
    return f"{cause} ({message.partition(': ')[2].partition(': ')[0]})" if cause else message


def _one_line(text: str) -> str:
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", text).split())
    return text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 1] + "…"
