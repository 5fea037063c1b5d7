"""What a command stream asks of the NPU, as plain data. A decoder makes it from the registers."""

from dataclasses import dataclass
from functools import cached_property

from etsuite.flows.arm.emulator.memory import FeatureMap, View


@dataclass(frozen=True)
class Scale:
    """Multiply, and then shift right. The rounding is "double", "truncate" or "natural"."""

    multiplier: int
    shift: int
    rounding: str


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
class WeightOrder:
    """All that decides the order in which the NPU takes the weights of a convolution."""

    traversal: str  # "depth first", "kernel first" or "depthwise"
    taps: tuple[int, int]
    dilation: tuple[int, int]
    input_depth: int
    input_bits: int
    output_depth: int
    block_depth: int  # output channels in a block
    micro_depth: int  # output channels that the multipliers take at once


@dataclass(frozen=True)
class Weights:
    """Each core has a stream of weights and one of scales. The cores take the output channels in turn."""

    order: WeightOrder
    streams: tuple[View, ...]
    scales: tuple[View, ...]


@dataclass(frozen=True)
class Operand:
    """An input of an elementwise operation. It is a feature map or a constant, and is scaled before use."""

    source: FeatureMap | int
    left_shift: int = 0
    scale: Scale | None = None


@dataclass(frozen=True)
class Activation:
    """What happens to a scaled result, once the zero point is added."""

    limits: tuple[int, int]
    table: View | None = None
    table_start: int = 0  # the value that the table's first entry is for


@dataclass(frozen=True)
class Kernel:
    """An operation that computes a feature map."""

    name: str  # as messages call it: "operation 3 (convolution, at 0x1a4)"
    kind: str  # a key of `arithmetic.OPERATIONS`
    operands: tuple[Operand, ...]  # in the order of the operation
    output: FeatureMap
    scale: Scale  # with weights, only its rounding counts
    activation: Activation
    block: tuple[int, int, int]  # the NPU computes the output in blocks of this shape
    unfinished_blocks: int  # how many blocks of the kernel before it may be unfinished when it starts
    window: Window | None = None
    weights: Weights | None = None
    accumulator_bits: int = 32
    clobbers: View | None = None  # memory that it uses for its own buffers

    @cached_property
    def inputs(self) -> list[FeatureMap]:
        return [operand.source for operand in self.operands if isinstance(operand.source, FeatureMap)]

    @cached_property
    def constants(self) -> list[View]:
        """All that it reads beside its inputs."""
        weights = [*self.weights.streams, *self.weights.scales] if self.weights else []
        return [*weights, self.activation.table] if self.activation.table else weights

    @cached_property
    def reads(self) -> list[View]:
        return [view for feature_map in self.inputs for view in feature_map.views] + self.constants

    @cached_property
    def writes(self) -> list[View]:
        return [*self.output.views, self.clobbers] if self.clobbers else self.output.views


@dataclass(frozen=True)
class Dma:
    """An operation that copies bytes, while the kernels go on."""

    name: str
    source: View
    target: View

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.target]


@dataclass(frozen=True)
class Wait:
    """The stream goes on once at most `unfinished` operations of this kind are under way."""

    kind: type
    unfinished: int


@dataclass(frozen=True)
class Program:
    steps: list[Kernel | Dma | Wait]
    queue_lengths: dict[type, int]  # how many operations of each kind the NPU can have under way

    @cached_property
    def operations(self) -> list[Kernel | Dma]:
        return [step for step in self.steps if not isinstance(step, Wait)]
