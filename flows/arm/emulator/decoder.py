"""What the decoders of all NPUs share: the form of a command, and the registers that mean the same on each."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from etsuite.flows.arm.emulator.errors import BadBlob, NotModelled
from etsuite.flows.arm.emulator.memory import BRICK, FeatureMap, Shape, Tile, View, span
from etsuite.flows.arm.emulator.operations import Command, Dma, Kernel, Window
from etsuite.flows.arm.emulator.u55_commands import LONG, Field

NO_STOP = "the blob is damaged: its command stream ends without a stop"


def read_commands(stream: bytes) -> Iterator[tuple[int, int, int, int | None]]:
    """Yield each command's position in bytes, its code, its parameter, and its payload if it has one."""
    words = enumerate(struct.iter_unpack("<HH", stream))
    for at, (code, parameter) in words:
        payload = None
        if code & LONG:
            following = next(words, None)
            if following is None:
                raise BadBlob("the blob is cut short: its last command lacks its payload")
            low, high = following[1]
            payload = high << 16 | low
        yield 4 * at, code, parameter, payload


def signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


class _Registers(dict[str, int]):
    def __missing__(self, name: str) -> int:
        raise NotModelled(f"the value that {name} has before a stream sets it")


class Decoder(ABC):
    """Holds the registers, and reads an operation from them."""

    def __init__(self, fields: Mapping[str, Field], kinds: Mapping[int, Mapping[int, str]], address_bits: int) -> None:
        self.registers = _Registers()
        self._fields, self._kinds, self._address_bits = fields, kinds, address_bits
        self._count = 0

    def set(self, register: str, parameter: int, payload: int | None) -> None:
        self.registers[register] = parameter if payload is None else parameter << 32 | payload

    def operation(self, position: int, code: int, parameter: int) -> Kernel | Dma:
        """Return the operation that this command starts."""
        kind = self._kinds.get(code, {}).get(parameter)
        if kind is None:
            raise NotModelled(f"the command {code:#06x} with the parameter {parameter}, at {position:#x}")
        self._count += 1
        name = f"operation {self._count} ({kind}, at {position:#x})"
        command = Command(self._count, position, dict(self.registers))
        try:
            return self._dma(name, command) if kind == "DMA" else self._kernel(name, command, kind)
        except NotModelled as error:
            raise NotModelled(f"{error}, in {name}") from None

    @abstractmethod
    def _dma(self, name: str, command: Command) -> Dma: ...

    @abstractmethod
    def _kernel(self, name: str, command: Command, kind: str) -> Kernel: ...

    def _field(self, field: str) -> Any:
        register, first, bits, meanings = self._fields[field]
        value = self.registers[register] >> first & (1 << bits) - 1
        if value not in meanings:
            raise NotModelled(f"the mode {value} of '{field}' in {register}")
        return meanings[value]

    def _address(self, register: str) -> int:
        return self.registers[register] % (1 << self._address_bits)

    def _stride(self, register: str) -> int:
        return signed(self.registers[register], self._address_bits)

    def _region(self, prefix: str) -> int:
        return self.registers[f"{prefix}_REGION"] & 7

    def _shape(self, prefix: str) -> Shape:
        rows, columns, channels = (self.registers[f"{prefix}_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH"))
        return rows, columns, channels

    def _dtype(self, prefix: str) -> str:
        sign, size = self._field(f"{prefix} sign"), self._field(f"{prefix} element size")
        if sign == "u" and size > 2:
            raise NotModelled(f"an unsigned {8 * size}-bit {prefix}")
        return f"{sign}{size}"

    def _number(self, register: str, dtype: str) -> int:
        """Read a register of 16 bits that holds a value of this type."""
        value = self.registers[register]
        return signed(value, 16) if dtype.startswith("i") else value

    def _zero_point(self, prefix: str, dtype: str) -> int:
        zero_point = self._number(f"{prefix}_ZERO_POINT", dtype)
        if zero_point and int(dtype[1]) > 2 and prefix != "OFM":
            raise NotModelled(f"a zero point on a {8 * int(dtype[1])}-bit {prefix}")
        return zero_point

    def _feature_map(self, prefix: str, shape: Shape) -> FeatureMap:
        dtype = self._dtype(prefix)
        column_stride, brick_stride = self._stride(f"{prefix}_STRIDE_X"), None
        if self._field(f"{prefix} bricks"):
            brick_stride = self._stride(f"{prefix}_STRIDE_C")
            if shape[1] > 1 and column_stride != BRICK * int(dtype[1]):
                raise NotModelled(f"an {prefix} in bricks with a column stride of its own")
        zero_point, row_stride = self._zero_point(prefix, dtype), self._stride(f"{prefix}_STRIDE_Y")
        tiles = self._tiles(prefix, shape[0], shape[1])
        return FeatureMap(
            self._region(prefix), shape, dtype, zero_point, tiles, row_stride, column_stride, brick_stride
        )

    def _tiles(self, prefix: str, height: int, width: int) -> tuple[Tile, ...]:
        """Tiles 0 and 2 are the top and the bottom of the left part, and tiles 1 and 3 those of the right part."""
        middle = min(self.registers[f"{prefix}_WIDTH0_M1"] + 1, width)
        tiles = []
        for side, columns in enumerate((range(middle), range(middle, width))):
            if not columns:
                continue
            split = min(self.registers[f"{prefix}_HEIGHT{side}_M1"] + 1, height)
            tiles.append(Tile(range(split), columns, self._address(f"{prefix}_BASE{side}")))
            if split < height:
                tiles.append(Tile(range(split, height), columns, self._address(f"{prefix}_BASE{side + 2}")))
        return tuple(tiles)

    def _window(self) -> Window:
        registers = self.registers
        packed = registers["KERNEL_STRIDE"]  # the low bit of each stride lies apart from its high bits
        self._field("kernel split")
        return Window(
            size=(registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1),
            stride=(1 + (packed >> 1 & 1) + 2 * (packed >> 9 & 1), 1 + (packed & 1) + 2 * (packed >> 6 & 1)),
            dilation=(self._field("row dilation"), self._field("column dilation")),
            before=(registers["IFM_PAD_TOP"], registers["IFM_PAD_LEFT"]),
            after=(registers["IFM_PAD_BOTTOM"], registers["IFM_PAD_RIGHT"]),
            upscale=self._field("upscale"),
        )

    def _window_input(self, kind: str, window: Window, output: Shape) -> FeatureMap:
        """No register holds the input's height and width. They follow from the output, the window and the padding."""
        height, width = (-(-window.extent(axis, output[axis]) // window.zoom) for axis in (0, 1))
        if min(height, width) < 1:
            raise NotModelled("a window that reads nothing but padding")
        if max(window.stride) > 3:
            raise NotModelled("a stride of 4")
        reads_all_channels = kind in ("convolution", "matrix product", "channel sum")
        depth = self.registers["IFM_DEPTH_M1"] + 1 if reads_all_channels else output[2]
        if kind == "channel sum" and (output[2] > 1 or window.size != (1, 1)):
            raise NotModelled("a channel sum with a window, or with several output channels")
        return self._feature_map("IFM", (height, width, depth))

    def _stream(self, prefix: str, core: int) -> View:
        """Return the weights or the scales that a core reads."""
        own = f"{prefix}{core or ''}"
        return span(self._region(prefix), self._address(f"{own}_BASE"), self.registers[f"{own}_LENGTH"] % 2**32)
