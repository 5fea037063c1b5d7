import itertools
from typing import Any

import pytest
import torch

from etsuite.cases import axes
from etsuite.cases.calls import Call, call
from etsuite.cases.case import Cases
from etsuite.cases.declare import cases
from etsuite.cases.operands import index, tensor, weight
from etsuite.cases.shorthands import unary
from etsuite.cases.values import positive

X = tensor(2, 3, 4, 5)


def ids(declared: Cases) -> list[str]:
    return [case.id for case in declared]


def options(declared: Cases) -> list[dict[str, Any]]:
    """What each case passes to `echo`."""
    subjects = [case.build() for case in declared]
    return [subject.module(*subject.samples[0]) for subject in subjects]


def echo(**chosen: Any) -> Call:
    return call(lambda x, **given: given | {"channels_last": not x.is_contiguous()}, X, **chosen)


def test_ids_name_what_differs_from_the_plain_case() -> None:
    @cases(op="sum", dim=[1, (2, 3), [0]], keepdim=[False, True], pairs=False, vary=[axes.float16])
    def total(dim: Any, keepdim: bool) -> Call:
        return call(torch.sum, X, dim, keepdim)

    assert ids(total) == ["total[2x3x4x5]", "total[dim=2x3]", "total[dim=0x]", "total[keepdim]", "total[float16]"]
    assert {case.ops for case in total} == {("sum",)}


def test_every_two_values_meet_in_far_fewer_cases_than_the_product() -> None:
    rows = options(cases(a=[0, 1, 2], b=[0, 1, 2], c=[0, 1, 2], d=[0, 1, 2])(echo))
    for first, second in itertools.combinations("abcd", 2):
        assert {(row[first], row[second]) for row in rows} == set(itertools.product(range(3), repeat=2))
    assert len(rows) < 27
    assert max(sum(row[key] != 0 for key in "abcd") for row in rows) == 3


def test_a_crossed_axis_meets_every_value_and_the_pairs_also_meet_without_it() -> None:
    rows = options(cases(a=[0, 1, 2], b=[0, 1], cross=[axes.channels_last])(echo))
    assert {row["a"] for row in rows if row["channels_last"]} == {0, 1, 2}
    assert len({(row["a"], row["b"]) for row in rows if not row["channels_last"]}) == 6


def test_returning_none_leaves_a_combination_out() -> None:
    declared = cases(name="f", a=[0, 1], b=[0, 1])(lambda a, b: None if a and b else echo())
    assert ids(declared) == ["f[2x3x4x5]", "f[a=1]", "f[b=1]"]


def test_smoke_is_everything_unless_ids_are_named() -> None:
    assert [case.smoke for case in cases(a=[0, 1])(echo)] == [True, True]
    assert [case.smoke for case in cases(a=[0, 1], smoke={"echo[a=1]"})(echo)] == [False, True]


def test_axes_combine_and_spare_the_indices() -> None:
    varied = (axes.float16 & axes.empty(0)).change(call(torch.index_select, X, 1, index(2, below=3)))
    assert varied is not None
    assert [(s.shape, s.dtype) for s in varied.tensors] == [((0, 3, 4, 5), torch.float16), ((2,), torch.int64)]


def test_each_name_takes_one_axis_of_a_choice() -> None:
    picked = [ids(cases(name=f"op{n}", vary=[axes.other_float])(echo))[1:] for n in range(12)]
    assert {len(chosen) for chosen in picked} == {1}
    assert {chosen[0].partition("[")[2] for chosen in picked} == {"bfloat16]", "float64]"}


def test_an_axis_can_move_an_operand_into_the_inputs() -> None:
    varied = axes.weights_as_inputs.change(call(torch.mm, tensor(3, 4), weight(4, 5)))
    assert varied is not None
    assert [tuple(x.shape) for x in varied.build().samples[0]] == [(3, 4), (4, 5)]


def test_one_line_declares_a_unary_operator_on_every_axis_within_its_domain() -> None:
    declared = {case.id: case for case in unary(torch.rsqrt, values=positive)}
    assert {"channels_last", "float16", "bfloat16", "nonfinite", "empty", "rank0", "dynamic"} <= {
        tag for case in declared.values() for tag in case.tags
    }
    assert all(case.smoke and case.ops == ("rsqrt",) for case in declared.values())
    assert all(
        positive.low <= x.min() <= x.max() <= positive.high for (x,) in declared["rsqrt[2x3x4x5]"].build().calibration
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"a": []}, "a=.* must be a non-empty list"),
        ({"a": [object()]}, "no readable label"),
        ({"a": [0, 1, 1]}, "must be unique"),
        ({"tags": "slow"}, "list of identifiers"),
        ({"vary": ["float16"]}, "vary must be a list of Axis"),
        ({"vary": [axes.weights_as_inputs]}, "weights_as_inputs does not apply"),
        ({"name": "two words"}, "may hold only"),
    ],
)
def test_a_mistake_names_the_argument(keywords: dict[str, Any], message: str) -> None:
    with pytest.raises((TypeError, ValueError), match=message):
        list(cases(**keywords)(echo))


def test_the_function_must_fit_its_parameters_and_return_a_call() -> None:
    with pytest.raises(TypeError, match="does not match the parameters"):
        cases(name="f", dim=[0])(lambda axis: echo())
    with pytest.raises(TypeError, match=r"must return call\(...\) or None, not int"):
        list(cases(name="f")(lambda: 3))  # type: ignore[arg-type, return-value]
