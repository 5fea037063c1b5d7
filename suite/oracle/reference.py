"""What the float model gives: in eager, in float64, and under small disturbances that show how sensitive it is."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import Adjust, fresh
from etsuite.evaluator.nodes import has_fact, is_float, op_name
from etsuite.evaluator.replay import Outputs, Reader, Replay
from etsuite.operator_facts import READS_ONLY_SHAPES, Fact, operator_named
from etsuite.oracle import qdq
from etsuite.oracle.floats import typical
from etsuite.oracle.parts import is_joined, part_numbers
from etsuite.oracle.rounding import FLOAT64, RoundingErrors, is_step, promote, random_signs, with_other_steps
from etsuite.oracle.ties import selection_readers

_JITTER = 2.0**-30  # far above float64's noise, and too small to step over a discontinuity by chance
_QUICK_JITTER = 2.0**-12  # in float32, whose own noise then makes up a few percent of a slope at most
_QUICK_SHARE = 0.9  # of such a slope is used, so that it is never more than the true one
_STEEPEST_QUICK = 1000.0  # times the output's largest value. Anything steeper may be a jump that the jitter crossed
_DRAWS = 3  # of random disturbances. A large case affords only one
_LARGE = 200_000  # elements of weights and inputs, above which a float64 run is costly

Slopes = list[list[torch.Tensor | None]]  # by sample and output. Only float outputs have one


def _promoted_copy(value: Any) -> Any:
    return promote(fresh(value))


class Reference:
    """The right answers for a case. All but `native` are worked out when they are first wanted.

    `native` holds eager's flat outputs for each of the flat `samples`, and after them the inputs that it wrote.
    """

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
        values = [*self.replay.state.values(), *samples[0]]
        self.is_large = sum(value.numel() for value in values if torch.is_tensor(value)) > _LARGE
        self._quick_slopes: dict[int, Slopes] = {}
        self._other_steps: dict[torch.dtype, list[list[Outputs]]] = {}

    @property
    def returned(self) -> int:
        """How many of the values in a row of `native` the model returned."""
        return len(self.native[0]) - len(self.written_inputs)

    def with_native(self, native: list[list[Any]]) -> "Reference":
        """Return a copy that takes other values for eager's."""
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
        counts = map(_terms, self.replay.graph.nodes)
        return max((count for count in counts if isinstance(count, int)), default=0)  # a dynamic size is no int

    @functools.cached_property
    def selection_readers(self) -> dict[int, Reader]:
        """A reader for each output that ties allow several answers for."""
        return selection_readers(self.replay)

    @property
    def has_exact(self) -> bool:
        """Whether the float64 run has been made."""
        return "exact" in vars(self)

    @functools.cached_property
    def exact(self) -> list[Outputs]:
        """The float64 run, with a `Selection` as the reading of each output that has one.

        Eager stands in where an operator has no float64 kernel, which only tightens the bound.
        """
        runs = self._in_float64(readers=self.selection_readers)
        return runs or [Outputs(values) for values in self.native]

    @functools.cached_property
    def slopes(self) -> Slopes:
        """How far each output element moves per unit of relative error in the inputs and weights.

        Integer and boolean inputs are never moved. So a single operator that makes floats of them, such as the FFT
        of integers, has a tighter bound, and can fail where nothing is wrong.
        """

        def run(draw: int, size: float) -> list[Outputs]:
            return self._in_float64(prepare=_jittered(draw, size, torch.float64))

        return self._slopes(run)

    def quick_slopes(self, draw: int) -> Slopes:
        """Return one draw of the slopes of a large float32 case, from one run in float32 and not two in float64.

        There are none for a model with steps, which the jitter may cross.
        """
        if draw not in self._quick_slopes:
            slopes: Slopes = [[None] * len(values) for values in self.native]
            if not any(_may_jump(node) for graph in self.replay.graphs for node in graph.nodes):
                runs = self.replay.run(self.samples, prepare=_jittered(draw, _QUICK_JITTER, None))
                slopes = [list(map(_quick_slope, run.values, row)) for run, row in zip(runs, self.native, strict=True)]
            self._quick_slopes[draw] = slopes
        return self._quick_slopes[draw]

    @functools.cached_property
    def inner_slopes(self) -> Slopes:
        """The same for errors in what each operator computes.

        These matter where an output cancels whatever the inputs are, as `gelu` does below zero.
        """
        dtype = self.dtype
        if dtype == torch.float64:
            dtype = torch.float32  # every result of the run fits float64, which would make all of them look exact

        def run(draw: int, size: float) -> list[Outputs]:
            return self._in_float64(RoundingErrors(dtype, size, random_signs(draw)))

        return self._slopes(run)

    def other_steps(self, dtype: torch.dtype) -> list[list[Outputs]]:
        """Return runs in which steps, such as `floor`, fall as they may in that precision."""
        if dtype not in self._other_steps:
            self._other_steps[dtype] = with_other_steps(self.replay, self._in_float64, dtype)
        return self._other_steps[dtype]

    @functools.cached_property
    def parts(self) -> dict[int, list[torch.Tensor]]:
        """For each output that was joined, and each sample, the number of the part that each element came from."""
        outputs = enumerate(self.replay.output_nodes)
        readers = {at: functools.partial(part_numbers, node) for at, node in outputs if is_joined(node)}
        if not readers:
            return {}
        runs = self.replay.run(self.samples, readers=readers)
        return {at: [run.readings[at] for run in runs] for at in readers}

    def reads_values(self) -> bool:
        """Return whether the outputs depend on the values of an input or a weight.

        They do not for `zeros_like(x)`, or a sum over nothing. Then zeros are the answer by design, not by accident.
        """
        dependent: set[fx.Node] = set()
        for node in self.replay.graph.nodes:
            if _is_empty(node) or any(part in op_name(node) for part in READS_ONLY_SHAPES):
                continue
            if node.op == "placeholder" or dependent.intersection(node.all_input_nodes):
                dependent.add(node)
        return self.replay.graph.output_node() in dependent

    def _slopes(self, run: Callable[[int, float], list[Outputs]]) -> Slopes:
        """Return the steepest slope of each element over the draws. `run` takes a draw's number and its size.

        A slope is taken between two points on the same side of the true input. So a discontinuity that the input
        sits on exactly, such as floor(2.0), lies outside the two and does not widen the bound.
        """
        slopes: Slopes = [[None] * len(values) for values in self.native]
        for draw in range(1 if self.is_large else _DRAWS):
            near_runs = run(draw, _JITTER)
            far_runs = run(draw, 2 * _JITTER)
            for row, near_run, far_run in zip(slopes, near_runs, far_runs, strict=False):
                for at, (near, far) in enumerate(zip(near_run.values, far_run.values, strict=True)):
                    if is_float(near) and near.shape == far.shape:
                        row[at] = self._steeper(row[at], near, far)
        return slopes

    def _steeper(self, known: torch.Tensor | None, near: torch.Tensor, far: torch.Tensor) -> torch.Tensor:
        slope = ((far - near).abs() / _JITTER).nan_to_num(0.0, 0.0, 0.0)
        if self.is_large:  # in one draw, many elements hardly move by mere chance
            slope = slope.clamp(min=typical(slope))
        if known is None:
            return slope
        return torch.maximum(known, slope)

    def _in_float64(
        self,
        adjust: Adjust = FLOAT64.adjust,
        prepare: Callable[[Any], Any] = _promoted_copy,
        readers: Mapping[int, Reader] | None = None,
    ) -> list[Outputs]:
        """Run every sample in float64. The list is empty if an operator refuses that."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return self.replay.run(self.samples, dataclasses.replace(FLOAT64, adjust=adjust), prepare, readers)
        except (RuntimeError, IndexError, AssertionError, ValueError):  # operators for quantizing use `assert`
            return []
        finally:
            torch.set_default_dtype(default)


def _terms(node: Any) -> Any:
    """Return how many terms an operator adds up for one element, or 0 if it is no matrix product or convolution."""
    if not op_name(node):
        return 0
    facts = operator_named(op_name(node).split(".")[1]).facts  # an in-place form does not count
    if Fact.MATMUL in facts:
        return node.args[0].meta["val"].shape[-1]
    if Fact.BIASED_MATMUL in facts:
        return node.args[1].meta["val"].shape[-1]
    if Fact.CONVOLUTION in facts:
        return math.prod(node.args[1].meta["val"].shape[1:])
    return 0


def _is_empty(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and any(isinstance(size, int) and size == 0 for size in value.shape)


def _quick_slope(moved: Any, value: Any) -> torch.Tensor | None:
    if not is_float(value) or moved.shape != value.shape or not value.numel():
        return None
    slope = ((moved.double() - value).abs() * (_QUICK_SHARE / _QUICK_JITTER)).nan_to_num(0.0, 0.0, 0.0)
    if slope.max() > _STEEPEST_QUICK * value.nan_to_num(0.0, 0.0, 0.0).abs().max():
        return None
    return slope.clamp(min=typical(slope))  # in one draw, many elements hardly move by mere chance


def _may_jump(node: fx.Node) -> bool:
    """Return whether an operator is a step, or picks indices from floats."""
    return is_step(node) or (has_fact(node, Fact.GIVES_VALUES_AND_INDICES) and _gives_indices(node)) or qdq.is_qdq(node)


def _gives_indices(node: fx.Node) -> bool:
    return any(user.args[1:] == (1,) and user.users for user in node.users)


def _jittered(draw: int, size: float, dtype: torch.dtype | None) -> Callable[[Any], Any]:
    """Return a function that copies a weight or an input to `dtype`, with a random relative error of that size."""
    signs = random_signs(draw)

    def prepare(value: Any) -> Any:
        if not is_float(value):
            return fresh(value)
        copied = value.detach().to(dtype or value.dtype, copy=True)
        return copied.addcmul_(copied, signs(value.shape).to(copied.dtype), value=size)

    return prepare
