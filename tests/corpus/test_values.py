import math

import pytest
import torch

from etsuite.cases import values
from etsuite.cases.values import between, exactly, indices

NAMED = ["signed", "weights", "positive", "nonzero", "unit", "wide", "ties"]


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint8, torch.int64], ids=str)
def test_a_draw_stays_inside_its_domain(name: str, dtype: torch.dtype) -> None:
    domain = getattr(values, name)
    drawn = domain.draw((7, 9), dtype)
    assert (drawn.shape, drawn.dtype) == ((7, 9), dtype)
    low, high = domain.low, domain.high
    if domain.ints and not dtype.is_floating_point:
        low, high = domain.ints
    gap = domain.gap
    if dtype.is_floating_point:  # the bounds round as the values did
        low, high, gap = torch.tensor([low, high, gap], dtype=dtype).tolist()
    assert all(low <= value <= high and abs(value) >= gap for value in drawn.flatten().tolist())


def test_every_draw_covers_the_range_evenly() -> None:
    assert between(0, 10).draw((10,), torch.float32).floor().sort().values.tolist() == list(range(10))


def test_a_lone_value_keeps_away_from_the_middle() -> None:
    assert min(abs(float(between(-1, 1).draw((), torch.float32))) for _ in range(200)) >= 0.59


def test_a_gap_leaves_out_small_magnitudes() -> None:
    assert set(between(-3, 3, gap=2).draw((40,), torch.int32).tolist()) == {-3, -2, 2, 3}
    assert set(between(-1, 1, step=0.5, gap=0.25).draw((40,), torch.float32).tolist()) == {-1, -0.5, 0.5, 1}


def test_planted_values_appear_twice() -> None:
    drawn = between(0, 1, planted=(math.nan, -math.inf)).draw((20,), torch.float32)
    assert (int(drawn.isnan().sum()), int(drawn.isneginf().sum())) == (2, 2)


def test_large_integers_do_not_survive_float32() -> None:
    drawn = values.large_int.draw((12,), torch.int32)
    assert int((drawn.float().int() != drawn).sum()) == 6


def test_indices_can_be_negative_and_distinct() -> None:
    drawn = indices(5, negative=True, unique_along=0).draw((5,), torch.int64)
    assert int((drawn < 0).sum()) == 3
    assert sorted((drawn % 5).tolist()) == [0, 1, 2, 3, 4]


def test_exact_values_are_broadcast() -> None:
    assert exactly([1, 2]).draw((2, 2), torch.int32).tolist() == [[1, 2], [1, 2]]


def test_an_impossible_domain_names_the_argument() -> None:
    with pytest.raises(ValueError, match="low=2"):
        between(2, 1)
    with pytest.raises(ValueError, match="gap=1"):
        between(0, 5, gap=1)
    with pytest.raises(ValueError, match="pass ints="):
        between(0.1, 0.9).draw((3,), torch.int32)
    with pytest.raises(ValueError, match="unique_along=0"):
        indices(2, unique_along=0).draw((3,), torch.int64)
