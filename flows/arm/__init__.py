"""Arm's backends: TOSA, Ethos-U and VGF."""

from collections.abc import Callable
from functools import partial
from typing import Any

from etsuite.flow.definition import TestFlow, needs_module
from etsuite.flows._common import install_extra, shipped_expectations, static_shapes_only, warm_up
from etsuite.flows.arm import specs, vgf
from etsuite.flows.arm.lowering import lower
from etsuite.flows.arm.runner import ArmRunner

_TOSA_TOOLS = needs_module("tosa_reference_model", install_extra("arm"))
_VELA = needs_module("ethosu", install_extra("arm"))


def arm_flow(
    name: str,
    compile_spec: Callable[[], Any],
    *,
    quantize: bool = True,
    per_channel: bool = True,
    symmetric_io: bool = False,
    serialize: bool = True,
    portable_fallback: bool = True,
    timeout: float = 300.0,
    **options: Any,
) -> TestFlow:
    """`compile_spec` makes a Tosa-, EthosU- or VgfCompileSpec. `options` are those of `TestFlow`."""
    defaults: dict[str, Any] = {
        "runner": ArmRunner(),
        "stages": {"lower": lower},
        "limits": [static_shapes_only("TOSA 1.0 has static shapes only")],
        "requires": [_TOSA_TOOLS],
        "preload": warm_up,
        "expectations": shipped_expectations(name),
    }
    return TestFlow(
        name,
        backend="arm",
        partitioner=partial(specs.partitioner, compile_spec),
        quantizer=partial(specs.quantizer, compile_spec, per_channel, symmetric_io) if quantize else None,
        serialize=serialize,
        portable_fallback=portable_fallback,
        timeout=timeout,
        **(defaults | options),
    )


def _ethos_flow(name: str, target: str) -> TestFlow:
    description = f"compiled by Vela for {target}; its TOSA graph runs on the reference model"
    return arm_flow(name, partial(specs.ethos_u, target), requires=[_TOSA_TOOLS, _VELA], description=description)


def _vgf_flow(name: str, profile: str) -> TestFlow:
    return arm_flow(
        name,
        partial(specs.vgf, f"TOSA-1.0+{profile}"),
        quantize=profile == "INT",
        portable_fallback=False,
        runner=vgf.SoftwareVulkan(),
        requires=vgf.REQUIREMENTS,
        env=vgf.environment,
        description=f"VGF {profile} on software Vulkan",
    )


FLOWS = [
    arm_flow("arm_tosa_fp", partial(specs.tosa, "TOSA-1.0+FP"), quantize=False, description="TOSA FP reference model"),
    arm_flow("arm_tosa_int", partial(specs.tosa, "TOSA-1.0+INT"), description="TOSA INT reference model"),
    _ethos_flow("arm_ethos_u55", "ethos-u55-128"),
    _ethos_flow("arm_ethos_u85", "ethos-u85-128"),
    _vgf_flow("arm_vgf_fp", "FP"),
    _vgf_flow("arm_vgf_int", "INT"),
]
