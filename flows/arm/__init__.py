"""Arm's backends: TOSA, Ethos-U and VGF."""

from collections.abc import Callable
from functools import partial
from typing import Any

from etsuite.flow.definition import LogPatterns, Option, TestFlow, needs_module
from etsuite.flow.options import with_options
from etsuite.flows._common import install_extra, shipped_expectations, static_shapes_only, warm_up
from etsuite.flows.arm import corstone, intended, shipped, specs, vgf
from etsuite.flows.arm.lowering import lower_for_arm, vela_estimates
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
    quantizer: Callable[[], Any] | None = None,
    activation_bits: int = 8,
    per_channel: bool = True,
    symmetric_io: bool = False,
    serialize: bool = True,
    portable_fallback: bool = True,
    timeout: float = 300.0,
    **options: Any,
) -> TestFlow:
    """`compile_spec` makes a Tosa-, EthosU- or VgfCompileSpec. `options` are those of `TestFlow`.

    `quantizer` makes a quantizer of your own, in the place of the one that the three arguments after it describe.
    """
    if activation_bits not in (8, 16):
        raise ValueError(f"activation_bits={activation_bits!r}: choose from 8, 16")
    if quantizer and not quantize:
        raise ValueError("give quantizer= or quantize=False, not both")
    if quantize and not quantizer:
        quantizer = partial(specs.quantizer, compile_spec, per_channel, symmetric_io, activation_bits)
    defaults: dict[str, Any] = {
        "runner": ArmRunner(),
        "steps": {"lower": lower_for_arm},
        "measure": vela_estimates,
        "partitioner": partial(specs.partitioner, compile_spec),
        "several_methods": not {"runner", "steps", "stages", "quantized_io", "adapt_inputs"} & options.keys(),
        "limits": [static_shapes_only("TOSA 1.0 has static shapes only")],
        "output_dtypes": intended.OUTPUT_DTYPES if quantize else {},
        "intended_rewrites": intended.REWRITES,
        "requires": [_TOSA_TOOLS],
        "log_patterns": LOG_PATTERNS,
        "dialect": _dialect,
        "data_keys": shipped.data_keys,
        "read_delegates": shipped.read_delegates,
        "preload": warm_up,
        "expectations": shipped_expectations(name),
    }
    return TestFlow(
        name,
        backend="arm",
        quantizer=quantizer,
        serialize=serialize,
        portable_fallback=portable_fallback,
        timeout=timeout,
        **(defaults | options),
    )


def ethos_u_flow(
    name: str,
    target: str,
    board: corstone.Board | None,
    *,
    memory_mode: str | None = None,
    system_config: str | None = None,
    arena_kb: int | None = None,
    **options: Any,
) -> TestFlow:
    """It runs on `board` if the environment configures that simulator. `options` are those of `arm_flow`."""
    requires = [_TOSA_TOOLS, _VELA]
    compiled = f"{_width(options)}compiled by Vela for {target}"
    defaults: dict[str, Any] = {"requires": requires, "description": f"{compiled}, run on the emulator"}
    simulator = corstone.from_environment(board) if board else None
    if simulator:
        defaults = {
            "requires": [*requires, *simulator.requirements()],
            "runner": simulator,
            "several_methods": True,
            "description": f"{compiled}, run on {simulator.name}",
        }
    spec = partial(specs.ethos_u, target, memory_mode=memory_mode, system_config=system_config, arena_kb=arena_kb)
    return arm_flow(name, spec, **(defaults | options))


def vgf_flow(name: str, compile_spec: Callable[[], Any], **options: Any) -> TestFlow:
    """An `arm_flow` that also says what software Vulkan needs, and gives that to its workers and repro scripts."""
    defaults: dict[str, Any] = {
        "portable_fallback": False,
        "runner": vgf.SoftwareVulkan(),
        "several_methods": True,
        "requires": vgf.REQUIREMENTS,
        "env": vgf.environment,
        "tools": vgf.tools,
    }
    return arm_flow(name, compile_spec, **(defaults | options))


def _width(options: dict[str, Any]) -> str:
    return "16-bit activations, " if options.get("activation_bits") == 16 else ""


_PER_CHANNEL = Option("per_channel", [True, False], "a scale for each channel of a weight, or one for all of it")
_SHARED = ["Shared_Sram", "Sram_Only"]
_DEDICATED = ["Dedicated_Sram_384KB", "Dedicated_Sram_256KB", "Dedicated_Sram_512KB"]
# For each NPU: its simulator, and its MAC counts, memory modes and systems, as Vela names them. The default is first.
_NPUS = {
    "u55": (corstone.CORSTONE_300, [128, 32, 64, 256], _SHARED, ["High_End_Embedded", "Deep_Embedded"]),
    "u65": (
        corstone.CORSTONE_300_U65,
        [256, 512],
        _DEDICATED + _SHARED,
        ["High_End", "Embedded", "Mid_End", "Client_Server"],
    ),
    "u85": (
        corstone.CORSTONE_320,
        [128, 256, 512, 1024, 2048],
        _SHARED + _DEDICATED,
        ["SYS_DRAM_Mid", "SYS_DRAM_Low", "SYS_DRAM_High", "SYS_Flash_Low", "SYS_Flash_High"],
    ),
}


def _ethos_u(npu: str, suffix: str = "", **fixed: Any) -> TestFlow:
    board, counts, modes, systems = _NPUS[npu]
    return with_options(
        lambda name, macs, **chosen: ethos_u_flow(name, f"ethos-{npu}-{macs}", board, **fixed, **chosen),
        f"arm_ethos_{npu}{suffix}",
        Option("macs", counts, "multiply-accumulate units"),
        Option("memory_mode", modes, "where Vela puts the weights and the activations"),
        Option("system_config", [f"Ethos_{npu.upper()}_{system}" for system in systems], "the clock and the memories"),
        _PER_CHANNEL,
        Option("arena_kb", [None, 1024, 512, 256, 128, 64, 32, 16], "SRAM that Vela tries to stay within"),
    )


def _int(make: Callable[..., TestFlow], name: str, spec: Callable[[], Any], **fixed: Any) -> TestFlow:
    return with_options(partial(make, compile_spec=spec, **fixed), name, _PER_CHANNEL)


FLOWS = [
    arm_flow("arm_tosa_fp", partial(specs.tosa, "TOSA-1.0+FP"), quantize=False, description="TOSA FP reference model"),
    _int(arm_flow, "arm_tosa_int", partial(specs.tosa, "TOSA-1.0+INT"), description="TOSA INT reference model"),
    _int(
        arm_flow,
        "arm_tosa_int_a16w8",
        partial(specs.tosa, "TOSA-1.0+INT+int16"),
        activation_bits=16,
        description="16-bit activations, TOSA INT reference model",
    ),
    _ethos_u("u55"),
    _ethos_u("u55", "_a16w8", activation_bits=16),
    _ethos_u("u65"),
    _ethos_u("u85"),
    _ethos_u("u85", "_a16w8", activation_bits=16),
    vgf_flow("arm_vgf_fp", partial(specs.vgf, "TOSA-1.0+FP"), quantize=False, description="VGF FP on software Vulkan"),
    _int(vgf_flow, "arm_vgf_int", partial(specs.vgf, "TOSA-1.0+INT"), description="VGF INT on software Vulkan"),
]
