"""A user's own model: its requirements, its float model, and its time limit."""

import copy
import dataclasses
import math
import time

import pytest
import torch
from torch import nn

from etsuite import Case, Subject
from etsuite.explain.layers.jobs import explain_layers
from etsuite.flows.xnnpack import int8_quantizer
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.pipeline.own_code import own_code
from etsuite.reports.results.record import Result
from etsuite.reports.results.requirements import Goal, missed_goals, parse_goal
from etsuite.reports.results.signatures import fingerprint, has_message
from etsuite.steps.quantizing import quantize_module


def scored(**fields):
    return Subject(nn.Linear(8, 4), [(torch.randn(2, 8),)], score=lambda *_: {"accuracy": 0.9}, **fields)


@pytest.mark.parametrize("text", ["accuracy>=0.95", " accuracy >= .95\r\n", "accuracy>=95e-2"])
def test_a_requirement_may_be_typed_loosely(text):
    assert parse_goal(text) == Goal("accuracy", ">=", 0.95)


@pytest.mark.parametrize("text", ["accuracy>0.95", "accuracy", ">=1", "sram<=4kB", "accuracy>=nan", "a>=1<=2", "a=>1"])
def test_a_malformed_requirement_shows_the_form(text):
    with pytest.raises(ValueError, match="then >= or <="):
        Subject(nn.ReLU(), [()], require=[text])


def test_a_limit_itself_is_met_and_nan_is_not():
    result = Result(case="c", flow="f", verdict="pass", pte_bytes=100, metrics={"Accuracy": math.nan})
    assert list(map(str, missed_goals(result, ["pte_bytes<=100", "pte_bytes>=100", "accuracy<=1"]))) == ["Accuracy<=1"]


def test_a_known_miss_excuses_no_other_and_no_lost_delegation():
    def unmet(*goals, delegates=1):
        return Result(case="c", flow="f", verdict="unmet", unmet=list(goals), delegates=delegates, evidence="runtime")

    known = fingerprint(unmet("a>=1"))
    assert has_message(unmet("a>=1"), known)
    assert not has_message(unmet("a>=1", "b<=2"), known) and not has_message(unmet("a>=1", delegates=0), known)


def test_a_right_program_that_misses_a_goal_is_unmet(run_case):
    result = run_case("xnnpack", lambda: scored(require=["accuracy>=0.95", "snr_db>=60"]), require=("pte_bytes<=10",))
    assert (result.verdict, result.at_fault, result.unmet) == ("unmet", "case", ["accuracy>=0.95", "pte_bytes<=10"])
    assert result.message.startswith("accuracy is 0.9, which misses accuracy>=0.95; ") and result.fails_run
    assert run_case("xnnpack", lambda: scored(require=["accuracy>=0.9"])).verdict == "pass"


def test_a_misspelt_metric_lists_the_real_ones(run_case):
    result = run_case("xnnpack", scored, require=("acuracy>=0.5",))
    assert result.verdict == "invalid" and result.message.endswith("This result has: accuracy, pte_bytes, snr_db")


def test_wrong_numbers_are_not_called_unmet(run_case):
    class Alpha(nn.Linear):
        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight, alpha=2.0)

    assert (
        run_case("xnnpack", lambda: (Alpha(4, 4), (torch.randn(3, 4),)), require=("snr_db>=60",)).verdict == "mismatch"
    )


def came_quantized(range_seen, with_float=True):
    """Return a subject whose module was calibrated on inputs that are `range_seen` times as large as the real ones."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16)).eval()
    model[1].running_var.uniform_(0.5, 2)
    image = torch.randn(4, 3, 8, 8)
    exported = torch.export.export(model, (image,)).module()
    module = quantize_module(exported, int8_quantizer(), lambda prepared: prepared(range_seen * image))

    def score(backend, reference):
        return {"from_float": float((reference[0][0] - model(image)).abs().max())}

    return Subject(module, [(image,)], score=score, float_model=model if with_float else None)


def test_a_bad_calibration_is_a_loss_once_the_float_model_is_given(run_case):
    result = run_case("xnnpack", lambda: came_quantized(0.01))
    assert (result.verdict, result.at_fault, result.metrics) == ("quant_loss", "quantizer", {"from_float": 0.0})
    right = run_case("xnnpack", lambda: came_quantized(1.0))
    assert (right.verdict, right.unchecked) == ("pass", []) and 25 < right.snr_db < 60


def trained_quantized():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e

    model, image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), torch.randn(4, 3, 8, 8)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_qat=True))
    prepared = quantize_pt2e.prepare_qat_pt2e(torch.export.export(copy.deepcopy(model), (image,)).module(), quantizer)
    for _ in range(40):  # until the batch norms of both have settled
        prepared(image), model(image)
    module = move_exported_model_to_eval(quantize_pt2e.convert_pt2e(prepared))
    return Subject(module, [(image,)], float_model=model.eval())


def test_a_model_from_quantization_aware_training_is_held_to_its_float_model(run_case):
    result = run_case("xnnpack", trained_quantized)
    assert (result.verdict, result.message) == ("pass", "") and 10 < result.snr_db < 60


def test_without_a_float_model_there_is_no_snr(run_case):
    result = run_case("xnnpack", lambda: came_quantized(0.01, with_float=False))
    assert (result.verdict, result.snr_db, result.cosine, result.max_error) == ("pass", None, None, None)
    assert "float_model" in result.unchecked[0] and "from_float" in result.metrics


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: scored(float_model=nn.Linear(8, 4)), "has no dequantize node"),
        (lambda: dataclasses.replace(came_quantized(1.0), float_model=nn.Flatten()), "has shape [4, 192], expected"),
    ],
)
def test_a_float_model_that_does_not_fit_is_refused(run_case, build, said):
    result = run_case("xnnpack", build)
    assert result.verdict == "invalid" and said in result.message


def test_the_layers_of_a_model_that_came_quantized_are_ranked(pool, registry):
    job = Job(Case("case", lambda: came_quantized(0.01)), registry.select(["xnnpack"])[0])
    report = explain_layers(pool, job, came_quantized=True)
    assert report.snr_db < 3 and report.note == ""
    assert {layer.module for layer in report.layers} >= {"0", "4"}
    assert any(found.role == "weight" for layer in report.layers for found in layer.ranges)


def waiting(seconds, in_own_code=False):
    def stage(trial):
        with own_code() if in_own_code else torch.no_grad():
            time.sleep(seconds)

    return (*DEFAULT_STAGES[:2], ("wait", stage))


@pytest.fixture(scope="module")
def one_second(registry):
    return dataclasses.replace(registry.select(["xnnpack"])[0], timeout=1.0)


def test_the_default_limit_follows_the_size_of_the_model(run_case, one_second):
    small = run_case(one_second, scored, stages=waiting(1.6))
    assert small.verdict == "timeout" and small.message.endswith("raise the limit with --timeout")
    large = run_case(one_second, lambda: (nn.Linear(4096, 6000), (torch.randn(1, 4096),)), stages=waiting(1.6))
    assert large.verdict == "not_run"


def test_the_time_of_etsuite_is_not_counted(run_case, one_second):
    assert run_case(one_second, scored, stages=waiting(1.6, in_own_code=True)).verdict == "not_run"
