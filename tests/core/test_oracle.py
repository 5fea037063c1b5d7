import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from etsuite.oracle.finding import snr_db
from etsuite.oracle.floats import judge_float
from etsuite.oracle.judge import Oracle
from etsuite.oracle.qdq import Lineage
from etsuite.oracle.quantized import judge_agreement, judge_loss
from etsuite.oracle.reference import Reference


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def oracle(module):
    def make(function, *inputs, precision="float32", **parts):
        model = module(function, **parts).eval()
        with torch.no_grad():
            native = [pytree.tree_leaves(model(*inputs))]
        return Oracle(Reference(torch.export.export(model, inputs), [list(inputs)], native), precision)

    return make


def verdict(oracle, *outputs):
    return oracle.judge([list(outputs)]).finding.verdict


def test_the_usual_formula_for_gelu_passes_in_its_tail_and_the_other_approximation_does_not(oracle):
    x = torch.linspace(-5, -2, 64)
    judge = oracle(lambda m, x: F.gelu(x), x)
    assert verdict(judge, x * ((torch.erf(x.double() * 0.5**0.5).float() + 1) * 0.5)) == "pass"
    assert verdict(judge, F.gelu(x, approximate="tanh")) != "pass"


def test_a_correct_long_sum_in_another_order_passes_and_a_small_gain_does_not(oracle):
    x, w = torch.randn(4, 4096), torch.randn(4096, 8)
    judge = oracle(lambda m, x, w: x @ w, x, w)
    in_sequence = torch.zeros(4, 8)
    for k in range(4096):
        in_sequence += x[:, k, None] * w[k]
    assert verdict(judge, in_sequence) == "pass"
    assert verdict(judge, x @ w * 1.001) == "imprecise"
    assert verdict(judge, x @ w * 1.03) == "mismatch"


def test_the_bound_grows_with_a_very_long_sum_but_not_in_half_precision(oracle):
    x, w = torch.randn(1, 2**17), torch.randn(64, 2**17)
    judge = oracle(lambda m, x, w: F.linear(x, w), x, w)
    in_sequence = torch.from_numpy((x * w).numpy().cumsum(1)[None, :, -1])
    exact = F.linear(x.double(), w.double())
    assert judge_float(in_sequence, exact.float(), exact, None, torch.float32).verdict == "imprecise"
    assert verdict(judge, in_sequence) == "pass"
    assert verdict(judge, F.linear(x, w) * 1.001) == "imprecise"
    half = oracle(lambda m, x, w: F.linear(x, w), x, w, precision="float16")
    assert verdict(half, F.linear(x, w) * 1.02) != "pass"


def test_a_large_model_that_amplifies_rounding_passes_in_every_element(oracle):
    x, w = torch.randn(1, 64) + 300, torch.randn(4000, 64)
    w -= w.mean(1, keepdim=True)  # the offset cancels, and its rounding errors stay
    judge = oracle(lambda m, x, w: F.linear(x, w), x, w)
    a_few_roundings_off = x.double() * (1 + 16 * torch.finfo(torch.float32).eps * torch.randn(64).sign())
    assert verdict(judge, F.linear(a_few_roundings_off, w.double()).float()) == "pass"
    assert verdict(judge, F.linear(x, w) * 1.01) != "pass"


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_a_fill_value_does_not_widen_the_bound_of_the_rest(oracle, share):
    x, mask = torch.randn(20, 20), torch.rand(20, 20) < share
    judge = oracle(lambda m, x, mask: x.masked_fill(mask, -1e9), x, mask)
    assert verdict(judge, x.masked_fill(mask, -1e9)) == "pass"
    assert verdict(judge, torch.zeros(20, 20).masked_fill(mask, -1e9)) == "mismatch"


def test_either_reference_is_right_only_where_neither_is_finite():
    def judged(actual, native, exact):
        actual, native, exact = (torch.tensor([value, 1.0]) for value in (actual, native, exact))
        return judge_float(actual, native, exact.double(), None, torch.float32).verdict

    assert judged(math.inf, math.nan, math.inf) == judged(math.nan, math.nan, math.inf) == "pass"
    assert judged(-math.inf, math.nan, math.inf) == judged(2.0, math.nan, 2.0) == "mismatch"


def test_infinities_do_not_widen_the_bound_and_match_by_sign(oracle):
    x = torch.tensor([0.0, 1.0, 2.0, 3.0])
    judge = oracle(lambda m, x: x.log(), x)
    assert verdict(judge, x.log()) == "pass"
    assert verdict(judge, x.log() * torch.tensor([1, 1, 1.1, 1])) == "mismatch"
    assert verdict(judge, x.log().abs()) == "mismatch"
    assert verdict(judge, x.log().nan_to_num(neginf=-3e38)) == "mismatch"


def test_overflow_follows_the_precision_of_the_case(oracle):
    x = torch.tensor([100.0, 1.0])
    assert verdict(oracle(lambda m, x: x.exp(), x), torch.tensor([math.inf, math.e])) == "pass"


def test_an_all_zero_output_is_judged_and_known_to_prove_nothing(oracle):
    judge = oracle(lambda m, x: x.relu(), -torch.rand(8) - 1)
    assert judge.zeros_would_pass()
    assert verdict(judge, torch.full((8,), 1e-3)) == "mismatch"
    assert not oracle(lambda m, x: x * 1e-9, torch.randn(8)).zeros_would_pass()
    assert not oracle(lambda m, x: torch.zeros_like(x), torch.randn(8)).zeros_would_pass()


@pytest.mark.parametrize(
    ("right", "wrong", "values"),
    [
        (torch.floor, torch.ceil, [1.0, 2.0, -3.0, 0.5, 2.25]),
        (torch.floor, lambda x: (x - 1e-6).floor(), [1.0, 2.0, -3.0]),
        (lambda x: x.remainder(3), lambda x: x.fmod(3), [6.0, -6.0, 3.0, -1.0]),
        (lambda x: x.remainder(3), lambda x: 3 - (-x).remainder(3), [6.0, 1.0]),
        (torch.round, lambda x: x.sign() * (x.abs() + 0.5).floor(), [0.5, 1.5, 2.5, -2.5]),
    ],
    ids=["floor_as_ceil", "floor_of_a_whole_number", "remainder_as_fmod", "six_modulo_three", "round_away"],
)
def test_a_discontinuity_does_not_widen_the_bound(oracle, right, wrong, values):
    x = torch.tensor(values)
    judge = oracle(lambda m, x: right(x), x)
    assert verdict(judge, right(x)) == "pass"
    assert verdict(judge, wrong(x)) == "mismatch"


def test_a_mask_that_is_a_plain_attribute_is_promoted_to_float64(oracle):
    q, mask = torch.randn(1, 2, 9, 8), torch.randn(9, 9) * 3
    judge = oracle(lambda m, q: F.scaled_dot_product_attention(q, q, q, m.mask), q, mask=mask)
    by_hand = ((q.double() @ q.double().mT) / math.sqrt(8) + mask.double()).softmax(-1) @ q.double()
    torch.testing.assert_close(judge._reference.exact[0].values[0], by_hand, rtol=1e-12, atol=1e-12)
    assert verdict(judge, by_hand.float()) == "pass"
    assert verdict(judge, F.scaled_dot_product_attention(q, q, q)) == "mismatch"


def test_references_that_disagree_grossly_do_not_stretch_the_bound():
    native, exact = torch.ones(4), torch.full((4,), 5.0, dtype=torch.float64)
    assert judge_float(native, native, exact, None, torch.float32).verdict == "pass"
    assert judge_float(native + 1, native, exact, None, torch.float32).verdict == "mismatch"


def test_half_precision_has_its_own_bound(oracle):
    x = torch.randn(64)
    assert verdict(oracle(lambda m, x: x.tanh(), x), x.tanh().half().float()) == "imprecise"
    judge = oracle(lambda m, x: x.tanh(), x, precision="float16")
    assert verdict(judge, x.half().float().tanh().half().float()) == "pass"
    assert verdict(judge, x.tanh() * 1.03) == "mismatch"


def test_integers_match_exactly_even_above_float32s_range(oracle):
    x = torch.tensor([2**24 + 1, 2**55 + 1])
    judge = oracle(lambda m, x: x + 2, x)
    assert verdict(judge, x + 2) == "pass"
    assert verdict(judge, x + torch.tensor([2, 1])) == "mismatch"


def test_shape_dtype_and_number_of_outputs_must_match(oracle):
    x = torch.randn(2, 3)
    judge = oracle(lambda m, x: -x, x)
    for outputs in ([(-x)[None]], [(-x).double()], [-x, -x], [], [None]):
        assert verdict(judge, *outputs) == "mismatch"


def test_an_empty_output_is_judged_on_shape_and_dtype(oracle):
    judge = oracle(lambda m, x: -x, torch.zeros(0, 3))
    assert verdict(judge, torch.zeros(0, 3)) == "pass"
    assert verdict(judge, torch.zeros(3, 0)) == "mismatch"


def test_any_of_several_right_indices_passes(oracle):
    x = torch.tensor([1.0, 7.0, 7.0, 3.0])
    argmax = oracle(lambda m, x: x.argmax(), x)
    assert [verdict(argmax, torch.tensor(at)) for at in range(5)] == ["mismatch", "pass", "pass", *["mismatch"] * 2]
    topk, values = oracle(lambda m, x: x.topk(2), x), torch.tensor([7.0, 7.0])
    assert verdict(topk, values, torch.tensor([2, 1])) == verdict(topk, values, torch.tensor([1, 2])) == "pass"
    assert verdict(topk, values, torch.tensor([1, 1])) == "mismatch"


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(-20, 20), st.integers(0, 49), st.integers(0, 1000))
def test_one_wrong_element_fails_at_any_scale(exponent, at, seed):
    values = (torch.rand(50, generator=torch.Generator().manual_seed(seed)) + 0.5) * 10.0**exponent
    wrong = values.clone()
    wrong[at] *= 1.001
    assert judge_float(values, values, values.double(), None, torch.float32).verdict == "pass"
    finding = judge_float(wrong, values, values.double(), None, torch.float32)
    assert finding.verdict == "imprecise"
    assert finding.worst.startswith(f"at [{at}]")


def test_a_single_quantized_operator_may_be_a_step_off_but_not_biased():
    step, model = 0.05, torch.randn(400)
    graph = (model / step).round() * step

    def agreement(actual):
        return judge_agreement([actual], [graph], [model], Lineage(8, 2), step).verdict

    assert agreement(graph + step * torch.randint(-1, 2, (400,))) == "pass"
    assert agreement(graph + step) != "pass"
    assert agreement(graph + 3 * step * (torch.arange(400) == 7)) != "pass"


def test_a_quantized_chain_is_bounded_by_its_own_noise():
    model = torch.randn(2000)
    graph = model + 0.02 * torch.randn(2000)

    def agreement(size):
        return judge_agreement([graph + size * torch.randn(2000)], [graph], [model], Lineage(8, 9), 0.01).verdict

    assert (agreement(0.02), agreement(0.3)) == ("pass", "mismatch")


@pytest.mark.parametrize(("db", "bits", "expected"), [(12, 8, "pass"), (8, 8, "quant_loss"), (8, 4, "pass")])
def test_the_floor_of_quantization_loss_follows_the_bit_width(db, bits, expected):
    model = torch.randn(100)
    graph = model * (1 + 10 ** (-db / 20))
    assert snr_db(graph, model) == pytest.approx(db, abs=1e-3)
    assert judge_loss([graph], [model], bits).verdict == expected
