import math

import pytest
import torch

from etsuite.reduce.tensors import noise
from etsuite.sketch.render import Literals, build_subject


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([math.pi, -0.0, math.inf, -math.inf, math.nan, 1e-45]),
        torch.tensor(math.pi, dtype=torch.float64),
        torch.linspace(-3, 3, 200).bfloat16().reshape(10, 20),
        torch.tensor([[2**62 + 1, -1]]),
        torch.tensor([True, False]),
        torch.tensor([1.5 - 2j]),
        torch.empty(2, 0, dtype=torch.int32),
        torch.arange(24.0).reshape(1, 1, 6, 4).clone(memory_format=torch.channels_last),
        noise(20, 30).half(),
        torch.arange(600.0),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_a_tensor_reads_back_exactly(tensor):
    literals = Literals()
    text = literals("x", tensor)
    names = {"torch": torch, "inf": math.inf, "nan": math.nan, "noise": noise, "DATA": literals.stored}
    torch.testing.assert_close(eval(text, names), tensor, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert bool(literals.stored) == (tensor.shape == (600,))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda m, x: x.max(1).values.to(torch.float64) + torch.arange(2),
        lambda m, x: x.masked_fill(x > 0, -math.inf)[None, None].contiguous(memory_format=torch.channels_last),
        lambda m, x: torch.nn.functional.gelu(x[:, torch.tensor([2, 0])], approximate="tanh"),
    ],
    ids=["cond", "unpacking", "special_arguments", "index"],
)
def test_the_printed_model_exports_and_computes_the_same(sketch_of, function):
    x = torch.randn(2, 3)
    subject = build_subject(sketch_of(function, x))
    (got,) = torch.export.export(subject.module, subject.samples[0]).module()(x)
    assert torch.equal(got, function(None, x))


@pytest.mark.parametrize("name", ['a"); import os; ("', "lambda", "0", "__x", "torch", "größe"])
def test_any_name_of_a_weight_becomes_a_variable(sketch_of, name):
    sketch = sketch_of(lambda m, x: x + getattr(m, name), torch.ones(2), **{name: torch.tensor([1.0, 2.0])})
    assert build_subject(sketch).module(torch.ones(2))[0].tolist() == [2.0, 3.0]


def test_each_constant_is_held_as_the_model_held_it(sketch_of):
    holder = torch.nn.Module()
    holder.trained = torch.nn.Parameter(torch.ones(2))
    holder.frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    holder.register_buffer("saved", torch.ones(2))
    holder.register_buffer("unsaved", torch.ones(2), persistent=False)
    holder.plain = torch.ones(2)
    names = ("trained", "frozen", "saved", "unsaved", "plain")
    sketch = sketch_of(lambda m, x: x + sum(getattr(m.h, name) for name in names), torch.ones(2), h=holder)
    model = build_subject(sketch).module
    assert {name: p.requires_grad for name, p in model.named_parameters()} == {"h_trained": True, "h_frozen": False}
    assert set(dict(model.named_buffers())) == {"h_saved", "h_unsaved"}
    assert set(model.state_dict()) == {"h_trained", "h_frozen", "h_saved"}
