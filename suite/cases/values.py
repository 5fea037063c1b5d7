"""Domains: the values that a tensor may hold. Every draw, for calibration too, stays inside its domain."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import torch

Shape = tuple[int, ...]


class Domain(Protocol):
    @property
    def tags(self) -> tuple[str, ...]:
        """The tags of any case that draws from it."""

    def draw(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """A contiguous tensor, from torch's global generator."""


def _spread(count: int) -> torch.Tensor:
    """Shuffled points of (0, 1), one to each of `count` equal parts.

    Every draw then covers its range, and neighbours stay apart, so a verdict does not hang on the seed.
    """
    noise = torch.rand(count, dtype=torch.float64)
    if count == 1:
        # The middle of a signed range is near zero, where a lone value has no signal.
        return torch.where(noise < 0.5, 0.05 + 0.3 * noise, 0.65 + 0.3 * noise)
    return (torch.randperm(count) + 0.35 + 0.3 * noise) / max(count, 1)


@dataclass(frozen=True)
class between:
    """Values spread over [low, high]. Unsigned dtypes start at 0, and half of a bool tensor is True."""

    low: float
    high: float
    _: KW_ONLY
    gap: float = 0  # the least magnitude, which keeps a divisor from zero
    step: float | None = None  # only low, low + step, ...
    ints: tuple[int, int] | None = None  # the range for integer dtypes, if it differs
    planted: tuple[float, ...] = ()  # put in twice at evenly spaced places, in at most half of the tensor
    tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.low <= self.high:
            raise ValueError(f"low={self.low} must not be above high={self.high}")
        if self.gap and not self.low < -self.gap < self.gap < self.high:
            raise ValueError(f"gap={self.gap} must be positive and leave values on both sides of zero")
        if self.step is not None and self.step <= 0:
            raise ValueError(f"step={self.step} must be positive")

    def draw(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        unit = _spread(math.prod(shape))
        if dtype == torch.bool:
            return (unit > 0.5).reshape(shape)
        values = self._floats(unit) if dtype.is_floating_point else self._integers(unit, dtype)
        planted = torch.tensor(self.planted, dtype=values.dtype).repeat(2)[: len(values) // 2]
        values[torch.linspace(0, len(values) - 1, len(planted)).long()] = planted
        return values.to(dtype).reshape(shape)

    def _floats(self, unit: torch.Tensor) -> torch.Tensor:
        if self.step is not None:
            grid = self.low + self.step * torch.arange(int((self.high - self.low) / self.step) + 1, dtype=unit.dtype)
            grid = grid[grid.abs() >= self.gap]
            return grid[(unit * len(grid)).long()]
        values = self.low + unit * (self.high - self.low - 2 * self.gap)
        return torch.where(values > -self.gap, values + 2 * self.gap, values)

    def _integers(self, unit: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        low, high = self._int_range(dtype)
        gap = math.ceil(self.gap)
        hole = 2 * gap - 1 if gap and low < 0 else 0
        values = low + (unit * (high - low + 1 - hole)).long()
        return torch.where(values > -gap, values + hole, values)

    def _int_range(self, dtype: torch.dtype) -> tuple[int, int]:
        low, high = self.ints or (math.ceil(self.low), math.floor(self.high))
        low = low if dtype.is_signed else max(low, math.ceil(self.gap))
        low, high = max(low, torch.iinfo(dtype).min), min(high, torch.iinfo(dtype).max)
        if low > high:
            raise ValueError(f"{self} holds no {dtype} value: pass ints=(low, high)")
        return low, high


@dataclass(frozen=True)
class exactly:
    """The same values in every draw: a number or nested lists, broadcast to the tensor's shape."""

    values: Any
    _: KW_ONLY
    tags: tuple[str, ...] = ()

    def draw(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(self.values, dtype=dtype).expand(shape).clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class indices:
    """Positions in a dimension of `size`."""

    size: int
    _: KW_ONLY
    negative: bool = False  # every other one counts from the end
    unique_along: int | None = None  # no repeats along this dim, as a write needs to be deterministic

    @property
    def tags(self) -> tuple[str, ...]:
        return ("negative_index",) if self.negative else ()

    def draw(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        dim = self.unique_along
        if dim is None:
            values = (_spread(count) * self.size).long().reshape(shape)
        elif shape[dim] > self.size:
            raise ValueError(f"unique_along={dim} needs {shape[dim]} different indices, but size={self.size}")
        else:
            whole = list(shape)
            whole[dim] = self.size
            values = torch.rand(whole).argsort(dim).narrow(dim, 0, shape[dim])
        if self.negative:
            values = values - self.size * (torch.arange(count).reshape(shape) % 2 == 0)
        return values.to(dtype).clone(memory_format=torch.contiguous_format)


# Lopsided, so that a sum does not cancel and a zero point is not zero.
signed = between(-2, 3, ints=(-7, 9))
weights = between(-1, 1, gap=0.1, ints=(-4, 4))
positive = between(0.5, 4, ints=(1, 9))
nonzero = between(-3, 3, gap=0.75, ints=(-5, 5))
unit = between(-0.9, 0.9, ints=(-1, 1))
wide = between(-8, 8)  # past the knees of relu6, hardswish and their like
ties = between(-1, 1.5, step=0.5, ints=(-2, 3), tags=("ties",))
offset = between(999, 1001, tags=("offset",))  # a large mean with a small spread
large_int = between(2**24 + 1, 2**24 + 12, tags=("large_int",))  # float32 cannot tell these apart
