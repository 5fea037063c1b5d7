import dataclasses
import itertools
import math

import msgspec
import pytest
import torch
from torch import nn

from etsuite import Case, Subject
from etsuite.explain.layers import jobs as layers
from etsuite.explain.layers.report import write_setup
from etsuite.explain.layers.search import smallest_set
from etsuite.pipeline.job import Job, Listener

XNNPACK, ARM = "xnnpack_static_int8", "arm_tosa_int"


class Spiky(nn.Module):
    """One hidden feature is 1000, so that a step is about 4, and the others round to nothing."""

    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8, bias=False)
        with torch.no_grad():
            self.up.weight[0], self.up.bias[0], self.down.weight[:, 0] = 0, 1000, 0

    def forward(self, x):
        return self.down(self.act(self.up(x)).view(-1, 16))


class TwoSpikes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.bad, self.worse, self.last = nn.Linear(8, 8), Spiky(), Spiky(), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.last(self.worse(self.bad(self.first(x))))


class Scaled(nn.Module):
    """The same harm from operators that have no module."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("gain", torch.tensor([1000.0] + [1.0] * 7))

    def forward(self, x):
        return self.linear(x) * self.gain * self.gain.reciprocal()


class Prequantized(nn.Module):
    def forward(self, x):
        ops, params = torch.ops.quantized_decomposed, (0.05, 0, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *params), *params).tanh()


def case_of(make):
    def build():
        torch.manual_seed(0)
        return Subject(make(), [(torch.randn(32, 8),) for _ in range(2)])

    return Case("model", build)


@pytest.fixture(scope="module")
def job(registry):
    return lambda flow, make, **changes: Job(case_of(make), dataclasses.replace(registry.select([flow])[0], **changes))


@pytest.fixture(scope="module", params=[XNNPACK, ARM])
def two_spikes(request, pool, job):
    shown = []
    return layers.explain_layers(pool, job(request.param, TwoSpikes), shown.append), shown


def test_it_finds_layers_of_which_none_gains_anything_by_itself(two_spikes):
    report, _ = two_spikes
    found = report.float_layers
    assert report.snr_db < 3 and max(layer.gain_db for layer in report.layers) < 3
    assert sorted(layer.module for layer in found.layers) == ["bad.down", "bad.up", "worse.down", "worse.up"]
    assert (found.reached, found.verdict) == (True, "pass") and found.snr_db > 20 and found.delegated_ops


def test_the_estimate_is_what_quantizing_again_gives(two_spikes):
    found = two_spikes[0].float_layers
    assert found.estimated_db == pytest.approx(found.graph_snr_db, abs=0.01)


def test_a_backend_that_trusts_its_quantizers_marks_still_runs_the_float_layers(pool, job):
    found = layers.explain_layers(pool, job("cortex_m", TwoSpikes, backend="arm")).float_layers  # to share a worker
    assert (found.reached, found.verdict, len(found.layers)) == (True, "pass", 4)


def test_a_layer_has_the_range_and_scale_that_explain_its_loss(two_spikes):
    by_module = {layer.module: layer for layer in two_spikes[0].layers}
    output = next(found for found in by_module["bad.up"].ranges if found.role == "output")
    assert (output.low, output.high, output.scale) == (0, 1000, pytest.approx(1000 / 255, rel=0.01))
    assert by_module["bad.down"].snr_db < 3 < 30 < by_module["first"].snr_db
    assert "bad.act" not in by_module  # it is fused to the layer before it


def test_the_text_and_the_json_hold_the_answer(two_spikes):
    report, shown = two_spikes
    text, rows = layers.render(report), msgspec.to_builtins(report.layers)
    assert all(line in text for line in report.float_layers.setup.splitlines()) and "Checked" in text
    assert {"module", "op", "snr_db", "gain_db"} <= set(rows[0])
    assert [row["gain_db"] for row in rows] == sorted((row["gain_db"] for row in rows), reverse=True)
    assert f"ranking layers: measuring layer 2 of {len(rows)}" in shown


def snr_when_pasted(setup):
    """As a user would get it, with nothing of etsuite."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    subject = case_of(Scaled).build()
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    exec(setup, {"quantizer": quantizer})
    prepared = prepare_pt2e(torch.export.export(subject.module, subject.samples[0]).module(), quantizer)
    inputs = [x for (x,) in subject.samples]
    for x in inputs:
        prepared(x)
    converted = convert_pt2e(prepared)
    with torch.no_grad():
        got, wanted = (torch.cat([model(x) for x in inputs]) for model in (converted, subject.module))
    return 20 * math.log10(wanted.norm() / (got - wanted).norm())


def test_the_lines_work_when_pasted_and_name_functional_operators(pool, job):
    plain, listener = job(XNNPACK, Scaled), Listener()
    found = layers.explain_layers(pool, plain).float_layers
    assert sorted((layer.module, layer.node) for layer in found.layers) == [("", "mul"), ("", "mul_1")]
    # In a worker, which has the backend imported already.
    paste = ("paste", lambda trial: trial.attach("snr", snr_when_pasted(found.setup)))
    pool.run_once(dataclasses.replace(plain, stages=(paste,)), listener=listener)
    assert listener.attachments["snr"] == pytest.approx(found.graph_snr_db, abs=0.01)


def stack():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def test_a_model_that_meets_the_target_gets_a_ranking_and_no_advice(pool, job):
    report = layers.explain_layers(pool, job(XNNPACK, stack))
    assert report.snr_db == pytest.approx(pool.run_once(job(XNNPACK, stack)).snr_db, abs=0.2)
    assert sorted(layer.module for layer in report.layers) == ["0", "2"] and report.float_layers is None


def test_an_input_that_the_model_writes_to_counts_as_an_output(pool, job):
    class Writing(Scaled):
        def forward(self, x):
            x.copy_(super().forward(x.tanh()))
            return torch.ones(1)

    report = layers.explain_layers(pool, job(XNNPACK, Writing))
    assert report.snr_db < 10 and report.float_layers.reached


def test_scales_that_are_chosen_at_run_time_are_estimated_too(pool, job):
    found = layers.explain_layers(pool, job("xnnpack_dynamic_int8_per_channel", stack), target_db=43).float_layers
    (layer,) = found.layers
    assert found.estimated_db == pytest.approx(found.graph_snr_db, abs=0.01)
    assert [(tensor.role, tensor.scale is None) for tensor in layer.ranges] == [("input", True), ("weight", False)]


def test_a_backend_that_is_wrong_fails_the_check(pool, job):
    def run_and_negate(trial):
        from etsuite.pipeline import stages

        stages.run(trial)
        for row in trial.outputs:
            row[0].neg_()

    report = layers.explain_layers(pool, job(XNNPACK, Scaled, stages={"run": run_and_negate}))
    found, text = report.float_layers, layers.render(report)
    assert (found.reached, found.verdict, len(found.layers)) == (False, "mismatch", 2)
    assert "the check failed" in text and "Checked" not in text


def test_a_set_that_falls_short_gives_way_to_one_that_makes_up_for_it():
    layer = layers.Layer(module="", op="", node="", snr_db=0, gain_db=0, alone_db=0, ranges=[])
    proposals = [
        layers.FloatLayers(layers=[layer] * size, setup="", estimated_db=estimate, smallest=False)
        for size, estimate in enumerate([20.1, 20.3, 21.0, 25.0], 1)
    ]

    def check(proposal):
        return msgspec.structs.replace(proposal, verdict="pass", snr_db=proposal.estimated_db - 0.5)

    found = layers._first_that_holds(proposals, check, 20)
    assert (len(found.layers), found.fell_short) == (3, {1: pytest.approx(19.6)})


@pytest.mark.parametrize(
    ("flow", "make", "changes", "said"),
    [
        ("xnnpack_dynamic_int8_int4_weights", Scaled, {}, "quantizes in its own way"),
        (XNNPACK, Scaled, {"stages": {"quantize": lambda trial: None}}, "does not give its quantizer to prepare_pt2e"),
        (XNNPACK, Prequantized, {}, "came quantized"),
        (XNNPACK, nn.Tanh, {}, "rounded nothing"),
        (XNNPACK, lambda: nn.Linear(3, 3), {}, "invalid at reference"),
    ],
)
def test_it_says_why_there_is_no_ranking(pool, job, flow, make, changes, said):
    report = layers.explain_layers(pool, job(flow, make, **changes))
    assert not report.layers and said in layers.render(report)


def test_it_says_when_no_set_reaches_the_target(pool, job):
    report = layers.explain_layers(pool, job(XNNPACK, Scaled), target_db=400)
    assert report.float_layers is None and "No set of layers reaches the target" in layers.render(report)


def test_the_search_finds_a_smaller_set_than_its_order_suggests():
    assert smallest_set([range(6)], lambda chosen: {0, 1, 2} <= chosen or {4, 5} <= chosen) == ([4, 5], True)


def test_the_search_does_not_claim_the_smallest_set_without_trying_the_others():
    assert smallest_set([range(50)], lambda chosen: {3, 20, 41} <= chosen) == ([3, 20, 41], False)


def test_odd_module_names_stay_text_in_the_lines():
    names = ['say "hi"', "back\\slash", "two\nlines", "größe", *map("".join, itertools.permutations("abcd"))]
    scope = {"quantizer": type("Quantizer", (), {"prepare_obs_or_fq_callback": None})()}
    exec(write_setup(names, []), scope)
    assert scope["FLOAT_MODULES"] == names
