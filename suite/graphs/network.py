"""A network under construction: what rules call to add operators to it.

Every choice comes from generators whose streams never change, and from float64 values that are far from any threshold
but by rare chance. So one seed gives one network on every machine.
"""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy
import torch
from torch.utils import _pytree as pytree

from etsuite.sketch.graph import GETITEM, Constant, Ref, Step, Values

T = TypeVar("T")
LOW, HIGH = -2.0, 3.0  # of the inputs
BATCH = 3  # the example size of a dynamic batch
_OTHER_BATCH = 5
_RANKS = range(2, 6)
_LEAST_SPREAD, _LARGEST_VALUE = 0.05, 40.0
_MOST_NOISE = 0.1  # of a value's spread, once every operator has rounded to 8 bits


class Unfit(Exception):
    """The rule does not fit here, and another is tried."""


@dataclass(frozen=True)
class Value:
    """A tensor of the network."""

    name: str
    shape: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Scale:
    """What the sizes in a network are chosen from. One that stands twice is chosen twice as often."""

    sizes: tuple[int, ...]  # of a dimension
    kernels: tuple[int, ...]
    strides: tuple[int, ...]
    windows: tuple[int, ...]  # of a pool
    elements: range  # of a value
    most_products: float = math.inf  # of a convolution, since a reference model takes a second for a few million


SMALL = Scale((2, 3, 4, 5, 6, 7, 8, 9, 10, 12), (1, 1, 2, 3, 3), (1, 1, 1, 2, 3), (2, 2, 3), range(4, 3000))
# Past the blocks of an accelerator, which are 8 to 64 wide, and mostly no multiple of them.
LARGE = Scale(
    sizes=(3, 8, 13, 16, 17, 24, 31, 33, 40, 48, 67, 100),
    kernels=(1, 1, 1, 2, 3, 3, 3, 5, 9),
    strides=(1, 1, 1, 1, 2, 2, 3, 4),
    windows=(2, 2, 3, 3, 5, 9),
    elements=range(4, 120_000),
    most_products=12e6,
)


class Network:
    def __init__(self, seed: str, dynamic: bool = False, scale: Scale = SMALL) -> None:
        self.scale = scale
        self.dynamic = dynamic  # then the first dimension of the inputs is a batch of any size
        self.steps: list[Step] = []
        self.inputs: dict[str, Value] = {}
        self.constants: dict[str, Constant] = {}
        self.values: list[Value] = []  # what a rule may take as its operand
        self._random = random.Random(seed)
        self._numbers = numpy.random.RandomState(int(self._random.random() * 2**32))
        # Each step runs at once: as it is, with rounding errors, and if need be on another batch.
        self._exact: Values = {}
        self._rounded: Values = {}
        self._other: Values = {}

    # Choices

    def chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def pick(self, *options: T) -> T:
        if not options:
            raise Unfit
        return options[int(self._random.random() * len(options))]

    def picks(self, count: int, *options: T) -> list[T]:
        """One for each dimension. Half of the time they are all the same."""
        return [self.pick(*options)] * count if self.chance(0.5) else [self.pick(*options) for _ in range(count)]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self._random.random())

    def size(self, *beside: int) -> int:
        """Mostly unlike the sizes beside it, so that swapped dimensions show; sometimes equal, so that they run."""
        if beside and self.chance(0.2):
            return self.pick(*beside)
        return self.pick(*(size for size in self.scale.sizes if size not in beside))

    def dim(self, x: Value) -> int:
        """A dimension, which is seldom the batch and sometimes counted from the end."""
        dim = 0 if not self.dynamic and self.chance(0.1) else self.pick(*range(1, x.rank))
        return dim - x.rank if self.chance(0.3) else dim

    # Operands

    def input(self, *shape: int) -> Value:
        name = f"x{len(self.inputs)}"
        value = self.inputs[name] = Value(name, shape)
        self._exact[name] = self._uniform(shape, LOW, HIGH)
        self._rounded[name] = self._with_rounding(self._exact[name])
        self._other[name] = self._uniform((_OTHER_BATCH, *shape[1:]), LOW, HIGH) if self.dynamic else None
        return value

    def constant(
        self, *shape: int, low: float = -1, high: float = 1, kind: Literal["parameter", "buffer"] = "buffer"
    ) -> Value:
        name, numbers = f"{kind}{len(self.constants)}", self._uniform(shape, low, high).float()
        self.constants[name] = Constant(numbers, kind)
        for values in (self._exact, self._rounded, self._other):
            values[name] = numbers.double()
        return Value(name, shape)

    def weight(self, *shape: int, terms: int | None = None) -> Value:
        """It keeps the size of the signal in a sum of `terms` products."""
        bound = (3 / (terms or math.prod(shape[1:]))) ** 0.5
        return self.constant(*shape, low=-bound, high=bound, kind="parameter")

    def gain(self, *shape: int) -> Value:
        return self.constant(*shape, low=0.5, high=1.5, kind="parameter")

    def bias(self, *shape: int) -> Value:
        return self.constant(*shape, low=-0.5, high=0.5, kind="parameter")

    def optional_bias(self, size: int) -> Value | None:
        return self.bias(size) if self.chance(0.75) else None

    def named(self, name: str) -> Value:
        return Value(name, tuple(self._exact[name].shape))

    # Operators

    def call(self, operator: str, *args: Any, **kwargs: Any) -> Value:
        """`operator` is ATen's: "relu", or with an overload, "add.Tensor"."""
        name = self._add(_target(operator), args, kwargs)
        if not isinstance(self._exact[name], torch.Tensor):
            raise Unfit
        return self.named(name)

    def call_for_many(self, operator: str, *args: Any) -> list[Value]:
        name = self._add(_target(operator), args, {})
        return [self.named(self._add(GETITEM, (Ref(name), at), {})) for at in range(len(self._exact[name]))]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back all that a rule has added, if it does not fit."""
        before = list(self.steps), dict(self.inputs), dict(self.constants), list(self.values)
        try:
            yield
        except Unfit:
            self.steps, self.inputs, self.constants, self.values = before

    @property
    def operators(self) -> int:
        return sum(step.is_operator for step in self.steps)

    def _add(self, target: str, args: Any, kwargs: Any) -> str:
        name = f"{target.split('.')[1]}_{len(self.steps)}"
        step = Step(name, target, *pytree.tree_map_only(Value, lambda value: Ref(value.name), (args, kwargs)))
        try:
            exact = self._exact[name] = step.run(self._exact)
        except (RuntimeError, IndexError, ValueError):
            raise Unfit from None
        rounded = self._rounded[name] = step.run(self._rounded)
        if isinstance(exact, torch.Tensor):
            self._rounded[name] = self._require_alive(exact, rounded)
        if self.dynamic:
            self._require_any_batch(step, exact)
        self.steps.append(step)
        return name

    def _require_alive(self, exact: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        """A value that is constant proves nothing, and one that magnifies rounding errors gives false alarms."""
        if exact.numel() not in self.scale.elements or exact.dim() not in _RANKS:
            raise Unfit
        spread, rounded = float(exact.std()), self._with_rounding(rounded)
        noise = float(torch.dist(exact, rounded)) / exact.numel() ** 0.5
        if not (spread > _LEAST_SPREAD and float(exact.abs().max()) < _LARGEST_VALUE and noise < _MOST_NOISE * spread):
            raise Unfit
        return rounded

    def _require_any_batch(self, step: Step, exact: Any) -> None:
        try:
            other = self._other[step.name] = step.run(self._other)
        except (RuntimeError, IndexError, ValueError):
            raise Unfit from None
        for first, second in zip(*map(pytree.tree_leaves, (exact, other)), strict=False):
            if (first.shape[0], second.shape[0]) != (BATCH, _OTHER_BATCH) or first.shape[1:] != second.shape[1:]:
                raise Unfit

    def _with_rounding(self, value: torch.Tensor) -> torch.Tensor:
        low, high = map(float, value.aminmax())
        half_step = (max(high, 0) - min(low, 0)) / 510
        return value + self._uniform(value.shape, -1, 1) * half_step

    def _uniform(self, shape: Sequence[int], low: float, high: float) -> torch.Tensor:
        return torch.from_numpy(self._numbers.random_sample(tuple(shape))) * (high - low) + low


def _target(operator: str) -> str:
    return f"aten.{operator}" if "." in operator else f"aten.{operator}.default"
