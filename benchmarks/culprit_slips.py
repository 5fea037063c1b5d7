"""The slips of culprits.py, by the place that they are in. Each comes with a case that passes without it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from etsuite import Case, Subject


class Slip(NamedTuple):
    flow: str
    case: str | Case
    file: str  # under executorch/
    right: str
    wrong: str


class Model(nn.Module):
    def __init__(self, function: Callable, layer: nn.Module) -> None:
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(self.layer(x))


def tiny(function=lambda x: x, layer=nn.Identity, shape=(1, 3, 6, 6), values=torch.randn) -> Case:
    """Return a case that calls `function` on what a layer makes of its one input."""
    return Case("tiny", lambda: Subject(Model(function, layer()), [(values(shape),)]))


def conv(**options):
    return lambda: nn.Conv2d(3, 4, 3, **options)


def linear():
    return nn.Linear(6, 4)


def branches(x):
    """Three values are alive at once, between operators that XNNPACK and Arm leave to the CPU."""
    first, second = x.atan2(x + 1), (x * 2).atan2(x)
    return (first.atan2(second) - first).atan2(second * x)


XNN, XNN8, TOSA, TOSA8, U55 = "xnnpack", "xnnpack_static_int8", "arm_tosa_fp", "arm_tosa_int", "arm_ethos_u55"
CORTEX = "cortex_m"
X, A, M = "backends/xnnpack/", "backends/arm/", "backends/cortex_m/"
CONFIGS = X + "partition/config/generic_node_configs.py"
SCHEMA = X + "serialization/xnnpack_graph_schema.py"
EMITTER, PLAN = "exir/emit/_emitter.py", "exir/memory_planning.py"

SLIPS: dict[str, list[Slip]] = {}
# fmt: off
SLIPS["passes"] = [
    Slip(XNN, "conv2d_then[batch_norm]", X + "_passes/fuse_batch_norm.py",
         "eps = bn.args[-1]", "eps = bn.args[-2]"),
    Slip(XNN, "conv2d_then[hardtanh]", X + "_passes/fuse_activation_pass.py",
         "output_max = activation_node.args[2]", 'output_max = "+inf"'),
    Slip(XNN8, "cat[count=6]", X + "_passes/decompose_cat.py",
         "(nodes_to_concat[:5],)", "(nodes_to_concat[4::-1],)"),
    Slip(XNN8, "conv1d[padding=2]", X + "_passes/conv1d_unsqueeze_pass.py",
         "node.args[4] + [0]", "[0] + node.args[4]"),
    Slip(XNN, "conv2d_then[flatten]", X + "_passes/channels_last_tagged_reshape_pass.py",
         "if node.target == exir_ops.edge.aten.view_copy.default:",
         "if node.target == exir_ops.edge.aten.view.default:"),
    Slip(TOSA, "softmax[2x3x4x5]", A + "_passes/decompose_softmax_pass.py",
         "(op3, dim, True)", "(op3, [0], True)"),
    Slip(TOSA8, "sigmoid[2x3x4x5]", A + "_passes/insert_table_ops.py",
         "aten.sigmoid.default: torch.sigmoid", "aten.sigmoid.default: torch.tanh"),
    Slip(TOSA8, "mul[2x3x4x5]", A + "_passes/insert_rescales_pass.py",
         "output_scale = math.prod(", "output_scale = max("),
    Slip(TOSA, "maximum[2x3x4x5]", A + "_passes/aten_to_tosa_tensor_operators.py",
         "tosa.MAXIMUM", "tosa.MINIMUM"),
    Slip(TOSA8, "mean[dim=-1]", A + "_passes/decompose_meandim_pass.py",
         "call_scalar(1 / N,", "call_scalar(1 / (N - 1),"),
    Slip(TOSA, "select[index=-1]", A + "_passes/decompose_select.py",
         "size_at_dim - abs(index)", "size_at_dim + abs(index)"),
]
SLIPS["visitors"] = [
    Slip(XNN, "sub[2x3x4x5]", X + "operators/op_sub.py",
         "input1_id=input1_id, input2_id=input2_id", "input1_id=input2_id, input2_id=input1_id"),
    Slip(XNN, "linear_then[relu]", X + "operators/op_linear.py",
         "output_min_max=output_min_max", "output_min_max=None"),
    Slip(XNN8, "conv2d[padding=1x2]", X + "operators/op_conv2d.py",
         'kwargs["padding_top"] = padding[0]', 'kwargs["padding_top"] = padding[1]'),
    Slip(XNN8, "conv2d_then[slice]", X + "operators/op_slice_copy.py",
         "offsets[dim_of_slice] = slice_begin_index", "offsets[dim_of_slice] = 0"),
    Slip(XNN, "leaky_relu[negative_slope=0.3]", X + "operators/op_leaky_relu.py",
         "negative_slope=negative_slope,", "negative_slope=node.args[2],"),
    Slip(TOSA, "conv2d_then[hardtanh]", A + "operators/op_tosa_clamp.py",
         "min_val = cast(int | float, node.args[1])", "min_val = cast(int | float, -node.args[2])"),
    Slip(TOSA8, "bmm[inputs]", A + "operators/op_tosa_matmul.py",
         "input1_zp = input_qparams[1]", "input1_zp = input_qparams[0]"),
    Slip(TOSA, "max_pool2d[stride=1]", A + "operators/op_tosa_max_pool2d.py",
         "stride=stride.special", "stride=kernel.special"),
    Slip(U55, "conv2d_then[relu]", A + "operators/op_tosa_rescale.py",
         "output_zp=[output_zp],", "output_zp=[0],"),
]
SLIPS["quantizer"] = [
    Slip(XNN8, tiny(lambda x: x * 2.5), X + "quantizer/xnnpack_quantizer_utils.py",
         "torch.tensor(args[i], dtype", "torch.tensor(int(args[i]), dtype"),
    Slip(XNN8, tiny(layer=linear, shape=(2, 6)), X + "quantizer/xnnpack_quantizer.py",
         "torch.per_channel_symmetric if is_per_channel", "torch.per_channel_affine if is_per_channel"),
    Slip(XNN8, tiny(layer=linear, shape=(2, 6)), X + "quantizer/xnnpack_quantizer.py",
         "ch_axis=0,", "ch_axis=1,"),
    Slip(TOSA8, tiny(layer=conv()), A + "quantizer/quantization_config.py",
         "(act_scale * weight_scale).to", "(weight_scale).to"),
    Slip(TOSA8, tiny(torch.asin, values=torch.rand), A + "quantizer/quantization_annotator.py",
         "asin.default: {\n        8: _QParams((1.0 - (-1.0)) / (1 << 8)",
         "asin.default: {\n        8: _QParams((1.0 - (-1.0)) / (1 << 16)"),
    Slip(TOSA8, tiny(lambda x: F.max_pool2d(x, 2)), A + "quantizer/quantization_config.py",
         "return SharedQuantizationSpec((cast(Node, node.args[0]), node))", "return super().get_output_act_qspec()"),
    Slip(TOSA8, tiny(lambda x: x + 2.5), A + "_passes/scalars_to_attribute_pass.py",
         "float(cast(Union[int, float], arg)),", "int(cast(Union[int, float], arg)),"),
]
SLIPS["partitioner"] = [
    Slip(XNN, tiny(lambda x: torch.add(x * x, x, alpha=2) * x), CONFIGS,
         'Add node doesn\'t support alpha != 1")\n            return False', 'Add node doesn\'t support alpha != 1")'),
    Slip(XNN, tiny(lambda x: F.avg_pool2d(x * x, 2, divisor_override=3)), CONFIGS,
         "if divisor_override != pooling_region:", "if divisor_override > pooling_region:"),
    Slip(XNN, tiny(lambda x: (x * x).softmax(2)), CONFIGS,
         "dim == tensor_dims - 1):", "dim >= tensor_dims - 2):"),
    Slip(XNN, tiny(lambda x: torch.ops.aten.elu(x * x - 1, 1.0, 2.0)), CONFIGS,
         "            or scale != 1\n", "            or scale < 1\n"),
    Slip(TOSA, tiny(lambda x: F.max_pool2d(x * x, 2, 2, dilation=2)), A + "operator_support/pool_2d_support.py",
         "or (h_ok and w_ok)", "or True"),
    Slip(TOSA, tiny(layer=lambda: nn.Sequential(nn.Tanh(), nn.ConvTranspose2d(3, 2, 2, dilation=2))),
         A + "operator_support/convolution_support.py",
         "any(d != 1 for d in dilation)", "any(d < 1 for d in dilation)"),
]
SLIPS["serializer"] = [
    Slip(XNN, tiny(lambda x: F.leaky_relu(x, 0.3)), SCHEMA,
         "    negative_slope: float\n", '    negative_slope: __import__("dataclasses").InitVar[float]\n'),
    Slip(XNN, tiny(lambda x: F.elu(x, 0.5)), SCHEMA,
         "    alpha: float\n", "    alpha: float\n    def __post_init__(self): self.alpha = 1.0\n"),
    Slip(XNN, tiny(lambda x: F.leaky_relu(x, 0.125)), X + "serialization/xnnpack_graph_serialize.py",
         'xnnpack_graph_json.encode("ascii")', 'xnnpack_graph_json.replace("0.125", "0.1").encode("ascii")'),
    Slip(XNN8, tiny(lambda x: x * x, values=torch.rand), X + "operators/node_visitor.py",
         "zero_point=cast(int, quant_params.zp),", "zero_point=0,"),
    Slip(TOSA, tiny(layer=conv()), A + "process_node.py",
         "return tensor.numpy()", "return tensor.half().float().numpy()"),
    Slip(U55, tiny(lambda x: (x + x, x * x)), A + "arm_vela.py",
         'vela_input_shapes = data[prefix + "_shape"]', 'vela_input_shapes = data[prefix + "_shape"][:1]'),
    Slip(XNN, tiny(layer=lambda: nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5)), shape=(2, 5)),
         "exir/_serialize/_program.py", "current_offset += buffer_length + pad_length", "current_offset += pad_length"),
]
SLIPS["helpers"] = [
    Slip(XNN, tiny(lambda x: F.max_pool2d(x, 3, 1, 1, 2), shape=(1, 3, 8, 8)), X + "utils/utils.py",
         "dilation = pair(4, [1, 1]) if has_dilation", "dilation = pair(5, [1, 1]) if has_dilation"),
    Slip(XNN, tiny(lambda x: x.mean((2, 3), keepdim=True)), X + "utils/utils.py",
         "normalized_dims.append(dim % rank)", "normalized_dims.append(mean_dims[dim])"),
    Slip(XNN, tiny(layer=conv()), X + "operators/node_visitor.py",
         "const_val.to(memory_format=torch.channels_last)", "const_val.to(memory_format=torch.contiguous_format)"),
    Slip(TOSA, tiny(lambda x: F.avg_pool2d(x, (2, 3))), A + "_passes/arm_pass_utils.py",
         "    return tuple(value)", "    return tuple(value)[::-1]"),
    Slip(TOSA, tiny(lambda x: x.mean(-1)), A + "_passes/arm_pass.py",
         "args=((1,), value),", "args=((1,), int(value)),"),
    Slip(TOSA8, tiny(torch.sigmoid), A + "_passes/quant_args.py",
         "args = (qx, self.scale, self.zp,", "args = (qx, self.scale, 0,"),
]
SLIPS["to_edge"] = [
    Slip(XNN, tiny(lambda x: x * 2.5), "exir/passes/scalar_to_tensor_pass.py",
         "torch.tensor(value)", "torch.tensor(int(value))"),
    Slip(TOSA, tiny(lambda x: (x * x)[..., 1:]), "exir/passes/remove_noop_pass.py",
         "if orig_tensor.shape == output_tensor.shape:", "if orig_tensor.dim() == output_tensor.dim():"),
    Slip(XNN, tiny(lambda x: (x * x).to(torch.int32) * x), "exir/passes/remove_noop_pass.py",
         'orig_tensor.dtype == node.meta["val"].dtype',
         'orig_tensor.dtype.itemsize == node.meta["val"].dtype.itemsize'),
    Slip(XNN, tiny(lambda x: (x * x).to(torch.int32) * x), "exir/passes/remove_mixed_type_operators.py",
         "        )[1]", "        )[1] if False else arg_tensor[0].dtype"),
    Slip(TOSA, tiny(lambda x: F.gelu(x * 3, approximate="tanh")), "exir/passes/replace_aten_with_edge_pass.py",
         "aten_to_edge(op), args, kwargs, meta", "aten_to_edge(op), args, {}, meta"),
    Slip(TOSA, tiny(lambda x: (x * x).sub(x)), "exir/passes/replace_aten_with_edge_pass.py",
         'aten_op._schema.name.split("::")[1],', 'aten_op._schema.name.split("::")[1].replace("sub", "add"),'),
]
SLIPS["emitter"] = [
    Slip(XNN, tiny(lambda x: F.layer_norm(x * x, [6], eps=0.5)), EMITTER,
         "return EValue(Double(val))", "return EValue(Double(val / 2))"),
    Slip(XNN, tiny(lambda x: x.pow(1.5) * x, values=torch.rand), EMITTER,
         "return EValue(Double(val))", "return EValue(Double(float(int(val))))"),
    Slip(XNN, tiny(lambda x: x.flip(2) * x), EMITTER,
         "return EValue(IntList(boxed_list))", "return EValue(IntList(boxed_list[1:]))"),
    Slip(TOSA, tiny(lambda x: x.atan2(x + 1) - x), EMITTER,
         "for arg in typing.cast(List[_Argument], args)\n", "for arg in typing.cast(List[_Argument], args)[::-1]\n"),
    Slip(TOSA, tiny(branches), "exir/tensor.py",
         "memory_offset_low = mem_offset & ((1 << 32) - 1)", "memory_offset_low = mem_offset & (1 << 32)"),
    Slip(XNN, tiny(lambda x: torch.add(x * x, x, alpha=2)), EMITTER,
         "if schema_arg.name in kwargs:", "if schema_arg.is_out and schema_arg.name in kwargs:"),
]
SLIPS["memory plan"] = [
    Slip(XNN, tiny(branches), PLAN,
         "end = node_idx if end is None or end < node_idx else end", "end = node_idx if end is None else end"),
    Slip(TOSA, tiny(branches), PLAN,
         "            return False\n    return True\n\n\ndef _find_max",
         "            break\n    return True\n\n\ndef _find_max"),
    Slip(XNN, tiny(branches), PLAN,
         "itertools.chain([node], node.args, node.kwargs.values())),\n            graph_signature",
         "itertools.chain([node], node.kwargs.values())),\n            graph_signature"),
    Slip(XNN, tiny(branches), "exir/tensor.py",
         "math.prod(shape) * torch._utils._element_size(dtype)", "math.prod(shape)"),
    Slip(TOSA, tiny(branches), "exir/passes/memory_planning_pass.py",
         "        verifier = Verifier(\n",
         "        for node in graph_module.graph.find_nodes(op='placeholder'): node.meta['spec'].mem_offset += 16\n"
         "        verifier = Verifier(\n"),
]
SLIPS["Cortex-M"] = [
    Slip(CORTEX, tiny(layer=linear, shape=(2, 6), values=torch.rand), M + "passes/aten_to_cortex_m_pass.py",
         "kernel_sum_offset = kernel_sum * input_offset", "kernel_sum_offset = kernel_sum * -input_offset"),
    Slip(CORTEX, tiny(F.hardsigmoid, linear, shape=(2, 6)), M + "passes/activation_fusion_pass.py",
         'quant_dict["scale"] * 6', 'quant_dict["scale"] * 3'),
    Slip(CORTEX, tiny(lambda x: (x * x).clamp(0.5, 1)), M + "passes/quantized_clamp_activation_pass.py",
         "(node.args[0], quantized_min, quantized_max)", "(node.args[0], None, quantized_max)"),
    Slip(CORTEX, tiny(lambda y: y.mean((2, 3)), conv(), shape=(1, 3, 4, 6)), M + "passes/decompose_mean_pass.py",
         "(args[0], [h, w], [1, 1],", "(args[0], [h, h], [w, w],"),
    Slip(CORTEX, tiny(F.hardswish, conv()), M + "passes/decompose_hardswish_pass.py",
         'output_quant_dict["scale"] * 6', 'output_quant_dict["scale"] * 3'),
]
# These were written once the search had been tuned on those above, and nothing was changed to suit them.
SLIPS["held back"] = [
    Slip(XNN8, tiny(layer=conv()), X + "operators/quant_params.py",
         "scale=weight_quantizer.scale * cast(float, input_quantizer.scale),", "scale=weight_quantizer.scale,"),
    Slip(XNN8, tiny(lambda x: x + x, values=torch.rand), X + "operators/quant_params.py",
         "zp = quant_node_args[2]", "zp = quant_node_args[4]"),
    Slip(TOSA, tiny(lambda x: F.max_pool2d(x, (2, 3))), A + "tosa/mapping.py",
         "self.special: list = list(argument)", "self.special: list = sorted(argument)[::-1]"),
    Slip(TOSA, tiny(lambda x: (x + x, x * x)), A + "process_node.py",
         "for output in cast(tuple[torch.fx.Node, ...], node.args[0]):\n        output_arg",
         "for output in cast(tuple[torch.fx.Node, ...], node.args[0])[::-1]:\n        output_arg"),
    Slip(XNN, tiny(lambda x: (x * x).mean((1, 2), keepdim=True)), CONFIGS,
         "if sorted(dims) != [2, 3]:", "if len(dims) != 2:"),
    Slip(TOSA8, tiny(layer=conv()), A + "quantizer/arm_quantizer.py",
         "ch_axis=0,\n        is_dynamic=False,",
         "ch_axis=1,\n        is_dynamic=False,"),
    Slip(XNN, tiny(lambda x: torch.cat([x * x, x[:, :1, :1, :1].expand(1, 1, 6, 6), x[:, :1]], 1)),
         "exir/passes/prune_empty_tensors_pass.py", "input_arg_tensor.numel() != 0", "input_arg_tensor.shape[1] > 1"),
    Slip(XNN, tiny(lambda x: (x * x).var(1, unbiased=True) + x.cumsum(2)[:, 0]), EMITTER,
         "return EValue(Int(val))", "return EValue(Int(min(val, 1)))"),
    Slip(TOSA, tiny(lambda x: (x.atan2(x + 1), x * x)), EMITTER,
         "self.outputs.append(arg.id)", "self.outputs.insert(0, arg.id)"),
    Slip(XNN, tiny(branches), PLAN,
         "spec_alloc_result.mem_offset = sobj.offset + alloc.offset", "spec_alloc_result.mem_offset = alloc.offset"),
    Slip(CORTEX, tiny(layer=linear, shape=(2, 6)), M + "utils.py",
         "    return multiplier, shift\n", "    return multiplier, shift - 1\n"),
]
# fmt: on
