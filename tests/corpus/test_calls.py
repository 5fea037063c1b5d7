from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import nn

from etsuite.cases import axes
from etsuite.cases.calls import Call, call
from etsuite.cases.operands import constant, dynamic, index, layer, mask, scalar_input, state, tensor, weight
from etsuite.cases.values import between, exactly, offset
from etsuite.operators._chain import chain


def test_each_operand_takes_its_place_in_the_module() -> None:
    operands = (make(1, values=exactly(value)) for make, value in ((weight, 2), (tensor, 3), (constant, 5)))
    subject = call(lambda w, x, k, n, *, bias: w * x + k * n + bias, *operands, scalar_input(7), bias=100).build()
    assert [float(p.detach()) for p in subject.module.parameters()] == [2]
    assert [float(b) for b in subject.module.buffers()] == [5]
    assert subject.samples[0] == (torch.tensor([3.0]), 7)
    assert subject.module(*subject.samples[0]).tolist() == [141]


def test_operands_are_found_inside_containers() -> None:
    subject = call(lambda parts: torch.cat(parts["all"]), {"all": [tensor(2), tensor(3)]}).build()
    assert subject.module(*subject.samples[0]).shape == (5,)


def test_one_operand_passed_twice_is_one_tensor_or_one_layer() -> None:
    x, dense = tensor(2, 4), layer(nn.Linear, 4, 4)
    subject = call(lambda a, b, f, g: f(a) + g(b), x, x, dense, dense).build()
    assert (len(subject.samples[0]), len(list(subject.module.children()))) == (1, 1)


def test_the_seed_decides_inputs_and_weights() -> None:
    def output(seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        subject = call(layer(nn.Linear, 4, 3), tensor(2, 4)).build()
        return subject.module(*subject.samples[0])

    assert torch.equal(output(1), output(1))
    assert not torch.equal(output(1), output(2))


def test_a_dynamic_size_is_run_between_its_bounds_and_at_both() -> None:
    n = dynamic("n", 1, 7)
    subject = call(torch.add, tensor(n, 2), tensor(n, 1)).build()
    assert [(len(x), len(y)) for x, y in subject.samples] == [(4, 4), (1, 1), (7, 7)]
    program = torch.export.export(subject.module, subject.samples[0], dynamic_shapes=subject.dynamic_shapes)
    assert [(bounds.lower, bounds.upper) for bounds in program.range_constraints.values()] == [(1, 7)]


def test_building_leaves_state_at_zero() -> None:
    subject = call(torch.Tensor.add_, state(3), tensor(3)).build()
    assert [buffer.tolist() for buffer in subject.module.buffers()] == [[0, 0, 0]]
    assert len(subject.samples) == 4


def test_a_norm_is_not_left_as_the_identity() -> None:
    norm: Any = layer(nn.BatchNorm2d, 4).make()
    assert not norm.training
    assert (norm.running_mean != 0).all() and (norm.bias != 0).all()
    assert (norm.running_var != 1).all() and (norm.weight != 1).all()


def test_channels_last_shows_in_the_strides_even_with_one_channel() -> None:
    assert tensor(2, 1, 4, 5, channels_last=True).make().stride() == (20, 1, 5, 1)


def test_an_all_zero_output_is_drawn_again() -> None:
    torch.manual_seed(0)
    subjects = [call(torch.relu, tensor(values=between(-1, 1))).build() for _ in range(10)]
    assert all(x > 0 for subject in subjects for (x,) in subject.samples)


def test_calibration_holds_the_samples_and_more() -> None:
    subject = call(torch.neg, tensor(5)).build()
    assert (len(subject.samples), len(subject.calibration)) == (2, 4)
    assert all(a is b for a, b in zip(subject.samples, subject.calibration, strict=False))


@pytest.mark.parametrize(
    ("described", "tags"),
    [
        (call(abs, tensor(1, 3)), set()),
        (call(abs, tensor(2, 1, 0, 3, channels_last=True)), {"channels_last", "size1", "empty"}),
        (call(abs, tensor(dtype=torch.float16), constant(3)), {"rank0", "float16", "mixed_dtype", "constant"}),
        (call(abs, tensor(3, values=offset), index(2, below=3, negative=True), mask(3)), {"offset", "negative_index"}),
        (call(abs, tensor(dynamic("n", 2, 4), 2, 2, 2, 2)).tagged("mine"), {"dynamic", "high_rank", "mine"}),
    ],
)
def test_tags_follow_from_the_operands(described: Call, tags: set[str]) -> None:
    assert described.tags == tags


def test_a_chain_feeds_each_result_to_the_next_step() -> None:
    first = call(torch.neg, tensor(1, values=exactly(2))).about("neg")
    joined = chain(first, call(torch.cat, [constant(1, values=exactly(5)), ...]).about("cat"))
    subject = joined.build()
    assert subject.module(*subject.samples[0]).tolist() == [5, -2]
    assert joined.extra_ops == ("neg", "cat")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: call(nn.ReLU(), tensor(2)), r"use layer\("),
        (lambda: call(torch.add, tensor(2), other=torch.ones(2)), "argument 'other' is already built"),
        (lambda: layer(nn.ReLU()), "factory must be a class"),
        (lambda: tensor((2, 3)), "sizes one by one"),  # type: ignore[arg-type]
        (lambda: tensor(2, 3, channels_last=True), "rank 4 or 5"),
        (lambda: weight(dynamic("n", 2, 4)), "only an input"),  # type: ignore[arg-type]
        (lambda: dynamic("n", 4, 4), "low=4"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(mistake: Callable[[], object], message: str) -> None:
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_the_axes_of_a_constant_change_how_it_is_held_and_not_its_values():
    def held(axis):
        torch.manual_seed(0)
        module = axis.change(call(torch.add, tensor(3, 4), weight(3, 4))).build().module
        return module, module(torch.zeros(3, 4))

    (frozen, values), (unsaved, _), (plain, _) = map(
        held, (axes.as_frozen, axes.as_unsaved_buffers, axes.as_attributes)
    )
    assert [p.requires_grad for p in frozen.parameters()] == [False]
    assert (len(list(unsaved.buffers())), unsaved.state_dict()) == (1, {})
    assert [*plain.parameters(), *plain.buffers()] == []
    (offset, same), (transposed, also) = map(held, (axes.offset_views, axes.transposed_views))
    assert next(offset.parameters()).storage_offset() == 12
    assert next(transposed.parameters()).stride() == (1, 3)
    assert torch.equal(values, same) and torch.equal(values, also)
