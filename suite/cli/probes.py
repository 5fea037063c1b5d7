"""The small modules that `etsuite doctor` tries. Imported in a worker."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from etsuite.cases.case import Subject

_IMAGE = (1, 4, 8, 8)


class _Binary(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.function(x, y)


def _batch_norm() -> nn.Module:
    norm = nn.BatchNorm2d(4)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        assert tensor is not None
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


_PROBES: dict[str, tuple[Callable[[], nn.Module], list[tuple[int, ...]]]] = {
    "linear": (partial(nn.Linear, 64, 16), [(4, 64)]),
    "conv": (partial(nn.Conv2d, 4, 6, 3), [_IMAGE]),
    "depthwise_conv": (partial(nn.Conv2d, 4, 4, 3, groups=4), [_IMAGE]),
    "add": (partial(_Binary, torch.add), [(6, 8), (6, 8)]),
    "mul": (partial(_Binary, torch.mul), [(6, 8), (6, 8)]),
    "relu": (nn.ReLU, [(6, 8)]),
    "batch_norm": (_batch_norm, [_IMAGE]),
}


def probe(name: str) -> Subject:
    module, shapes = _PROBES[name]
    return Subject(module(), [tuple(torch.randn(shape) for shape in shapes)])
