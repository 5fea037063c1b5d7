"""Faults of executorch 1.6.0, each in the middle of a model of over 30 operators."""

import torch

nn = torch.nn


class Buried(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Sigmoid()) for _ in range(10))
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8) / 3), nn.Parameter(torch.randn(8))

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = x - block(x)
            if number == 5:
                x = self.fault(self, x)
        return x.mean((2, 3))


def _with(fault):
    return Buried(fault), (torch.randn(1, 4, 8, 8),)


def wrong_result():
    """XNNPACK ignores alpha and beta."""
    return _with(lambda m, x: torch.addmm(m.bias, x.reshape(32, 8), m.weight, beta=0.5, alpha=2.0).reshape(x.shape))


def lowering_error():
    """XNNPACK takes an unbatched max pool, and then cannot lower it."""
    return _with(lambda m, x: nn.functional.max_pool2d(x[0], 2).unsqueeze(0))


def crash():
    """The portable log_softmax dies of an empty inner dimension."""
    return _with(lambda m, x: x + x[0, :, :, :0].log_softmax(1).sum(2, keepdim=True))
