"""What the float model gives: in eager, in float64, and under a small disturbance of its inputs."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.evaluator.replay import Outputs, Replay, fresh, is_float, op_name
from etsuite.oracle import parts
from etsuite.oracle.floats import typical
from etsuite.oracle.rounding import Adjust, Float64, RoundingErrors, promote, random_signs, with_other_steps

_JITTER = 2.0**-30  # far above float64's noise, and too small to step over a discontinuity by chance
_DRAWS = 3
_LARGE = 200_000  # elements of weights and inputs, above which a float64 run is costly
_SHAPE_ONLY = ("_like", "new_zeros", "new_full", "new_ones", "sym_size", "sym_numel", "aten.fill", "aten.zero")


class Reference:
    """`native` holds eager's flat outputs for each of the flat `samples`, and after them the inputs that it wrote."""

    def __init__(
        self,
        program: ExportedProgram,
        samples: Sequence[Sequence[Any]],
        native: list[list[Any]],
        written_inputs: Sequence[int] = (),
    ) -> None:
        self.replay = Replay(program, written_inputs)
        self.written_inputs = tuple(written_inputs)
        self.samples = samples
        self.native = native
        tensors = [t for t in (*self.replay.state.values(), *samples[0]) if isinstance(t, torch.Tensor)]
        self.is_large = sum(t.numel() for t in tensors) > _LARGE
        self._other_steps: dict[torch.dtype, list[list[Outputs]]] = {}

    @property
    def returned(self) -> int:
        """How many of the values in a row of `native` the model returned."""
        return len(self.native[0]) - len(self.written_inputs)

    def with_native(self, native: list[list[Any]]) -> "Reference":
        other = copy.copy(self)
        other.native = native
        return other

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
        runs = self._in_float64()
        return runs or [Outputs(values) for values in self.native]

    @functools.cached_property
    def slopes(self) -> list[list[torch.Tensor | None]]:
        """How far each output element moves per unit of relative error in the inputs and weights.

        It is taken between two points on the same side of the true input. So a discontinuity that the input sits
        on exactly, such as floor(2.0), lies outside the step and adds nothing.
        """
        return self._slopes(lambda draw, size: self._in_float64(prepare=_jittered(draw, size)))

    @functools.cached_property
    def inner_slopes(self) -> list[list[torch.Tensor | None]]:
        """The same for errors in what each operator computes. An output can cancel whatever the inputs are."""

        def run(draw: int, size: float) -> list[Outputs]:
            return self._in_float64(adjust=RoundingErrors(self._inner_dtype, size, random_signs(draw)))

        return self._slopes(run)

    def other_steps(self, dtype: torch.dtype) -> list[list[Outputs]]:
        if dtype not in self._other_steps:
            self._other_steps[dtype] = with_other_steps(self.replay, self._in_float64, dtype)
        return self._other_steps[dtype]

    @functools.cached_property
    def parts(self) -> dict[int, list[torch.Tensor]]:
        """For each output that was joined, and each sample, the number of the part that each element came from."""
        joined = {at: node for at, node in enumerate(self.replay.output_nodes) if parts.is_joined(node)}
        found: dict[int, list[torch.Tensor]] = {at: [] for at in joined}

        class Numbering(fx.Interpreter):
            def output(self, target: Any, args: Any, kwargs: Any) -> Any:
                for at, node in joined.items():
                    found[at].append(parts.part_numbers(node, self.env))
                return args[0]

        if joined:
            self.replay.run(self.samples, lambda module, **_: Numbering(module, garbage_collect_values=False))
        return found

    @property
    def _inner_dtype(self) -> torch.dtype:
        """In a float64 run every result fits float64, which would make all of them look exact."""
        return torch.float32 if self.dtype == torch.float64 else self.dtype

    def _slopes(self, run: Callable[[int, float], list[Outputs]]) -> list[list[torch.Tensor | None]]:
        slopes: list[list[torch.Tensor | None]] = [[None] * len(values) for values in self.native]
        for draw in range(1 if self.is_large else _DRAWS):
            near, far = (run(draw, steps * _JITTER) for steps in (1, 2))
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

    def _in_float64(self, adjust: Adjust | None = None, prepare: Callable[[Any], Any] | None = None) -> list[Outputs]:
        default, prepare = torch.get_default_dtype(), prepare or (lambda value: promote(fresh(value)))
        torch.set_default_dtype(torch.float64)
        try:
            # Operators refuse float64 in many ways. Those for quantizing use `assert`.
            with contextlib.suppress(RuntimeError, IndexError, AssertionError, ValueError):
                return self.replay.run(self.samples, functools.partial(Float64, adjust=adjust), prepare)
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
    signs = random_signs(draw)

    def prepare(value: Any) -> Any:
        if not is_float(value):
            return fresh(value)
        return value.detach().to(torch.float64, copy=True).mul_(signs(value.shape).mul_(size).add_(1))

    return prepare
