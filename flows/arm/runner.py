"""Runs each delegate's TOSA graph on the TOSA reference model, and the rest of the program in eager."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from etsuite.flow.runners import list_eager_ops
from etsuite.flows.arm import vgf
from etsuite.flows.arm.lowering import ETHOS_U, read_tosa_graph
from etsuite.reports.record import Evidence
from etsuite.steps.running import run_graph

if TYPE_CHECKING:
    import torch

    from etsuite.flow.definition import Runner
    from etsuite.flow.trial import Trial


def run_on_reference_model(program: Any, samples: Sequence[Sequence[Any]], workdir: Path) -> list[list[Any]]:
    def call_delegate(delegate: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
        arrays = run_reference_model(read_tosa_graph(workdir, delegate), inputs)
        nodes = delegate.original_module.graph.output_node().args[0]
        return [_to_tensor(array, node.meta["val"]) for array, node in zip(arrays, nodes, strict=True)]

    return run_graph(program, samples, call_delegate)


@dataclass(frozen=True)
class ArmRunner:
    evidence: Evidence = "reference"
    step = staticmethod(run_on_reference_model)

    def for_trial(self, trial: Trial) -> Runner:
        """Which kind of compile spec a flow has is known only once the backend has been imported."""
        is_vgf = any(delegate.backend_id == vgf.BACKEND for delegate in trial.delegates)
        return vgf.SoftwareVulkan() if is_vgf else self

    def unavailable(self, trial: Trial) -> str | None:
        others = {delegate.backend_id for delegate in trial.delegates} - {"TOSABackend", ETHOS_U}
        return f"the TOSA reference model cannot run {', '.join(sorted(others))}" if others else None

    def run(self, trial: Trial, samples: Sequence[Sequence[Any]]) -> list[list[Any]]:
        list_eager_ops(trial)
        return run_on_reference_model(trial.lowered, samples, trial.workdir)


def run_reference_model(graph: bytes, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of a TOSA graph, as arrays."""
    import tosa_reference_model as model

    given = [_to_array(value) for value in inputs]
    try:
        # For each complaint the model starts gdb on this process, if it finds one. That takes half a minute.
        with mock.patch.dict(os.environ, PATH=os.devnull):
            arrays, status = model.run(graph, given, initialize_variable_tensor_from_numpy=True)
    except ValueError as error:
        raise RuntimeError(f"the TOSA reference model rejects the graph: {error}") from None
    if status != model.GraphStatus.TOSA_VALID:
        raise RuntimeError(f"the TOSA reference model rejects the graph: {status.name}")
    return list(arrays)


def _to_array(value: Any) -> Any:
    """The reference model takes a tensor as it lies in memory: channels_last is NHWC."""
    import torch

    tensor = torch.as_tensor(value)
    tensor = tensor.permute(tensor.dim_order()).contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _to_tensor(array: Any, like: torch.Tensor) -> torch.Tensor:
    """Read the bytes as the runtime would: with the type, shape and dimension order that the program declares."""
    import torch

    order = like.dim_order()
    if array.nbytes != like.numel() * like.element_size():
        declared = f"{like.dtype} {list(like.shape)}"
        raise RuntimeError(f"the TOSA graph returns {array.dtype} {list(array.shape)} for an output of {declared}")
    flat = (
        torch.frombuffer(bytearray(array.tobytes()), dtype=like.dtype)
        if array.size
        else torch.empty(0, dtype=like.dtype)
    )
    return flat.reshape([like.shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
