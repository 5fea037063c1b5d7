"""The tests that speed.py times. They use only the `test_runner` fixture, so either suite can run them."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


IMAGE, MATRIX = (1, 4, 8, 8), (6, 8)
CASES = {
    "add": (lambda: Function(torch.add), MATRIX, MATRIX),
    "add_broadcast": (lambda: Function(torch.add), IMAGE, (4, 1, 1)),
    "sub": (lambda: Function(torch.sub), MATRIX, MATRIX),
    "mul": (lambda: Function(torch.mul), MATRIX, MATRIX),
    "maximum": (lambda: Function(torch.maximum), MATRIX, MATRIX),
    "minimum": (lambda: Function(torch.minimum), MATRIX, MATRIX),
    "bmm": (lambda: Function(torch.bmm), (2, 3, 4), (2, 4, 5)),
    "cat": (lambda: Function(lambda x, y: torch.cat([x, y], 1)), IMAGE, IMAGE),
    "abs": (lambda: Function(torch.abs), MATRIX),
    "neg": (lambda: Function(torch.neg), MATRIX),
    "exp": (lambda: Function(torch.exp), MATRIX),
    "clamp": (lambda: Function(lambda x: x.clamp(-0.5, 0.7)), MATRIX),
    "mean": (lambda: Function(lambda x: x.mean((2, 3), keepdim=True)), IMAGE),
    "sum": (lambda: Function(lambda x: x.sum(1)), MATRIX),
    "amax": (lambda: Function(lambda x: x.amax(1)), MATRIX),
    "permute": (lambda: Function(lambda x: x.permute(0, 2, 3, 1).relu()), IMAGE),
    "slice": (lambda: Function(lambda x: x[:, 1:5]), MATRIX),
    "pad": (lambda: Function(lambda x: F.pad(x, (1, 2))), IMAGE),
    "relu": (nn.ReLU, MATRIX),
    "sigmoid": (nn.Sigmoid, MATRIX),
    "tanh": (nn.Tanh, MATRIX),
    "gelu": (nn.GELU, MATRIX),
    "silu": (nn.SiLU, MATRIX),
    "elu": (nn.ELU, MATRIX),
    "leaky_relu": (nn.LeakyReLU, MATRIX),
    "hardtanh": (nn.Hardtanh, MATRIX),
    "hardswish": (nn.Hardswish, MATRIX),
    "softmax": (lambda: nn.Softmax(-1), MATRIX),
    "linear": (lambda: nn.Linear(8, 5), MATRIX),
    "linear_rank3": (lambda: nn.Linear(8, 5, bias=False), (2, 3, 8)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (1, 4, 12)),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3), IMAGE),
    "conv2d_depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), IMAGE),
    "conv_transpose2d": (lambda: nn.ConvTranspose2d(4, 3, 2), IMAGE),
    "max_pool2d": (lambda: nn.MaxPool2d(2), IMAGE),
    "avg_pool2d": (lambda: nn.AvgPool2d(2), IMAGE),
    "upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "layer_norm": (lambda: nn.LayerNorm(8), MATRIX),
    "batch_norm": (lambda: nn.BatchNorm2d(4), IMAGE),
    "conv_batch_norm": (lambda: nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU()), IMAGE),
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)), MATRIX),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("lap", range(int(os.environ.get("LAPS", "1"))))
def test_small(test_runner, lap, name):
    make, *shapes = CASES[name]
    inputs = tuple(torch.randn(shape) for shape in shapes)
    test_runner.lower_and_run_model(make().eval(), inputs, generate_random_test_inputs=False)
