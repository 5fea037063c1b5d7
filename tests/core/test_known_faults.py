"""Real faults of executorch 1.6.0. Each builder takes `faulty`; without it, the trigger is gone."""

import importlib.metadata

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.skipif(importlib.metadata.version("executorch") != "1.6.0", reason="faults of 1.6.0")

WRONG, CRASH = ("mismatch", "compare"), ("crash", "run")
RUN_ERROR, LOWER_ERROR = ("error", "run"), ("error", "lower")
FAULTS = {}


def fault(flow, outcome):
    return lambda build: FAULTS.setdefault(build.__name__, (flow, outcome, build))


def image(channels_last, *shape):
    return torch.randn(shape).to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def norm():
    layer = nn.BatchNorm2d(4)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.3, 1.8)
    return layer


@fault("portable", WRONG)
def flip_channels_last(module, faulty):
    return module(lambda m, x: torch.flip(x, [2])), image(faulty, 2, 4, 3, 6)


@fault("portable", RUN_ERROR)
def permute_channels_last(module, faulty):
    return module(lambda m, x: torch.permute(x, (0, 1, 3, 2))), image(faulty, 2, 4, 3, 6)


@fault("portable", CRASH)
def log_softmax_with_an_empty_inner_dimension(module, faulty):
    return nn.LogSoftmax(1), torch.randn(3, 4, 0 if faulty else 2)


@fault("portable", WRONG)
def integer_remainder_of_mixed_signs(module, faulty):
    dtype = torch.int64 if faulty else torch.float32
    return module(lambda m, a, b: a.remainder(b)), (
        torch.tensor([-9, 9], dtype=dtype),
        torch.tensor([4, -4], dtype=dtype),
    )


@fault("xnnpack", RUN_ERROR)
def conv_of_one_channel_in_channels_last(module, faulty):
    return nn.Conv2d(1, 4, 1), image(faulty, 1, 1, 5, 7)


@fault("xnnpack", WRONG)
def addmm_with_alpha_and_beta(module, faulty):
    scales = {"alpha": 3.0, "beta": 0.25} if faulty else {}
    weights = {"bias": nn.Parameter(torch.randn(6)), "weight": nn.Parameter(torch.randn(3, 6))}
    return module(lambda m, x: m.bias.addmm(x, m.weight, **scales), **weights), torch.randn(2, 3)


@fault("xnnpack", LOWER_ERROR)
def unbatched_max_pool(module, faulty):
    return nn.MaxPool2d(2), torch.randn((3, 8, 8) if faulty else (1, 3, 8, 8))


@fault("xnnpack_static_int8_per_channel", CRASH)
def linear_whose_weight_is_an_input(module, faulty):
    if faulty:
        return module(lambda m, x, weight: F.linear(x, weight)), (torch.randn(3, 5), torch.randn(4, 5))
    return nn.Linear(5, 4, bias=False), torch.randn(3, 5)


@fault("arm_tosa_int", WRONG)
def conv_and_relu_into_cat(module, faulty):
    x = torch.randn(1, 2, 6, 6)
    return module(lambda m, x: torch.cat((x, F.relu(m.conv(x))), 1), conv=nn.Conv2d(2, 4, 1)), x if faulty else x.abs()


@fault("arm_tosa_fp", WRONG)
def one_conv_before_two_batch_norms(module, faulty):
    first = nn.Conv2d(3, 4, 3)
    parts = {"first": first, "second": first if faulty else nn.Conv2d(3, 4, 3), "a": norm(), "b": norm()}
    return module(lambda m, x: m.a(m.first(x)) + m.b(m.second(x * 3)), **parts), torch.randn(1, 3, 6, 6)


@fault("arm_tosa_fp", RUN_ERROR)
def negative_index(module, faulty):
    index = torch.tensor([-2, 1, -1] if faulty else [3, 1, 4], dtype=torch.int32)
    return module(lambda m, x, index: x[index]), (torch.randn(5, 2), index)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_verdict_and_its_twin_does_not(name, run_case, module):
    flow, outcome, build = FAULTS[name]
    found = run_case(flow, lambda: build(module, True))
    assert (found.verdict, found.stage) == outcome, found.message
    assert found.message
    twin = run_case(flow, lambda: build(module, False))
    assert twin.verdict == "pass", twin.message
