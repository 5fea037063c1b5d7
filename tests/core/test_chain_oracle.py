"""The bounds that are derived for each quantized chain."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from etsuite import HostRuntime
from etsuite.oracle.quantized import judge_chain
from etsuite.reduce.check import check_source
from etsuite.reports.results.record import Result

STEP = 0.02
GRAPH = torch.linspace(-100, 100, 400).round() * STEP
FIRST_HALF = torch.arange(400) < 200


def verdict(error_in_steps, *moves_in_steps):
    runs = ([GRAPH + STEP * move] for move in moves_in_steps)
    return judge_chain([GRAPH + STEP * error_in_steps], [GRAPH], runs, 8, STEP).verdict


def one_element(at, steps):
    return steps * (torch.arange(400) == at)


def test_an_element_may_be_as_far_off_as_the_roundings_move_that_element():
    moves = 3.0 * (torch.arange(400) < 10)
    assert verdict(one_element(7, 3), moves) == "pass"
    assert verdict(one_element(300, 2), moves) == "pass"
    assert verdict(one_element(300, 3), moves) != "pass"


def test_where_the_roundings_give_noise_another_draw_of_it_passes():
    generator = torch.Generator().manual_seed(0)
    noise = [(4 * torch.randn(400, generator=generator)).round() for _ in range(32)]
    assert {verdict(error, *noise[:12]) for error in noise[12:]} == {"pass"}


def test_a_result_may_lean_only_as_far_as_the_roundings_do():
    assert verdict(1.0 * FIRST_HALF, 1.0 * ~FIRST_HALF) == "pass"
    assert verdict(1.0 * FIRST_HALF, one_element(7, 1)) != "pass"


@pytest.mark.parametrize("seed", range(2))
def test_roundings_that_a_right_backend_makes_otherwise_are_no_failure(run_case, module, seed):
    def forward(m, x):
        ties = F.avg_pool2d(x, 2).sum((2, 3))
        rounded_twice = torch.maximum(x, m.floor).relu()
        never_rounded = x * 0.3 + 0.05 - 0.02
        return ties, rounded_twice, never_rounded

    def build():
        return module(forward, floor=nn.Parameter(torch.rand(4, 1, 1) - 0.3)), torch.randn(2, 4, 12, 12)

    result = run_case("arm_tosa_int", build, seed=seed)
    assert result.verdict == "pass", result.message


class TooLoud(HostRuntime):
    def run(self, trial, samples):
        return [[1.02 * output for output in row] for row in super().run(trial, samples)]


def test_a_small_gain_in_a_real_chain_fails(run_case, registry):
    def build():
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 8)), torch.randn(32, 8)

    flow = registry.select(["xnnpack_static_int8"])[0]
    assert run_case(flow, build).verdict == "pass"
    assert run_case(dataclasses.replace(flow, runner=TooLoud()), build).verdict == "imprecise"


def test_a_clamp_that_the_backend_fuses_before_it_rounds_is_no_failure(run_case, module):
    def build():
        model = module(lambda m, x: m.conv(x).clamp(0, 6) + x.abs() / 8, conv=nn.Conv2d(4, 4, 1))
        return model, torch.randn(2, 4, 12, 12)

    result = run_case("xnnpack_static_int8", build)
    assert result.verdict == "pass", result.message


def test_a_script_fails_on_errors_of_one_step_that_cancel_in_the_mean():
    wrong = GRAPH + STEP * (1 - 2.0 * FIRST_HALF)
    finding = judge_chain([wrong], [GRAPH], [], 8, STEP)
    saved = {"actual": [[wrong]], "expected": [[GRAPH]], "bits": [8], "steps": [STEP], "roundings": [4]}
    result = Result(case="c", flow="f", verdict=finding.verdict, stage="compare", bound_ratio=finding.ratio)
    exec(check_source(saved, result), script := {})
    script["check"]([GRAPH + STEP * one_element(7, 1)], [GRAPH])
    with pytest.raises(AssertionError, match="RMS error"):
        script["check"]([wrong], [GRAPH])
