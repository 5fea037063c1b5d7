"""The one model of the smoke tier: a small residual classifier that needs only torch."""

import torch
from torch import nn

from etsuite.cases.case import Case, Subject


class TinyConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(*_conv_norm(3, 8), nn.ReLU(), nn.MaxPool2d(2))
        self.branch = nn.Sequential(*_conv_norm(8, 8))
        self.head = nn.Sequential(nn.ReLU(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.stem(image)
        return self.head(features + self.branch(features))


def _conv_norm(channels_in: int, channels_out: int) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    norm = nn.BatchNorm2d(channels_out)
    # A fresh batch norm is the identity, which a backend could drop unnoticed.
    for name, (low, high) in {
        "weight": (0.7, 1.3),
        "bias": (-0.3, 0.3),
        "running_mean": (-0.3, 0.3),
        "running_var": (0.5, 2.0),
    }.items():
        nn.init.uniform_(getattr(norm, name), low, high)
    return conv, norm


def _build() -> Subject:
    images = [(torch.randn(1, 3, 16, 16),) for _ in range(4)]
    return Subject(TinyConvNet().eval(), images[:1], calibration=images)


tiny_convnet = Case("tiny_convnet[static]", _build, tags=frozenset({"model"}), smoke=True)
