"""Cortex-M has no delegate: passes rewrite quantized operators to CMSIS-NN kernels, which run here as Python models."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from etsuite.flow.definition import TestFlow, needs_module
from etsuite.flows import _recipes
from etsuite.flows._common import (
    credit_own_kernels,
    install_extra,
    shipped_expectations,
    static_shapes_only,
    warm_up,
)
from etsuite.reports.record import Evidence

if TYPE_CHECKING:
    from etsuite.pipeline.trial import Trial

_NHWC_ONLY = ("conv", "pool")  # in an operator's name


@dataclasses.dataclass(frozen=True)
class PythonOperators:
    evidence: Evidence = "reference"

    def unavailable(self, trial: Trial) -> str | None:
        return "the Python operators cannot run a delegate" if trial.delegates else None

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        from etsuite.pipeline.reference_runner import run_in_eager

        return run_in_eager(trial, samples, call_delegate=lambda delegate, inputs: ())


def _quantizer() -> Any:
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    return CortexMQuantizer()


def _quantize(trial: Trial) -> None:
    from etsuite.pipeline import stages

    if any(kind in name for name in trial.result.ops for kind in _NHWC_ONLY):
        # A model that cannot take that layout, say for a `view`, keeps its own, and the backend takes less of it.
        with contextlib.suppress(RuntimeError, ValueError):
            _feed_channels_last(trial)
    stages.quantize(trial)


def _feed_channels_last(trial: Trial) -> None:
    """The backend leaves convolution and pooling alone in any other layout. The values, and so the reference, stay."""
    import torch
    from torch.utils import _pytree as pytree

    from etsuite.pipeline.stages import export_module

    def convert(samples: Any) -> Any:
        return pytree.tree_map_only(
            torch.Tensor, lambda t: t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t, samples
        )

    given = trial.subject
    trial.subject = dataclasses.replace(given, samples=convert(given.samples), calibration=convert(given.calibration))
    try:
        trial.float_program = export_module(trial, given.module)
    except Exception:
        trial.subject = given
        raise
    trial.reference.samples = convert(trial.reference.samples)


def _lower(trial: Trial) -> None:
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.exir import EdgeProgramManager, to_edge

    config = cortex_m_edge_compile_config()
    program = CortexMPassManager(to_edge(trial.program, compile_config=config).exported_program()).transform()
    trial.edge = EdgeProgramManager(program, compile_config=config)
    credit_own_kernels(trial)
    if not trial.acted:
        use_portable_conversions(trial.edge.exported_program().graph_module)


def use_portable_conversions(module: Any) -> None:
    """With only its quantize and dequantize to its name the backend took nothing, and the .pte can run on the host."""
    from executorch.exir.dialects._ops import ops

    for name in ("quantize_per_tensor", "dequantize_per_tensor"):
        for node in module.graph.nodes:
            if node.target == getattr(ops.edge.cortex_m, name).default:
                node.target = getattr(ops.edge.quantized_decomposed, name).default
    module.recompile()


FLOWS = [
    TestFlow(
        "cortex_m",
        backend="cortex_m",
        quantizer=_quantizer,
        stages={"quantize": _quantize, "lower": _lower},
        runner=PythonOperators(),
        limits=[static_shapes_only("Cortex-M lowers for one fixed shape")],
        requires=[needs_module("tosa_serializer", install_extra("arm"))],  # it borrows passes from Arm's backend
        recipe=_recipes.cortex_m,
        preload=warm_up,
        expectations=shipped_expectations("cortex_m"),
        description="int8 CMSIS-NN operators for Cortex-M55, run as their Python models",
    )
]
