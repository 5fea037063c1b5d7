"""What `etsuite check` can tell of a .pte and its .ptd from their first bytes, before it starts a worker."""

import struct
from pathlib import Path

from etsuite.flow.registry import UsageError

_KINDS = {".pte": b"ET", ".ptd": b"FT"}  # how the identifier of each flatbuffer starts
_HEADER = struct.Struct("<4x4s4sI4Q")


def require_program(pte: Path, data: Path | None) -> Path | None:
    """Returns the .ptd: the one given, or else the one beside the program that has its name, or the only one there."""
    _require_whole(pte, ".pte")
    if data is None:
        beside = sorted(path for path in pte.parent.iterdir() if path.suffix.lower() == ".ptd")
        fitting = [path for path in beside if path.stem == pte.stem] or beside
        data = fitting[0] if len(fitting) == 1 else None
    if data:
        _require_whole(data, ".ptd")
    return data


def _require_whole(path: Path, kind: str) -> None:
    try:
        with open(path, "rb") as file:
            start, size = file.read(_HEADER.size), path.stat().st_size
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    identifier, magic, length, *numbers = _HEADER.unpack(start.ljust(_HEADER.size, b"\0"))
    if not size:
        raise UsageError(f"{path} is empty")
    if not (identifier.startswith(_KINDS[kind]) and identifier[2:].isdigit()):
        other = next(
            (f" It looks like a {name} file." for name, mark in _KINDS.items() if identifier.startswith(mark)), ""
        )
        raise UsageError(f"{path} is not a {kind} file: it lacks the format's identifier.{other}")
    # A program without segments has no extended header, and an old header lacks the size of the segments.
    needed = _HEADER.size
    if magic == b"eh00":
        needed = max(numbers[0], numbers[1] + (numbers[2] if length >= 32 else 0))
    elif magic == b"FH01":
        needed = numbers[2] + numbers[3]
    if size < needed:
        raise UsageError(f"{path} is cut short: it has {size:,} bytes, and needs at least {needed:,}. Copy it again.")
