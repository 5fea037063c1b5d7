"""A call: a function and its operands. It is plain data until `build` makes a module and samples of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from etsuite.cases.case import ZERO_OUTPUT, Inputs, Subject
from etsuite.cases.operands import LayerSpec, Operand, TensorSpec, dynamic, scalar_input

_EXTRA_CALIBRATION = 2
_ATTEMPTS = 8  # at a live output, for each sample and then for the weights


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    extra_tags: tuple[str, ...] = ()
    extra_ops: tuple[str, ...] = ()

    def tagged(self, *tags: str) -> Call:
        """With tags that cannot be read off the operands, such as `unbatched`."""
        return replace(self, extra_tags=(*self.extra_tags, *tags))

    def about(self, *ops: str) -> Call:
        """With more operators than its declaration names."""
        return replace(self, extra_ops=(*self.extra_ops, *ops))

    def map(self, change: Callable[[Any], Any]) -> Call:
        """With `change` applied once to each operand."""
        changed = {operand: change(operand) for operand in self.operands}
        args, kwargs = _substitute((self.args, self.kwargs), changed.__getitem__)
        return replace(self, args=args, kwargs=kwargs)

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(_find((self.args, self.kwargs))))

    @property
    def tensors(self) -> list[TensorSpec]:
        return [operand for operand in self.operands if isinstance(operand, TensorSpec)]

    @property
    def inputs(self) -> list[TensorSpec | scalar_input]:
        """The operands that the program takes, in its order."""
        return [
            operand
            for operand in self.operands
            if isinstance(operand, scalar_input) or (isinstance(operand, TensorSpec) and operand.role == "input")
        ]

    @property
    def data(self) -> list[TensorSpec]:
        """The input tensors that are neither an index nor a mask."""
        return [spec for spec in self.tensors if spec.role == "input" and not spec.selects]

    @property
    def tags(self) -> frozenset[str]:
        tags = {*self.extra_tags, *(tag for operand in self.operands for tag in _tags(operand))}
        dtypes = {spec.dtype for spec in self.tensors if not spec.selects}
        tags.update(str(dtype).removeprefix("torch.") for dtype in dtypes - {torch.float32})
        if len(dtypes) > 1:
            tags.add("mixed_dtype")
        if len(list(_find((self.args, self.kwargs)))) > len(self.operands):
            tags.add("shared")
        return frozenset(tags)

    def build(self) -> Subject:
        """Draws from torch's global generator, again if need be until no sample's output is all zeros."""
        tags = self.tags
        count = 2
        if "state" in tags:
            count = 4
        elif "dynamic" in tags:
            count = 3
        # Trying a sample would move the state.
        unchecked = bool(tags & {ZERO_OUTPUT, "state"})
        for _ in range(_ATTEMPTS):
            module = self.make_module()
            found = [self.draw(turn) if unchecked else self._draw_live(module, turn) for turn in range(count)]
            if None not in found:
                break
        samples = [self.draw(turn) if sample is None else sample for turn, sample in enumerate(found)]
        calibration = [*samples, *(self.draw(0) for _ in range(_EXTRA_CALIBRATION))]
        shapes = self._dynamic_shapes() if "dynamic" in tags else None
        return Subject(module, samples, dynamic_shapes=shapes, calibration=calibration)

    def make_module(self) -> nn.Module:
        """Return the module, with newly drawn weights."""
        return _module_class(len(self.inputs))(self).eval()

    def draw(self, turn: int = 0) -> Inputs:
        """Return a sample. `turn` picks the dynamic sizes."""
        return tuple(spec.value if isinstance(spec, scalar_input) else spec.make(turn) for spec in self.inputs)

    def _draw_live(self, module: nn.Module, turn: int) -> Inputs | None:
        for _ in range(_ATTEMPTS):
            sample = self.draw(turn)
            with torch.no_grad():
                outputs = module(*(x.clone() if isinstance(x, torch.Tensor) else x for x in sample))
            filled = [out for out in tree_leaves(outputs) if isinstance(out, torch.Tensor) and out.numel()]
            if not filled or any(bool((out != 0).any()) for out in filled):
                return sample
        return None

    def _dynamic_shapes(self) -> tuple[dict[int, Any] | None, ...]:
        dim = functools.cache(lambda size: torch.export.Dim(size.name, min=size.low, max=size.high))
        shapes = (spec.shape if isinstance(spec, TensorSpec) else () for spec in self.inputs)
        return tuple(
            {axis: dim(size) for axis, size in enumerate(shape) if isinstance(size, dynamic)} or None
            for shape in shapes
        )


def call(function: Callable[..., Any] | LayerSpec, /, *args: Any, **kwargs: Any) -> Call:
    """`function(*args, **kwargs)`. Operands may sit in lists, tuples and dicts; anything else is baked in."""
    if isinstance(function, LayerSpec):
        return call(_apply, function, *args, **kwargs)
    if isinstance(function, nn.Module):
        raise TypeError("function is a built module, whose weights would not follow the seed: use layer(cls, ...)")
    if not callable(function):
        raise TypeError(f"function={function!r} must be callable, or a layer(...)")
    for name, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, torch.Tensor | nn.Module):
            raise TypeError(f"argument {name!r} is already built: describe it with tensor(), constant() or layer()")
    return Call(function, args, kwargs)


def _apply(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _find(tree: Any) -> Iterator[Operand]:
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, Operand):
            yield item
        elif type(item) in (list, tuple, dict):
            yield from _find(item)


@dataclass(frozen=True)
class _Slot:
    """Where a module finds an operand: a position among its inputs, or the name of an attribute."""

    key: int | str


def _substitute(tree: Any, lookup: Callable[[Any], Any]) -> Any:
    if isinstance(tree, (TensorSpec, LayerSpec, scalar_input, _Slot)):
        return lookup(tree)
    if type(tree) in (list, tuple):
        return type(tree)([_substitute(item, lookup) for item in tree])
    if type(tree) is dict:
        return {key: _substitute(item, lookup) for key, item in tree.items()}
    return tree


def _tags(operand: Operand) -> Iterator[str]:
    if isinstance(operand, scalar_input):
        yield "scalar"
        return
    if operand.channels_last:
        yield "channels_last"
    if isinstance(operand, LayerSpec):
        return
    shape = operand.shape
    yield from operand.values.tags
    if operand.role in ("constant", "unsaved", "learnt", "attribute"):
        yield "constant"
    if operand.role == "state":
        yield "state"
    if operand.view:
        yield "view"
    if 0 in shape:
        yield "empty"
    if not shape:
        yield "rank0"
    # A batch of one is the ordinary case.
    if operand.role == "input" and (1 in shape[1:] or shape == (1,)):
        yield "size1"
    if len(shape) > 4:
        yield "high_rank"
    if any(isinstance(size, dynamic) for size in shape):
        yield "dynamic"


class _CallModule(nn.Module):
    def __init__(self, source: Call) -> None:
        super().__init__()
        slots: dict[Operand, _Slot] = {operand: _Slot(position) for position, operand in enumerate(source.inputs)}
        for number, operand in enumerate(source.operands):
            if isinstance(operand, LayerSpec):
                name = f"layer{number}"
                self.add_module(name, operand.make())
            elif isinstance(operand, scalar_input) or operand.role == "input":
                continue
            elif operand.role in ("weight", "frozen"):
                trained = operand.role == "weight" and operand.dtype.is_floating_point
                name = f"weight{number}"
                self.register_parameter(name, nn.Parameter(operand.make(), requires_grad=trained))
            elif operand.role == "attribute":
                name = f"attribute{number}"
                setattr(self, name, operand.make())
            else:
                name = f"{operand.role}{number}"
                value = operand.make().requires_grad_(operand.role == "learnt" and operand.dtype.is_floating_point)
                self.register_buffer(name, value, persistent=operand.role != "unsaved")
            slots[operand] = _Slot(name)
        self.function = source.function
        self.template = _substitute((source.args, source.kwargs), slots.__getitem__)

    def run(self, *inputs: Any) -> Any:
        args, kwargs = _substitute(
            self.template, lambda slot: inputs[slot.key] if isinstance(slot.key, int) else getattr(self, slot.key)
        )
        return self.function(*args, **kwargs)


@functools.cache
def _module_class(arity: int) -> type[_CallModule]:
    """With `forward(*inputs)`, dynamic shapes would nest one way for this module and another for its exported graph."""
    names = ", ".join(f"x{position}" for position in range(arity))
    scope: dict[str, Any] = {"__name__": __name__}
    exec(f"def forward(self, {names}): return self.run({names})", scope)
    return type("CallModule", (_CallModule,), {"forward": scope["forward"]})
