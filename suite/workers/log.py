"""Reads what a worker printed."""

import os
from pathlib import Path

LOG_FILE = "output.log"
_MAX_BYTES = 64_000


def tail(path: Path, lines: int | None = 20) -> str:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_BYTES))
        text = file.read().decode(errors="replace")
    return text if lines is None else "\n".join(text.splitlines()[-lines:])[-4000:]
