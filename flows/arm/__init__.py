"""Arm's backends: TOSA, Ethos-U and VGF."""

from collections.abc import Callable
from functools import partial
from typing import Any

from etsuite.flow.definition import LogPatterns, TestFlow, needs_module
from etsuite.flows._common import install_extra, shipped_expectations, static_shapes_only, warm_up
from etsuite.flows.arm import corstone, intended, specs, vgf
from etsuite.flows.arm.lowering import lower, lower_for_arm
from etsuite.flows.arm.runner import ArmRunner

LOG_PATTERNS = LogPatterns(
    noise=["shaders are unavailable", "host memory import", "Extensions loaded"],
    complaints=["ERROR_IF", r"REQUIRE\("],
    errors=["TOSA reference model", "Vela"],
)
_TOSA_TOOLS = needs_module("tosa_reference_model", install_extra("arm"))
_VELA = needs_module("ethosu", install_extra("arm"))


def _dialect() -> Any:
    from etsuite.flows.arm.dialect import dialect

    return dialect()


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
        "steps": {"lower": lower_for_arm},
        "stages": {"lower": lower},
        "limits": [static_shapes_only("TOSA 1.0 has static shapes only")],
        "output_dtypes": intended.OUTPUT_DTYPES if quantize else {},
        "intended_rewrites": intended.REWRITES,
        "requires": [_TOSA_TOOLS],
        "log_patterns": LOG_PATTERNS,
        "dialect": _dialect,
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


def ethos_u_flow(name: str, target: str, board: corstone.Board) -> TestFlow:
    """It runs on `board` if the environment configures that simulator."""
    requires = [_TOSA_TOOLS, _VELA]
    description = f"compiled by Vela for {target}; its TOSA graph runs on the reference model"
    options: dict[str, Any] = {"requires": requires, "description": description}
    if simulator := corstone.from_environment(board):
        options = {
            "requires": [*requires, *simulator.requirements()],
            "runner": simulator.runner(),
            "description": f"compiled by Vela for {target}, run on Corstone-{board.number}",
            "expectations": None,  # the shipped ones describe the reference model
        }
    return arm_flow(name, partial(specs.ethos_u, target), **options)


def _vgf_flow(name: str, profile: str) -> TestFlow:
    return arm_flow(
        name,
        partial(specs.vgf, f"TOSA-1.0+{profile}"),
        quantize=profile == "INT",
        portable_fallback=False,
        runner=vgf.SoftwareVulkan(),
        requires=vgf.REQUIREMENTS,
        env=vgf.environment,
        tools=vgf.tools,
        description=f"VGF {profile} on software Vulkan",
    )


FLOWS = [
    arm_flow("arm_tosa_fp", partial(specs.tosa, "TOSA-1.0+FP"), quantize=False, description="TOSA FP reference model"),
    arm_flow("arm_tosa_int", partial(specs.tosa, "TOSA-1.0+INT"), description="TOSA INT reference model"),
    ethos_u_flow("arm_ethos_u55", "ethos-u55-128", corstone.CORSTONE_300),
    ethos_u_flow("arm_ethos_u85", "ethos-u85-128", corstone.CORSTONE_320),
    _vgf_flow("arm_vgf_fp", "FP"),
    _vgf_flow("arm_vgf_int", "INT"),
]
