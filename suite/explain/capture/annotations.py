"""Finds what is unusual in how a quantizer annotated a graph, and the code that chose it.

The quantized graph is what a backend is judged against, so no graph is wrong for such a choice. But integer kernels
take some conventions for granted, and a pass or a visitor then goes wrong on a graph that breaks one.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.core import Evaluator, fresh
from etsuite.evaluator.nodes import has_fact, op_name
from etsuite.explain.capture.helpers import is_particular, on_return
from etsuite.explain.capture.messages import Rival
from etsuite.explain.capture.source import code_at, describe_node, path_of
from etsuite.operator_facts import Fact, operator_named, short_op
from etsuite.oracle import qdq
from etsuite.oracle.finding import rms
from etsuite.reports.results.record import Culprit

_KEY = "quantization_annotation"
_WORST_NOISE = 0.3  # of the values. A fixed range that loses more than this, about 10 dB, does not fit them
# Each check yields a sentence, and the specs and annotations that its author is looked up by.
_Oddities = Iterable[tuple[str, list[Any]]]


class AnnotationTracer:
    """Notes who makes each annotation, and the first function to return each quantization spec."""

    def __init__(self) -> None:
        self.quantizer: Culprit | None = None
        self._authors: dict[int, tuple[Any, Culprit]] = {}  # by id. The object is held, so that its id is not reused

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        if _is_quantizers(frame):
            return on_return(frame, lambda result: self._note(result, "QuantizationSpecBase", frame))
        if frame.f_code.co_name == "__init__" and frame.f_back and _is_quantizers(frame.f_back):
            self._note(frame.f_locals.get("self"), "QuantizationAnnotation", frame.f_back)
        return None

    def _note(self, value: Any, kind: str, frame: FrameType) -> None:
        if any(base.__name__ == kind for base in type(value).__mro__):
            self._authors.setdefault(id(value), (value, code_at(frame.f_code, frame.f_lineno)))

    def author_of(self, *things: Any) -> Culprit | None:
        """Return who chose the first of these specs and annotations whose author was seen, or else the quantizer."""
        return next((self._authors[id(thing)][1] for thing in things if id(thing) in self._authors), self.quantizer)


def _is_quantizers(frame: FrameType) -> bool:
    return is_particular(frame.f_code.co_filename) and not path_of(frame.f_code).startswith("torchao/")


def oddities(module: fx.GraphModule, tracer: AnnotationTracer) -> list[Rival]:
    """Return the conventions that a converted module breaks."""
    return _checked(module, tracer, lambda node: [*_moved_scale(node), *_layer_scales(node, module)])


def misfits(module: fx.GraphModule, tracer: AnnotationTracer, sample: Sequence[Any]) -> list[Rival]:
    """Return the fixed ranges of a converted module that do not fit its values, on this flat input."""
    values: dict[fx.Node, Any] = {}
    with torch.no_grad(), contextlib.suppress(Exception):  # the nodes before a failing one still have values
        Evaluator(fetch=_fetch_copy).run(module, fresh(list(sample)), values)
    return _checked(module, tracer, lambda node: _fixed_range(node, values))


def _checked(module: fx.GraphModule, tracer: AnnotationTracer, check: Callable[[fx.Node], _Oddities]) -> list[Rival]:
    found = []
    for node in module.graph.nodes:
        if not op_name(node) or qdq.is_qdq(node) or _KEY not in node.meta:
            continue
        for what, chosen in check(node):
            if author := tracer.author_of(*chosen):
                found.append(Rival(author, what, is_likely=True, node=describe_node(node)))
    return found


def _fetch_copy(module: fx.GraphModule, node: fx.Node) -> Any:
    held = attrgetter(str(node.target))(module)
    return fresh(held) if isinstance(held, torch.Tensor) else held


def _moved_scale(node: fx.Node) -> _Oddities:
    annotation = node.meta[_KEY]
    only_picks = has_fact(node, Fact.MOVES | Fact.JOINS) or operator_named(short_op(op_name(node))).family == "max_pool"
    if not only_picks or annotation.output_qspec is None:
        return
    taken = [params for source in node.all_input_nodes if (params := qdq.static_params(source))]
    given = [params for user in node.users if (params := qdq.static_params(user))]
    other = next((params for params in taken if given and params != given[0]), None)
    if other:
        scales = f"an input has the scale {other.scale:.4g} and its output {given[0].scale:.4g}"
        what = f"It lets {op_name(node)} change the quantization of values that it only moves: {scales}."
        yield what, [annotation.output_qspec, annotation]


def _layer_scales(node: fx.Node, module: fx.GraphModule) -> _Oddities:
    if operator_named(short_op(op_name(node))).family != "layer" or "transpose" in op_name(node):
        return
    arguments: list[Any] = [*node.args, None, None]
    image, weight, bias = arguments[:3]
    if not qdq.is_dequantize(weight):
        return
    annotation = node.meta[_KEY]
    _, weight_spec, bias_spec = [*annotation.input_qspec_map.values(), None, None][:3]
    if op_name(weight).endswith("per_channel.default") and weight.args[3] != 0:
        what = f"It gives the weight of {op_name(node)} a scale along dimension {weight.args[3]}, not for each output."
        yield what, [weight_spec]
    elif qdq.static_params(image) and qdq.is_dequantize(bias):
        actual, usual = (_first_scale(bias, module), _first_scale(image, module) * _first_scale(weight, module))
        if not math.isclose(actual, usual, rel_tol=1e-3):
            what = f"It gives the bias of {op_name(node)} the scale {actual:.4g}. Kernels add it at {usual:.4g}"
            yield f"{what}, which is the input's scale times the weight's.", [bias_spec, annotation]


def _first_scale(node: Any, module: fx.GraphModule) -> float:
    scale = node.args[1]
    if isinstance(scale, fx.Node):
        return float(attrgetter(str(scale.target))(module).flatten()[0]) if scale.op == "get_attr" else math.nan
    return float(scale)


def _fixed_range(node: fx.Node, values: dict[fx.Node, Any]) -> _Oddities:
    """An observed range fits the calibration inputs. One that the quantizer fixes need not."""
    annotation = node.meta[_KEY]
    rounded = [source for source in node.all_input_nodes if qdq.is_dequantize(source)]
    rounded += [after for user in node.users if qdq.is_quantize(user) for after in user.users]
    for spec in (*annotation.input_qspec_map.values(), annotation.output_qspec):
        for dequantize in rounded:
            params, quantize = qdq.static_params(dequantize), dequantize.all_input_nodes[0]
            is_fixed = params and math.isclose(params.scale, getattr(spec, "scale", 0.0), rel_tol=1e-6)
            if not is_fixed or not qdq.is_quantize(quantize) or dequantize not in values:
                continue
            exact = values[quantize.all_input_nodes[0]]
            if rms(values[dequantize] - exact) > _WORST_NOISE * rms(exact):
                span = f"values from {float(exact.min()):.3g} to {float(exact.max()):.3g}"
                yield f"It fixes a scale of {spec.scale:.4g} at {op_name(node)}, which does not fit {span}.", [spec]
