"""Decodes a command stream of the Ethos-U55 or U65 into operations."""

from dataclasses import dataclass
from typing import Any

from etsuite.flows.arm.emulator import u55_commands as commands
from etsuite.flows.arm.emulator.blob import Target
from etsuite.flows.arm.emulator.decoder import NO_STOP, Decoder, read_commands
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import TABLES, TABLES_SIZE, FeatureMap, Shape, View, span
from etsuite.flows.arm.emulator.operations import (
    Activation,
    ChannelScales,
    Command,
    Dma,
    Kernel,
    Operand,
    Program,
    Scale,
    Step,
    Wait,
    WeightOrder,
    Weights,
    Window,
)

_BANK = 1024  # bytes in a bank of on-chip memory
_TABLE_SLOT = 256
_UNARY = ("absolute value", "count leading zeros")
_SCALED = ("multiply", "add", "subtract", "absolute value", "average pool", "channel sum")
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
    steps: list[Step] = []
    for position, code, parameter, payload in read_commands(stream):
        if code in commands.REGISTERS:
            decoder.set(commands.REGISTERS[code], parameter, payload)
        elif code == commands.STOP:
            return Program(steps, {Kernel: 2, Dma: decoder.hardware.dma_queue})
        elif code == commands.DMA_WAIT:
            steps.append(Wait(Dma, parameter & 1))
        elif code == commands.KERNEL_WAIT:
            steps.append(Wait(Kernel, parameter & 3))
        elif code not in (commands.INTERRUPT, commands.COUNTER_MASK):  # these two change no result
            steps.append(decoder.operation(position, code, parameter))
    raise BadBlob(NO_STOP)


class _Decoder(Decoder):
    def __init__(self, hardware: _Hardware) -> None:
        super().__init__(commands.FIELDS, commands.KINDS, hardware.address_bits)
        self.hardware = hardware
        if hardware.cores == 1:
            self.registers["PARALLEL_MODE"] = 0

    def _dma(self, name: str, command: Command) -> Dma:
        length, dimensions = self._address("DMA0_LEN"), self._field("DMA0_DST dimensions")
        self._field("DMA0_SRC dimensions")
        shape, strides = [length], [1]
        total = length
        for axis in range(dimensions - 1):
            # A skip is what a step along this axis adds to the bytes that were copied since the last such step.
            count = self.registers[f"DMA0_SIZE{axis}"]
            shape.insert(0, count)
            strides.insert(0, total + self._stride(f"DMA0_SKIP{axis}"))
            total *= count
        if not total:
            raise NotModelled("a copy of no bytes")
        source = span(*self._dma_place("DMA0_SRC"), total)
        return Dma(name, command, source, View(*self._dma_place("DMA0_DST"), tuple(shape), tuple(strides), "u1"))

    def _dma_place(self, end: str) -> tuple[int, int]:
        if self._field(f"{end} on chip"):
            return TABLES, self._address(end) - (self.hardware.banks * _BANK - TABLES_SIZE)
        return self._region(end), self._address(end)

    def _kernel(self, name: str, command: Command, kind: str) -> Kernel:
        shape, block = self._shape("OFM"), self._shape("OFM_BLK")
        output = self._feature_map("OFM", shape)
        window, weights, channel_scales, input_block_depth = None, None, None, None
        if kind in commands.ELEMENTWISE_KINDS.values():
            operands = self._elementwise_operands(kind, shape)
        else:
            window = self._window()
            source = self._window_input(kind, window, shape)
            operands = (Operand(source),)
            if source.bits == 32 and kind != "channel sum":
                raise IllegalProgram(f"{name} has a 32-bit input, and the NPU takes only 8 or 16 bits for it")
            if kind.endswith("convolution"):
                weights = self._weights(kind, window, source, shape[2], block[2])
                streams = tuple(self._stream("SCALE", core) for core in range(len(weights.streams)))
                channel_scales = ChannelScales(streams, bias_bytes=5, multiplier_bytes=4)
            if weights and kind == "convolution":
                input_block_depth = weights.order.input_block_depth
            elif kind == "channel sum":
                input_block_depth = 256 // source.bits
        activation = self._activation(output)
        divides = kind == "average pool" and window is not None and window.is_padded
        # The smallest NPUs have no banks to spare, and lend those of the tables to an operation that needs none.
        lends_tables = self.hardware.banks <= 16 and not activation.table
        accumulator_bits = self._field("accumulator")
        return Kernel(
            name=name,
            command=command,
            kind=kind,
            operands=operands,
            output=output,
            scale=self._output_scale(kind, divides),
            activation=activation,
            block=block,
            unfinished_blocks=self.registers["BLOCKDEP"] & 3,
            window=window,
            weights=weights,
            channel_scales=channel_scales,
            divides=divides,
            input_block_depth=input_block_depth,
            accumulator_bits=accumulator_bits if window else None,
            clobbers=span(TABLES, 0, TABLES_SIZE) if lends_tables else None,
        )

    def _weights(self, kind: str, window: Window, source: FeatureMap, depth: int, block_depth: int) -> Weights:
        traversal = self._field("traversal") if kind == "convolution" else "depthwise"
        if self._field("one scale"):
            raise NotModelled("a convolution with one scale for all channels")
        if self._field("cores") != self.hardware.cores:
            raise NotModelled(f"a stream for {self._field('cores')} of the NPU's {self.hardware.cores} cores")
        input_block_depths = {"depthwise": 1, "kernel first": 16, "depth first": 256 // source.bits}
        order = WeightOrder(
            traversal=traversal,
            taps=window.taps,
            dilation=window.dilation,
            input_depth=1 if traversal == "depthwise" else source.shape[2],
            input_bits=source.bits,
            input_block_depth=input_block_depths[traversal],
            output_depth=depth,
            block_depth=block_depth,
            micro_depth=self.hardware.micro_depth,
        )
        return Weights(order, tuple(self._stream("WEIGHT", core) for core in range(min(self.hardware.cores, depth))))

    def _elementwise_operands(self, kind: str, shape: Shape) -> tuple[Operand, ...]:
        if self._field("upscale") != "none":
            raise NotModelled("an upscaled input of an elementwise operation")
        first = self._feature_map("IFM", shape)
        if kind == "leaky relu":
            return Operand(first), Operand(first, scale=self._one_scale())
        if kind in _UNARY:
            return (Operand(first),)
        sources = [first, self._second_input(shape)]
        if self._field("IFM2 comes first"):
            sources.reverse()
        if kind in ("add", "subtract"):
            return self._scaled_operands(sources, first.bits)
        return tuple(map(Operand, sources))

    def _second_input(self, shape: Shape) -> Any:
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
            factors = [self.registers[name] & 0xFFFF for name in ("OPA_SCALE", "OPB_SCALE")]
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
        value = self.registers[register]
        return value % 2**32, value >> 32 & 63

    def _one_scale(self) -> Scale:
        if not self._field("one scale"):
            raise NotModelled("a scale for each channel on this kind of operation")
        return Scale(*self._scale_register("OFM_SCALE"), self._field("OFM rounding"))

    def _output_scale(self, kind: str, divides: bool) -> Scale:
        unit = Scale(1, 0, self._field("OFM rounding"))
        if kind == "leaky relu":  # its scale is the slope, which an operand has
            return unit
        if kind not in _SCALED or divides:
            if self._field("one scale") and not self._one_scale().is_unit:
                raise NotModelled("an output scale on this kind of operation")
            return unit
        scale = self._one_scale()
        if kind in ("multiply", "add", "subtract") and self._dtype("IFM") == "i4":
            return Scale(1, scale.shift, scale.rounding)  # the multiplier is too narrow for 32-bit inputs
        return scale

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
