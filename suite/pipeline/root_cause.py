"""The one line that says why a case failed."""

import re

_MAX_LENGTH = 600
# "[op_add.cpp:41] Check failed ...", with or without a "E 00:00:01.234 executorch:" prefix
_RUNTIME_LINE = re.compile(r"(?:\[|executorch:)([\w.]+\.(?:cpp|h|cc|mm)):\d+\] *(.+)")
_RUNTIME_NOISE = re.compile(
    r"cpuinfo|threadpool|InternalConsistency|Verification|Creating|Resetting|Preparing"
    r"|shaders are unavailable|host memory import|Extensions loaded|loaded successfully",
    re.IGNORECASE,
)
_OTHER_LINE = re.compile(r"ERROR_IF|REQUIRE\(|[Ee]rror:|Assertion|what\(\)|free\(\)|malloc\(\)|corrupt")


def logged_cause(log: str) -> str:
    """Native code returns only an error number, and prints the reason. The first complaint is the cause."""
    for line in log.splitlines():
        if (found := _RUNTIME_LINE.search(line)) and not _RUNTIME_NOISE.search(line):
            return _one_line(f"{found[1]}: {found[2]}")
        if _OTHER_LINE.search(line):
            return _one_line(line)
    return ""


def root_cause(error: BaseException, log: str = "") -> str:
    """The innermost exception: pass managers wrap it in one that names only the pass."""
    seen = {id(error)}
    while (inner := error.__cause__) is not None and id(inner) not in seen:
        seen.add(id(error := inner))
    # FX appends the node and its stack to whatever passes through an interpreter.
    text = re.split(r"\n+While executing |\n+Original traceback|\n+Exception raised from", str(error))[0]
    # Of a compiler that failed, keep what it complained of: its command line names only temporary files.
    text = re.sub(r"(?s)Repro command:.*?Stderr:(.*?)Stdout:.*", r"\1", text)
    message = _one_line(f"{type(error).__name__}: {text}" if text else type(error).__name__)
    bare = re.search(r"0x[0-9a-f]{1,2}\b|error: ?\d+|TOSA reference model|Vela", text)
    cause = logged_cause(log) if bare else ""
    return f"{cause} ({message.partition(': ')[2].partition(': ')[0]})" if cause else message


def _one_line(text: str) -> str:
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", text).split())
    return text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 1] + "…"
