"""Operands: descriptions of the tensors and layers of a case. Nothing is made until the case is built.

An operand is known by identity: one object passed twice is one tensor, or one layer called twice.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from etsuite.cases.values import Domain, between, exactly, indices, signed, weights

# A frozen weight needs no gradient, and a learnt buffer needs one. An unsaved buffer is not in the state dict, and an
# attribute is a plain tensor.
Role = Literal["input", "weight", "frozen", "constant", "unsaved", "learnt", "attribute", "state"]


@dataclass(frozen=True)
class dynamic:
    """A size that varies between samples. Dimensions with the same name have the same size."""

    name: str
    low: int
    high: int
    example: int | None = None  # the size that is exported; by default the middle

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise ValueError(f"name={self.name!r} must be an identifier")
        if not 0 <= self.low < self.high:
            raise ValueError(f"low={self.low} must be at least 0 and below high={self.high}")
        if not max(self.low, 2) <= self.sizes[0] <= self.high:
            raise ValueError(f"example={self.sizes[0]} must be within the bounds and, for export, at least 2")

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The export example, the lower bound and the upper bound."""
        middle = max(2, (self.low + self.high) // 2)
        return (middle if self.example is None else self.example, self.low, self.high)


@dataclass(frozen=True, eq=False)
class TensorSpec:
    role: Role
    shape: tuple[int | dynamic, ...]
    dtype: torch.dtype
    values: Domain
    channels_last: bool = False
    selects: bool = False  # an index or a mask, whose dtype is no axis of the case
    view: Literal["transposed", "offset"] | None = None  # how it lies in its storage, if not plainly

    def __post_init__(self) -> None:
        for size in self.shape:
            if isinstance(size, dynamic):
                if self.role != "input":
                    raise ValueError(f"shape: only an input can have a dynamic size, not a {self.role}")
            elif not isinstance(size, int) or size < 0:
                raise TypeError(f"shape takes sizes one by one, each an int >= 0 or dynamic(...); got {size!r}")
        if not isinstance(self.dtype, torch.dtype):
            raise TypeError(f"dtype={self.dtype!r} must be a torch.dtype")
        if not hasattr(self.values, "draw"):
            raise TypeError(f"values={self.values!r} must be a domain, such as between(0, 1) or exactly([1, 2])")
        if self.channels_last and len(self.shape) not in (4, 5):
            raise ValueError(f"channels_last needs rank 4 or 5, but the shape is {self.shape}")

    def make(self, turn: int = 0) -> torch.Tensor:
        """A fresh draw. `turn` picks the dynamic sizes: example, lower bound, upper bound, and round again."""
        shape = tuple(size.sizes[turn % 3] if isinstance(size, dynamic) else size for size in self.shape)
        made = self.values.draw(shape, self.dtype)
        if self.view == "transposed":
            return made.mT.contiguous().mT
        if self.view == "offset":
            return torch.stack([torch.zeros_like(made), made])[1]
        if not self.channels_last:
            return made
        return made.clone(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)


@dataclass(frozen=True, eq=False)
class LayerSpec:
    factory: Callable[..., nn.Module]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def make(self) -> nn.Module:
        module = self.factory(*self.args, **self.kwargs)
        with torch.no_grad():
            for name, value in (*module.named_parameters(), *module.named_buffers()):
                if domain := live_values(name.rpartition(".")[2], value):
                    value.copy_(domain.draw(tuple(value.shape), value.dtype))
        if self.channels_last:
            module.to(memory_format=torch.channels_last)
        return module.to(self.dtype).eval()


def live_values(name: str, value: torch.Tensor) -> Domain | None:
    """Default initialisation makes a norm the identity, so a kernel that ignored its operands would pass."""
    if name == "running_var":
        return between(0.3, 2.5)
    if name == "running_mean" or "bias" in name:
        return weights if value.is_floating_point() else None
    if not isinstance(value, nn.Parameter) or not value.is_floating_point() or not value.numel():
        return None
    if value.dim() < 2:
        return between(-1, 1.75, gap=0.5)
    bound = (3 / value[0].numel()) ** 0.5  # keeps the variance of the signal
    return between(-bound, bound, gap=bound / 10)


@dataclass(frozen=True, eq=False)
class scalar_input:
    """A Python value that is passed to the program, where any other is baked into it."""

    value: bool | int | float | None


Operand = TensorSpec | LayerSpec | scalar_input


def tensor(
    *shape: int | dynamic, dtype: torch.dtype = torch.float32, values: Domain = signed, channels_last: bool = False
) -> TensorSpec:
    """An input of the program, drawn anew for each sample."""
    return TensorSpec("input", shape, dtype, values, channels_last)


def weight(
    *shape: int, dtype: torch.dtype = torch.float32, values: Domain = weights, channels_last: bool = False
) -> TensorSpec:
    """A parameter of the module."""
    return TensorSpec("weight", shape, dtype, values, channels_last)


def constant(
    *shape: int, dtype: torch.dtype = torch.float32, values: Domain = signed, channels_last: bool = False
) -> TensorSpec:
    """A buffer that never changes."""
    return TensorSpec("constant", shape, dtype, values, channels_last)


def state(*shape: int, dtype: torch.dtype = torch.float32) -> TensorSpec:
    """A buffer that the function mutates. It starts at zero: by default a .pte keeps no initial value for one."""
    return TensorSpec("state", shape, dtype, exactly(0))


def index(
    *shape: int | dynamic,
    below: int,
    dtype: torch.dtype = torch.int64,
    negative: bool = False,
    unique_along: int | None = None,
) -> TensorSpec:
    """An input that holds positions in a dimension of size `below`."""
    values = indices(below, negative=negative, unique_along=unique_along)
    return TensorSpec("input", shape, dtype, values, selects=True)


def mask(*shape: int | dynamic, values: Domain = signed) -> TensorSpec:
    """A bool input that selects elements; by default half of them."""
    return TensorSpec("input", shape, torch.bool, values, selects=True)


def layer(factory: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> LayerSpec:
    """`factory(*args, **kwargs)` in eval mode, with live weights and statistics that are not the default."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError("factory must be a class or function that makes the module: layer(nn.Linear, 4, 5)")
    return LayerSpec(factory, args, kwargs)
