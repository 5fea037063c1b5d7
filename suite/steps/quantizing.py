"""Preparing, calibrating and converting."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from etsuite.steps.eager import call_model

if TYPE_CHECKING:
    import torch


def quantize_module(
    module: torch.fx.GraphModule,
    quantizer: Any,
    calibrate: Callable[[torch.nn.Module], None],
    fold_quantize: bool = True,
) -> torch.nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(module, quantizer)
    calibrate(prepared)
    return convert_pt2e(prepared, fold_quantize=fold_quantize)


def observers(prepared: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in prepared.modules() if hasattr(module, "calculate_qparams")]


def observe(prepared: torch.nn.Module, samples: Iterable[Any], written: Sequence[int] = ()) -> list[list[Any]]:
    """Call a module that has observers, and put the model's own state back afterwards."""
    recorded = {id(buffer) for observer in observers(prepared) for buffer in observer.buffers()}
    state = [(buffer, buffer._version, buffer.clone()) for buffer in prepared.buffers() if id(buffer) not in recorded]
    outputs = call_model(prepared, samples, written)
    for buffer, version, initial in state:
        if buffer._version != version:
            buffer.detach().copy_(initial)
    return outputs


def before_rounding(prepared: torch.nn.Module, samples: Iterable[Any], written: Sequence[int] = ()) -> list[list[Any]]:
    """The outputs of a prepared module whose observers neither record nor round."""
    for observer in observers(prepared):
        vars(observer)["forward"] = lambda value: value
    try:
        return observe(prepared, samples, written)
    finally:
        for observer in observers(prepared):
            del vars(observer)["forward"]
