"""Smaller and plainer tensors for the same graph."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import torch

from etsuite.sketch.graph import Sketch, Step, is_channels_last, laid_out
from etsuite.sketch.render import INLINE_ELEMENTS, noise

_SMALLEST = 2  # a dimension of 1 broadcasts and has no memory format, which invites other faults
_MOST_GROUPS = 120

Axis = tuple[str, int]  # a tensor's name and one of its dimensions
_ARGUMENTS: Axis = ("", 0)  # stands for the sizes that steps are given, as by `view`


def smaller_shapes(sketch: Sketch) -> Iterator[tuple[object, Sketch]]:
    """Valid sketches with some dimensions of one size cut, each with a key that names the cut."""
    dynamic = sketch.dynamic_sizes()
    axes: dict[int, list[Axis]] = {}
    for name, tensor in sketch.tensors.items():
        for dim, size in enumerate(tensor.shape):
            if size > _SMALLEST and dim not in dynamic.get(name, ()):
                axes.setdefault(size, []).append((name, dim))
    for size in sorted(axes, reverse=True):
        settled: list[set[Axis]] = []
        for group in islice(_groups(sketch, size, axes[size]), _MOST_GROUPS):
            if any(smaller <= group for smaller in settled):
                continue
            targets = sorted(t for t in {_SMALLEST, 4, size // 2} if _SMALLEST <= t < size)
            for target, from_end in [*((target, False) for target in targets), (targets[-1], True)]:
                candidate = _narrowed(sketch, group, size, target, from_end)
                if candidate.is_valid() or (candidate := _reindexed(candidate, size, target)).is_valid():
                    settled.append(group)
                    yield (frozenset(group), size, target, from_end), candidate


def plainer_values(sketch: Sketch) -> Iterator[tuple[object, Sketch]]:
    """What is left of memory formats and odd values after these is part of the fault."""
    changes = {"contiguous": lambda _, tensor: laid_out(tensor, False), "noise": _as_noise, "rounded": _rounded}
    for key, change in changes.items():
        candidate = sketch.map_tensors(change)
        pairs = zip(sketch.tensors.values(), candidate.tensors.values(), strict=True)
        if not all(_same(old, new) for old, new in pairs):
            yield key, candidate


def _groups(sketch: Sketch, size: int, axes: list[Axis]) -> Iterator[set[Axis]]:
    """Which dimensions must shrink together is found by trying, in eager: all of them, then the fewest."""
    vectors = {axis for axis in axes if sketch.tensors[axis[0]].dim() == 1}  # biases and statistics go together
    units = [{axis} for axis in axes if axis not in vectors] + ([vectors] if vectors else [])
    if any(_resized(step, size, 0) != step for step in sketch.steps):
        units.append({_ARGUMENTS})
    for number in (len(units), *range(1, len(units))):
        groups = (set().union(*chosen) for chosen in combinations(units, number))
        yield from (group for group in groups if group != {_ARGUMENTS})


def _narrowed(sketch: Sketch, group: set[Axis], size: int, target: int, from_end: bool) -> Sketch:
    def narrow(name: str, tensor: torch.Tensor) -> torch.Tensor:
        cut = tensor
        for dim in range(tensor.dim()):
            if (name, dim) in group and tensor.shape[dim] == size:
                cut = cut.narrow(dim, size - target if from_end else 0, target)
        return cut if cut is tensor else laid_out(cut, is_channels_last(tensor))

    steps = tuple(_resized(step, size, target) for step in sketch.steps) if _ARGUMENTS in group else sketch.steps
    return replace(sketch.map_tensors(narrow), steps=steps)


def _reindexed(sketch: Sketch, size: int, target: int) -> Sketch:
    """With whatever may be an index into the old size brought inside the new one."""

    def wrap(_: str, tensor: torch.Tensor) -> torch.Tensor:
        is_index = tensor.dtype in (torch.int32, torch.int64) and bool((tensor.abs() <= size).all())
        return tensor.fmod(target) if is_index else tensor

    has_integers = any(not tensor.is_floating_point() for tensor in sketch.tensors.values())
    return sketch.map_tensors(wrap) if has_integers else sketch


def _resized(step: Step, size: int, target: int) -> Step:
    if not step.target.startswith("aten."):
        return step
    _, name, overload = step.target.split(".")
    names = [argument.name for argument in getattr(getattr(torch.ops.aten, name), overload)._schema.arguments]

    def resize(argument: str, value: Any) -> Any:
        if argument not in ("size", "sizes", "shape", "normalized_shape", "groups"):
            return value
        return (
            [resize(argument, item) for item in value] if isinstance(value, list) else {size: target}.get(value, value)
        )

    return replace(step, args=tuple(resize(*pair) for pair in zip(names, step.args, strict=False)))


def _as_noise(_: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.numel() <= INLINE_ELEMENTS:
        return tensor
    return laid_out(noise(*tensor.shape).to(tensor.dtype), is_channels_last(tensor))


def _rounded(_: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.numel() > INLINE_ELEMENTS:
        return tensor
    values = torch.tensor([float(f"{value:.2g}") for value in tensor.flatten().tolist()], dtype=tensor.dtype)
    return laid_out(values.reshape(tensor.shape), is_channels_last(tensor))


def _same(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.stride() == new.stride() and bool(((old == new) | (old != old)).all())
