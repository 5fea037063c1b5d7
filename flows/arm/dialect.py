"""What the graphs between Arm's passes mean, and the values and files of a delegate, for `etsuite explain`."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.dialect import Dialect, call_operator
from etsuite.flow.definition import Trial
from etsuite.flows.arm import dialect_operators
from etsuite.flows.arm.lowering import ETHOS_U, tosa_graph
from etsuite.flows.arm.reference_model import run_reference_model
from etsuite.operator_facts import short_op
from etsuite.oracle import qdq

_INPUTS, _OUTPUTS = "input_qparams", "output_qparams"
_STORAGE = ("tosa_special_dtype", "is_input")
_QUANTIZER_RECORDS = ("quantizer_matched", "_arm_disallow_tfa")
# The backend moves the integers as they are, whatever scales these nodes carry.
_MOVES = {
    "alias_copy", "amax", "amin", "cat", "clone", "clone_dim_order", "expand_copy", "flip", "gather", "index_select",
    "max_pool2d", "max_pool2d_with_indices", "permute_copy", "repeat", "select_copy", "slice_copy",
    "split_with_sizes_copy", "squeeze_copy", "to_dim_order_copy", "unsqueeze_copy", "view_copy", "where",
}  # fmt: skip
_OUTPUTS_FIELD = 12  # where a TOSA block's table keeps its outputs
_HOLDS_TOSA = ("TOSABackend", ETHOS_U)


def dialect() -> Dialect:
    return Dialect(
        evaluate=_evaluate,
        namespaces=("tosa",),
        metadata=(_INPUTS, _OUTPUTS, *_STORAGE),
        ignored_metadata=_QUANTIZER_RECORDS,
        read_values=_read,
        files=_files,
    )


def _evaluate(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = op_name(node)
    if name.startswith("tosa."):
        return dialect_operators.evaluate(name.split(".")[1], node, args, kwargs)
    inputs, outputs = node.meta.get(_INPUTS) or {}, list((node.meta.get(_OUTPUTS) or {}).values())
    if not (inputs or outputs) or not name or qdq.is_qdq(node) or short_op(name) in _MOVES:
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


def _files(trial: Trial, delegate: Any) -> dict[str, bytes]:
    return {".tosa": tosa_graph(trial, delegate)} if delegate.backend_id in _HOLDS_TOSA else {}


def _read(trial: Trial, delegate: Any, inputs: Sequence[Any]) -> dict[str, Any]:
    """Runs the delegate's TOSA graph with the result of every operator as an output."""
    from tosa.Op import Op
    from tosa.TosaGraph import TosaGraph

    if delegate.backend_id not in _HOLDS_TOSA:
        return {}
    data = tosa_graph(trial, delegate)
    block = TosaGraph.GetRootAs(data).Regions(0).Blocks(0)
    operators = [block.Operators(at) for at in range(block.OperatorsLength())]
    computing = [op for op in operators if op.Op() not in (Op.CONST, Op.CONST_SHAPE) and op.OutputsLength() == 1]
    names = [op.Outputs(0) for op in computing]
    arrays = run_reference_model(_with_outputs(data, block._tab.Pos + block._tab.Offset(_OUTPUTS_FIELD), names), inputs)
    # The model has no array type for bfloat16, and returns its bits.
    usable = [(name, array) for name, array in zip(names, arrays, strict=True) if array.dtype.name != "uint16"]
    return {name.decode(): torch.from_numpy(array.copy()) for name, array in usable}


def _with_outputs(data: bytes, field: int, names: Sequence[bytes]) -> bytes:
    """A flatbuffer's offsets all point forward. So a list of strings can be replaced by one added at the end."""
    buffer = bytearray(data) + bytes(-len(data) % 4)
    start = len(buffer)
    struct.pack_into("<I", buffer, field, start - field)
    buffer += struct.pack("<I", len(names)) + bytes(4 * len(names))
    for at, name in enumerate(names):
        slot = start + 4 * (at + 1)
        struct.pack_into("<I", buffer, slot, len(buffer) - slot)
        buffer += struct.pack("<I", len(name)) + name + bytes(4 - len(name) % 4)
    return bytes(buffer)
