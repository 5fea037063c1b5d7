"""Quantizers export the same conv and batch-norm patterns for every model."""

import copy
import functools
import types
from collections.abc import Hashable
from typing import Any, cast
from unittest import mock

import torch

from . import Shortcut, replace_everywhere

_BLANK = torch.nn.Module()


class _Unknown(Exception):
    """The pattern holds something that cannot be compared, so it is exported afresh."""


def _identity(value: Any, example: bool = False) -> Hashable:
    """Everything that the exported pattern can depend on. Only an example input's values do not matter."""
    if value is None or isinstance(value, bool | int | float | str | torch.dtype | types.BuiltinFunctionType):
        return cast(Hashable, type(value)), value  # 1, 1.0 and True are equal, but export differently
    if isinstance(value, types.MethodDescriptorType | torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return value
    if isinstance(value, torch.Tensor) and example:
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, tuple | list):
        return tuple(_identity(item, example) for item in value)
    if isinstance(value, dict):
        return tuple((key, _identity(item, example)) for key, item in value.items())
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _identity([cells, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, torch.nn.Module):
        own = {key: item for key, item in vars(value).items() if key not in vars(_BLANK) or item != vars(_BLANK)[key]}
        # A pattern's class may be defined afresh in each call, so it is known by its methods.
        methods = {key: item for key, item in vars(type(value)).items() if key not in ("__init__", "__doc__")}
        if type(value).__bases__ == (torch.nn.Module,):
            return type(value).__qualname__, _identity([methods, own])
    raise _Unknown


def _remember_patterns() -> None:
    from torchao.quantization.pt2e import utils

    stock = utils._get_aten_graph_module_for_pattern
    exported: dict[Hashable, Any] = {}

    @functools.wraps(stock)
    def get_pattern(pattern: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            key = _identity(pattern), _identity([args, kwargs], example=True)
        except _Unknown:
            return stock(pattern, *args, **kwargs)
        if key not in exported:
            exported[key] = stock(pattern, *args, **kwargs)
        return copy.deepcopy(exported[key])  # matchers edit the pattern that they are given

    replace_everywhere(stock, get_pattern)


def _skip_impossible_qat_patterns() -> None:
    from torchao.quantization.pt2e import qat_utils

    stock = qat_utils._fold_conv_bn_qat_helper

    @functools.wraps(stock)
    def fold(module: Any, *args: Any, **kwargs: Any) -> Any:
        # Each of its 96 patterns holds a square root and a convolution. Without both, none can match.
        targets = [str(node.target) for node in module.graph.nodes if node.op == "call_function"]
        if "aten.sqrt.default" in targets and any(target.startswith("aten.conv") for target in targets):
            return stock(module, *args, **kwargs)
        with mock.patch.multiple(
            qat_utils,
            _get_aten_graph_module_for_pattern=lambda *_, **__: None,
            replace_pattern_with_filters=lambda *_, **__: [],
        ):
            return stock(module, *args, **kwargs)

    replace_everywhere(stock, fold)


SHORTCUTS = (
    Shortcut(
        "quantizer_patterns",
        _remember_patterns,
        (
            "torchao.quantization.pt2e.utils:_get_aten_graph_module_for_pattern",
            "torchao.quantization.pt2e.export_utils:WrapperModule",
        ),
    ),
    Shortcut(
        "qat_patterns",
        _skip_impossible_qat_patterns,
        (
            "torchao.quantization.pt2e.qat_utils:_fold_conv_bn_qat_helper",
            "torchao.quantization.pt2e.qat_utils:_get_quantized_qat_conv_bn_pattern",
        ),
    ),
)
