"""The check that a model with random weights is worth comparing against."""

import torch

from etsuite.cases.case import Inputs

_MAGNITUDES = (0.05, 50.0)
_LEAST_DEPENDENCE = 0.05
_GREATEST_GAIN = 20.0
_NUDGE = 1e-3


@torch.no_grad()
def check_alive(module: torch.nn.Module, sample: Inputs, other: Inputs) -> None:
    """Raise ValueError unless the output is of ordinary size, differs between the two inputs, and is not chaotic."""
    output = module(*sample)
    size = _rms(output)
    low, high = _MAGNITUDES
    if not low <= size <= high:
        raise ValueError(f"the model's output has an RMS of {size:.3g}, outside {low:g} to {high:g}")

    dependence = _rms(module(*other) - output) / size
    if not dependence >= _LEAST_DEPENDENCE:
        raise ValueError(f"the model all but ignores its input: another one moves the output by {dependence:.2%}")

    nudged = (x * (1 + _NUDGE * torch.randn_like(x)) if x.is_floating_point() else x for x in sample)
    gain = _rms(module(*nudged) - output) / size / _NUDGE
    if not gain <= _GREATEST_GAIN:
        raise ValueError(f"the model is chaotic: it amplifies a small change of its input {gain:.0f} times")


def _rms(values: torch.Tensor) -> float:
    return values.double().square().mean().sqrt().item()
