"""Decodes a command stream of the Ethos-U55 or U65 into operations."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etsuite.flows.arm.emulator import u55_commands as commands
from etsuite.flows.arm.emulator.blob import Target
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import BRICK, TABLES, TABLES_SIZE, FeatureMap, Tile, View, span
from etsuite.flows.arm.emulator.operations import (
    Activation,
    Dma,
    Kernel,
    Operand,
    Program,
    Scale,
    Wait,
    WeightOrder,
    Weights,
    Window,
)

_BANK = 1024  # bytes in a bank of on-chip memory
_TABLE_SLOT = 256
_UNARY = ("leaky relu", "absolute value", "count leading zeros")
_SCALED = ("multiply", "add", "subtract", "leaky relu", "absolute value", "average pool", "channel sum")
_LIMITS = {"u1": (0, 255), "i1": (-128, 127), "u2": (0, 65535), "i2": (-32768, 32767), "i4": (-(2**31), 2**31 - 1)}


@dataclass(frozen=True)
class _Hardware:
    banks: int  # of each core. The last two hold the tables
    micro_depth: int = 8
    cores: int = 1
    address_bits: int = 32
    dma_queue: int = 1


_HARDWARE = {
    "ethos-u55-32": _Hardware(banks=16, micro_depth=4),
    "ethos-u55-64": _Hardware(banks=16),
    "ethos-u55-128": _Hardware(banks=24),
    "ethos-u55-256": _Hardware(banks=48),
    "ethos-u65-256": _Hardware(banks=48, address_bits=40, dma_queue=2),
    "ethos-u65-512": _Hardware(banks=48, cores=2, address_bits=40, dma_queue=2),
}


def decode(stream: bytes, target: Target) -> Program:
    """Return the operations and waits of a stream, up to its stop."""
    if str(target) not in _HARDWARE:
        raise BadBlob(f"the blob is for {target}, and there is no such NPU")
    decoder = _Decoder(_HARDWARE[str(target)])
    steps: list[Kernel | Dma | Wait] = []
    number = 0
    for position, code, parameter, payload in read_commands(stream):
        if code in commands.REGISTERS:
            decoder.set(commands.REGISTERS[code], parameter if payload is None else parameter << 32 | payload)
        elif code == commands.STOP:
            return Program(steps, {Kernel: 2, Dma: decoder.hardware.dma_queue})
        elif code == commands.DMA_WAIT:
            steps.append(Wait(Dma, parameter & 1))
        elif code == commands.KERNEL_WAIT:
            steps.append(Wait(Kernel, parameter & 3))
        elif code not in (commands.INTERRUPT, commands.COUNTER_MASK):  # these two change no result
            number += 1
            kind = _kind(code, parameter, position)
            name = f"operation {number} ({kind}, at {position:#x})"
            try:
                steps.append(decoder.dma(name) if kind == "DMA" else decoder.kernel(name, kind))
            except NotModelled as error:
                raise NotModelled(f"{error}, in {name}") from None
    raise BadBlob("the blob is damaged: its command stream ends without a stop")


def read_commands(stream: bytes) -> Iterator[tuple[int, int, int, int | None]]:
    """Yield each command's position in bytes, its code, its parameter, and its payload if it has one."""
    words = enumerate(struct.iter_unpack("<HH", stream))
    for at, (code, parameter) in words:
        payload = None
        if code & commands.LONG:
            following = next(words, None)
            if following is None:
                raise BadBlob("the blob is cut short: its last command lacks its payload")
            low, high = following[1]
            payload = high << 16 | low
        yield 4 * at, code, parameter, payload


def _kind(code: int, parameter: int, position: int) -> str:
    kinds = {
        commands.CONVOLUTION: "convolution",
        commands.DEPTHWISE: "depthwise convolution",
        commands.POOL: commands.POOL_KINDS.get(parameter),
        commands.ELEMENTWISE: commands.ELEMENTWISE_KINDS.get(parameter),
        commands.DMA_START: "DMA",
    }
    kind = kinds.get(code)
    if kind is None:
        raise NotModelled(f"the command {code:#06x} with the parameter {parameter}, at {position:#x}")
    return kind


def _signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


class _Registers(dict[str, int]):
    def __missing__(self, name: str) -> int:
        raise NotModelled(f"the value that {name} has before a stream sets it")


class _Decoder:
    """Holds the registers, and reads an operation from them."""

    def __init__(self, hardware: _Hardware) -> None:
        self.hardware = hardware
        self._registers = _Registers()
        if hardware.cores == 1:
            self._registers["PARALLEL_MODE"] = 0

    def set(self, register: str, value: int) -> None:
        self._registers[register] = value

    def dma(self, name: str) -> Dma:
        length, dimensions = self._address("DMA0_LEN"), self._field("DMA0_DST dimensions")
        self._field("DMA0_SRC dimensions")
        shape, strides = [length], [1]
        total = length
        for axis in range(dimensions - 1):
            # A skip is what a step along this axis adds to the bytes that were copied since the last such step.
            count = self._registers[f"DMA0_SIZE{axis}"]
            shape.insert(0, count)
            strides.insert(0, total + self._stride(f"DMA0_SKIP{axis}"))
            total *= count
        if not total:
            raise NotModelled("a copy of no bytes")
        source = span(*self._dma_place("DMA0_SRC"), total)
        return Dma(name, source, View(*self._dma_place("DMA0_DST"), tuple(shape), tuple(strides), "u1"))

    def kernel(self, name: str, kind: str) -> Kernel:
        registers = self._registers
        shape = self._shape("OFM_HEIGHT_M1", "OFM_WIDTH_M1", "OFM_DEPTH_M1")
        output = self._feature_map("OFM", shape)
        block = self._shape("OFM_BLK_HEIGHT_M1", "OFM_BLK_WIDTH_M1", "OFM_BLK_DEPTH_M1")
        window, weights = None, None
        if kind in commands.ELEMENTWISE_KINDS.values():
            operands = self._elementwise_operands(kind, shape)
        else:
            window = self._window()
            source = self._window_input(name, kind, window, shape)
            operands = (Operand(source),)
            if kind.endswith("convolution"):
                weights = self._weights(kind, window, source, shape[2], block[2])
        activation = self._activation(output)
        # The smallest NPUs have no banks to spare, and lend those of the tables to an operation that needs none.
        lends_tables = self.hardware.banks <= 16 and not activation.table
        return Kernel(
            name=name,
            kind=kind,
            operands=operands,
            output=output,
            scale=self._output_scale(kind, window),
            activation=activation,
            block=block,
            unfinished_blocks=registers["BLOCKDEP"] & 3,
            window=window,
            weights=weights,
            accumulator_bits=self._field("accumulator"),
            clobbers=span(TABLES, 0, TABLES_SIZE) if lends_tables else None,
        )

    def _field(self, field: str) -> Any:
        register, first, bits, meanings = commands.FIELDS[field]
        value = self._registers[register] >> first & (1 << bits) - 1
        if value not in meanings:
            raise NotModelled(f"the mode {value} of '{field}' in {register}")
        return meanings[value]

    def _address(self, register: str) -> int:
        return self._registers[register] % (1 << self.hardware.address_bits)

    def _stride(self, register: str) -> int:
        return _signed(self._registers[register], self.hardware.address_bits)

    def _shape(self, rows: str, columns: str, channels: str) -> tuple[int, int, int]:
        return self._registers[rows] + 1, self._registers[columns] + 1, self._registers[channels] + 1

    def _dma_place(self, end: str) -> tuple[int, int]:
        if self._field(f"{end} on chip"):
            return TABLES, self._address(end) - (self.hardware.banks * _BANK - TABLES_SIZE)
        return self._registers[f"{end}_REGION"] & 7, self._address(end)

    def _dtype(self, prefix: str) -> str:
        dtype = f"{self._field(f'{prefix} sign')}{self._field(f'{prefix} element size')}"
        if dtype == "u4":
            raise NotModelled(f"an unsigned 32-bit {prefix}")
        return dtype

    def _number(self, register: str, dtype: str) -> int:
        """Read a register of 16 bits that holds a value of this type."""
        value = self._registers[register]
        return _signed(value, 16) if dtype.startswith("i") else value

    def _feature_map(self, prefix: str, shape: tuple[int, int, int]) -> FeatureMap:
        dtype = self._dtype(prefix)
        column_stride, brick_stride = self._stride(f"{prefix}_STRIDE_X"), None
        if self._field(f"{prefix} bricks"):
            brick_stride = self._stride(f"{prefix}_STRIDE_C")
            if shape[1] > 1 and column_stride != BRICK * int(dtype[1]):
                raise NotModelled(f"an {prefix} in bricks with a column stride of its own")
        zero_point = self._number(f"{prefix}_ZERO_POINT", dtype)
        if zero_point and dtype == "i4" and prefix != "OFM":
            raise NotModelled(f"a zero point on a 32-bit {prefix}")
        region, row_stride = self._registers[f"{prefix}_REGION"] & 7, self._stride(f"{prefix}_STRIDE_Y")
        tiles = self._tiles(prefix, shape[0], shape[1])
        return FeatureMap(region, shape, dtype, zero_point, tiles, row_stride, column_stride, brick_stride)

    def _tiles(self, prefix: str, height: int, width: int) -> tuple[Tile, ...]:
        """Tiles 0 and 2 are the top and the bottom of the left part, and tiles 1 and 3 those of the right part."""
        middle = min(self._registers[f"{prefix}_WIDTH0_M1"] + 1, width)
        tiles = []
        for side, columns in enumerate((range(middle), range(middle, width))):
            if not columns:
                continue
            split = min(self._registers[f"{prefix}_HEIGHT{side}_M1"] + 1, height)
            tiles.append(Tile(range(split), columns, self._address(f"{prefix}_BASE{side}")))
            if split < height:
                tiles.append(Tile(range(split, height), columns, self._address(f"{prefix}_BASE{side + 2}")))
        return tuple(tiles)

    def _window(self) -> Window:
        registers = self._registers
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

    def _window_input(self, name: str, kind: str, window: Window, output: tuple[int, int, int]) -> FeatureMap:
        """No register holds the input's height and width. They follow from the output, the window and the padding."""
        height, width = (-(-window.extent(axis, output[axis]) // window.zoom) for axis in (0, 1))
        if min(height, width) < 1:
            raise NotModelled("a window that reads nothing but padding")
        if max(window.stride) > 3:
            raise NotModelled("a stride of 4")
        depth = self._registers["IFM_DEPTH_M1"] + 1 if kind in ("convolution", "channel sum") else output[2]
        if kind == "channel sum" and (output[2] > 1 or window.size != (1, 1)):
            raise NotModelled("a channel sum with a window, or with several output channels")
        source = self._feature_map("IFM", (height, width, depth))
        if source.bits == 32 and kind != "channel sum":
            raise IllegalProgram(f"{name} has a 32-bit input, and the NPU takes only 8 or 16 bits for it")
        return source

    def _weights(self, kind: str, window: Window, source: FeatureMap, depth: int, block_depth: int) -> Weights:
        traversal = self._field("traversal") if kind == "convolution" else "depthwise"
        if self._field("one scale"):
            raise NotModelled("a convolution with one scale for all channels")
        if self._field("cores") != self.hardware.cores:
            raise NotModelled(f"a stream for {self._field('cores')} of the NPU's {self.hardware.cores} cores")
        order = WeightOrder(
            traversal, window.taps, window.dilation, source.shape[2], source.bits, depth, block_depth,
            self.hardware.micro_depth,
        )  # fmt: skip
        cores = ["", "1"][: min(self.hardware.cores, depth)]
        streams = tuple(self._stream("WEIGHT", core) for core in cores)
        return Weights(order, streams, tuple(self._stream("SCALE", core) for core in cores))

    def _stream(self, prefix: str, core: str) -> View:
        region, length = self._registers[f"{prefix}_REGION"] & 7, self._registers[f"{prefix}{core}_LENGTH"]
        return span(region, self._address(f"{prefix}{core}_BASE"), length % 2**32)

    def _elementwise_operands(self, kind: str, shape: tuple[int, int, int]) -> tuple[Operand, ...]:
        if self._field("upscale") != "none":
            raise NotModelled("an upscaled input of an elementwise operation")
        first = self._feature_map("IFM", shape)
        if kind in _UNARY:
            return (Operand(first),)
        sources = [first, self._second_input(shape)]
        if self._field("IFM2 comes first"):
            sources.reverse()
        if kind in ("add", "subtract"):
            return self._scaled_operands(sources, first.bits)
        return tuple(map(Operand, sources))

    def _second_input(self, shape: tuple[int, int, int]) -> Any:
        if self._field("IFM2 is a constant"):
            dtype = self._dtype("IFM2")
            return self._number("IFM2_SCALAR", dtype) - self._number("IFM2_ZERO_POINT", dtype)
        flags = (self._field(f"broadcast {axis}") for axis in ("rows", "columns", "channels"))
        rows, columns, channels = (1 if flag else size for flag, size in zip(flags, shape, strict=True))
        return self._feature_map("IFM2", (rows, columns, channels))

    def _scaled_operands(self, sources: list[Any], bits: int) -> tuple[Operand, ...]:
        """Either both operands get a whole factor, or one gets a fine scale and the other a fixed left shift."""
        fine = self._field("finely scaled operand")
        if fine is None:
            factors = [self._registers[name] & 0xFFFF for name in ("OPA_SCALE", "OPB_SCALE")]
            if bits == 32 and factors != [1, 1]:
                raise NotModelled("scales on 32-bit operands")
            scales = [None if factor == 1 else Scale(factor, 0, "natural") for factor in factors]
            return tuple(Operand(source, 0, scale) for source, scale in zip(sources, scales, strict=True))
        if bits == 32:
            raise NotModelled("scales on 32-bit operands")
        # The register's scale includes the left shift. It is applied apart, since it decides where the roundings fall.
        left_shift = 20 if bits == 8 else 15
        multiplier, shift = self._scale_register("OPA_SCALE")
        operands = [Operand(source, left_shift - 1) for source in sources]
        operands[fine] = Operand(
            sources[fine], left_shift, Scale(multiplier, shift + left_shift, self._field("IFM rounding"))
        )
        return tuple(operands)

    def _scale_register(self, register: str) -> tuple[int, int]:
        value = self._registers[register]
        return value % 2**32, value >> 32 & 63

    def _output_scale(self, kind: str, window: Window | None) -> Scale:
        rounding = self._field("OFM rounding")
        unit = Scale(1, 0, rounding)
        divides_by_count = kind == "average pool" and window is not None and window.is_padded
        if kind not in _SCALED or divides_by_count:
            if self._field("one scale") and not _is_unit(*self._scale_register("OFM_SCALE")):
                raise NotModelled("an output scale on this kind of operation")
            return unit
        if not self._field("one scale"):
            raise NotModelled("a scale for each channel on this kind of operation")
        multiplier, shift = self._scale_register("OFM_SCALE")
        if kind in ("multiply", "add", "subtract") and self._dtype("IFM") == "i4":
            multiplier = 1  # the multiplier is too narrow for 32-bit inputs, so only the shift applies
        return Scale(multiplier, shift, rounding)

    def _activation(self, output: FeatureMap) -> Activation:
        function, dtype = self._field("function"), self._field("clip range") or output.dtype
        if isinstance(function, str):
            raise NotModelled(f"the built-in {function} function")
        low, high = _LIMITS[dtype]
        if dtype != "i4":
            low = max(low, self._number("ACTIVATION_MIN", dtype))
            high = min(high, self._number("ACTIVATION_MAX", dtype))
        elif output.zero_point:
            raise NotModelled("a zero point on a 32-bit OFM that is not clipped")
        if function is None:
            return Activation((low, high))
        entries = {(8, 8): (256, output.dtype), (8, 32): (256, "i4"), (16, 16): (1024, "i2")}
        bits = 8 * int(dtype[1]), output.bits
        if bits not in entries or dtype == "u2":
            raise NotModelled(f"a table from {bits[0]} to {bits[1]} bits")
        return Activation((low, high), span(TABLES, function * _TABLE_SLOT, *entries[bits]), _LIMITS[dtype][0])


def _is_unit(multiplier: int, shift: int) -> bool:
    return multiplier == 1 << shift
