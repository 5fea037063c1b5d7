"""torchao's 4-bit weights with 8-bit dynamic activations, as language models use them."""

import operator

import torch
from torch import fx, nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.utils import unwrap_tensor_subclass


def quantize_linears(module: fx.GraphModule, group_size: int) -> fx.GraphModule:
    """Quantize each linear operator with a stored weight whose width the group size divides.

    torchao acts on `nn.Linear` modules. Giving each such node a layer of its own reaches `F.linear` too, and leaves a
    weight that is tied to an embedding in float there.
    """
    int4 = torch.int4  # type: ignore[attr-defined]
    config = Int8DynamicActivationIntxWeightConfig(weight_dtype=int4, weight_granularity=PerGroup(group_size))
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        if layer := _as_layer(module, node, group_size):
            quantize_(layer, config)
            module.add_module(name := f"int4_{node.name}", unwrap_tensor_subclass(nn.Sequential(layer)))
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.call_module(name, (node.args[0],)))
            module.graph.erase_node(node)
    module.recompile()
    return module


def _as_layer(module: fx.GraphModule, node: fx.Node, group_size: int) -> nn.Linear | None:
    operands = [operand for operand in node.args[1:] if isinstance(operand, fx.Node)]
    if any(operand.op != "get_attr" for operand in operands):
        return None
    weight, *bias = (operator.attrgetter(str(operand.target))(module) for operand in operands)
    if weight.dim() != 2 or not weight.is_floating_point() or not weight.numel() or weight.shape[1] % group_size:
        return None
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bool(bias), device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias:
        layer.bias = nn.Parameter(bias[0].detach(), requires_grad=False)
    return layer
