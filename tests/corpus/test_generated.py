"""Generated calls."""

import itertools

import cloudpickle
import pytest
import torch

from etsuite.cases.case import split_id
from etsuite.cases.catalogue import built_in_cases
from etsuite.cases.generated.contexts import CONTEXTS
from etsuite.cases.generated.crossing import call_with_id, generated_calls, random_call, single_choices


@pytest.fixture(scope="module")
def declared():
    return {case.id: case for case in built_in_cases()}


def calls_of(operator, declared):
    return list(generated_calls(operator, [case for case in declared.values() if operator in case.ops]))


def test_a_poor_start_gives_way_to_a_case_with_the_same_operands(declared):
    cases = [case for case in declared.values() if "index_put" in case.ops]
    assert "index_put[two_indices+broadcast1]" in {call.id for call in generated_calls("index_put", cases)}
    ids = {call.id for call in generated_calls("index_put", cases, poor_starts={"index_put[two_indices]"})}
    assert "index_put[two_indices-int32_index+broadcast1]" in ids
    assert "index_put[two_indices+broadcast1]" not in ids


@pytest.mark.parametrize(
    ("operator", "factors"),
    [
        ("softmax", [["rank2", "rank3", "rank5"], ["dim=0", "dim=-2"], ["float16", "bfloat16"], ["between_adds"]]),
        ("cat", [["count1", "count6", "count11"], ["dim=-1"], ["float16", "int32"], ["channels_last"]]),
        ("var", [["unbiased=False"], ["keepdim=True"], ["dim=-1x"], ["rank3"]]),
    ],
)
def test_every_two_choices_meet(declared, operator, factors):
    made = [set(split_id(case.id)[1]) for case in calls_of(operator, declared)]
    for first, second in itertools.combinations(factors, 2):
        for pair in itertools.product(first, second):
            assert any(choices.issuperset(pair) for choices in made), pair


def test_a_call_that_leaves_its_output_unwritten_is_never_made(declared):
    """torch takes any number as the mode. Workers that each went by their own garbage would collect other cases."""
    ids = {case.id for case in calls_of("grid_sampler", declared)}
    assert {f"grid_sample[2x3x4x7+interpolation_mode={mode}]" for mode in (1, 2)} <= ids
    assert ids.isdisjoint(f"grid_sample[2x3x4x7+interpolation_mode={mode}]" for mode in (-100, -1, 3, 100))
    assert not torch.are_deterministic_algorithms_enabled()


def test_an_id_says_what_is_called(declared):
    subject = call_with_id("var[2x3x4x5+rank3+unbiased=False+keepdim=True]", declared).build()
    [x] = subject.samples[0]
    assert x.shape == (3, 4, 5)
    torch.testing.assert_close(subject.module(x), (x - x.mean(1, True)).square().mean(1, True))


def test_a_weight_is_read_by_its_call_and_by_another_operator(declared):
    subject = call_with_id("conv2d[2x4x7x8+weight_read_elsewhere]", declared).build()
    graph = torch.export.export(subject.module, subject.samples[0]).graph
    readers = [{str(user.target) for user in node.users} for node in graph.find_nodes(op="placeholder")]
    assert {"aten.conv2d.default", "aten.mul.Tensor"} in readers


def test_an_operator_that_takes_no_floats_has_calls(declared):
    assert "any[whole+twice]" in {case.id for case in calls_of("any", declared)}


def test_a_case_of_several_operators_gets_other_operands_and_neighbours(declared):
    made = {split_id(case.id)[1][0] for case in single_choices(declared["fused[conv2d_pad_conv2d]"])}
    assert {"float16", "transposed", "far_negative", "then_batch_norm", "side_by_side"} <= made


def test_every_context_fits_an_ordinary_call(declared):
    made = {split_id(case.id)[1][0] for case in single_choices(declared["add[2x3x4x5]"])}
    assert CONTEXTS.keys() - made == {"second_result", "weight_read_elsewhere"}  # it has one result, and no weight


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("twice", lambda x, y, other: x - y - y + other),
        ("side_by_side", lambda x, y: (x - y, 2 * (x - y))),
        ("after_slice", lambda x, y: (x - y)[..., 1:]),
        ("in_place", lambda x, y: x - y),
        ("last_number", lambda x: x - 1.5),
    ],
)
def test_a_choice_does_what_its_name_says(declared, choice, expected):
    subject = call_with_id(f"sub[2x3x4x5+{choice}]", declared).build()
    torch.testing.assert_close(subject.module(*subject.samples[0]), expected(*subject.samples[0]))


def test_a_learnt_buffer_needs_a_gradient(declared):
    [buffer] = call_with_id("add[2x3x4x5+last_learnt_buffer]", declared).build().module.buffers()
    assert buffer.requires_grad


def test_an_id_repeats_its_call_in_another_process(declared):
    def built(case):
        torch.manual_seed(0)
        subject = case.build()
        return subject.module(*subject.samples[0])

    for case in calls_of("conv2d", declared)[::25]:
        again = cloudpickle.loads(cloudpickle.dumps(call_with_id(case.id, declared)))
        assert (again.id, again.tags) == (case.id, case.tags)
        torch.testing.assert_close(built(again), built(case), rtol=0, atol=0)


@pytest.mark.parametrize(
    "case_id",
    [
        "softmax[2x3x4x5+dim=7]",
        "softmax[2x3x4x5+rank99]",
        "softmax[2x3x4x5+dmi=0]",
        "nothing[a+rank3]",
        "dense[powers+dim=1]",
    ],
)
def test_an_id_that_gives_no_call_is_none(declared, case_id):
    assert call_with_id(case_id, declared) is None


def test_a_number_always_gives_the_same_call(declared):
    cases = [case for case in declared.values() if case.ops]
    ids = [random_call(cases, number).id for number in (0, 1, 0)]
    assert ids[0] == ids[2] != ids[1] and all(call_with_id(case_id, declared) for case_id in ids)
