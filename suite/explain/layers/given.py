"""Makes a model that came quantized look as if its quantizer had just converted it, so that it can be ranked.

Its graph has lost the quantizer's annotations, and holds its weights only as integers. The float model has the others.
"""

import copy
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import fx
from torchao.quantization.pt2e.utils import _fuse_conv_bn_

from etsuite.evaluator.core import Evaluator, fetch_attribute
from etsuite.evaluator.nodes import is_float, op_name
from etsuite.explain.layers.graph import ANNOTATION
from etsuite.flow.definition import Trial
from etsuite.oracle import qdq
from etsuite.pipeline.stages import export_module
from etsuite.pipeline.stretches.layers import is_rounding

_ROUNDS = SimpleNamespace(dtype=torch.int8)  # stands for a quantizer's spec


def as_converted(trial: Trial) -> tuple[fx.GraphModule, set[str], int]:
    """Return the module, the names of its nodes that round nothing, and how many weights have no float form."""
    assert trial.subject.float_model is not None
    module = copy.deepcopy(trial.float_program).module(check_guards=False)
    float_module = copy.deepcopy(export_module(trial, trial.subject.float_model)).module(check_guards=False)
    _fuse_conv_bn_(float_module)
    float_weights = [fetch_attribute(float_module, node) for node in float_module.graph.find_nodes(op="get_attr")]
    _annotate(module.graph)
    missing = 0
    for dequantize in list(_integer_weights(module)):
        missing += not _restore_weight(module, dequantize, list(filter(is_float, float_weights)))
    return module, {node.name for node in module.graph.nodes if not is_rounding(node)}, missing


def _annotate(graph: fx.Graph) -> None:
    """Let each quantized operator own the roundings on both its sides, as a quantizer's annotations do."""
    for node in qdq.quantized_nodes(graph):
        quantizing = [source.all_input_nodes[0] for source in node.all_input_nodes if _ends_pair(source)]
        sources = [quantize.all_input_nodes[0] for quantize in quantizing]
        output = _ROUNDS if any(map(qdq.static_params, node.users)) else None
        inputs = dict.fromkeys(sources, _ROUNDS)
        node.meta[ANNOTATION] = SimpleNamespace(input_qspec_map=inputs, output_qspec=output, _annotated=True)


def _ends_pair(node: fx.Node) -> bool:
    return qdq.is_dequantize(node) and qdq.is_quantize(node.args[0])


def _integer_weights(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the nodes that dequantize a stored weight. A bias is left out, since rounding it costs nothing."""
    for node in filter(qdq.is_dequantize, module.graph.nodes):
        stored = node.all_input_nodes[0]
        if stored.op == "get_attr" and fetch_attribute(module, stored).dim() > 1:
            yield node


def _restore_weight(module: fx.GraphModule, dequantize: fx.Node, candidates: list[torch.Tensor]) -> bool:
    """Put a float weight and a quantize node in the place of the integers, if one rounds to just those integers."""
    namespace, name, overload = op_name(dequantize).split(".")
    packet = getattr(getattr(torch.ops, namespace), name.removeprefix("de"), None)
    if namespace != "quantized_decomposed" or name not in ("dequantize_per_tensor", "dequantize_per_channel"):
        return False
    stored, target = dequantize.all_input_nodes[0], getattr(packet, overload)
    integers = fetch_attribute(module, stored)
    values = {node: Evaluator().run_node(module, node, {}) for node in dequantize.all_input_nodes}
    arguments = fx.node.map_arg(dequantize.args[1:], values.__getitem__)
    for weight in candidates:
        if weight.shape == integers.shape and (target(weight, *arguments).int() - integers.int()).abs().max() <= 1:
            module.register_parameter(f"float_{stored.name}", torch.nn.Parameter(weight.detach(), requires_grad=False))
            with module.graph.inserting_before(dequantize):
                original = module.graph.get_attr(f"float_{stored.name}")
                dequantize.update_arg(0, module.graph.call_function(target, (original, *dequantize.args[1:])))
            return True
    return False
