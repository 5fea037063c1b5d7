"""Declares an architecture once, and makes its static and its dynamic case."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import nn

from etsuite.cases.case import Case, Inputs, Subject
from etsuite.models._initialise import initialise
from etsuite.models._liveness import check_alive

_FITTING_BATCH = 4


@dataclass(frozen=True)
class Span:
    """A dynamic size that takes three values: `low`, and one and two steps above it."""

    low: int
    step: int = 1

    @property
    def middle(self) -> int:
        return self.low + self.step

    @property
    def high(self) -> int:
        return self.low + 2 * self.step

    def dim(self, name: str) -> Any:
        steps = torch.export.Dim(name, min=self.low // self.step, max=self.high // self.step)
        return steps if self.step == 1 else self.step * steps + self.low % self.step


@dataclass(frozen=True)
class Architecture:
    """Iterates over its two cases. The static one takes every span at its lower bound."""

    name: str
    make: Callable[[], nn.Module]
    draw: Callable[..., Inputs]  # takes `batch` and the name of each span as keywords
    _: KW_ONLY
    spans: Mapping[str, Span]
    axes: Sequence[Mapping[int, str]]  # for each input, the span that each dynamic axis follows
    damped: Callable[[nn.Module], Sequence[nn.Module]] = lambda module: ()

    def __iter__(self) -> Iterator[Case]:
        for shapes, build, tags in [("static", self._static, ()), ("dynamic", self._dynamic, ("dynamic",))]:
            yield Case(f"{self.name}[{shapes}]", build, tags=frozenset({"model", *tags}), smoke=False)

    def _static(self) -> Subject:
        low = {name: span.low for name, span in self.spans.items()}
        return Subject(*self._fitted(low, [low]))

    def _dynamic(self) -> Subject:
        low = {name: span.low for name, span in self.spans.items()}
        middle = {name: span.middle for name, span in self.spans.items()}
        high = {name: span.high for name, span in self.spans.items()}
        # Only the first span moves, so that a backend that confuses two axes is caught.
        first = next(iter(self.spans))
        between = low | {first: middle[first]}
        dims = {name: span.dim(name) for name, span in self.spans.items()}
        shapes = tuple({axis: dims[name] for axis, name in axes.items()} for axes in self.axes)
        return Subject(*self._fitted(middle, [high, low, between]), dynamic_shapes=shapes)

    def _fitted(self, typical: dict[str, int], sizes: list[dict[str, int]]) -> tuple[nn.Module, list[Inputs]]:
        module = self.make().eval()
        initialise(module, self.draw(**typical | {"batch": _FITTING_BATCH}), self.damped(module))
        samples = [self.draw(**{"batch": 1} | size) for size in sizes]
        for sample, size in zip(samples, sizes, strict=True):
            check_alive(module, sample, self.draw(**{"batch": 1} | size))
        return module, samples
