"""What the float model gives: in eager, in float64, and under a small disturbance of its inputs."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.oracle.floats import typical
from etsuite.oracle.replay import Outputs, Replay, fresh, is_float, op_name

_JITTER = 2.0**-30  # far above float64's noise, and too small to step over a discontinuity by chance
_DRAWS = 3
_LARGE = 200_000  # elements of weights and inputs, above which a float64 run is costly
_SHAPE_ONLY = ("_like", "new_zeros", "new_full", "new_ones", "sym_size", "sym_numel", "aten.fill", "aten.zero")


def _promote(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    return value.double() if is_float(value) else value


class Float64(fx.Interpreter):
    """Promotes every float tensor, constant and cast of a graph, its branches included."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        args = fx.node.map_aggregate(args, _promote)
        return fx.node.map_aggregate(target(*args, **fx.node.map_aggregate(kwargs, _promote)), _promote)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        return Float64(value).run if isinstance(value, fx.GraphModule) else _promote(value)


class Reference:
    """`native` holds eager's flat outputs for each of the flat `samples`."""

    def __init__(self, program: ExportedProgram, samples: Sequence[Sequence[Any]], native: list[list[Any]]) -> None:
        self.replay = Replay(program)
        self.samples = samples
        self.native = native
        tensors = [t for t in (*self.replay.state.values(), *samples[0]) if isinstance(t, torch.Tensor)]
        self.is_large = sum(t.numel() for t in tensors) > _LARGE

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest float type that the case computes in."""
        computed = [node.meta.get("val") for node in self.replay.graph.nodes if node.op == "call_function"]
        dtypes = {value.dtype for value in pytree.tree_leaves([computed, self.native[0]]) if is_float(value)}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    @functools.cached_property
    def longest_sum(self) -> int:
        """The most terms that a matrix product or a convolution adds up for one element."""
        return max((n for n in map(_terms, self.replay.graph.nodes) if isinstance(n, int)), default=0)

    @functools.cached_property
    def exact(self) -> list[Outputs]:
        """The float64 run. Eager stands in where an operator has no float64 kernel, which only tightens the bound."""
        runs = self._in_float64(lambda value: _promote(fresh(value)))
        return runs or [Outputs(values) for values in self.native]

    @functools.cached_property
    def slopes(self) -> list[list[torch.Tensor | None]]:
        """How far each output element moves per unit of relative error in the inputs and weights.

        It is taken between two points on the same side of the true input. So a discontinuity that the input sits
        on exactly, such as floor(2.0), lies outside the step and adds nothing.
        """
        slopes: list[list[torch.Tensor | None]] = [[None] * len(values) for values in self.native]
        for draw in range(1 if self.is_large else _DRAWS):
            near, far = (self._in_float64(_jittered(draw, steps * _JITTER)) for steps in (1, 2))
            for row, first, second in zip(slopes, near, far, strict=False):
                for at, (a, b) in enumerate(zip(first.values, second.values, strict=True)):
                    if is_float(a) and a.shape == b.shape:
                        slope = ((b - a).abs() / _JITTER).nan_to_num(0.0, 0.0, 0.0)
                        if self.is_large:  # in one draw, many elements hardly move by mere chance
                            slope = slope.clamp(min=typical(slope))
                        row[at] = slope if (known := row[at]) is None else torch.maximum(known, slope)
        return slopes

    def reads_values(self) -> bool:
        """False for `zeros_like(x)`, or a sum over nothing: then zeros are the answer by design, not by accident."""
        live: set[fx.Node] = set()
        for node in self.replay.graph.nodes:
            value = node.meta.get("val")
            empty = isinstance(value, torch.Tensor) and any(isinstance(n, int) and n == 0 for n in value.shape)
            blind = empty or any(part in op_name(node) for part in _SHAPE_ONLY)
            if not blind and (node.op == "placeholder" or live.intersection(node.all_input_nodes)):
                live.add(node)
        return self.replay.graph.output_node() in live

    def _in_float64(self, prepare: Callable[[Any], Any]) -> list[Outputs]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with contextlib.suppress(RuntimeError, IndexError):
                return self.replay.run(self.samples, Float64, prepare)
            return []
        finally:
            torch.set_default_dtype(default)


def _terms(node: fx.Node) -> Any:
    operands: Any = node.args
    match op_name(node).split(".")[1:2]:
        case ["linear" | "matmul" | "mm" | "bmm"]:
            return operands[0].meta["val"].shape[-1]
        case ["addmm" | "baddbmm"]:
            return operands[1].meta["val"].shape[-1]
        case ["conv1d" | "conv2d" | "conv3d"]:
            return math.prod(operands[1].meta["val"].shape[1:])
    return 0


def _jittered(draw: int, size: float) -> Callable[[Any], Any]:
    generator = torch.Generator().manual_seed(draw)

    def prepare(value: Any) -> Any:
        if not is_float(value):
            return fresh(value)
        signs = torch.empty(value.shape, dtype=torch.float64).bernoulli_(generator=generator)
        return value.detach().to(torch.float64, copy=True).mul_(signs.mul_(2 * size).add_(1 - size))

    return prepare
