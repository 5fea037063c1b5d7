"""What the ranking needs from a flow's quantize stage. The stage itself is the flow's own, and so is its result."""

from typing import Any
from unittest import mock

from torch import fx
from torchao.quantization.pt2e import quantize_pt2e

from etsuite.explain.layers_groups import ORIGIN, origin_of

_BEFORE_CONVERTING = "etsuite_before_converting"


def marking(quantizer: Any) -> Any:
    """Make the quantizer mark the nodes that it is given, and those that it ends up with."""
    transform, callback = quantizer.transform_for_annotation, quantizer.prepare_obs_or_fq_callback

    def mark_origins(model: fx.GraphModule) -> Any:
        # It may split an operator into many. Its passes copy a node's metadata, and this mark with it.
        for node in model.graph.nodes:
            if node.op == "call_function":
                node.meta[ORIGIN] = origin_of(node)
        return transform(model)

    def mark_nodes(model: fx.GraphModule, observers: Any) -> None:
        callback(model, observers)
        for node in model.graph.nodes:
            node.meta[_BEFORE_CONVERTING] = True

    quantizer.transform_for_annotation, quantizer.prepare_obs_or_fq_callback = mark_origins, mark_nodes
    return quantizer


def names_before_converting(converted: fx.GraphModule) -> set[str]:
    return {node.name for node in converted.graph.nodes if _BEFORE_CONVERTING in node.meta}


def keeping_float_weights() -> Any:
    """A context in which `convert_pt2e` acts as with `fold_quantize=False`, whoever calls it."""
    return mock.patch.object(quantize_pt2e, "constant_fold")
