"""Settings in --flow, and recipes as flows."""

import dataclasses

import pytest

from etsuite import HostRuntime, Option, TestFlow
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


def mine(**fields):
    """A registry with a user's copy of the U55 flow."""
    return Registry([dataclasses.replace(Registry().flows["arm_ethos_u55"], name="mine", **fields)])


def test_an_option_keeps_the_fields_that_the_user_replaced():
    runner = HostRuntime()
    (flow,) = mine(runner=runner, timeout=7.0).select(["mine+macs=64"])
    assert (flow.name, flow.runner is runner, flow.timeout) == ("mine+macs=64", True, 7.0)
    assert "ethos-u55-64" in repr(flow.partitioner)


def test_an_option_that_would_replace_the_users_field_is_refused():
    with pytest.raises(UsageError, match="mine has a quantizer of its own, and per_channel=false would replace it"):
        mine(quantizer=object).select(["mine+per_channel=false"])


def test_an_option_that_nothing_applies_is_refused():
    with pytest.raises(UsageError, match="Make it with with_options"):
        Registry([TestFlow("mine", backend="mine", options=[Option("cores", [1, 2])])]).select(["mine+cores=2"])


def test_a_glob_does_not_pass_over_a_broken_plugin():
    registry = Registry()
    registry.broken["arm_next"] = "no SDK"
    assert [flow.name for flow in registry.select(["port*"])] == ["portable"]
    with pytest.raises(UsageError, match="the plugin arm_next is broken: no SDK"):
        registry.select(["arm*"])


def test_webgpu_takes_only_what_its_runtime_has(run, function):
    import torch

    model = function(lambda x: torch.nn.functional.gelu(x.sigmoid()))
    result = run("webgpu", lambda: (model, (torch.randn(4, 8),)))
    assert (result.verdict, result.evidence) == ("lowered", "none")
    assert (list(result.delegated_ops), list(result.cpu_ops)) == (["aten.sigmoid.default"], ["aten.gelu.default"])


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
