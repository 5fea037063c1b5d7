"""Cortex-M has no delegate: passes rewrite quantized operators to CMSIS-NN kernels, which run here as Python models."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

from etsuite.flow.definition import TestFlow, Trial, needs_module
from etsuite.flows._common import install_extra, shipped_expectations, split_by_kernels, static_shapes_only, warm_up
from etsuite.reports.results.record import Evidence
from etsuite.steps.running import run_graph

if TYPE_CHECKING:
    from etsuite.cases.case import Subject

_NHWC_ONLY = ("conv", "pool")  # in an operator's name


@dataclasses.dataclass(frozen=True)
class PythonOperators:
    evidence: Evidence = "reference"
    name = "Python models of the operators"
    step = staticmethod(run_graph)

    def unavailable(self, trial: Trial) -> str | None:
        return "the Python operators cannot run a delegate" if trial.delegates else None


def _quantizer() -> Any:
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    return CortexMQuantizer()


def _dialect() -> Any:
    """The `cortex_m` operators run on the backend's own Python models, so a pass that makes one is never confirmed."""
    from etsuite.evaluator.nodes import op_name
    from etsuite.explain.dialect import Dialect, call_operator
    from etsuite.flows import _folded_quantization as folded

    def evaluate(node: Any, args: Any, kwargs: Any) -> Any:
        if op_name(node).startswith("cortex_m."):  # it keeps the metadata of the operator that it replaces
            return call_operator(node, args, kwargs)
        return folded.evaluate(node, args, kwargs, {*folded.MOVES, "minimum", "maximum"})

    metadata = (folded.INPUTS, folded.OUTPUTS)
    return Dialect(evaluate=evaluate, metadata=metadata, ignored_metadata=folded.QUANTIZER_RECORDS)


def _as_channels_last(subject: Subject) -> Subject:
    """The backend leaves convolution and pooling alone in any other layout."""
    import torch
    from torch.utils import _pytree as pytree

    from etsuite.pipeline.samples import restoring_buffers, run_eager

    def convert(samples: Any) -> Any:
        return pytree.tree_map_only(
            torch.Tensor, lambda t: t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t, samples
        )

    called: list[str] = []

    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.append(getattr(func, "__name__", ""))
            return func(*args, **(kwargs or {}))

    adapted = dataclasses.replace(subject, samples=convert(subject.samples), calibration=convert(subject.calibration))
    # A model that cannot take that layout, say for a `view`, keeps its own, and the backend takes less of it.
    with contextlib.suppress(Exception), restoring_buffers(subject.module), Listing():
        run_eager(subject.module, adapted.samples[:1])
        if any(kind in name for name in called for kind in _NHWC_ONLY):
            return adapted
    return subject


def rewrite_operators(program: Any) -> Any:
    """The lower step. A program in which only quantize and dequantize were rewritten does not count."""
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
    from executorch.exir import EdgeProgramManager, to_edge

    config = cortex_m_edge_compile_config()
    program = CortexMPassManager(to_edge(program, compile_config=config).exported_program()).transform()
    edge = EdgeProgramManager(program, compile_config=config)
    module = edge.exported_program().graph_module
    graphs = [child.graph for child in module.modules() if hasattr(child, "graph")]
    names = [getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes]
    if not any(name.startswith("cortex_m.") and "quantize_per_tensor" not in name for name in names):
        use_portable_conversions(module)
    return edge


def use_portable_conversions(module: Any) -> None:
    """Put ExecuTorch's quantize and dequantize in the place of the backend's, so that the .pte runs on the host."""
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
        adapt_inputs=_as_channels_last,
        steps={"lower": rewrite_operators},
        split=lambda program, edge: split_by_kernels(edge),
        runner=PythonOperators(),
        limits=[static_shapes_only("Cortex-M lowers for one fixed shape")],
        requires=[needs_module("tosa_serializer", install_extra("arm"))],  # it borrows passes from Arm's backend
        dialect=_dialect,
        preload=warm_up,
        packages=[f"executorch.backends.{name}" for name in ("cortex_m", "arm", "transforms")],
        expectations=shipped_expectations("cortex_m"),
        description="int8 CMSIS-NN operators for Cortex-M55, run as their Python models",
    )
]
