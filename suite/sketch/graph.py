"""The graph of a sketch: its steps, constants and samples, and what they give in eager mode."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal

import torch
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import fresh
from etsuite.evaluator.replay import with_same_strides

GETITEM = "operator.getitem"
Values = dict[str, Any]


@dataclass(frozen=True)
class Ref:
    """An input, a constant or the result of a step."""

    name: str


@dataclass(frozen=True)
class Named:
    """A memory format or a layout, which pickle cannot be trusted with."""

    text: str  # "torch.channels_last"

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Step:
    name: str
    target: str  # a Python expression: "aten.add.Tensor"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: str = ""  # where the model has it
    method: str = "forward"

    @property
    def reads(self) -> list[str]:
        return names_in((self.args, self.kwargs))

    @property
    def is_operator(self) -> bool:
        return self.target.startswith(("aten.", "torch.ops.")) and not self.target.startswith("aten.sym_")

    def run(self, values: Values) -> Any:
        return _function(self.target)(*_filled(self.args, values), **_filled(self.kwargs, values))


@dataclass(frozen=True)
class Branch:
    """A function that an operator such as `cond` takes."""

    name: str
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    returned: Any

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self.inputs, args, strict=True))
        for step in self.steps:
            values[step.name] = step.run(values)
        return _filled(self.returned, values)


@dataclass(frozen=True)
class Method:
    """The part of a sketch that one call runs."""

    name: str
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]


@dataclass(frozen=True)
class Constant:
    value: torch.Tensor
    kind: Literal["parameter", "frozen", "buffer", "unsaved", "attribute"] = "buffer"


@dataclass(frozen=True)
class Trace:
    """What a run in eager gave."""

    samples: list[Values]
    calibration: list[Values]
    state: list[str]  # the constants that it changed
    written: tuple[int, ...] = ()  # the positions of the inputs that it changed


@dataclass(frozen=True, eq=False)
class Sketch:
    """All the calls of a model as one list of steps. A sample holds the inputs of them all."""

    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]
    constants: dict[str, Constant]
    samples: list[Values]
    calibration: list[Values] = field(default_factory=list)

    @property
    def operators(self) -> list[Step]:
        return [step for step in self.steps if step.is_operator]

    @property
    def methods(self) -> list[Method]:
        """The methods, in the order of their calls. Each is called once for a sample."""
        names = list(dict.fromkeys(step.method for step in self.steps)) or ["forward"]
        owners = {name: step.method for step in self.steps for name in (step.name, *step.reads)}

        def owner(value: Any) -> str:
            return owners.get(value.name, names[-1]) if isinstance(value, Ref) else names[-1]

        return [
            Method(
                name,
                inputs=tuple(given for given in self.samples[0] if owner(Ref(given)) == name),
                steps=tuple(step for step in self.steps if step.method == name),
                outputs=tuple(output for output in self.outputs if owner(output) == name),
            )
            for name in names
        ]

    @property
    def named_methods(self) -> list[str]:
        """What a `Subject` takes as its `methods`. It is empty if the model has only `forward`."""
        names = [method.name for method in self.methods]
        return [] if names == ["forward"] else names

    def by_call(self, samples: Sequence[Values]) -> list[Values]:
        """Split each sample into the inputs of its calls."""
        return [{name: sample[name] for name in method.inputs} for sample in samples for method in self.methods]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The first sample and the constants."""
        inputs = {name: value for name, value in self.samples[0].items() if isinstance(value, torch.Tensor)}
        return inputs | {name: constant.value for name, constant in self.constants.items()}

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    @cached_property
    def trace(self) -> Trace:
        """Raises whatever eager raises."""
        (samples, changed), (calibration, _) = self._run(self.samples), self._run(self.calibration)
        written = tuple(at for at, name in enumerate(self.samples[0]) if name in changed)
        return Trace(samples, calibration, [name for name in self.constants if name in changed], written)

    def is_valid(self) -> bool:
        try:
            return bool(self.outputs and self.trace.samples)
        except Exception:
            return False

    def dynamic_sizes(self) -> dict[str, dict[int, int]]:
        """For each input, the largest size of each dimension that differs between samples."""
        found = {}
        for name in self.samples[0]:
            shapes = [getattr(sample[name], "shape", ()) for sample in self.samples]
            found[name] = {
                dim: max(sizes) for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1
            }
        return found if any(found.values()) else {}

    def map_tensors(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> "Sketch":
        def changed(rows: list[Values]) -> list[Values]:
            return [{n: change(n, v) if isinstance(v, torch.Tensor) else v for n, v in row.items()} for row in rows]

        constants = {name: replace(c, value=change(name, c.value)) for name, c in self.constants.items()}
        return replace(self, constants=constants, samples=changed(self.samples), calibration=changed(self.calibration))

    def _run(self, samples: Sequence[Values]) -> tuple[list[Values], set[str]]:
        state = {name: fresh(constant.value) for name, constant in self.constants.items()} if samples else {}
        runs, changed = [], set[str]()
        with torch.no_grad():
            for sample in samples:
                values, recorded = state | with_same_strides(sample), dict(sample)
                for step in self.steps:
                    values[step.name] = step.run(values)
                    recorded[step.name] = fresh(values[step.name])  # a later step may change it in place
                runs.append(recorded)
                changed.update(name for name in (*state, *sample) if getattr(values[name], "_version", 0))
        return runs, changed


def names_in(tree: Any) -> list[str]:
    return [leaf.name for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Ref)]


def branches_in(steps: Sequence[Step]) -> Iterator[Branch]:
    for step in steps:
        for leaf in pytree.tree_leaves((step.args, step.kwargs)):
            if isinstance(leaf, Branch):
                yield from branches_in(leaf.steps)
                yield leaf


def is_channels_last(tensor: torch.Tensor) -> bool:
    """By its strides: with a single channel, `is_contiguous` holds for both formats, and backends tell them apart."""
    if tensor.dim() not in (4, 5):
        return False
    plain, last = (torch.empty(tensor.shape, device="meta", memory_format=f).stride() for f in _formats(tensor))
    return tensor.stride() == last != plain


def laid_out(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """A dense copy."""
    return tensor.clone(memory_format=_formats(tensor)[channels_last])


def _formats(tensor: torch.Tensor) -> tuple[torch.memory_format, torch.memory_format]:
    return torch.contiguous_format, torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d


def _filled(tree: Any, values: Values) -> Any:
    def fill(leaf: Ref | Named) -> Any:
        return values[leaf.name] if isinstance(leaf, Ref) else _function(leaf.text)

    return pytree.tree_map_only((Ref, Named), fill, tree)


@cache
def _function(target: str) -> Any:
    if target.startswith(("torch.ops.quantized_decomposed.", "torch.ops.torchao.")):
        import executorch.exir  # noqa: F401  # registers them
    root, _, path = target.partition(".")
    return operator.attrgetter(path)({"aten": torch.ops.aten, "torch": torch, "operator": operator, "math": math}[root])
