"""The sizes that a dynamic case is run at: its declared bounds, and one between them."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from etsuite.cases.case import Inputs
from etsuite.evaluator.nodes import input_nodes
from etsuite.steps.eager import split_arguments

# The oracle keeps several float64 copies of everything. A size is too large to run only if it passes both limits.
_MAX_ELEMENTS = 2**24  # in the largest tensor of the graph
_MAX_GROWTH = 4  # of that tensor, against the example


def shapes_of(sample: Any) -> list[list[int] | None]:
    return [list(leaf.shape) if isinstance(leaf, torch.Tensor) else None for leaf in pytree.tree_leaves(sample)]


def one_size(samples: Sequence[Inputs]) -> bool:
    return all(shapes_of(sample) == shapes_of(samples[0]) for sample in samples)


def declared_dynamic(module: torch.nn.Module, sample: Inputs, dynamic_shapes: Any) -> list[tuple[int, int]]:
    """The position of the flat input and the dimension, for each size that the case calls dynamic."""
    args, kwargs = split_arguments(sample)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    arguments: Any = _combine_args(module, args, kwargs)
    if isinstance(dynamic_shapes, dict):  # the program takes keyword arguments in the order of the call
        arguments = {
            name: arguments[name] for name in [*(n for n in arguments if n not in kwargs), *kwargs] if name in arguments
        }
    else:
        arguments = type(dynamic_shapes)(arguments.values())
    specs: list[Any] = []
    _tree_map_with_path(lambda path, leaf, spec: specs.append(spec), arguments, dynamic_shapes, tree_name="inputs")
    return [
        (at, axis)
        for at, spec in enumerate(specs)
        if isinstance(spec, dict | list | tuple)
        for axis, dim in (spec.items() if isinstance(spec, dict) else enumerate(spec))
        if dim is not None and not isinstance(dim, int) and dim != Dim.STATIC
    ]


class Sizes:
    """The dynamic sizes of an exported program. `notes` says which part of their ranges is not run, and why."""

    def __init__(self, program: ExportedProgram) -> None:
        self.notes: list[str] = []
        self._shapes = [getattr(node.meta.get("val"), "shape", ()) for node in input_nodes(program)]
        values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
        self._all_shapes = [value.shape for value in values if isinstance(value, torch.Tensor)]
        self._examples: dict[Any, int] = {}
        self._ranges: dict[Any, tuple[int, int]] = {}
        for at, axis, size in self._dynamic():
            for symbol in size.expr.free_symbols - self._ranges.keys():
                bounds = program.range_constraints.get(symbol) or size.shape_env.var_to_range[symbol]
                example = int(size.hint if size.expr == symbol else size.shape_env.backed_var_to_val[symbol])
                if not (bounded := bounds.upper < 2**62):
                    self.notes.append(
                        f"Dimension {axis} of input {at} has no upper bound, so the program has memory only for "
                        f"the example's {size.hint}. No larger size was run."
                    )
                self._examples[symbol] = example
                self._ranges[symbol] = max(int(bounds.lower), 1), int(bounds.upper) if bounded else example

    def fixed(self, declared: Sequence[tuple[int, int]]) -> list[str]:
        """Those of the declared sizes that export made constant, in words."""
        dynamic = {(at, axis) for at, axis, _ in self._dynamic()}
        return [
            f"dimension {axis} of input {at} at {self._shapes[at][axis]}"
            for at, axis in declared
            if (at, axis) not in dynamic
        ]

    def missing(self, samples: Sequence[Inputs], model_takes: Callable[[Inputs], bool]) -> list[Inputs]:
        """The first sample, cut or tiled to each bound that no sample has. Samples of one size get the middle too."""
        if not self._ranges:
            return []
        top, found = self._affordable_share(), list[Inputs]()
        for share in (0.0, top, top / 2) if one_size(samples) else (0.0, top):
            wanted = self._input_shapes(share)
            if any(self._reaches(sample, wanted, share, top) for sample in (*samples, *found)):
                continue
            leaves, structure = pytree.tree_flatten(samples[0])
            resized = structure.unflatten([_resize(*pair) for pair in zip(leaves, wanted, strict=True)])
            if model_takes(resized):
                found.append(resized)
            else:
                self.notes.append(f"The shapes {_listed(wanted)} were not run, since the model refuses them in eager.")
        return found

    def _dynamic(self) -> Iterator[tuple[int, int, Any]]:
        for at, shape in enumerate(self._shapes):
            for axis, size in enumerate(shape):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    yield at, axis, size.node

    def _chosen(self, share: float) -> dict[Any, int]:
        return {symbol: round(low + share * (high - low)) for symbol, (low, high) in self._ranges.items()}

    def _input_shapes(self, share: float) -> list[list[int]]:
        return [_evaluate(shape, self._chosen(share)) for shape in self._shapes]

    def _affordable_share(self) -> float:
        """How much of each range can be run."""

        def largest(chosen: dict[Any, int]) -> int:
            return max(math.prod(_evaluate(shape, chosen)) for shape in self._all_shapes)

        share, limit = 1.0, max(_MAX_ELEMENTS, _MAX_GROWTH * largest(self._examples))
        while largest(self._chosen(share)) > limit:
            share /= 2
        if share < 1:
            self.notes.append(
                f"The upper bound {_listed(self._input_shapes(1.0))} was not run, since it makes a tensor of over "
                f"{limit:,} elements. The largest tried is {_listed(self._input_shapes(share))}."
            )
        return share

    def _reaches(self, sample: Inputs, wanted: list[list[int]], share: float, top: float) -> bool:
        reached = operator.le if not share else operator.ge if share == top else operator.eq
        return all(all(map(reached, own or (), shape)) for own, shape in zip(shapes_of(sample), wanted, strict=True))


def _evaluate(shape: Sequence[Any], chosen: dict[Any, int]) -> list[int]:
    """A size that depends on the data counts as 1."""
    sizes = [size.node.expr.subs(chosen) if isinstance(size, torch.SymInt) else size for size in shape]
    return [1 if getattr(size, "free_symbols", None) else int(size) for size in sizes]


def _listed(shapes: list[list[int]]) -> str:
    return ", ".join(map(str, filter(None, shapes)))


def _resize(tensor: Any, shape: Sequence[int]) -> Any:
    if not isinstance(tensor, torch.Tensor) or list(tensor.shape) == list(shape):
        return tensor
    resized = tensor
    for dim, size in enumerate(shape):
        resized = resized.index_select(dim, torch.arange(size) % tensor.shape[dim])
    order = range(tensor.dim()) if tensor.is_contiguous() else tensor.dim_order()
    return torch.empty_permuted(shape, list(order), dtype=tensor.dtype).copy_(resized)
