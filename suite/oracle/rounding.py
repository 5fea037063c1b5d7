"""Runs of a graph in float64, as it is and with the rounding errors that its own operators may make."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.replay import Outputs, Replay, is_float, op_name
from etsuite.oracle import qdq
from etsuite.oracle.floats import limit_for
from etsuite.reports.results.record import short_op

# A backend may miss even a round result of these, such as 1 for tanh(20). Plain arithmetic gives such a result exactly.
_APPROXIMATED = {"tanh", "sigmoid", "hardsigmoid", "erf", "erfc", "softmax", "exp", "exp2", "expm1", "sin", "cos"}
_APPROXIMATED |= {"gelu", "silu", "elu", "hardswish", "sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "pow"}
_STEPS = {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "remainder", "fmod", "floor_divide"}
_STEPS |= {"heaviside", "threshold", "hardshrink"}
_STEP_DRAWS = 6

Adjust = Callable[[fx.Node, list[Any], Any], Any]
Signs = Callable[[torch.Size], torch.Tensor]
StepResults = dict[fx.Node, deque[torch.Tensor]]  # in the order of the calls


def promote(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    return value.double() if is_float(value) else value


def random_signs(draw: int) -> Signs:
    generator = torch.Generator().manual_seed(draw)
    return lambda shape: torch.empty(shape, dtype=torch.float64).bernoulli_(generator=generator).mul_(2).sub_(1)


def is_step(node: fx.Node) -> bool:
    """Whether the operator's result jumps as a float input changes, as `floor` and comparisons do."""
    reads_floats = any(is_float(source.meta.get("val")) for source in node.all_input_nodes)
    if not op_name(node) or not reads_floats or qdq.is_qdq(node):
        return False
    value = node.meta.get("val")
    by_name = short_op(op_name(node)) in _STEPS or node.kwargs.get("rounding_mode") is not None
    return isinstance(value, torch.Tensor) and (by_name or not (value.is_floating_point() or value.is_complex()))


class Adjusting(fx.Interpreter):
    """`adjust` gets each operator's node with its inputs and its result, and gives the result to go on with."""

    def __init__(self, *args: Any, adjust: Adjust | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._adjust = adjust

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if self._adjust is None or not op_name(n):
            return result
        return self._adjust(n, [self.env[source] for source in n.all_input_nodes], result)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        return type(self)(value, adjust=self._adjust).run if isinstance(value, fx.GraphModule) else value


class Float64(Adjusting):
    """Promotes every float tensor, constant and cast of a graph, its branches included."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        args = fx.node.map_aggregate(args, promote)
        return fx.node.map_aggregate(target(*args, **fx.node.map_aggregate(kwargs, promote)), promote)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return promote(super().get_attr(target, args, kwargs))


class RoundingErrors:
    """An `adjust` that moves each result which `dtype` would round by the relative amount `size`.

    The dequantize nodes in `computed` are moved by one step of their scale.
    """

    def __init__(self, dtype: torch.dtype, size: float, signs: Signs, computed: Container[fx.Node] = ()) -> None:
        self._dtype, self._size, self._signs, self._computed = dtype, size, signs, computed
        self.steps: StepResults = defaultdict(deque)

    def __call__(self, node: fx.Node, inputs: list[Any], result: Any) -> Any:
        if is_step(node):
            self.steps[node].append(result.clone())
            return result
        if node in self._computed and (params := qdq.static_params(node)):
            return result.add_(params.scale * self._signs(result.shape))
        return pytree.tree_map(lambda value: self._moved(node, inputs, value) if is_float(value) else value, result)

    def _moved(self, node: fx.Node, inputs: list[Any], value: torch.Tensor) -> torch.Tensor:
        signs = self._signs(value.shape)
        others = [tensor for tensor in pytree.tree_leaves(inputs) if is_float(tensor) and tensor is not value]
        in_place = any(tensor is value for tensor in inputs)
        if in_place and not node.target._schema.is_mutable:  # type: ignore[union-attr]
            return value
        if short_op(op_name(node)) == "gelu" and not in_place:  # x (1 + erf) / 2, and the sum cancels where x < 0
            return value + self._size * signs * inputs[0] / 2
        if short_op(op_name(node)) not in _APPROXIMATED:
            inexact = value.isfinite() & (value != value.to(self._dtype))
            if not inexact.any() or _is_among(value[inexact][0], others):
                return value
            signs = signs * inexact
        return (value.mul_ if in_place else value.mul)((1 + self._size * signs).to(value.dtype))


def _is_among(element: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    """An operator that only moves or picks values, as `view` and `max` do, rounds nothing."""
    return any(bool((tensor.abs() == element.abs()).any()) for tensor in tensors)


class GivenSteps:
    """An `adjust` that gives each step the result that it had in another run, and leaves all else exact."""

    def __init__(self, steps: StepResults) -> None:
        self._steps = steps

    def __call__(self, node: fx.Node, inputs: list[Any], result: Any) -> Any:
        if self._steps.get(node) and (given := self._steps[node].popleft()).shape == result.shape:
            result.copy_(given)
        return result


def with_other_steps(replay: Replay, run: Callable[[Adjust], list[Outputs]], dtype: torch.dtype) -> list[list[Outputs]]:
    """Runs in which steps, such as `floor`, fall as they may after the errors that a backend is allowed before them."""
    graphs = [module.graph for module in replay.module.modules() if isinstance(module, fx.GraphModule)]
    if not any(is_step(node) for graph in graphs for node in graph.nodes):
        return []
    computed = {node for node, lineage in qdq.lineages(replay.graph).items() if lineage.roundings > 1}
    computed, runs = set(filter(qdq.is_dequantize, computed)), []
    all_one_way: list[Signs] = [torch.ones, lambda shape: -torch.ones(shape)]
    for signs in (*all_one_way, *map(random_signs, range(_STEP_DRAWS))):
        run(errors := RoundingErrors(dtype, limit_for(dtype) * torch.finfo(dtype).eps, signs, computed))
        runs.append(run(GivenSteps(errors.steps)))
    return [outputs for outputs in runs if outputs]


def without_jumps(actual: torch.Tensor, exact: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """`actual`, less what steps that went the other way explain. `others` are the outputs of runs in which some did.

    An element that takes two values must be near one of them. One that takes more depends on several steps, and
    the runs show only a few of their combinations, so it may lie anywhere in three times their range.
    """
    others = [other for other in others if other.shape == exact.shape]
    runs, got = torch.stack([exact, *others]).double(), actual.double()
    low, high = runs.amin(0), runs.amax(0)
    nearer = torch.where((got - low).abs() <= (got - high).abs(), low, high)
    two_values = ((runs == low) | (runs == high)).all(0)
    explained = torch.where(two_values, nearer, got.clamp(2 * low - high, 2 * high - low))
    moved = (exact.double() + (got - explained)).to(actual.dtype)
    return torch.where(runs.isfinite().all(0) & (low != high), moved, actual)
