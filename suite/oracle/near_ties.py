"""Runs of a quantized graph in which the roundings that are near a tie go the other way.

After several roundings, a correct backend is often exact, and sometimes many steps away: a value near a tie went the
other way, and later layers amplified that. No fixed bound fits both. So the bounds come from the graph itself. How
far these runs move an output is how far a correct backend may be from it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.core import Adjust, Evaluator
from etsuite.evaluator.nodes import has_fact, is_float, producer
from etsuite.evaluator.replay import Outputs, Replay
from etsuite.operator_facts import Fact
from etsuite.oracle import qdq

# How near a tie a value must be, by what computed it.
_FLOAT_ERROR = 2.0**-21  # of the whole range: float arithmetic
_INTEGER_ERROR = 2.0**-16  # of the whole range: an exact kernel, with its fixed-point multiplier and rounded bias
_ANY_ERROR = 0.5  # steps: an operator that a backend may approximate or round twice, or whose rounding it may skip

_ON_THE_GRID = 1e-2  # steps
_UP, _DOWN, _AT_RANDOM = 1, -1, 0


def has_fixed_scales(graph: fx.Graph) -> bool:
    """Return whether the graph quantizes activations, and all of them with constant scales.

    Only then do these runs tell anything. With a scale that is chosen at run time, a backend may choose a slightly
    different one, and round everything anew.
    """
    quantizing = [node for node in graph.nodes if qdq.quantizes_activation(node)]
    return bool(quantizing) and all(map(qdq.static_params, quantizing))


def runs_with_other_roundings(replay: Replay, samples: Sequence[Sequence[Any]]) -> Iterator[list[Outputs]]:
    """Yield runs without end: all up, all down, without the roundings that a backend may skip, and then at random."""

    def run(adjust: Adjust) -> list[Outputs]:
        return replay.run(samples, Evaluator(adjust=adjust))

    widths: dict[fx.Node, float] = {}
    for graph in replay.graphs:
        widths |= _widths(graph)
    generator = torch.Generator().manual_seed(0)
    yield run(_rounding_otherwise(widths, generator, _UP))
    yield run(_rounding_otherwise(widths, generator, _DOWN))
    skipped = {node for node, width in widths.items() if width >= _ANY_ERROR and _may_go_unrounded(node)}
    if skipped:
        yield run(_skipping_roundings(skipped))
    while True:
        yield run(_rounding_otherwise(widths, generator, _AT_RANDOM))


def _skipping_roundings(skipped: set[fx.Node]) -> Adjust:
    """Return a hook by which the input of a `skipped` quantize node comes back clamped, but not rounded."""
    unrounded: dict[fx.Node, torch.Tensor] = {}

    def adjust(node: fx.Node, inputs: list[Any], result: Any) -> Any:
        if node in skipped:
            unrounded[node] = qdq.clamp_to_range(node, inputs[0])
        elif qdq.is_dequantize(node) and node.all_input_nodes[0] in unrounded:
            return result.copy_(unrounded[node.all_input_nodes[0]])
        return result

    return adjust


def _rounding_otherwise(widths: dict[fx.Node, float], generator: torch.Generator, direction: int) -> Adjust:
    """Return a hook that moves each value by up to its node's width, before it is rounded."""

    def moves(shape: torch.Size, width: float) -> torch.Tensor:
        drawn = torch.empty(shape, dtype=torch.float64).uniform_(-width, width, generator=generator)
        if direction == _AT_RANDOM:
            return drawn
        return drawn.abs() * direction

    def move_float(node: fx.Node, inputs: list[Any], result: torch.Tensor) -> torch.Tensor:
        sizes = [float(x.abs().nan_to_num(0.0, 0.0).max()) for x in inputs if is_float(x) and x.numel()]
        return result.add_(moves(result.shape, widths[node] * max(sizes, default=0.0)))

    def adjust(node: Any, inputs: list[Any], result: Any) -> Any:
        if node not in widths:
            return result
        params = qdq.static_params(node)
        if not params:
            return move_float(node, inputs, result) if is_float(result) else result
        steps = inputs[0].double() / params.scale
        if not ((steps - steps.round()).abs() > _ON_THE_GRID).any():  # the operator only moved or picked values
            return result
        integers = (steps + moves(result.shape, widths[node])).round() + params.zero_point
        low, high = node.args[3:5]
        return result.copy_(integers.clamp(low, high))

    return adjust


def _widths(graph: fx.Graph) -> dict[fx.Node, float]:
    """Return how far values may be off: in steps at a quantize node, and as a share of its inputs at a float one."""
    quantized = qdq.quantized_nodes(graph)
    widths = {}
    for node in graph.nodes:
        if qdq.is_quantize(node) and qdq.static_params(node):
            widths[node] = _integer_width(node, quantized) + _FLOAT_ERROR * 2 ** qdq.bits_of(node)
        elif node not in quantized and has_fact(node, Fact.CANCELS):
            widths[node] = _FLOAT_ERROR
    return widths


def _integer_width(quantize: fx.Node, quantized: set[fx.Node]) -> float:
    """Return by how many steps the integer operators before a quantize node may be off."""
    operators = _quantized_before(quantize, quantized)
    if not operators:
        return 0.0
    bits = qdq.bits_of(quantize)
    exact = Fact.EXACT
    if bits <= 8:
        exact |= Fact.TABLE
    if all(has_fact(node, exact) for node in operators) and not _may_go_unrounded(quantize):
        return _INTEGER_ERROR * 2**bits
    return _ANY_ERROR


def _quantized_before(node: fx.Node, quantized: set[fx.Node]) -> set[fx.Node]:
    """Return the integer operators since the last dequantize. There are several if a backend is to fuse them."""
    found = set()
    for source in map(producer, node.all_input_nodes):
        if source in quantized:
            found |= {source, *_quantized_before(source, quantized)}
    return found


def _may_go_unrounded(quantize: fx.Node) -> bool:
    """Return whether a backend may skip this rounding.

    It may stay in wide integers between two sums at one scale, and it may fuse a clamp that has a new scale.
    """
    readers = [reader for dequantize in quantize.users for reader in dequantize.users]
    scale = _scale_of_sum(quantize.all_input_nodes[0])
    if scale and any(math.isclose(scale, _scale_of_sum(reader), rel_tol=1e-5) for reader in readers):
        return True
    clamps = [reader for reader in readers if has_fact(reader, Fact.CLAMP)]
    after_clamps = [user for clamp in clamps for user in clamp.users if qdq.is_quantize(user)]
    return any(qdq.static_params(node) != qdq.static_params(quantize) for node in after_clamps)


def _scale_of_sum(node: fx.Node) -> float:
    """Return the scale of a sum's widest operand. It is 0 for any other operator."""
    if not has_fact(node, Fact.SUM):
        return 0.0
    operands = map(qdq.static_params, node.all_input_nodes)
    return max((params.scale for params in operands if params), default=0.0)
