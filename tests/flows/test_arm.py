import dataclasses
import time
from functools import partial

import pytest
import torch

from etsuite.evaluator.nodes import op_name
from etsuite.flows.arm import arm_flow, specs
from etsuite.flows.arm.runner import ArmRunner
from etsuite.pipeline.job import DEFAULT_STAGES
from etsuite.reports.catalogue.causes import whose_fault

pytest.importorskip("tosa_reference_model")
pytest.importorskip("ethosu")

tosa_int = partial(arm_flow, "mine", partial(specs.tosa, "TOSA-1.0+INT"))


def per_channel_weights(trial):
    return {"per_channel": sum("dequantize_per_channel" in op_name(node) for node in trial.program.graph.nodes)}


def zero_points(result):
    return [pair.zero_point for pair in (*result.input_quant, *result.output_quant)]


@pytest.mark.parametrize("flow", ["arm_ethos_u55", "arm_ethos_u85"])
def test_ethos_u_records_what_vela_estimates(run, flow):
    result = run(flow, "conv")
    assert (result.verdict, result.evidence, result.quantized_ops) == ("pass", "emulator", 1)
    assert result.metrics["vela_cycles"] > 0
    assert result.metrics["vela_sram_bytes"] >= 3 * 8 * 8  # the input
    assert result.metrics["vela_flash_bytes"] >= 4 * 3 * 3 * 3  # the weights


def test_sram_and_flash_follow_the_memory_mode(run):
    def figures(mode):
        return run(arm_flow("mine", partial(specs.ethos_u, "ethos-u85-128", memory_mode=mode)), "linear").metrics

    shared, only, dedicated = map(figures, ("Shared_Sram", "Sram_Only", "Dedicated_Sram_384KB"))
    weights = shared["vela_flash_bytes"]
    assert weights >= 64 * 16
    assert (only["vela_flash_bytes"], dedicated["vela_flash_bytes"]) == (0, weights)
    assert only["vela_sram_bytes"] >= 64 * 16 + 4 * 64  # the weights and the input
    assert dedicated["vela_dram_bytes"] >= 4 * 64
    assert "vela_dram_bytes" not in shared


def test_tight_memory_makes_vela_run_layers_in_stripes_and_the_answer_stays_right(run):
    def build():
        layers = torch.nn.Conv2d(3, 48, 1), torch.nn.Conv2d(48, 48, 3, groups=48), torch.nn.Conv2d(48, 4, 1)
        return torch.nn.Sequential(*layers), (torch.randn(1, 3, 40, 40),)

    result = run("arm_ethos_u55+arena_kb=32", build)
    assert (result.verdict, result.evidence) == ("pass", "emulator"), result.message
    assert result.metrics["vela_sram_bytes"] < 48 * 40 * 40  # what the first layer gives


def test_16_bit_activations_are_held_to_16_bits(run, registry):
    class Rounding(ArmRunner):
        def run(self, trial, samples):
            rows = super().run(trial, samples)
            step = float(rows[0][0].abs().max()) / 128
            return [[(value / step).round() * step for value in row] for row in rows]

    flow = registry.flows["arm_tosa_int_a16w8"]
    result = run(flow, "add")
    assert (result.verdict, result.snr_db > 70) == ("pass", True), result.message
    assert run(dataclasses.replace(flow, runner=Rounding()), "add").verdict == "mismatch"


def test_a_float16_output_is_held_to_the_steps_that_it_can_have(run, registry):
    class TooLarge(ArmRunner):
        def run(self, trial, samples):
            return [[value * 1.005 for value in row] for row in super().run(trial, samples)]

    def build():
        return torch.nn.Conv2d(4, 6, 3).half(), (torch.randn(1, 4, 8, 8).half(),)

    flow = registry.flows["arm_tosa_int_a16w8"]
    result = run(flow, build)
    assert result.verdict == "pass", result.message
    assert run(dataclasses.replace(flow, runner=TooLarge()), build).verdict in ("imprecise", "mismatch")


def test_u65_keeps_its_activations_in_dram(run):
    result = run("arm_ethos_u65", "conv")
    assert (result.verdict, result.metrics["vela_dram_bytes"] > 0) == ("pass", True)


def test_a_quantizer_of_ones_own_is_used(run):
    own = partial(specs.quantizer, partial(specs.tosa, "TOSA-1.0+INT"), False, False)
    result = run(tosa_int(quantizer=own), "conv", probe=per_channel_weights)
    assert (result.verdict, result.metrics["per_channel"]) == ("pass", 0)


def test_a_model_that_is_too_large_for_the_board_does_not_pass(run):
    result = run("arm_ethos_u55", lambda: (torch.nn.Conv2d(1, 32, 1), (torch.randn(1, 1, 260, 260),)))
    assert (result.verdict, result.stage, whose_fault(result)) == ("error", "lower", "case")
    assert result.message.endswith("the board's runner has 2,097,152")


@pytest.mark.parametrize("per_channel", [True, False])
def test_per_channel_chooses_how_weights_are_scaled(run, per_channel):
    result = run(tosa_int(per_channel=per_channel), "conv", probe=per_channel_weights)
    assert (result.verdict, bool(result.metrics["per_channel"])) == ("pass", per_channel)


@pytest.mark.parametrize(("symmetric_io", "expected"), [(False, -128), (True, 0)])
def test_symmetric_io_moves_the_zero_points_of_positive_data_to_0(run, symmetric_io, expected):
    result = run(tosa_int(symmetric_io=symmetric_io), "add")
    assert (result.verdict, zero_points(result)) == ("pass", [expected] * 3)


def test_without_serialize_the_delegate_runs_and_no_program_is_written(run):
    result = run(tosa_int(serialize=False, quantized_io=True), "add")
    assert (result.verdict, result.pte_sha256) == ("pass", None)


def test_portable_fallback_decides_what_a_leftover_operator_means(run):
    allowed, refused = (run(tosa_int(portable_fallback=value), "add_and_topk") for value in (True, False))
    assert (allowed.verdict, allowed.credited, list(allowed.cpu_ops)) == ("pass", ["add"], ["aten.topk.default"])
    assert refused.verdict == "unsupported"
    assert "aten.topk.default" in refused.message


def test_a_rejected_graph_is_told_by_its_cause_and_starts_no_debugger(run, function):
    result = run(
        arm_flow("mine", partial(specs.tosa, "TOSA-1.0+FP"), quantize=False),
        lambda: (function(torch.relu), (torch.ones(0, 3),)),
    )
    assert (result.verdict, result.stage) == ("error", "run")
    assert "allocateTensor" in result.message
    assert "failed to invoke gdb" in result.log


def test_int32_for_int64_is_intended_and_the_values_are_still_judged(run, function):
    assert run(tosa_int(), lambda: (function(torch.neg), (torch.arange(6),))).verdict in ("pass", "fallback")
    too_large = run(tosa_int(), lambda: (function(torch.neg), (torch.arange(6) + 2**40,)))
    assert (too_large.verdict, whose_fault(too_large)) == ("mismatch", "quantizer")
    undeclared = run(tosa_int(output_dtypes={}), lambda: (function(torch.neg), (torch.arange(6),)))
    assert undeclared.message.endswith("output 0 has dtype torch.int32, expected torch.int64")


def test_a_scalar_that_the_quantizer_truncated_is_not_blamed_on_the_backend(run, function):
    result = run(tosa_int(), lambda: (function(lambda x: x >= 0.5), (torch.arange(-2, 3, dtype=torch.int32),)))
    assert (result.verdict, whose_fault(result)) == ("mismatch", "quantizer")


def test_timeout_is_the_time_limit_of_a_case(run):
    stall = (*DEFAULT_STAGES[:2], ("stall", lambda _: time.sleep(60)))
    result = run(tosa_int(timeout=1), "add", stages=stall)
    assert result.verdict == "timeout" and result.message.startswith("no result within 1 s.")
