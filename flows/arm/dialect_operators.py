"""Eager kernels for the `tosa::` operators, after the TOSA specification. ExecuTorch gives them only shapes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn import functional

Tensor = torch.Tensor


def evaluate(name: str, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    options = {key: value for key, value in kwargs.items() if key != "nan_mode"}
    if kwargs.get("nan_mode", "PROPAGATE") != "PROPAGATE" or name not in _KERNELS | _WITH_ZERO_POINTS:
        raise NotImplementedError(f"there is no eager kernel for this {name}")
    if name in _WITH_ZERO_POINTS:
        return _WITH_ZERO_POINTS[name](node, *args, **options)
    return _KERNELS[name](*args, **options)


def _centred(node: fx.Node, position: int, value: Tensor) -> Tensor:
    """An operand in float64, less the zero point that its node's metadata gives it."""
    params = (node.meta.get("input_qparams") or {}).get(position)
    if value.dtype not in (torch.int8, torch.int16) or params is None:
        return value.double()
    return value.double() - (params.zp[0] if params.per_channel else params.zp)


def _accumulated(total: Tensor, operand: Tensor) -> Tensor:
    if operand.is_floating_point():
        return total.to(operand.dtype)
    return total.round().to(torch.int64 if operand.dtype == torch.int16 else torch.int32)  # int64 stands for int48


def _saturated(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _padded(value: Tensor, pad: Sequence[int], fill: float = 0) -> Tensor:
    """`pad` holds what goes before and after each of the last dimensions, in their order."""
    return functional.pad(value, [size for at in range(len(pad) - 2, -1, -2) for size in pad[at : at + 2]], value=fill)


def _convolve(node: fx.Node, x: Tensor, weight: Tensor, bias: Tensor, stride: Any, pad: Any, dilation: Any) -> Tensor:
    convolve = functional.conv2d if x.dim() == 4 else functional.conv3d
    image, kernel = _padded(_centred(node, 0, x).movedim(-1, 1), pad), _centred(node, 1, weight).movedim(-1, 1)
    total = convolve(image, kernel, None, list(stride), 0, list(dilation), image.shape[1] // kernel.shape[1])
    return _accumulated(total.movedim(1, -1) + bias.double(), x).contiguous()


def _depthwise(node: fx.Node, x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return _convolve(node, x, weight.flatten(2).permute(2, 0, 1).unsqueeze(-1), *others)


def _transposed(node: fx.Node, x: Tensor, weight: Tensor, bias: Tensor, out_pad: Any, stride: Any) -> Tensor:
    image, kernel = _centred(node, 0, x).movedim(-1, 1), _centred(node, 1, weight).permute(3, 0, 1, 2)
    total = _padded(functional.conv_transpose2d(image, kernel, None, list(stride)), out_pad)
    return _accumulated(total.movedim(1, -1) + bias.double(), x).contiguous()


def _matmul(node: fx.Node, first: Tensor, second: Tensor) -> Tensor:
    total = _centred(node, 0, first) @ _centred(node, 1, second)
    return total.to(node.meta["val"].dtype) if first.is_floating_point() else _accumulated(total, first)


def _negate(node: fx.Node, x: Tensor) -> Tensor:
    if x.dtype != torch.int8 or not node.meta.get("output_qparams"):
        return -x
    return _saturated(node.meta["output_qparams"][0].zp - _centred(node, 0, x), x.dtype)


def _average_pool(x: Tensor, input_zp: Tensor, output_zp: Tensor, kernel: Any, stride: Any, pad: Any, _: Any) -> Tensor:
    image = x.double().movedim(-1, 1) - input_zp.double()
    total, count = (
        functional.avg_pool2d(_padded(value, pad), list(kernel), list(stride), divisor_override=1)
        for value in (image, torch.ones_like(image))
    )
    mean = (total / count).movedim(1, -1).contiguous()
    return mean.to(x.dtype) if x.is_floating_point() else _saturated(_half_away(mean) + output_zp, x.dtype)


def _half_away(value: Tensor) -> Tensor:
    return (value.abs() + 0.5).floor() * value.sign()


def _max_pool(x: Tensor, kernel: Any, stride: Any, pad: Any) -> Tensor:
    image = _padded(x.double().movedim(-1, 1), pad, -torch.inf)
    return functional.max_pool2d(image, list(kernel), list(stride)).movedim(1, -1).to(x.dtype).contiguous()


def _rescale(
    x: Tensor,
    dtype: torch.dtype,
    scale: Sequence[float],
    in_zp: int,
    out_zp: int,
    input_unsigned: bool = False,
    output_unsigned: bool = False,
) -> Tensor:
    x = x.view(torch.uint8) if input_unsigned and x.dtype == torch.int8 else x
    scales = torch.tensor(scale if len(scale) > 1 else scale[0], dtype=torch.float64)
    return _saturated(((x.double() - in_zp) * scales + 0.5).floor() + out_zp, torch.uint8 if output_unsigned else dtype)


def _table(x: Tensor, table: Tensor) -> Tensor:
    entries, offset = table.flatten(), x.long() - torch.iinfo(x.dtype).min
    if x.dtype == torch.int8:
        return entries[offset]
    low, high = entries.int()[offset >> 7], entries.int()[(offset >> 7) + 1]
    return (low << 7) + (high - low) * (offset & 127).int()


def _resize(x: Tensor, scale: Any, offset: Any, border: Any, resize_mode: str) -> Tensor:
    value = x.double()
    for dim, (unit, step), start, extra in zip((1, 2), (scale[:2], scale[2:]), offset, border, strict=True):
        size = x.shape[dim]
        position = torch.arange(((size - 1) * unit - start + extra) // step + 1) * step + start
        index, remainder = position.div(unit, rounding_mode="floor"), position % unit
        if resize_mode == "nearest":
            value = value.index_select(dim, (index + (2 * remainder >= unit)).clamp(0, size - 1))
        else:
            low, high = (value.index_select(dim, (index + n).clamp(0, size - 1)) for n in (0, 1))
            weight = remainder.reshape([-1] + [1] * (3 - dim))
            value = (low * (unit - weight) + high * weight) / (unit if x.is_floating_point() else 1)
    return value.to(x.dtype) if resize_mode == "nearest" else _accumulated(value, x)


def _multiply(first: Tensor, second: Tensor, shift: int = 0) -> Tensor:
    if first.is_floating_point():
        return first * second
    return ((first.long() * second.long() + (1 << shift >> 1)) >> shift).int()


def _shift_right(x: Tensor, by: Tensor, round: bool = False) -> Tensor:
    return (x >> by) + ((by > 0) * (x >> (by - 1).clamp(min=0) & 1)).to(x.dtype) if round else x >> by


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    rounds = x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool
    return _saturated(x.double().round(), dtype) if rounds else x.to(dtype)


def _spread(indices: Tensor, like: Tensor) -> Tensor:
    return indices.long().unsqueeze(-1).expand(-1, -1, like.shape[-1])


def _reduce(function: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    return function(x, axis, keepdim=True).to(x.dtype)


def _slice(x: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    for dim, (first, length) in enumerate(zip(start, size, strict=True)):
        x = x.narrow(dim, first, length)
    return x


_WITH_ZERO_POINTS: dict[str, Callable[..., Any]] = {
    "CONV2D": _convolve,
    "CONV3D": _convolve,
    "DEPTHWISE_CONV2D": _depthwise,
    "TRANSPOSE_CONV2D": _transposed,
    "MATMUL": _matmul,
    "NEGATE": _negate,
}
_SAME_NAME = (
    "ABS ADD BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CEIL CLAMP COS ERF EXP FLOOR GREATER GREATER_EQUAL LOG "
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM POW RECIPROCAL RESHAPE RSQRT SIGMOID SIN SUB TANH"
)
_REDUCTIONS = {"ALL": "all", "ANY": "any", "MAX": "amax", "MIN": "amin", "PRODUCT": "prod", "SUM": "sum"}
_KERNELS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{f"REDUCE_{name}": partial(_reduce, getattr(torch, function)) for name, function in _REDUCTIONS.items()},
    "ARGMAX": lambda x, axis: x.argmax(axis).int(),
    "ARITHMETIC_RIGHT_SHIFT": _shift_right,
    "AVG_POOL2D": _average_pool,
    "CAST": _cast,
    "CONCAT": lambda tensors, axis: torch.cat(list(tensors), axis),
    "CONST_SHAPE": list,
    "EQUAL": torch.eq,
    "GATHER": lambda values, indices: values.gather(1, _spread(indices, values)),
    "IDENTITY": torch.clone,
    "INTDIV": partial(torch.div, rounding_mode="trunc"),
    "LOGICAL_LEFT_SHIFT": torch.bitwise_left_shift,
    "LOGICAL_RIGHT_SHIFT": lambda x, by: ((x.long() & (1 << 8 * x.element_size()) - 1) >> by).to(x.dtype),
    "MAX_POOL2D": _max_pool,
    "MUL": _multiply,
    "PAD": lambda x, padding, value: _padded(x, padding, value),
    "RESCALE": _rescale,
    "RESIZE": _resize,
    "REVERSE": lambda x, axis: x.flip(axis),
    "SCATTER": lambda values, indices, new: values.scatter(1, _spread(indices, values), new),
    "SELECT": torch.where,
    "SLICE": _slice,
    "TABLE": _table,
    "TILE": lambda x, multiples: x.repeat(list(multiples)),
    "TRANSPOSE": lambda x, order: x.permute(list(order)).contiguous(),
}
