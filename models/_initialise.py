"""Random weights that carry a signal through a deep network, neither fading nor turning chaotic."""

import math
from collections.abc import Collection
from functools import partial

import torch
from torch import nn

from etsuite.cases.case import Inputs

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)

# A rectifier that cuts half of its inputs amplifies noise at every layer; one that cuts a sixth hardly does.
_OFFSET = 1.0
# The size of a residual branch beside its shortcut, and of a gate's argument.
_DAMPING = 0.25
# The norm of a padded kernel's outer taps beside its centre. On small maps, more would let padding drown the input.
_SURROUND = 0.4


@torch.no_grad()
def initialise(module: nn.Module, batch: Inputs, damped: Collection[nn.Module] = ()) -> None:
    """Redraw the parameters, then centre and scale each layer's output on `batch`, in one pass.

    The `damped` layers, which end residual branches or feed gates, get a smaller output.
    """
    for layer in module.modules():
        _redraw(layer, _DAMPING if layer in damped else 1.0)
    hooks = [
        layer.register_forward_hook(partial(_fit, damped=layer in damped))
        for layer in module.modules()
        if isinstance(layer, (*_CONVOLUTIONS, *_BATCH_NORMS, nn.Linear))
    ]
    module(*batch)
    for hook in hooks:
        hook.remove()


def _redraw(layer: nn.Module, gain: float) -> None:
    for name, parameter in layer.named_parameters(recurse=False):
        if name == "logit_scale":
            parameter.uniform_(0.5, 1.5)
        elif name == "layer_scale":
            parameter.uniform_(0.8 * _DAMPING, 1.2 * _DAMPING)
        elif "weight" not in name:  # biases, class tokens and position tables
            parameter.normal_(std=0.2 * gain)
        elif parameter.dim() == 1:
            parameter.uniform_(0.8 * gain, 1.2 * gain)
        else:
            fan_in = 1 if isinstance(layer, nn.Embedding) else parameter[0].numel()
            bound = gain * math.sqrt(3 / fan_in)
            parameter.uniform_(-bound, bound)
    if isinstance(layer, _CONVOLUTIONS) and any(layer.padding):
        _favour_centre(layer.weight)


def _favour_centre(weight: torch.Tensor) -> None:
    taps = weight[0, 0].numel()
    centre = weight.flatten(2)[:, :, taps // 2]
    # One magnitude, so that no channel of a depthwise convolution is all but cut off.
    signs = centre.sign() * weight.std()
    weight.mul_(_SURROUND / math.sqrt(taps))
    centre.copy_(signs)


def _fit(layer: nn.Module, inputs: Inputs, output: torch.Tensor, *, damped: bool) -> torch.Tensor:
    if isinstance(layer, _BATCH_NORMS):
        _fit_batch_norm(layer, inputs[0], damped)
    else:
        assert isinstance(layer, (*_CONVOLUTIONS, nn.Linear))
        _fit_weights(layer, output, damped)
    return layer.forward(*inputs)


def _fit_batch_norm(norm: nn.BatchNorm1d | nn.BatchNorm2d, values: torch.Tensor, damped: bool) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    mean, spread = _statistics(values, channel_axis=1)
    norm.running_mean.copy_(mean)
    norm.running_var.uniform_(0.8, 1.25).mul_(spread**2)
    if not damped:
        norm.bias.add_(_OFFSET)


def _fit_weights(layer: nn.Conv1d | nn.Conv2d | nn.Linear, output: torch.Tensor, damped: bool) -> None:
    is_linear = isinstance(layer, nn.Linear)
    mean, spread = _statistics(output, channel_axis=-1 if is_linear else 1)
    scale = (_DAMPING if damped else 1.0) / spread
    layer.weight.mul_(scale)
    if layer.bias is not None:
        offset = 0.0 if damped or is_linear else _OFFSET
        layer.bias.add_((layer.bias - mean) * scale + offset)


def _statistics(values: torch.Tensor, channel_axis: int) -> tuple[torch.Tensor, float]:
    """Each channel's mean, and one spread for all: a small batch cannot give each channel its own."""
    rows = values.movedim(channel_axis, -1).flatten(0, -2)
    variance, mean = torch.var_mean(rows, dim=0)
    # The floor keeps a layer whose output hardly varies from being amplified without limit.
    return mean, math.sqrt(variance.mean() + 0.02 * mean.square().mean())
