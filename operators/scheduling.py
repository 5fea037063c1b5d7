"""Models that reach the hard parts of a compiler for an accelerator, which the small cases never do.

Such a compiler cuts tensors and weights to fit its memory, splits what its hardware cannot do at once, and folds
rescales and moves into their neighbours. `benchmarks/vela_streams.py` shows that each of these happens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etsuite.cases.calls import Call
from etsuite.cases.case import Cases
from etsuite.cases.operands import LayerSpec, TensorSpec, layer, tensor
from etsuite.operators._chain import CONV, PAD, TRANSPOSED, chain, same, step
from etsuite.operators._declare import forms


def family(name: str, **calls: Any) -> Cases:
    return forms(name, None, tags=["big"], **calls)


def conv_layer(inputs: int, outputs: int, kernel: Any = 1, **options: Any) -> LayerSpec:
    return layer(nn.Conv2d, inputs, outputs, kernel, **options)


def conv(inputs: int, outputs: int, kernel: Any = 1, **options: Any) -> Call:
    return step(CONV, conv_layer(inputs, outputs, kernel, **options), ...)


def depthwise(channels: int, kernel: Any, **options: Any) -> Call:
    return conv(channels, channels, kernel, groups=channels, **options)


def linear(inputs: int, outputs: int) -> Call:
    return step("linear", layer(nn.Linear, inputs, outputs), ...)


def max_pool(*window: Any) -> Call:
    return step("max_pool2d", F.max_pool2d, ..., *window)


def permute(*dims: int) -> Call:
    return step("permute", torch.permute, ..., dims)


def reshape(*shape: int) -> Call:
    return step("view", torch.reshape, ..., shape)


def plus(other: TensorSpec) -> Call:
    return step("add", torch.add, ..., other)


def on(shape: tuple[int, ...], *steps: Call) -> Call:
    """The steps in turn, on an input of this shape."""
    return chain(step("", same, tensor(*shape)), *steps)


RELU = step("relu", torch.relu, ...)

# The value between the layers is far larger than the input and the output, so the layers take turns on a few rows.
# Those of `IMAGE` need tight memory for that. Those of `PHOTO` do not fit into 2 MiB.
IMAGE, PHOTO = (1, 3, 61, 45), (1, 2, 250, 180)
cascades = family(
    "cascade",
    inverted_residual=on(IMAGE, conv(3, 48), RELU, depthwise(48, 3, padding=1), RELU, conv(48, 4)),
    strided=on(IMAGE, conv(3, 40, 3, padding=1), depthwise(40, 5, stride=2, padding=2), conv(40, 4)),
    dilated=on(IMAGE, conv(3, 40), depthwise(40, 3, dilation=2, padding=2), conv(40, 4)),
    pooled=on(IMAGE, conv(3, 48), max_pool(3, 2, 1), conv(48, 4)),
    averaged=on(IMAGE, conv(3, 48), step("avg_pool2d", F.avg_pool2d, ..., 3, 3), conv(48, 4)),
    table=on(IMAGE, conv(3, 48), step("tanh", torch.tanh, ...), depthwise(48, (3, 1)), conv(48, 4)),
    gated=on(IMAGE, conv(3, 32), step("sigmoid mul", lambda y: y * y.sigmoid(), ...), conv(32, 4)),
    upsampled=on(
        (1, 32, 30, 22),
        step("upsample_nearest2d", F.interpolate, ..., scale_factor=2),
        depthwise(32, 3, padding=1),
        conv(32, 4),
    ),
    transposed=on((1, 4, 30, 22), step(TRANSPOSED, layer(nn.ConvTranspose2d, 4, 40, 3, 2, 1), ...), conv(40, 3)),
    photo=on(PHOTO, conv(2, 48), RELU, depthwise(48, 3, stride=2, padding=1), conv(48, 4)),
)

# The weights are copied to fast memory in slices of output channels, each while the one before is in use.
DEEP = (1, 64, 7, 6)
deep_layers = family(
    "deep_layer",
    linear=on((12, 160), linear(160, 200)),
    conv2d=on(DEEP, conv(64, 104, 3, padding=1)),
    odd_channels=on((1, 37, 7, 6), conv(37, 131, 3), RELU, conv(131, 19)),
    depthwise=on((1, 200, 9, 8), depthwise(200, 5, padding=2)),
    padded_groups=on(DEEP, step(PAD, F.pad, ..., (1, 0, 2, 1)), conv(64, 96, 3, groups=2)),
    then_permute=on(DEEP, conv(64, 104, 3), permute(0, 3, 1, 2), conv(4, 4)),
    pool_then_permute=on(DEEP, conv(64, 136), max_pool(2, 1), permute(0, 2, 1, 3), conv(6, 5)),
    joined=step(
        f"{CONV} cat",
        lambda x, first, second: torch.cat([first(x), second(x)], 1),
        tensor(*DEEP),
        conv_layer(64, 72, 3, padding=1),
        conv_layer(64, 41),
    ),
)

large_kernels = family(
    "large_kernel",
    conv2d=on((1, 3, 20, 23), conv(3, 8, (9, 11), padding=(4, 5))),
    depthwise=on((1, 12, 24, 22), depthwise(12, 17, padding=8)),
    dilated=on((1, 4, 24, 26), conv(4, 6, 3, dilation=(3, 5), padding=2)),
    conv1d=on((1, 4, 200), step("conv1d convolution", layer(nn.Conv1d, 4, 6, 65), ...)),
    max_pool2d=on((1, 5, 24, 26), max_pool((9, 13), 2, 4)),
    avg_pool2d=on((1, 5, 24, 26), step("avg_pool2d", F.avg_pool2d, ..., (12, 9), 3)),
)

large_strides = family(
    "large_stride",
    patches=on((1, 3, 16, 20), conv(3, 8, 4, stride=4)),
    patches_of_a_batch=on((3, 3, 16, 20), conv(3, 8, 4, stride=4)),
    overlapping=on((1, 3, 27, 23), conv(3, 8, 7, stride=4, padding=2)),
    past_the_kernel=on((2, 4, 17, 22), conv(4, 6, (1, 2), stride=5)),
    padded_point=on((1, 4, 15, 19), conv(4, 6, (2, 1), stride=4, padding=(1, 0))),
    depthwise=on((2, 6, 21, 17), depthwise(6, 5, stride=4)),
    max_pool2d=on((2, 5, 16, 20), max_pool(4, 4)),
    transposed=on((1, 4, 5, 6), step(TRANSPOSED, layer(nn.ConvTranspose2d, 4, 3, 4, 4), ...)),
)

large_batches = family(
    "large_batch",
    conv2d=on((9, 4, 6, 7), conv(4, 6, 3, padding=1), RELU, conv(6, 3)),
    pooled=on((7, 4, 8, 6), max_pool(2), conv(4, 5)),
    linear=on((5, 7, 3, 20), linear(20, 9)),
    matmul=step("matmul", torch.matmul, tensor(3, 2, 5, 18), tensor(1, 2, 18, 7)),
)

# The second operand has another scale, so the first result must be rescaled, and often widened.
SMALL = (1, 20, 6, 8)
rescales = family(
    "fused_rescale",
    two_sums=on(SMALL, plus(tensor(*SMALL)), step("sub", torch.sub, ..., tensor(1, 20, 1, 1))),
    max_pool_add=on(SMALL, max_pool(2), plus(tensor(1, 20, 3, 4))),
    max_pool_mul=on(SMALL, max_pool(2), step("mul", torch.mul, ..., tensor(1, 20, 3, 4))),
    amax_add=on((6, 20), step("amax", torch.amax, ..., 1, True), plus(tensor(6, 1))),
    neg_add=on(SMALL, step("neg", torch.neg, ...), plus(tensor(*SMALL))),
    clamp_sum=on(SMALL, conv(20, 7), step("hardtanh", F.hardtanh, ...), step("sum", torch.sum, ..., 1)),
    slice_add=on(SMALL, conv(20, 12), step("slice", lambda y: y[:, 3:8], ...), plus(tensor(1, 5, 6, 8))),
    two_readers=step(f"{CONV} add mul", lambda x, c: ((y := c(x)) + x) * y, tensor(*SMALL), conv_layer(20, 20)),
    three_products=step("mul", lambda x, y, z: x * y * z, *(tensor(1, 5, 3, 19) for _ in range(3))),
)

moves = family(
    "between_layers",
    channels_to_rows=on((1, 24, 6, 8), conv(24, 24), reshape(1, 4, 36, 8), conv(4, 9, 3)),
    rows_to_channels=on((1, 4, 12, 8), conv(4, 4, 3, padding=1), reshape(1, 48, 2, 4), conv(48, 9)),
    flatten=on((1, 5, 6, 7), conv(5, 6, 3), reshape(1, 120), linear(120, 33)),
    rows_and_columns=on(SMALL, conv(20, 18, 3), permute(0, 1, 3, 2), depthwise(18, (3, 2))),
    size1_moved=on((1, 20, 1, 8), conv(20, 18), permute(0, 2, 1, 3), conv(1, 5, 3)),
    heads=step(
        "linear view transpose matmul",
        lambda x, p: (heads := p(x).view(1, 9, 3, 6).transpose(1, 2)) @ heads.transpose(2, 3),
        tensor(1, 9, 10),
        layer(nn.Linear, 10, 18),
    ),
)


def _pyramid(x: Tensor, first: Any, second: Any, third: Any) -> tuple[Tensor, ...]:
    fine = first(x).relu()
    middle = second(fine)
    return fine, middle, third(middle)


several_outputs = family(
    "several_outputs",
    pyramid=step(
        f"{CONV} relu",
        _pyramid,
        tensor(1, 3, 24, 20),
        conv_layer(3, 17, 3, padding=1),
        conv_layer(17, 24, 3, stride=2),
        conv_layer(24, 5, 3, stride=2),
    ),
    read_by_a_sum=step(f"{CONV} add", lambda x, c: ((y := c(x)), y + x), tensor(*SMALL), conv_layer(20, 20)),
    read_by_a_table=step(
        "linear sigmoid", lambda x, f: ((y := f(x)), y.sigmoid()), tensor(4, 9), layer(nn.Linear, 9, 7)
    ),
    halves=step(f"{CONV} split", lambda x, c: c(x).split([5, 13], 1), tensor(*SMALL), conv_layer(20, 18)),
)
