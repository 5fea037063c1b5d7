"""Runs of a graph in float64: as it is, and with the rounding errors that its own operators may make.

Some operators are steps: `floor` and its kin, comparisons, and casts to integers. A step after a computed value may
fall either way, where that value is within its own limit of the step. `tanh(20)` may be 1 or 0.99999994, so its
`floor` may be 1 or 0.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import Adjust, Evaluator, fetch_attribute
from etsuite.evaluator.nodes import has_fact, is_float, op_name, schema_of
from etsuite.evaluator.replay import Outputs, Replay
from etsuite.operator_facts import Fact, short_op
from etsuite.oracle import qdq
from etsuite.oracle.floats import limit_for

_RANDOM_DRAWS = 6  # of errors before steps, after one run with all errors up and one with all down
_LONGEST_DRAW = 200_003  # signs, which then repeat. It is a prime, so that no two rows of a weight get the same ones

Signs = Callable[[torch.Size], torch.Tensor]  # gives 1 or -1 for each element of a shape


def promote(value: Any) -> Any:
    """Return a float tensor or a float dtype as float64, and anything else as it is."""
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if is_float(value):
        return value.double()
    return value


def _fetch_in_float64(module: Any, node: fx.Node) -> Any:
    return promote(fetch_attribute(module, node))


def _call_in_float64(node: fx.Node, function: Any, args: Any, kwargs: Any) -> Any:
    if function is torch.ops.aten._assert_tensor_metadata.default:  # it asserts the old dtype
        return None
    args, kwargs = fx.node.map_aggregate((args, kwargs), promote)
    return fx.node.map_aggregate(function(*args, **kwargs), promote)


# Promotes every float tensor, constant and cast of a graph.
FLOAT64 = Evaluator(fetch=_fetch_in_float64, call=_call_in_float64)


def random_signs(seed: int) -> Signs:
    """Return a source of random signs, which are the same for the same seed."""
    generator = torch.Generator().manual_seed(seed)

    def signs(shape: torch.Size) -> torch.Tensor:
        count = shape.numel()
        drawn = torch.empty(min(count, _LONGEST_DRAW), dtype=torch.float64).bernoulli_(generator=generator)
        drawn.mul_(2).sub_(1)
        if count <= _LONGEST_DRAW:
            return drawn.view(shape)
        return drawn.to(torch.int8).repeat(count // _LONGEST_DRAW + 1)[:count].view(shape)

    return signs


def is_step(node: fx.Node) -> bool:
    """Return whether the operator's result jumps as a float input changes."""
    value = node.meta.get("val")
    if not op_name(node) or qdq.is_qdq(node) or not isinstance(value, torch.Tensor):
        return False
    if not any(is_float(source.meta.get("val")) for source in node.all_input_nodes):
        return False
    gives_integers = not value.is_floating_point() and not value.is_complex()
    return gives_integers or has_fact(node, Fact.STEP) or node.kwargs.get("rounding_mode") is not None


class RoundingErrors:
    """An `adjust` hook that moves each result which `dtype` would round, by the relative amount `size`.

    After a quantized operator, the error is one step of its scale. `computed` holds those dequantize nodes.
    The hook also notes how each step falls, for `repeat_steps`.
    """

    def __init__(self, dtype: torch.dtype, size: float, signs: Signs, computed: Container[fx.Node] = ()) -> None:
        self._dtype = dtype
        self._size = size
        self._signs = signs
        self._computed = computed
        self._steps: dict[fx.Node, deque[torch.Tensor]] = defaultdict(deque)  # in the order of the calls

    def __call__(self, node: fx.Node, inputs: list[Any], result: Any) -> Any:
        if not op_name(node):
            return result
        if is_step(node):
            self._steps[node].append(result.clone())
            return result
        if node in self._computed:
            params = qdq.static_params(node)
            if params:
                return result.add_(params.scale * self._signs(result.shape))
        return pytree.tree_map(lambda value: self._moved(node, inputs, value), result)

    def repeat_steps(self, node: fx.Node, inputs: list[Any], result: Any) -> Any:
        """An `adjust` hook for a second run. Each step falls as it did with the errors, and all else is exact."""
        if self._steps.get(node):
            noted = self._steps[node].popleft()
            if noted.shape == result.shape:
                result.copy_(noted)
        return result

    def _moved(self, node: fx.Node, inputs: list[Any], value: Any) -> Any:
        """Return one result of an operator with its error."""
        if not is_float(value):
            return value
        signs = self._signs(value.shape)
        is_an_input = any(tensor is value for tensor in inputs)
        if is_an_input and not schema_of(node).is_mutable:
            return value
        if short_op(op_name(node)) == "gelu" and not is_an_input:  # x (1 + erf) / 2, and the sum cancels where x < 0
            return value + self._size * signs * inputs[0] / 2
        if not has_fact(node, Fact.APPROXIMATED):
            # Plain arithmetic gives a round result exactly.
            inexact = value.isfinite() & (value != value.to(self._dtype))
            if not inexact.any() or _was_only_picked(value[inexact][0], value, inputs):
                return value
            signs = signs * inexact
        factor = (1 + self._size * signs).to(value.dtype)
        if is_an_input:
            return value.mul_(factor)
        return value * factor


def _was_only_picked(element: torch.Tensor, result: torch.Tensor, inputs: list[Any]) -> bool:
    """Return whether an element of a result is among the inputs. `view` and `max`, for example, round nothing."""
    others = [tensor for tensor in pytree.tree_leaves(inputs) if is_float(tensor) and tensor is not result]
    return any(bool((tensor.abs() == element.abs()).any()) for tensor in others)


def with_other_steps(replay: Replay, run: Callable[[Adjust], list[Outputs]], dtype: torch.dtype) -> list[list[Outputs]]:
    """Return runs in which the steps fall as they may, after the errors that a backend is allowed before them."""
    if not any(is_step(node) for graph in replay.graphs for node in graph.nodes):
        return []
    lineages = qdq.lineages(replay.graph)
    computed = {node for node, lineage in lineages.items() if qdq.is_dequantize(node) and lineage.roundings > 1}
    size = limit_for(dtype) * torch.finfo(dtype).eps
    draws: list[Signs] = [torch.ones, lambda shape: -torch.ones(shape)]
    draws += [random_signs(seed) for seed in range(_RANDOM_DRAWS)]
    runs = []
    for signs in draws:
        errors = RoundingErrors(dtype, size, signs, computed)
        run(errors)
        runs.append(run(errors.repeat_steps))
    return [outputs for outputs in runs if outputs]


def without_jumps(actual: torch.Tensor, exact: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return `actual`, less what steps that went the other way explain. `others` come from runs in which some did.

    An element that takes two values must be near one of them. One that takes more depends on several steps, and
    the runs show only a few of their combinations. So it may lie anywhere in three times their range.
    """
    others = [other for other in others if other.shape == exact.shape]
    runs = torch.stack([exact, *others]).double()
    low, high = runs.amin(0), runs.amax(0)
    got = actual.double()
    nearer = torch.where((got - low).abs() <= (got - high).abs(), low, high)
    takes_two_values = ((runs == low) | (runs == high)).all(0)
    explained = torch.where(takes_two_values, nearer, got.clamp(2 * low - high, 2 * high - low))
    moved = (exact.double() + (got - explained)).to(actual.dtype)
    jumps = runs.isfinite().all(0) & (low != high)
    return torch.where(jumps, moved, actual)
