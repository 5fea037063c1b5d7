"""Runs of a quantized graph in which the roundings that are near a tie go the other way.

How far those runs move an output is how far a correct backend may be from it.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.replay import Outputs, Replay, is_float, op_name, producer
from etsuite.oracle import qdq
from etsuite.oracle.rounding import Adjust, Adjusting
from etsuite.reports.catalogue.patterns import FAMILIES
from etsuite.reports.results.record import short_op

# How near a tie a value must be, in steps of its scale, by what computed it.
_FLOAT_ERROR = 2.0**-21  # of the whole range
_INTEGER_ERROR = 2.0**-16  # of the whole range: a fixed-point multiplier, and a rounded bias
_ANY_ERROR = 0.5

# Integer kernels give the exact result of these before they round it. A backend may approximate any other.
_SUMS = {"add", "sub", "rsub"}
_EXACT = _SUMS | {"mul", "neg", "abs", "sum", "mean", "amax", "amin", "pad", "where"}
_EXACT |= {"matmul", "mm", "bmm", "addmm", "repeat", "flip", "unsafe_view", "upsample_nearest2d"}
_EXACT = _EXACT.union(*(FAMILIES[name] for name in ("layer", "clamp", "max_pool", "avg_pool", "join", "part", "move")))
# At 8 bits, a table holds the exact result for every input. At 16 it interpolates.
_TABLES = {"sigmoid", "tanh", "exp", "log", "rsqrt", "reciprocal", "erf", "gelu", "silu", "elu", "pow", "sqrt"}
_TABLES |= {"hardswish", "hardsigmoid"}
# Left in float, these can cancel, and then their error is that of their inputs, however small the result.
_CANCELLING = {"add", "sub", "rsub", "sum", "mean", "cumsum", "linear", "matmul", "mm", "bmm", "addmm"}
_ON_THE_GRID = 1e-2  # steps


def has_fixed_scales(graph: fx.Graph) -> bool:
    """With a scale that is chosen at run time, a backend may choose a slightly different one, and round all anew."""
    quantizing = [node for node in graph.nodes if qdq.is_quantize(node) and not qdq.is_stored(node.args[0])]
    return bool(quantizing) and all(map(qdq.static_params, quantizing))


def runs_with_other_roundings(replay: Replay, samples: Sequence[Sequence[Any]]) -> Iterator[list[Outputs]]:
    """All up, all down, without the roundings that a backend may skip, and then at random, without end."""

    def run(adjust: Adjust) -> list[Outputs]:
        return replay.run(samples, partial(Adjusting, adjust=adjust))

    graphs = [module.graph for module in replay.module.modules() if isinstance(module, fx.GraphModule)]
    widths = {node: width for graph in (replay.graph, *graphs) for node, width in _widths(graph).items()}
    generator = torch.Generator().manual_seed(0)
    for lean in (1, -1):
        yield run(partial(_round, widths, generator, lean))
    if skipped := {node for node, width in widths.items() if width >= _ANY_ERROR and _may_go_unrounded(node)}:
        yield run(partial(_skip_rounding, skipped, {}))
    while True:
        yield run(partial(_round, widths, generator, 0))


def _skip_rounding(
    skipped: set[fx.Node], unrounded: dict[fx.Node, torch.Tensor], node: fx.Node, inputs: list[Any], result: Any
) -> Any:
    """What a `skipped` quantize node was given comes back from its dequantize, clamped but not rounded."""
    if node in skipped:
        unrounded[node] = qdq.clamp_to_range(node, inputs[0])
    elif qdq.is_dequantize(node) and (source := node.all_input_nodes[0]) in unrounded:
        return result.copy_(unrounded[source])
    return result


def _round(
    widths: dict[fx.Node, float], generator: torch.Generator, lean: int, node: fx.Node, inputs: list[Any], result: Any
) -> Any:
    def moves(width: float) -> torch.Tensor:
        moved = torch.empty(result.shape, dtype=torch.float64).uniform_(-width, width, generator=generator)
        return moved.abs() * lean if lean else moved

    if node not in widths:
        return result
    if not (params := qdq.static_params(node)):
        sizes = [float(x.abs().nan_to_num(0.0, 0.0).max()) for x in inputs if is_float(x) and x.numel()]
        return result.add_(moves(widths[node] * max(sizes, default=0.0))) if is_float(result) else result
    steps = inputs[0].double() / params.scale
    if not ((steps - steps.round()).abs() > _ON_THE_GRID).any():  # the operator only moved or picked values
        return result
    low, high = node.args[3:5]
    return result.copy_(((steps + moves(widths[node])).round() + params.zero_point).clamp(low, high))


def _widths(graph: fx.Graph) -> dict[fx.Node, float]:
    """How far a value may be off: at a quantize node in steps, and at a float operator as a share of its inputs."""
    quantized, widths = qdq.quantized_nodes(graph), {}
    for node in graph.nodes:
        if qdq.is_quantize(node) and qdq.static_params(node):
            bits, made_by = qdq.bits_of(node), _quantized_before(node, quantized)
            exact = _EXACT | _TABLES if bits <= 8 else _EXACT
            approximate = made_by - exact or (made_by and _may_go_unrounded(node))
            width = _ANY_ERROR if approximate else _INTEGER_ERROR * 2**bits if made_by else 0.0
            widths[node] = width + _FLOAT_ERROR * 2**bits
        elif node not in quantized and op_name(node) and short_op(op_name(node)) in _CANCELLING:
            widths[node] = _FLOAT_ERROR
    return widths


def _quantized_before(node: fx.Node, quantized: set[fx.Node]) -> set[str]:
    """The integer operators since the last dequantize. Several are there if a backend is to fuse them."""
    sources = [producer(source) for source in node.all_input_nodes if producer(source) in quantized]
    return {name for source in sources for name in (short_op(op_name(source)), *_quantized_before(source, quantized))}


def _may_go_unrounded(node: fx.Node) -> bool:
    """A backend may stay in wide integers between two sums at one scale, and may fuse a clamp that has a new scale."""
    readers = [reader for dequantize in node.users for reader in dequantize.users if op_name(reader)]
    clamps = [reader for reader in readers if short_op(op_name(reader)) in FAMILIES["clamp"]]
    after_clamps = {qdq.static_params(user) for clamp in clamps for user in clamp.users if qdq.is_quantize(user)}
    scale = _scale_of_sum(node.all_input_nodes[0])
    at_one_scale = scale and any(math.isclose(scale, _scale_of_sum(reader), rel_tol=1e-5) for reader in readers)
    return bool(at_one_scale or after_clamps - {qdq.static_params(node)})


def _scale_of_sum(node: fx.Node) -> float:
    """That of its widest operand. It is 0 for any other operator."""
    operands = node.all_input_nodes if op_name(node) and short_op(op_name(node)) in _SUMS else []
    return max((params.scale for params in map(qdq.static_params, operands) if params), default=0.0)
