"""Generated calls."""

import itertools

import cloudpickle
import pytest
import torch

from etsuite.cases.case import split_id
from etsuite.cases.catalogue import built_in_cases
from etsuite.cases.generated.crossing import call_with_id, generated_calls, random_call


@pytest.fixture(scope="module")
def declared():
    return {case.id: case for case in built_in_cases()}


def calls_of(operator, declared):
    return list(generated_calls(operator, [case for case in declared.values() if operator in case.ops]))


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


def test_an_id_says_what_is_called(declared):
    subject = call_with_id("var[2x3x4x5+rank3+unbiased=False+keepdim=True]", declared).build()
    [x] = subject.samples[0]
    assert x.shape == (3, 4, 5)
    torch.testing.assert_close(subject.module(x), (x - x.mean(1, True)).square().mean(1, True))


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
        "dense[powers+rank3]",
    ],
)
def test_an_id_that_gives_no_call_is_none(declared, case_id):
    assert call_with_id(case_id, declared) is None


def test_a_number_always_gives_the_same_call(declared):
    cases = [case for case in declared.values() if case.ops]
    ids = [random_call(cases, number).id for number in (0, 1, 0)]
    assert ids[0] == ids[2] != ids[1] and all(call_with_id(case_id, declared) for case_id in ids)
