"""The axes that vary a call, whatever its operator. Each acts on the call's first input and on those like it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from etsuite.cases import values
from etsuite.cases.calls import Call
from etsuite.cases.declare import Axis, show_shape
from etsuite.cases.operands import LayerSpec, Role, TensorSpec, dynamic
from etsuite.cases.values import Domain, between

Size = int | dynamic


def _inputs(call: Call) -> list[TensorSpec]:
    return [spec for spec in call.tensors if spec.role == "input"]


def _axis(label: str, choose: Callable[[Call], list[Any]], fields: Callable[[Any], dict[str, Any]], *tags: str) -> Axis:
    """Gives new `fields` to the operands that `choose` picks, and does not apply if it picks none."""

    def change(call: Call) -> Call | None:
        if not (chosen := choose(call)):
            return None
        return call.map(lambda spec: replace(spec, **fields(spec)) if spec in chosen else spec).tagged(*tags)

    return Axis(label, change)


# Layout


def _layout(label: str, choose: Callable[[Call], list[Any]]) -> Axis:
    return _axis(label, choose, lambda _: {"channels_last": True})


def _rank(specs: list[TensorSpec], rank: int) -> list[Any]:
    return [spec for spec in specs if len(spec.shape) == rank]


def _layers(call: Call) -> list[Any]:
    return [spec for spec in call.operands if isinstance(spec, LayerSpec)]


channels_last = _layout("channels_last", lambda call: _rank(_inputs(call), 4))
channels_last_3d = _layout("channels_last_3d", lambda call: _rank(_inputs(call), 5))
first_channels_last = _layout("first_channels_last", lambda call: _rank(_inputs(call), 4)[:1])
second_channels_last = _layout("second_channels_last", lambda call: _rank(call.tensors, 4)[1:2])
all_channels_last = _layout("all_channels_last", lambda call: _rank(call.tensors, 4) + _layers(call))
transposed = _axis(
    "transposed", lambda call: [spec for spec in call.data if len(spec.shape) > 1], lambda _: {"view": "transposed"}
)


# Dtype


def typed(dtype: torch.dtype) -> Axis:
    def choose(call: Call) -> list[Any]:
        return [spec for spec in call.tensors + _layers(call) if spec.dtype == torch.float32]

    return _axis(str(dtype).removeprefix("torch."), choose, lambda _: {"dtype": dtype})


def mixed(first: torch.dtype, rest: torch.dtype) -> Axis:
    def change(call: Call) -> Call | None:
        data = [spec for spec in call.tensors if not spec.selects]
        if len(data) < 2:
            return None
        return call.map(lambda spec: replace(spec, dtype=first if spec is data[0] else rest) if spec in data else spec)

    return Axis(f"{first}_with_{rest}".replace("torch.", ""), change)


float16, bfloat16, float64 = typed(torch.float16), typed(torch.bfloat16), typed(torch.float64)
int8, uint8, int16 = typed(torch.int8), typed(torch.uint8), typed(torch.int16)
int32, int64, boolean = typed(torch.int32), typed(torch.int64), typed(torch.bool)
int32_index = _axis(
    "int32_index",
    lambda call: [spec for spec in call.tensors if spec.selects and spec.dtype == torch.int64],
    lambda _: {"dtype": torch.int32},
)


# Rank and size


def shaped(*shape: Size) -> Axis:
    """Every operand with the shape of the first input takes this one."""

    def choose(call: Call) -> list[TensorSpec]:
        return [spec for spec in call.tensors if spec.shape == _inputs(call)[0].shape]

    return _axis(show_shape(shape), choose, lambda _: {"shape": shape})


def _alike(call: Call, dim: int) -> list[TensorSpec]:
    first = _inputs(call)[0].shape
    return [spec for spec in _rank(_inputs(call), len(first)) if dim < len(first) and spec.shape[dim] == first[dim]]


def sized(label: str, dim: int, size: Size) -> Axis:
    def fields(spec: TensorSpec) -> dict[str, Any]:
        return {"shape": (*spec.shape[:dim], size, *spec.shape[dim + 1 :])}

    return _axis(label, lambda call: _alike(call, dim), fields)


def empty(dim: int) -> Axis:
    return sized(f"empty_dim{dim}", dim, 0)


def size1(dim: int) -> Axis:
    return sized(f"size1_dim{dim}", dim, 1)


def dynamic_dim(dim: int, low: int = 2, high: int = 9) -> Axis:
    return sized(f"dynamic_dim{dim}", dim, dynamic(f"d{dim}", low, high))


rank0 = shaped()
rank7 = shaped(2, 3, 2, 3, 1, 2, 2)
long = shaped(2, 3, 2, 37)  # past a vector width, with a tail
batch1 = sized("batch1", 0, 1)
dynamic_batch = sized("dynamic_batch", 0, dynamic("batch", 1, 5))
unbatched = _axis("unbatched", lambda call: _alike(call, 0), lambda spec: {"shape": spec.shape[1:]}, "unbatched")


# Values


def drawn(label: str, domain: Domain) -> Axis:
    return _axis(label, lambda call: call.data, lambda _: {"values": domain})


def planted(label: str, *numbers: float) -> Axis:
    """The case's own domain, with these among its values."""
    return _axis(
        label,
        lambda call: [spec for spec in call.data[:1] if isinstance(spec.values, between)],
        lambda spec: {"values": replace(spec.values, planted=numbers)},
        *(() if all(map(math.isfinite, numbers)) else ("nonfinite",)),
    )


nonfinite = planted("nonfinite", math.nan, math.inf, -math.inf)
minus_inf = planted("minus_inf", -math.inf)
with_zeros = planted("with_zeros", 0.0, -0.0)
ties = drawn("ties", values.ties)
offset = drawn("offset", values.offset)
negative = drawn("negative", between(-4, -0.5))  # shows padding with zeros, or a maximum that starts at zero
large_int = drawn("large_int", values.large_int)


# Operand form


def last_as(label: str, role: Role) -> Axis:
    """The last of several inputs is held by the module."""
    return _axis(label, lambda call: _inputs(call)[1:][-1:], lambda _: {"role": role})


last_constant = last_as("last_constant", "constant")
first_constant = _axis("first_constant", lambda call: _inputs(call)[:-1][:1], lambda _: {"role": "constant"})


def _held(call: Call) -> list[TensorSpec]:
    return [spec for spec in call.tensors if spec.role not in ("input", "state")]


def _held_as(label: str, role: Role) -> Axis:
    return _axis(label, lambda call: [spec for spec in _held(call) if spec.role != role], lambda _: {"role": role})


weights_as_inputs = _held_as("weights_as_inputs", "input")
as_frozen, as_buffers = _held_as("as_frozen", "frozen"), _held_as("as_buffers", "constant")
as_unsaved_buffers, as_attributes = _held_as("as_unsaved_buffers", "unsaved"), _held_as("as_attributes", "attribute")
as_learnt_buffers = _held_as("as_learnt_buffers", "learnt")
# A backend that copies a weight's storage, and not its elements, gets these wrong.
offset_views = _axis("offset_views", _held, lambda _: {"view": "offset"})
transposed_views = _axis(
    "transposed_views",
    lambda call: [spec for spec in _held(call) if len(spec.shape) > 1],
    lambda _: {"view": "transposed"},
)

# A tuple is a choice: each operator takes one of it, so that a family shares the cost of the rarer axes.
other_float = (bfloat16, float64)
any_float = (float16, bfloat16, float64)
any_empty = tuple(empty(dim) for dim in range(4))
