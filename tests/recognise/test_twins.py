"""Each trigger of the catalogue can be taken out of a graph, and only out of one that has it."""

import pytest
import torch

from etsuite.recognise.twins import has_trigger, twin_of
from etsuite.reports.catalogue.faults import TRIGGERS
from etsuite.sketch.graph import Constant, Ref, Sketch, Step

X, W, B, Y = Ref("x"), Ref("w"), Ref("b"), Ref("y")
IMAGE = torch.linspace(-1, 1, 64).reshape(1, 4, 4, 4)


def graph(*calls, x=IMAGE, more=(), outputs=(), kind="parameter", **constants):
    """The results of the calls are named y and z. The last is returned."""
    steps = tuple(
        Step(name, f"aten.{target}", tuple(args), {}) for name, (target, *args) in zip("yz", calls, strict=False)
    )
    held = {name: Constant(value, kind) for name, value in constants.items()}
    return Sketch(steps, (*outputs, Ref(steps[-1].name)), held, [{"x": x}, *({"x": other} for other in more)])


RELU = ("relu.default", X)
LINEAR = ("linear.default", X, W, B)
PLAIN = graph(LINEAR, x=IMAGE.round(), w=torch.ones(3, 4), b=torch.ones(3))
WITH = {
    "neighbour": graph(RELU, ("neg.default", Y)),
    "second_reader": graph(RELU, ("neg.default", Y), outputs=[Y]),
    "repeat": graph(RELU, ("relu.default", Y)),
    "shared_weight": graph(("mul.Tensor", X, W), ("mul.Tensor", Y, W), w=torch.ones(4)),
    "state": graph(("add_.Tensor", W, X), w=IMAGE.clone()),
    "channels_last": graph(RELU, x=IMAGE.contiguous(memory_format=torch.channels_last)),
    "float16": graph(RELU, x=IMAGE.half()),
    "integers": graph(RELU, x=IMAGE.int()),
    "dynamic": graph(RELU, more=[torch.ones(2, 4, 4, 4)]),
    "batch": graph(RELU, x=torch.ones(2, 4, 4, 4)),
    "written_input": graph(("add_.Tensor", X, 1.0)),
    "in_place": graph(RELU, ("add_.Tensor", Y, 1.0)),
    "output_padding": graph(("conv_transpose2d.input", X, W, None, [2, 2], [0, 0], [1, 0]), w=torch.ones(4, 2, 1, 1)),
    "negative_start": graph(("slice.Tensor", X, 1, -9, 2)),
    "unusual_weight": graph(LINEAR, w=torch.ones(3, 4), b=torch.ones(3), kind="buffer"),
    "ambiguous_layout": graph(RELU, x=IMAGE[:, :1].clone(memory_format=torch.channels_last)),
    "transposed": graph(RELU, x=IMAGE.mT),
    "large_mean": graph(RELU, x=IMAGE + 100),
    "fractions": graph(RELU),
    "negative_index": graph(("index.Tensor", X, [None, W]), w=torch.tensor([-1, -4]), kind="buffer"),
    "accumulate": graph(("index_put.default", X, [W], X, True), w=torch.tensor([0]), kind="buffer"),
    "divisor": graph(("avg_pool2d.default", X, [2, 2], [2, 2], [0, 0], False, True, 3)),
    "alpha": graph(("rsub.Scalar", X, 1.0, 2.0)),
    "ceil_mode": graph(("avg_pool2d.default", X, [3, 3], [2, 2], [0, 0], True)),
    "dtype": graph(("softmax.int", X, 1, torch.float64)),
    "stride": graph(("conv2d.default", X, W, None, [2, 1]), w=torch.ones(2, 4, 1, 1)),
    "broadcast_bias": graph(LINEAR, w=torch.ones(3, 4), b=torch.ones(1)),
    "groups": graph(("conv2d.default", X, W, None, [1, 1], [0, 0], [1, 1], 2), w=torch.ones(2, 2, 1, 1)),
    "fractional_scale": graph(("upsample_nearest2d.vec", X, None, [1.5, 2.0])),
    "default_eps": graph(("layer_norm.default", X, [4])),
}


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_a_twin_has_the_same_number_of_operators_and_lacks_the_trigger(trigger):
    twin = twin_of(WITH[trigger], trigger)
    assert len(twin.operators) == len(WITH[trigger].operators)
    assert twin_of(twin, trigger) is None
    assert twin_of(PLAIN, trigger) is None
    assert (has_trigger(WITH[trigger], trigger), has_trigger(PLAIN, trigger)) == (True, False)


def test_a_trigger_that_only_an_inner_value_has_counts():
    batched = graph(("reshape.default", X, [2, 2, 4, 4]), ("relu.default", Y))
    assert (has_trigger(batched, "batch"), twin_of(batched, "batch")) == (True, None)


@pytest.mark.parametrize("trigger", ["neighbour", "second_reader", "shared_weight", "channels_last"])
def test_a_twin_that_differs_only_in_form_computes_the_same(trigger):
    last = WITH[trigger].steps[-1].name
    assert torch.equal(twin_of(WITH[trigger], trigger).trace.samples[0][last], WITH[trigger].trace.samples[0][last])
