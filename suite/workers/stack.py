"""The Python stack of a worker that crashed or hangs. faulthandler writes it, and needs no GIL to do so."""

import faulthandler
import re
import signal
import traceback
from pathlib import Path

from etsuite.pipeline.evidence import Frame

STACK_FILE = "stack.txt"
DUMP_AND_EXIT = signal.SIGUSR2
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+) in (.*)$')
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


def dump_on_signals(path: Path) -> None:
    """From now on, this process writes its stack there if it crashes or gets `DUMP_AND_EXIT`."""
    file = path.open("w")  # faulthandler keeps it open
    faulthandler.enable(file)
    signal.signal(DUMP_AND_EXIT, signal.SIG_DFL)
    faulthandler.register(DUMP_AND_EXIT, file, chain=True)


def read_frames(path: Path) -> list[Frame]:
    """Outermost first. They are of the thread that got the signal, or of the main one if that thread is native."""
    dump = path.read_text(errors="replace") if path.exists() else ""
    threads = [text for text in dump.split("\n\n") if _FRAME.search(text)]
    if not threads:
        return []
    thread = next((text for text in threads if text.startswith("Current thread")), threads[-1])
    return [(_unescape(file), int(line), _unescape(name)) for file, line, name in reversed(_FRAME.findall(thread))]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), text)


def format_frames(frames: list[Frame]) -> str:
    lines = traceback.format_list([traceback.FrameSummary(*frame) for frame in frames])
    return "".join(["Stack (most recent call last):\n", *lines]) if frames else ""
