"""The search, against backends that exist only as a rule about the graph."""

import pytest
import torch

from etsuite.reduce import cuts
from etsuite.reduce.search import NotFaithful, Search, same_failure
from etsuite.reports.results.record import Result
from etsuite.sketch.graph import is_channels_last

nn = torch.nn


def result(verdict, stage="compare", message=""):
    return Result(case="case", flow="npu", verdict=verdict, stage=stage, message=message)


def reduced(sketch, fails):
    search = Search(sketch, result("mismatch"), lambda s: result("mismatch" if fails(s) else "pass"), lambda _: None)
    search.run()
    return search.sketch


def operators(sketch):
    return [step.target.split(".")[1] for step in sketch.operators]


def has(name):
    return lambda sketch: name in operators(sketch)


def waves(x, times=16):
    for _ in range(times):
        x = x.sin()
    return x


def test_one_faulty_operator_among_many_takes_few_attempts(sketch_of):
    attempts = []
    sketch = sketch_of(lambda m, x: waves(waves(x, 37).erf(), 26), torch.randn(2))
    assert operators(reduced(sketch, lambda s: attempts.append(s) or has("erf")(s))) == ["erf"]
    assert len(attempts) <= 14  # two for each halving of 64, and the rounding


def test_of_two_faults_the_earlier_stays(sketch_of):
    sketch = sketch_of(lambda m, x: waves(waves(x.erf()).tanh()), torch.randn(2))
    assert operators(reduced(sketch, lambda s: has("erf")(s) or has("tanh")(s))) == ["erf"]


def test_operators_between_two_that_must_stay_connected_are_skipped(sketch_of):
    def connected(sketch):
        return {"erf", "tanh"} <= set(operators(sketch)) and len(sketch.samples[0]) == 1

    assert operators(reduced(sketch_of(lambda m, x: waves(x.erf(), 5).tanh(), torch.randn(2)), connected)) == [
        "erf",
        "tanh",
    ]


def test_what_is_left_gets_the_real_values_and_constants_stay_constant(sketch_of):
    x, weight = torch.randn(2, 3), nn.Parameter(torch.randn(3))
    cut = cuts.without(sketch_of(lambda m, x: x.exp() * m.weight.cos(), x, weight=weight), ["exp", "cos"])
    assert (list(cut.samples[0]), list(cut.constants)) == (["exp"], ["cos"])
    assert torch.equal(cut.samples[0]["exp"], x.exp())
    assert torch.equal(cut.constants["cos"].value, weight.cos())


@pytest.mark.parametrize("channels", [1, 3])
def test_a_memory_format_that_the_fault_needs_survives(sketch_of, channels):
    x = torch.randn(2, channels, 6, 4).clone(memory_format=torch.channels_last)
    sketch = sketch_of(lambda m, x: x.clone().flip(2).cos(), x)
    small = reduced(sketch, lambda s: has("flip")(s) and any(map(is_channels_last, s.tensors.values())))
    (tensor,) = small.tensors.values()
    assert (operators(small), tensor.shape, tensor.stride(1)) == (["flip"], (2, min(channels, 2), 2, 2), 1)


def test_a_permuted_view_is_not_taken_for_channels_last(sketch_of):
    sketch = sketch_of(lambda m, x: x.permute(0, 3, 1, 2).flip(2), torch.randn(2, 3, 4, 5))
    assert cuts.without(sketch, ["permute"]).samples[0]["permute"].is_contiguous()


def test_dimensions_that_belong_together_shrink_together(sketch_of):
    parts = {"conv": nn.Conv2d(16, 16, 3), "norm": nn.BatchNorm2d(16)}
    sketch = sketch_of(lambda m, x: m.norm(m.conv(x)), torch.randn(1, 16, 16, 16), **parts)
    small = reduced(sketch, lambda s: len(s.operators) == 2 and s.tensors["conv_weight"].shape[1:] == (16, 3, 3))
    assert small.tensors["x"].shape == (1, 16, 3 + 1, 3 + 1)
    assert small.tensors["conv_weight"].shape == (2, 16, 3, 3)


def test_a_size_given_as_an_argument_shrinks_with_its_tensor(sketch_of):
    small = reduced(sketch_of(lambda m, x: x.view(1, 50), torch.randn(50)), has("view"))
    assert small.steps[0].args[1] == [1, 2]


def test_indices_follow_a_table_that_shrinks(sketch_of):
    sketch = sketch_of(lambda m, x: m.table(x), torch.tensor([999, 500]), table=nn.Embedding(1000, 2))
    small = reduced(sketch, has("embedding"))
    assert (small.tensors["table_weight"].shape, small.tensors["x"].tolist()) == ((2, 2), [1, 0])


def test_the_values_that_show_the_fault_are_kept(sketch_of):
    sketch = sketch_of(lambda m, x: x.abs(), torch.tensor([1.0] * 15 + [-1.234]))
    small = reduced(sketch, lambda s: bool((s.tensors["x"] < 0).any()))
    assert small.tensors["x"].tolist() == pytest.approx([1.0, -1.2])


@pytest.mark.parametrize("needs_them", [False, True])
def test_dynamic_shapes_stay_only_if_the_fault_needs_them(sketch_of, needs_them):
    shapes = ({0: torch.export.Dim("n", max=9)},)
    inputs = [torch.randn(size, 2) for size in (3, 9, 5)]
    sketch = sketch_of(lambda m, x: x.sin().view(x.shape[0] * 2).cos(), *inputs, dynamic_shapes=shapes)
    small = reduced(sketch, lambda s: has("view")(s) and (bool(s.dynamic_sizes()) or not needs_them))
    assert (operators(small), len(small.samples)) == (["view"], 1 + needs_them)
    assert (len(small.steps) > 1) == needs_them  # those that compute the size


def test_state_keeps_more_than_one_call(sketch_of):
    x = torch.randn(2)
    sketch = sketch_of(lambda m, x: m.total.add_(x.sin()).cos(), x, x, x, total=torch.zeros(2))
    small = reduced(sketch, has("add_"))
    assert (operators(small), small.trace.state, len(small.samples)) == (["add_"], ["total"], 2)


def test_a_failure_that_the_sketch_does_not_have_is_refused(sketch_of):
    with pytest.raises(NotFaithful):
        reduced(sketch_of(lambda m, x: waves(x), torch.randn(2)), lambda _: False)


@pytest.mark.parametrize(
    ("known", "found", "same"),
    [
        (("error", "lower", "no rank 5 in add_3"), ("error", "lower", "no rank 6 in add_1"), True),
        (("error", "lower", "no rank 5"), ("error", "lower", "bad stride"), False),
        (("error", "lower", "no rank 5"), ("error", "run", "no rank 5"), False),
        (("crash", "run", "died of SIGSEGV"), ("crash", "run", "died of SIGABRT: free(): invalid size"), True),
        (("crash", "run", "died of SIGSEGV"), ("crash", "run", "died of SIGFPE"), False),
        (("imprecise",), ("mismatch",), True),
        (("mismatch",), ("imprecise",), False),
        (("mismatch",), ("quant_loss",), False),
    ],
)
def test_the_search_does_not_slip_to_another_failure(known, found, same):
    assert same_failure(result(*known), result(*found)) == same
