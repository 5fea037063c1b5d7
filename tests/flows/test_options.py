"""Settings in --flow, and recipes as flows."""

import pytest

from etsuite.flow.registry import Registry, UsageError


def test_the_name_carries_what_is_not_the_default():
    (flow,) = Registry().select(["ARM_ETHOS_U55+per-channel=False+memory_mode=shared_sram+MACS=64"])
    assert flow.name == "arm_ethos_u55+macs=64+per_channel=false"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("arm_ethos_u55+macs=100", "macs cannot be 100. Choose from 128, 32, 64, 256"),
        ("arm_ethos_u55+mac=64", "no option mac. Its options are macs, memory_mode, system_config, per_channel"),
        ("arm_ethos_u55+macs=64+macs=32", "macs is given twice"),
        ("arm_ethos_u55:macs=64", r"NAME\+OPTION=VALUE"),
        ("portable+macs=64", "It has no options"),
        ("recipe:xnnpack_fp23", "Did you mean xnnpack_fp32"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_choices(spec, message):
    with pytest.raises(UsageError, match=message):
        Registry().select([spec])


def test_fewer_macs_take_more_cycles(run):
    small, large = (run(f"arm_ethos_u55+macs={macs}", "conv") for macs in (32, 256))
    assert (small.verdict, small.flow, large.verdict) == ("pass", "arm_ethos_u55+macs=32", "pass")
    assert small.metrics["vela_cycles"] > large.metrics["vela_cycles"]


@pytest.mark.parametrize(
    ("name", "quantized", "snr"),
    [("xnnpack_fp32", None, (100, 301)), ("xnnpack_pt2e_int8_static_per_channel", 1, (30, 55))],
)
def test_a_recipe_is_judged_at_its_own_precision(run, name, quantized, snr):
    result = run(f"recipe:{name}", "linear")
    assert (result.verdict, result.quantized_ops, result.delegates) == ("pass", quantized, 1), result.message
    assert snr[0] < result.snr_db < snr[1]
