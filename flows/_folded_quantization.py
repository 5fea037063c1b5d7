"""What a graph means once Arm's pass has folded its quantize and dequantize nodes into metadata, for `explain`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.dialect import call_operator
from etsuite.operator_facts import short_op
from etsuite.oracle import qdq

INPUTS, OUTPUTS = "input_qparams", "output_qparams"
QUANTIZER_RECORDS = ("quantizer_matched", "_arm_disallow_tfa")
# The backend moves the integers as they are, whatever scales these nodes carry.
MOVES = {
    "alias_copy", "amax", "amin", "cat", "clone", "clone_dim_order", "expand_copy", "flip", "gather", "index_select",
    "max_pool2d", "max_pool2d_with_indices", "permute_copy", "repeat", "select_copy", "slice_copy",
    "split_with_sizes_copy", "squeeze_copy", "to_dim_order_copy", "unsqueeze_copy", "view_copy", "where",
}  # fmt: skip


def evaluate(
    node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any], on_integers: Collection[str] = MOVES
) -> Any:
    """Return a node's value. The operators `on_integers` take no notice of their scales."""
    name = op_name(node)
    inputs, outputs = node.meta.get(INPUTS) or {}, list((node.meta.get(OUTPUTS) or {}).values())
    if not (inputs or outputs) or not name or qdq.is_qdq(node) or short_op(name) in on_integers:
        return call_operator(node, args, kwargs)
    return _evaluate_folded(node, args, kwargs, inputs, outputs[0] if outputs else None)


def _evaluate_folded(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Any, output: Any) -> Any:
    """An operator whose dequantize and quantize nodes have been moved into its metadata."""
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if tensors and all(tensor.dtype == torch.int32 for tensor in tensors):  # its rescales are in the graph
        value = call_operator(node, args, kwargs)
        return value.int() if value.dtype == torch.int64 else value
    if short_op(op_name(node)) == "clamp" and output and not any(isinstance(bound, float) for bound in args[1:]):
        integers = _quantize(args[0], output) if args[0].is_floating_point() else args[0]
        return call_operator(node, (integers, *args[1:]), kwargs)  # its bounds have been quantized
    floats = [_dequantize(value, inputs[at]) if at in inputs else value for at, value in enumerate(args)]
    value = call_operator(node, floats, {key: item for key, item in kwargs.items() if key != "dtype" or not inputs})
    still_quantized_by_a_node = any(map(qdq.is_quantize, node.users))
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return _quantize(value, output) if output and is_float and not still_quantized_by_a_node else value


def _scale_and_zero(params: Any, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = [-1 if dim == params.axis else 1 for dim in range(rank)] if params.per_channel else []
    return torch.tensor(params.scale, dtype=torch.float32).reshape(shape), torch.tensor(params.zp).reshape(shape)


def _dequantize(value: Any, params: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.is_floating_point():
        return value
    scale, zero = _scale_and_zero(params, value.dim())
    return (value.long() - zero).float() * scale


def _quantize(value: torch.Tensor, params: Any) -> torch.Tensor:
    scale, zero = _scale_and_zero(params, value.dim())
    return (torch.round(value * (1 / scale)).double() + zero).clamp(params.qmin, params.qmax).to(params.dtype)
