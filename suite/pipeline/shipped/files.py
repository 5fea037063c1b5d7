"""A .pte and its .ptd as files: whether they are whole, and which .ptd the program needs. It loads no torch."""

import struct
from collections.abc import Mapping
from pathlib import Path

from etsuite.flow.progress import Stop

_KINDS = {".pte": b"ET", ".ptd": b"FT"}  # how the identifier of each flatbuffer starts
_HEADER = struct.Struct("<4x4s4sI4Q")


def refusal(message: str) -> Stop:
    """Return the ending for a file that cannot be judged."""
    return Stop("invalid", message, at_fault="case")


def flaw_of(path: Path, kind: str) -> str:
    """Return what the first bytes and the size of a .pte or .ptd show to be wrong with it, or an empty string."""
    try:
        with open(path, "rb") as file:
            start, size = file.read(_HEADER.size), path.stat().st_size
    except OSError as error:
        return f"{path}: {error.strerror}"
    if not size:
        return f"{path} is empty"
    identifier, magic, length, *numbers = _HEADER.unpack(start.ljust(_HEADER.size, b"\0"))
    if not (identifier.startswith(_KINDS[kind]) and identifier[2:].isdigit()):
        others = [f" It looks like a {name} file." for name, mark in _KINDS.items() if identifier.startswith(mark)]
        return f"{path} is not a {kind} file: it lacks the format's identifier.{''.join(others)}"
    # A program without segments has no extended header, and an old header lacks the size of the segments.
    needed = _HEADER.size
    if magic == b"eh00":
        needed = max(numbers[0], numbers[1] + (numbers[2] if length >= 32 else 0))
    elif magic == b"FH01":
        needed = numbers[2] + numbers[3]
    if size < needed:
        return f"{path} is cut short: it has {size:,} bytes, and needs at least {needed:,}. Copy it again."
    return ""


def read_weights(data: Path) -> Mapping[str, bytes]:
    """Return what a .ptd holds, by name."""
    from executorch.exir._serialize._cord import Cord
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    if flaw := flaw_of(data, ".ptd"):
        raise refusal(flaw)
    try:
        payload = FlatTensorSerializer().deserialize(Cord(data.read_bytes()))
    except Exception as error:
        raise refusal(f"{data.name} is damaged: its table of weights cannot be read") from error
    return {key: payload.buffers[entry.buffer_index] for key, entry in payload.named_data.items()}


def data_beside(pte: Path, needed: set[str], may_need_more: bool) -> Path | None:
    """Return the .ptd beside a program that has the weights that it needs. Other files there do not matter.

    `may_need_more` is for delegates that do not say what they need. They get a .ptd if only one can be meant.
    """
    if not needed and not may_need_more:
        return None
    beside = sorted(path for path in pte.parent.iterdir() if path.suffix.lower() == ".ptd")
    namesakes = [path for path in beside if path.stem == pte.stem]
    if needed and namesakes:
        return namesakes[0]
    fitting = [path for path in namesakes or beside if _has_all(path, needed)]
    return fitting[0] if len(fitting) == 1 else None


def _has_all(data: Path, keys: set[str]) -> bool:
    try:
        return keys <= read_weights(data).keys()
    except Stop:
        return False


def lacks_data(pte: Path, data: Path | None) -> Stop:
    if data:
        return refusal(f"{data.name} lacks weights that {pte.name} needs. To fix: give the right file with --data")
    return refusal(f"{pte.name} keeps its weights in a .ptd file. To fix: name that with --data")
