"""Compile specs, and the partitioner and quantizer that go with each kind."""

import dataclasses
from collections.abc import Callable
from importlib import import_module
from typing import Any

_SRAM_POOL, _DRAM_POOL = 2 * 2**20, 64 * 2**20  # bytes that the runner has for a delegate's activations


def tosa(version: str) -> Any:
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

    return TosaCompileSpec(version)


def ethos_u(
    target: str, *, memory_mode: str | None = None, system_config: str | None = None, arena_kb: int | None = None
) -> Any:
    """Return a spec with the memory of ExecuTorch's runner on a Corstone board.

    Left alone, Vela plans for 4 GiB of SRAM or more. With `arena_kb`, it tries to stay within so many KiB.
    """
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    memory_mode = memory_mode or ("Dedicated_Sram_384KB" if "u65" in target.lower() else "Shared_Sram")
    # With dedicated SRAM the activations are in DRAM, and the memory mode itself gives the size of the SRAM.
    dedicated = memory_mode.startswith("Dedicated_Sram")
    flags = []
    if arena_kb or not dedicated:
        flags.append(f"--arena-cache-size={1024 * arena_kb if arena_kb else _SRAM_POOL}")
    spec = EthosUCompileSpec(target, system_config=system_config, memory_mode=memory_mode, extra_flags=flags)
    spec.max_scratch_size = _DRAM_POOL if dedicated else _SRAM_POOL  # no argument before executorch 1.6
    return spec


def vgf(version: str) -> Any:
    from executorch.backends.arm.vgf import VgfCompileSpec

    return VgfCompileSpec(version)


def _kind(spec: Any) -> tuple[str, str]:
    """The package of the partitioner for this spec, and how the names of that and of the quantizer start."""
    kinds = {"EthosUCompileSpec": ("ethosu", "EthosU"), "VgfCompileSpec": ("vgf", "Vgf")}
    kinds["TosaCompileSpec"] = ("tosa.partitioner", "TOSA")
    for cls in type(spec).__mro__:
        if cls.__name__ in kinds:
            return kinds[cls.__name__]
    raise TypeError(f"compile_spec made a {type(spec).__name__}; expected one of {', '.join(kinds)}")


def partitioner(compile_spec: Callable[[], Any]) -> Any:
    spec = compile_spec()
    package, prefix = _kind(spec)
    made = getattr(import_module(f"executorch.backends.arm.{package}"), f"{prefix}Partitioner")(spec)
    made.max_scratch_size = getattr(spec, "max_scratch_size", None)  # executorch 1.5 does not pass it on
    return made


def quantizer(compile_spec: Callable[[], Any], per_channel: bool, symmetric_io: bool, activation_bits: int = 8) -> Any:
    spec, arm = compile_spec(), import_module("executorch.backends.arm.quantizer")
    made = getattr(arm, f"{_kind(spec)[1]}Quantizer")(spec)
    configs = {8: "get_symmetric_quantization_config", 16: "get_symmetric_a16w8_quantization_config"}
    config = getattr(arm.arm_quantizer, configs[activation_bits])(is_per_channel=per_channel)
    made.set_global(config)
    if symmetric_io:
        made.set_io(_with_symmetric_activations(config))
    return made


def _with_symmetric_activations(config: Any) -> Any:
    """Arm's "symmetric" config is so only for weights: its activations have a zero point."""
    import torch

    activation = dataclasses.replace(config.input_activation, qscheme=torch.per_tensor_symmetric)
    return dataclasses.replace(config, input_activation=activation, output_activation=activation)
