"""Small cases, of which nearly every backend takes one. They show what a flow makes. Only building one loads torch."""

from functools import partial
from typing import Any

from etsuite.cases.case import Case, Subject

_IMAGE, _MATRIX = (1, 4, 8, 8), (6, 8)


def _layer(name: str, shape: tuple[int, ...], *arguments: Any, **options: Any) -> Subject:
    import torch

    module = getattr(torch.nn, name)(*arguments, **options)
    if isinstance(module, torch.nn.BatchNorm2d):  # which would start as the identity
        for tensor in filter(torch.is_floating_point, module.state_dict().values()):
            tensor.uniform_(0.5, 1.5)
    return Subject(module, [(torch.randn(shape),)])


def _binary(name: str) -> Subject:
    import torch

    class Binary(torch.nn.Module):
        def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return getattr(torch, name)(x, y)

    return Subject(Binary(), [(torch.randn(_MATRIX), torch.randn(_MATRIX))])


PROBES = (
    Case("linear", partial(_layer, "Linear", (4, 64), 64, 16)),
    Case("conv", partial(_layer, "Conv2d", _IMAGE, 4, 6, 3)),
    Case("depthwise_conv", partial(_layer, "Conv2d", _IMAGE, 4, 4, 3, groups=4)),
    Case("add", partial(_binary, "add")),
    Case("mul", partial(_binary, "mul")),
    Case("relu", partial(_layer, "ReLU", _MATRIX)),
    Case("batch_norm", partial(_layer, "BatchNorm2d", _IMAGE, 4)),
)
