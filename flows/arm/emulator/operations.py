"""What a command stream asks of the NPU, as plain data. A decoder makes it from the registers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from etsuite.flows.arm.emulator.memory import CHAIN_BUFFERS, Box, FeatureMap, Shape, View


@dataclass(frozen=True)
class Command:
    """The command that starts an operation, with the raw value that each register then has."""

    number: int  # of the operation, from 1
    position: int  # in the stream, in bytes
    registers: Mapping[str, int] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Scale:
    """Multiply, and then shift right. `arithmetic.rescale` defines the roundings."""

    multiplier: int
    shift: int
    rounding: str
    first_rounding: int = 31  # the bit at which a double rounding rounds for the first time

    @property
    def is_unit(self) -> bool:
        return self.multiplier == 1 << self.shift


@dataclass(frozen=True)
class Window:
    """The part of the input that each output reads. Every pair is for rows, and then for columns."""

    size: tuple[int, int]  # with the gaps of the dilation
    stride: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]  # the padding
    after: tuple[int, int]
    upscale: str  # "none", or how the input is first doubled in both directions: "nearest" or "zeros"

    @property
    def taps(self) -> tuple[int, int]:
        return (self.size[0] - 1) // self.dilation[0] + 1, (self.size[1] - 1) // self.dilation[1] + 1

    @property
    def is_padded(self) -> bool:
        return any(self.before + self.after)

    @property
    def zoom(self) -> int:
        return 1 if self.upscale == "none" else 2

    def extent(self, axis: int, outputs: int) -> int:
        """Return how many rows or columns of the upscaled input so many outputs read, without the padding."""
        return (outputs - 1) * self.stride[axis] + self.size[axis] - self.before[axis] - self.after[axis]


@dataclass(frozen=True)
class Sampling:
    """Where a resize reads its input along one axis: output `n` lies at `(offset + n * step) / unit`."""

    offset: int
    step: int
    unit: int


@dataclass(frozen=True)
class WeightOrder:
    """All that decides the order in which a U55 or U65 takes the weights of a convolution."""

    traversal: str  # "depth first", "kernel first" or "depthwise"
    taps: tuple[int, int]
    dilation: tuple[int, int]
    input_depth: int  # one, if it is depthwise
    input_bits: int
    input_block_depth: int  # input channels that it takes at a time
    output_depth: int
    block_depth: int  # output channels in a block
    micro_depth: int  # output channels that the multipliers take at once


@dataclass(frozen=True)
class U85WeightOrder(WeightOrder):
    """What also decides that order on a U85."""

    stride: tuple[int, int]
    cores: int
    is_fast: bool  # all cores share one stream, in the format of the fast decoder
    is_sparse: bool  # of every four weights along the input channels, two are zero
    idle_taps: int  # the zeros that follow every ten taps of a depthwise convolution


@dataclass(frozen=True)
class Weights:
    order: WeightOrder
    streams: tuple[View, ...]  # one for each core


@dataclass(frozen=True)
class ChannelScales:
    """A bias, a multiplier and a shift for each output channel. Several streams take the channels in turn."""

    streams: tuple[View, ...]
    bias_bytes: int
    multiplier_bytes: int


@dataclass(frozen=True)
class Operand:
    """An input of an operation. It is a feature map or a constant, and is scaled before use."""

    source: FeatureMap | int
    left_shift: int = 0
    scale: Scale | None = None


@dataclass(frozen=True)
class Activation:
    """What happens to a scaled result, once the zero point is added."""

    limits: tuple[int, int] | None  # without them, the output keeps the low bits
    table: View | None = None
    table_start: int = 0  # the value that the table's first entry is for
    input_bits: int | None = None  # what it does to a wider result is not known


@dataclass(frozen=True)
class Kernel:
    """An operation that computes a feature map."""

    name: str  # as messages call it: "operation 3 (convolution, at 0x1a4)"
    command: Command
    kind: str  # a key of `arithmetic.OPERATIONS`
    operands: tuple[Operand, ...]  # in the order of the operation
    output: FeatureMap  # as it is stored. The accumulators take a result as it is, with no scale or activation
    scale: Scale  # with `channel_scales`, only its rounding counts
    activation: Activation
    block: Shape  # the NPU computes the output in blocks of this shape
    unfinished_blocks: int  # how many blocks of the kernel before it may be unfinished when it starts
    window: Window | None = None
    sampling: tuple[Sampling, Sampling] | None = None  # of a resize, for rows and for columns
    weights: Weights | None = None
    channel_scales: ChannelScales | None = None
    divides: bool = False  # whether an average pool divides by the number of inputs, or leaves that to its scale
    input_block_depth: int | None = None  # the channels that it takes at a time, if each output reads all of them
    operand_bits: int = 32  # of a logical shift
    start: FeatureMap | None = None  # what the accumulators start from
    accumulator_bits: int | None = None  # a result that is wider before it is scaled is not modelled
    axes: tuple[int, int, int] = (0, 1, 2)  # for each axis of the output, the axis of the result that it holds
    reversed_axis: int | None = None
    clobbers: View | None = None  # memory that it uses for its own buffers

    @cached_property
    def shape(self) -> Shape:
        """The shape of the result, before it is transposed."""
        rows, columns, channels = (self.output.shape[self.axes.index(axis)] for axis in range(3))
        return rows, columns, channels

    @property
    def is_chained(self) -> bool:
        """Whether the next kernel takes each block of the result straight from it. A chain runs as one operation."""
        return self.output.region in CHAIN_BUFFERS

    def stored(self, box: Box) -> Box:
        """Return the part of the output that holds this part of the result."""
        parts = list(box)
        if self.reversed_axis is not None:
            size, part = self.shape[self.reversed_axis], box[self.reversed_axis]
            parts[self.reversed_axis] = range(size - part.stop, size - part.start)
        rows, columns, channels = (parts[axis] for axis in self.axes)
        return rows, columns, channels

    @cached_property
    def inputs(self) -> list[FeatureMap]:
        sources = [*(operand.source for operand in self.operands), self.start]
        return [source for source in sources if isinstance(source, FeatureMap)]

    @cached_property
    def constants(self) -> list[View]:
        """All that it reads beside its inputs."""
        streams = [view for part in (self.weights, self.channel_scales) if part for view in part.streams]
        return [*streams, self.activation.table] if self.activation.table else streams

    @cached_property
    def reads(self) -> list[View]:
        return [view for feature_map in self.inputs for view in feature_map.views] + self.constants

    @cached_property
    def writes(self) -> list[View]:
        return [*self.output.views, self.clobbers] if self.clobbers else self.output.views


@dataclass(frozen=True)
class Dma:
    """An operation that copies bytes, while the kernels go on.

    With `indices`, both views have planes, rows and bytes, and each index chooses a row in its plane: one of the
    source, or one of the target if it `scatters`.
    """

    name: str
    command: Command
    source: View
    target: View
    indices: View | None = None
    scatters: bool = False

    @property
    def reads(self) -> list[View]:
        return [self.source, self.indices] if self.indices else [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.target]


@dataclass(frozen=True)
class Wait:
    """The stream goes on once at most `unfinished` operations of this kind are under way."""

    kind: type
    unfinished: int


@dataclass(frozen=True)
class Branch:
    """The stream goes on at another step. A conditional one does so if the last kernel's one result is odd."""

    name: str
    target: int  # an index into the steps
    is_conditional: bool


Step = Kernel | Dma | Wait | Branch


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    queue_lengths: dict[type, int]  # how many operations of each kind the NPU can have under way

    @cached_property
    def operations(self) -> list[Kernel | Dma]:
        return [step for step in self.steps if isinstance(step, Kernel | Dma)]
