"""Decodes a command stream of the Ethos-U85 into operations."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from etsuite.flows.arm.emulator import u85_commands as commands
from etsuite.flows.arm.emulator.blob import Target
from etsuite.flows.arm.emulator.decoder import NO_STOP, Decoder, read_commands, signed
from etsuite.flows.arm.emulator.errors import BadBlob, IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.memory import ACCUMULATORS, CHAIN_BUFFERS, TABLES, FeatureMap, Shape, View, packed, span
from etsuite.flows.arm.emulator.operations import (
    Activation,
    Branch,
    ChannelScales,
    Command,
    Dma,
    Kernel,
    Operand,
    Program,
    Sampling,
    Scale,
    Step,
    U85WeightOrder,
    Wait,
    Weights,
    Window,
)
from etsuite.flows.arm.emulator.u55_commands import COUNTER_MASK, DMA_WAIT, INTERRUPT, KERNEL_WAIT, STOP

_UNARY = ("absolute value", "count leading zeros", "not")
_SHIFTS = ("shift left", "shift right", "logical shift right")
_TAKE_32_BITS = ("max pool", "min pool", "channel sum")  # of the operations with a window
_LONGEST_CHAIN = 4
_UNIT = Scale(1, 0, "natural")


@dataclass(frozen=True)
class _Hardware:
    macs: int
    cores: int  # each has a decoder for the weights
    microblocks: tuple[tuple[int, int], ...]  # the rows and columns that the multipliers can take at once


_HARDWARE = {
    128: _Hardware(128, 1, ((1, 1), (1, 2))),
    256: _Hardware(256, 1, ((1, 2), (1, 4), (2, 2))),
    512: _Hardware(512, 2, ((1, 4), (2, 2))),
    1024: _Hardware(1024, 4, ((1, 4), (2, 2), (2, 4))),
    2048: _Hardware(2048, 4, ((1, 4), (2, 2), (4, 4))),
}


def decode(stream: bytes, target: Target) -> Program:
    """Return the operations, waits and branches of a stream, up to its stop."""
    if target.macs not in _HARDWARE:
        raise BadBlob(f"the blob is for {target}, and there is no such NPU")
    decoder = _Decoder(_HARDWARE[target.macs])
    listed = list(read_commands(stream))
    targets = {payload for _, code, _, payload in listed if code == commands.BRANCH}
    steps: list[Step] = []
    step_at: dict[int, int] = {}  # for each position that a branch leads to
    for position, code, parameter, payload in listed:
        if position in targets:
            step_at[position] = len(steps)
            decoder.forget(f"the target of a branch, at {position:#x}")
        if code in commands.REGISTERS:
            decoder.set(commands.REGISTERS[code], parameter, payload)
        elif code == STOP:
            decoder.forget("the stop")
            return Program([_resolved(step, step_at) for step in steps], {Kernel: 2, Dma: 4})
        elif code == DMA_WAIT:
            steps.append(Wait(Dma, parameter & 3))
        elif code == KERNEL_WAIT:
            steps.append(Wait(Kernel, parameter & 1))
        elif code == commands.BRANCH and payload is not None:
            steps.append(Branch(f"the branch at {position:#x}", payload, bool(parameter & 1)))
            decoder.forget(f"the branch at {position:#x}")
        elif code not in (INTERRUPT, COUNTER_MASK):  # these two change no result
            steps.append(decoder.operation(position, code, parameter))
    raise BadBlob(NO_STOP)


def _resolved(step: Step, step_at: dict[int, int]) -> Step:
    """Turn the target of a branch from a position in the stream into the number of a step."""
    if not isinstance(step, Branch):
        return step
    if step.target not in step_at:
        raise IllegalProgram(f"{step.name} leads to {step.target:#x}, where no command before the stop starts")
    return dataclasses.replace(step, target=step_at[step.target])


class _Decoder(Decoder):
    def __init__(self, hardware: _Hardware) -> None:
        super().__init__(commands.FIELDS, commands.KINDS, address_bits=40)
        self._hardware = hardware
        self._chain: list[Kernel] = []  # the kernels so far of a chain that has not ended
        self._kept: Kernel | None = None  # the kernel whose result is in the accumulators

    def forget(self, place: str) -> None:
        """Drop all that earlier commands have set. Around a branch, they may not be the ones that ran last."""
        if self._chain:
            raise IllegalProgram(f"{self._chain[-1].name} is chained, and nothing takes its result before {place}")
        self.registers.clear()
        self._kept = None

    def _dma(self, name: str, command: Command) -> Dma:
        if self._chain:
            raise NotModelled("a DMA in the middle of a chain")
        dimensions = self._field("DMA dimensions")
        planes = self.registers["DMA0_SIZE1"] if dimensions > 2 else 1
        rows = self.registers["DMA0_SIZE0"] if dimensions > 1 else 1
        shape = planes, rows, self._address("DMA0_LEN")
        if not math.prod(shape):
            raise NotModelled("a copy of no bytes")
        gathers, scatters = self._field("DMA0_SRC indexed"), self._field("DMA0_DST indexed")
        if gathers and scatters:
            raise IllegalProgram(f"{name} has indices for both its source and its target")
        indices = None
        if gathers or scatters:
            plane_stride = 4 * rows + (self._stride("DMA0_IDX_SKIP1") if planes > 1 else 0)
            indices = View(self._region("DMA0_IDX"), self._address("DMA0_IDX"), shape[:2], (plane_stride, 4), "i4")
        return Dma(name, command, self._dma_end("DMA0_SRC", shape), self._dma_end("DMA0_DST", shape), indices, scatters)

    def _dma_end(self, end: str, shape: Shape) -> View:
        planes, rows, length = shape
        if self._field(f"{end} indexed"):
            rows = self.registers["DMA0_IDX_MAX"] % 2**31 + 1
        plane_stride = self._stride(f"{end}_STRIDE1") if planes > 1 else 0
        row_stride = self._stride(f"{end}_STRIDE0") if rows > 1 else 0
        region = TABLES if self._field(f"{end} on chip") else self._region(end)
        return View(region, self._address(end), (planes, rows, length), (plane_stride, row_stride, 1), "u1")

    def _kernel(self, name: str, command: Command, kind: str) -> Kernel:
        shape = self._shape("OFM")
        if kind in commands.ELEMENTWISE_KINDS.values():
            parts = self._elementwise(name, kind, shape)
        elif self._chain:
            raise IllegalProgram(f"{name} follows the chained {self._chain[-1].name}, and is not elementwise")
        elif kind.endswith("resize"):
            parts = self._resize(name, shape)
        else:
            parts = self._accumulating(name, kind, shape)
        if "output" not in parts:
            parts |= self._output(shape)
        block, unfinished_blocks = self._shape("OFM_BLK"), self.registers["BLOCKDEP"] & 7
        kernel = Kernel(name, command, kind, block=block, unfinished_blocks=unfinished_blocks, **parts)
        self._note(kernel)
        return kernel

    def _note(self, kernel: Kernel) -> None:
        """Remember what a kernel leaves on the chip."""
        if self._chain and (kernel.shape, kernel.block) != (self._chain[0].shape, self._chain[0].block):
            raise NotModelled("a chain whose operations differ in their shapes or blocks")
        if len(self._chain) == _LONGEST_CHAIN:
            raise NotModelled(f"a chain of more than {_LONGEST_CHAIN} operations")
        self._chain = [*self._chain, kernel] if kernel.is_chained else []
        self._kept = kernel if kernel.output.region == ACCUMULATORS else None

    # The result

    def _output(self, shape: Shape) -> dict[str, Any]:
        axes, reversed_axis, storage = self._field("axes"), self._field("reversed axis"), self._field("OFM storage")
        if storage == "none":
            raise NotModelled("a result that is stored nowhere")
        if (axes != (0, 1, 2)) + (reversed_axis is not None) + (storage == "chain") > 1:
            raise NotModelled("a result that is more than one of transposed, reversed and chained")
        if storage == "chain":
            dtype = self._dtype("OFM")
            output = packed(self._chain_buffer("OFM"), shape, dtype, self._zero_point("OFM", dtype))
        else:
            output = self._feature_map("OFM", (shape[axes[0]], shape[axes[1]], shape[axes[2]]))
        return {"output": output, "activation": self._activation(output), "axes": axes, "reversed_axis": reversed_axis}

    def _chain_buffer(self, prefix: str) -> int:
        if self._region(prefix) >= len(CHAIN_BUFFERS):
            raise NotModelled(f"the chaining buffer {self._region(prefix)}")
        return CHAIN_BUFFERS[self._region(prefix)]

    def _activation(self, output: FeatureMap) -> Activation:
        function = self._field("function")
        if isinstance(function, str):
            raise NotModelled(f"the built-in {function} function")
        if output.bits == 64:
            if function or output.zero_point or self._field("clamps"):
                raise NotModelled("an activation or a zero point on a 64-bit OFM")
            return Activation(None)
        taken, given = function or (output.dtype, output.dtype)
        limits = None
        if self._field("clamps"):
            limits = self._number("ACTIVATION_MIN", taken), self._number("ACTIVATION_MAX", taken)
        if not function:
            return Activation(limits, input_bits=32 if limits else None)
        if given != output.dtype:
            raise NotModelled("a table whose entries have another type than the OFM")
        entries, dtype = (1024, "i2") if taken == "i2" else (256, given)
        table = span(TABLES, self._field("table") * entries * int(dtype[1]), entries, dtype)
        return Activation(limits, table, {"u1": 0, "i1": -128, "i2": -32768}[taken], input_bits=32)

    def _scale(self, prefix: str) -> Scale:
        value = self.registers[f"{prefix}_SCALE"]
        rounding = self._field(f"{prefix} rounding"), self._field(f"{prefix} first rounding")
        return Scale(value % 2**31, value >> 32 & 63, *rounding)

    def _one_scale(self) -> Scale:
        if not self._field("one scale"):
            raise NotModelled("a scale for each channel on this kind of operation")
        return self._scale("OFM")

    def _feature_map(self, prefix: str, shape: Shape) -> FeatureMap:
        if self._field(f"{prefix} storage") != "memory":
            raise NotModelled(f"an {prefix} that is not in memory, on this kind of operation")
        return super()._feature_map(prefix, shape)

    # Elementwise operations

    def _elementwise(self, name: str, kind: str, shape: Shape) -> dict[str, Any]:
        if self._field("upscale") != "none":
            raise NotModelled("an upscaled input of an elementwise operation")
        dtype, first = self._dtype("IFM"), self._elementwise_source(name, "IFM", shape)
        if kind in _UNARY:
            sources = {"IFM": first}
        elif kind == "leaky relu":
            sources = {"IFM": first, "IFM2": first}
        elif self._dtype("IFM2") != dtype:
            raise NotModelled("an elementwise operation on two types")
        else:
            sources = {"IFM": first, "IFM2": self._elementwise_source(name, "IFM2", shape)}
        operands = tuple(Operand(source, 0, self._input_scale(prefix, kind)) for prefix, source in sources.items())
        scale = self._one_scale()
        if kind in (*_SHIFTS, "divide") and not scale.is_unit:
            raise NotModelled("an output scale on this kind of operation")
        is_long_product = kind == "multiply" and dtype == "i4"
        if is_long_product:  # it takes up the multiplier, so only the shift applies
            scale = dataclasses.replace(scale, multiplier=1)
        # Where a result is only cut to the output's bits, it does not matter at which step it overflows.
        is_only_cut = scale.is_unit and not self._field("clamps")
        accumulator_bits = None if is_long_product or is_only_cut or kind in _SHIFTS else 32
        bits = 8 * int(dtype[1])
        return {"operands": operands, "scale": scale, "accumulator_bits": accumulator_bits, "operand_bits": bits}

    def _elementwise_source(self, name: str, prefix: str, shape: Shape) -> FeatureMap | int:
        broadcast, dtype = self._field(f"{prefix} broadcast"), self._dtype(prefix)
        if broadcast == "constant":
            return signed(self.registers["OP_SCALAR"], 32) - self._zero_point(prefix, dtype)
        rows, columns, channels = (1 if flag else size for flag, size in zip(broadcast, shape, strict=True))
        if self._field(f"{prefix} storage") != "chain":
            return self._feature_map(prefix, (rows, columns, channels))
        source = packed(self._chain_buffer(prefix), (rows, columns, channels), dtype, self._zero_point(prefix, dtype))
        written = {kernel.output.region: kernel.output for kernel in self._chain}.get(source.region)
        if not written:
            raise IllegalProgram(f"{name} reads a chaining buffer that nothing in its chain wrote")
        if (written.shape, written.bits) != (source.shape, source.bits):
            raise NotModelled("a chained result that is read with another shape or width")
        return source

    def _input_scale(self, prefix: str, kind: str) -> Scale | None:
        scale = self._scale(prefix)
        if scale.is_unit:
            return None
        if kind in ("multiply", "divide") or self._dtype("IFM") not in ("u1", "i1", "i2"):
            raise NotModelled("an input scale on this kind of operation, or on this type")
        return scale

    # Resizes

    def _resize(self, name: str, shape: Shape) -> dict[str, Any]:
        size = self.registers["KERNEL_HEIGHT_M1"] + 1, self.registers["KERNEL_WIDTH_M1"] + 1
        source, scale = self._feature_map("IFM", (*size, shape[2])), self._one_scale()
        if source.zero_point or source.bits > 16 or self._field("upscale") != "none" or scale.multiplier != 1:
            raise NotModelled("a resize with a zero point, a 32-bit or upscaled input, or a multiplier")
        block = self._shape("OFM_BLK")
        sampling = self._sampling(name, "Y", block[0]), self._sampling(name, "X", block[1])
        # The NPU shifts the result left by 16 bits before it scales it.
        scale = dataclasses.replace(scale, multiplier=1 << 16)
        return {"operands": (Operand(source),), "sampling": sampling, "scale": scale}

    def _sampling(self, name: str, axis: str, block: int) -> Sampling:
        """A register has the step from one output to the next, and that across a block, each as a mixed number."""
        unit, steps = self.registers[f"RESIZE_{axis}_SCALE_N_M1"] % 2**11 + 1, self.registers[f"RESIZE_{axis}"]
        offset = signed(self.registers[f"RESIZE_{axis}_OFFSET"], 12)
        step = (steps >> 32 & 15) * unit + steps % 2**11
        block_step = (steps >> 36) % 2**11 * unit + (steps >> 16) % 2**11
        if block_step != (block - 1) * step or not -unit <= offset < unit:
            raise IllegalProgram(f"{name} has steps that contradict each other, or an offset of more than one input")
        return Sampling(offset, step, unit)

    # Convolutions and pools

    def _accumulating(self, name: str, kind: str, shape: Shape) -> dict[str, Any]:
        bits = self._field("accumulator")
        parts: dict[str, Any] = {"operands": (), "accumulator_bits": bits, "start": self._start(name, shape)}
        if kind != "null pool":
            parts |= self._windowed(name, kind, shape)
        if kind == "average pool" or kind.startswith("argmax"):
            if parts["start"] or self._field("no output"):
                raise NotModelled("accumulators that this kind of operation takes over or leaves")
            return parts | self._unscaled_pool(kind, parts["window"], shape)
        if self._field("no output"):
            self._check_one_block(shape)
            return parts | {
                "output": packed(ACCUMULATORS, shape, "i8"),
                "scale": _UNIT,
                "activation": Activation(None),
            }
        scale = self._scale("OFM")
        if not self._field("one scale"):
            sizes = {"bias_bytes": 4, "multiplier_bytes": 4} if bits == 32 else {"bias_bytes": 6, "multiplier_bytes": 2}
            parts["channel_scales"] = ChannelScales((self._stream("SCALE", 0),), **sizes)
        elif bits == 48 and scale.multiplier >= 2**15:
            raise NotModelled("a multiplier of more than 15 bits on 48-bit accumulators")
        return parts | {"scale": scale}

    def _check_one_block(self, shape: Shape) -> None:
        if any(size > step for size, step in zip(shape, self._shape("OFM_BLK"), strict=True)):
            raise NotModelled("accumulators that are kept for more than one block")

    def _start(self, name: str, shape: Shape) -> FeatureMap | None:
        start, bits = self._field("accumulators' start"), self._field("accumulator")
        if start == "zero":
            return None
        if start == "IFM2":
            source = self._feature_map("IFM2", shape)
            if source.bits != {32: 32, 48: 64}[bits]:
                raise NotModelled(f"{bits}-bit accumulators that start from {source.bits}-bit values")
            return source
        if not self._kept:
            raise IllegalProgram(f"{name} goes on from the accumulators, and the kernel before it left nothing there")
        self._check_one_block(shape)
        if (self._kept.shape, self._kept.accumulator_bits) != (shape, bits):
            raise NotModelled("accumulators that are taken over with another shape or width")
        return self._kept.output

    def _unscaled_pool(self, kind: str, window: Window, shape: Shape) -> dict[str, Any]:
        scale = self._one_scale()
        if kind == "average pool":
            if not scale.is_unit:
                raise NotModelled("an output scale on this kind of operation")
            return {"scale": scale, "divides": True}
        # The NPU keeps the index above 16 bits of the value, and the scale must drop those.
        axis = 0 if kind.endswith("rows") else 1
        is_plain = window.size[1 - axis] == 1 and window.taps == window.size and window.stride == (1, 1)
        if not is_plain or window.is_padded or window.zoom > 1 or shape[axis] > 1 or window.size[axis] > 2**15:
            raise NotModelled("an argmax over anything but one whole axis")
        if (scale.multiplier, scale.shift, scale.rounding) != (1, 16, "floor"):
            raise NotModelled("an argmax that keeps a part of the value")
        return {"scale": _UNIT}

    def _windowed(self, name: str, kind: str, shape: Shape) -> dict[str, Any]:
        window = self._window()
        source = self._window_input(kind, window, shape)
        if source.bits == 32 and kind not in _TAKE_32_BITS:
            raise IllegalProgram(f"{name} has a 32-bit input, and the NPU takes only 8 or 16 bits for it")
        parts: dict[str, Any] = {"window": window, "operands": (Operand(source),)}
        if kind.endswith("convolution"):
            parts["weights"] = self._weights(name, kind, window, source, shape[2])
        if kind == "convolution":
            parts["input_block_depth"] = parts["weights"].order.input_block_depth
        if kind in ("matrix product", "channel sum"):
            parts["input_block_depth"] = self._input_block_depth(name, source, is_sparse=False)
        if kind == "matrix product":
            if window.size != (1, 1) or shape[0] > 1 or self._field("accumulators' start") == "IFM2":
                raise NotModelled("a matrix product with a window, with several rows, or with a third input")
            other = self._feature_map("IFM2", (1, shape[2], source.shape[2]))
            if other.bits != source.bits:
                raise NotModelled("a matrix product of two widths")
            parts["operands"] = Operand(source), Operand(other)
        return parts

    def _micro_depth(self, name: str) -> int:
        """Return how many output channels the multipliers take at once. Each output has eight of them."""
        rows, columns = self._field("microblock")
        if (rows, columns) not in self._hardware.microblocks:
            raise IllegalProgram(f"{name} has a microblock of {rows} by {columns}, which this NPU lacks")
        return self._hardware.macs // (8 * rows * columns)

    def _input_block_depth(self, name: str, source: FeatureMap, is_sparse: bool) -> int:
        """Return how many input channels the NPU takes at a time, when it goes through the depth first."""
        if is_sparse:
            return 128 if source.bits == 8 else 64
        is_narrow = self._hardware.macs <= 256 and self._micro_depth(name) == 16
        return 32 if is_narrow or source.bits == 32 else 64

    def _weights(self, name: str, kind: str, window: Window, source: FeatureMap, depth: int) -> Weights:
        traversal = self._field("traversal") if kind == "convolution" else "depthwise"
        is_fast, is_sparse = self._field("fast weights"), self._field("sparse weights")
        if traversal == "depthwise" and (is_fast or is_sparse):
            raise NotModelled("a depthwise convolution with fast or sparse weights")
        depths = {"depthwise": 1, "kernel first": 16, "depth first": self._input_block_depth(name, source, is_sparse)}
        idle_taps = 6 if self._hardware.macs > 512 else 2
        if traversal != "depthwise" or (self._hardware.macs <= 256 and source.bits == 8):
            idle_taps = 0
        order = U85WeightOrder(
            traversal=traversal,
            taps=window.taps,
            dilation=window.dilation,
            input_depth=1 if traversal == "depthwise" else source.shape[2],
            input_bits=source.bits,
            input_block_depth=depths[traversal],
            output_depth=depth,
            block_depth=self._shape("OFM_BLK")[2],
            micro_depth=self._micro_depth(name),
            stride=window.stride,
            cores=self._hardware.cores,
            is_fast=is_fast,
            is_sparse=is_sparse,
            idle_taps=idle_taps,
        )
        return Weights(order, tuple(self._stream("WEIGHT", core) for core in range(1 if is_fast else order.cores)))
