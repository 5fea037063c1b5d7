"""Reads the bytes of an Ethos-U delegate: named blocks, one of which holds the driver's actions."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

from etsuite.flows.arm.emulator.errors import BadBlob, NotModelled

_BLOCK_HEADER = "<16sIB11x"  # the name, the length, and whether the block holds only the key of its data
_BLOCK_ALIGNMENT = 16
_PORT = "<9i"  # six sizes, the size of an element, the offset and the region
_FIRST, _LAST = "vela_bin_stream", "vela_end_stream"
_REQUIRED = ("cmd_data", "weight_data", "scratch_size", "inputs", "outputs")
_OPTIONAL = ("persistent_size", "persistent_init")
_CONFIGURE, _RUN_STREAM, _NO_ACTION = 1, 2, 5
_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}


@dataclass(frozen=True)
class Port:
    """Where the NPU expects an input, or leaves an output."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * self.element_size


@dataclass(frozen=True)
class Target:
    """The NPU that a program was compiled for."""

    npu: str  # "u55"
    macs: int

    def __str__(self) -> str:
        return f"ethos-{self.npu}-{self.macs}"


@dataclass(frozen=True)
class Blob:
    target: Target
    stream: bytes  # the commands
    weights: bytes
    scratch_size: int
    inputs: list[Port]
    outputs: list[Port]
    state_size: int = 0
    initial_state: bytes = b""


def read_blob(data: bytes, named_data: Callable[[str], bytes] | None = None) -> Blob:
    """Parse a delegate's bytes. `named_data` gives the blocks that are kept outside them."""
    blocks = _read_blocks(data, named_data)
    for name in _REQUIRED:
        if name not in blocks:
            raise BadBlob(f"the blob is damaged: it has no block {name}")
    for name in blocks:
        if name not in (_FIRST, _LAST, *_REQUIRED, *_OPTIONAL):
            raise NotModelled(f"the blob's block {name!r}")
    target, stream = read_driver_actions(blocks["cmd_data"])
    state_size = _read_size(blocks, "persistent_size") if "persistent_size" in blocks else 0
    initial_state = blocks.get("persistent_init", b"")
    if len(initial_state) > state_size:
        raise BadBlob("the blob is damaged: its initial state is larger than its state")
    inputs, outputs = _read_ports(blocks, "inputs"), _read_ports(blocks, "outputs")
    scratch_size = _read_size(blocks, "scratch_size")
    return Blob(target, stream, blocks["weight_data"], scratch_size, inputs, outputs, state_size, initial_state)


def is_blob(data: bytes) -> bool:
    return data.startswith(_FIRST.encode())


def external_keys(data: bytes) -> list[str]:
    """Return the keys of the blocks that a delegate keeps outside its bytes."""
    keys: list[str] = []

    def note(key: str) -> bytes:
        keys.append(key)
        return b""

    _read_blocks(data, note)
    return keys


def _read_blocks(data: bytes, named_data: Callable[[str], bytes] | None) -> dict[str, bytes]:
    if not is_blob(data):
        raise BadBlob(f"the delegate's bytes are no Ethos-U blob: they do not start with {_FIRST}")
    blocks: dict[str, bytes] = {}
    position = 0
    while _LAST not in blocks:
        start = position + struct.calcsize(_BLOCK_HEADER)
        if start > len(data):
            raise BadBlob(f"the blob is cut short: it ends after {len(data):,} bytes, without {_LAST}")
        padded_name, length, is_key = struct.unpack_from(_BLOCK_HEADER, data, position)
        name = padded_name.rstrip(b"\0").decode(errors="replace")
        if start + length > len(data):
            raise BadBlob(f"the blob is cut short: its block {name!r} lacks {start + length - len(data):,} bytes")
        if not name.isidentifier() or name in blocks:
            raise BadBlob(f"the blob is damaged: no new block starts at byte {position:,}")
        content = data[start : start + length]
        blocks[name] = _fetch(name, content, named_data) if is_key else content
        position = start + length + -length % _BLOCK_ALIGNMENT
    return blocks


def _fetch(name: str, key: bytes, named_data: Callable[[str], bytes] | None) -> bytes:
    missing = BadBlob(f"the blob keeps its block {name} in a .ptd file, and no such file has it")
    if named_data is None:
        raise missing
    try:
        return named_data(key.decode(errors="replace"))
    except KeyError:
        raise missing from None


def _read_size(blocks: dict[str, bytes], name: str) -> int:
    if len(blocks[name]) != 4:
        raise BadBlob(f"the blob is damaged: its block {name} is not one number")
    return int.from_bytes(blocks[name], "little")


def _read_ports(blocks: dict[str, bytes], name: str) -> list[Port]:
    count, listed = int.from_bytes(blocks[name][:4], "little"), blocks[name][4:]
    if len(listed) != count * struct.calcsize(_PORT):
        raise BadBlob(f"the blob is damaged: its list of {name} does not have the length that it gives")
    ports = [Port(tuple(row[:6]), *row[6:]) for row in struct.iter_unpack(_PORT, listed)]
    if any(min(port.shape) < 0 or port.element_size < 1 for port in ports):
        raise BadBlob(f"the blob is damaged: one of its {name} has an impossible size")
    return ports


def read_driver_actions(data: bytes) -> tuple[Target, bytes]:
    """Return the NPU and the command stream that the driver's actions hold."""
    if not data.startswith(b"COP1") or len(data) % 4:
        raise BadBlob("the blob is damaged: its commands do not start with COP1, or are not whole words")
    target, stream = None, None
    position = 4
    while position < len(data):
        action, length_high, length_low = struct.unpack_from("<BBH", data, position)
        words = {_CONFIGURE: 2, _RUN_STREAM: length_high << 16 | length_low, _NO_ACTION: 0}.get(action)
        if words is None or (action == _RUN_STREAM and stream is not None):
            raise NotModelled(f"the driver action {action} at byte {position} of the commands")
        content = data[position + 4 : position + 4 + 4 * words]
        if len(content) < 4 * words:
            raise BadBlob("the blob is cut short: its commands end in the middle of a driver action")
        if action == _CONFIGURE:
            target = _read_target(int.from_bytes(content[:4], "little"))
        elif action == _RUN_STREAM:
            stream = content
        position += 4 + 4 * words
    if target is None or stream is None:
        raise BadBlob("the blob is damaged: its commands lack the NPU's configuration or the command stream")
    return target, stream


def _read_target(configuration: int) -> Target:
    product, log2_macs = configuration >> 28, configuration & 0xF
    if product not in _PRODUCTS:
        raise BadBlob(f"the blob is for an unknown NPU, with the product number {product}")
    return Target(_PRODUCTS[product], 1 << log2_macs)
