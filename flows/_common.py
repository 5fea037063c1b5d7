"""What the built-in flows share."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from etsuite.flow.definition import Limit, TestFlow

if TYPE_CHECKING:
    from etsuite.pipeline.trial import Trial

# For OpenVINO and NNCF. Releases from before the opt-out variable stay silent only when they believe they are in CI.
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "CI": "true"}
_EXECUTORCH_KERNELS = ("aten.", "dim_order_ops.", "quantized_decomposed.")


def shipped_expectations(name: str) -> Path | None:
    path = Path(__file__).parent / "expectations" / f"{name}.toml"
    return path if path.exists() else None


def install_extra(extra: str) -> str:
    return f'pip install ".[{extra}]" in a checkout of etsuite'


def warm_up(flow: TestFlow) -> None:
    from etsuite.pipeline.warm_up import lower_tiny_model

    lower_tiny_model(flow)


def static_shapes_only(reason: str) -> Limit:
    return Limit(reason, lambda trial: "dynamic" in trial.result.tags)


def executorch_path(relative: str) -> Path | None:
    """A file or folder of the installed ExecuTorch, found without importing it."""
    spec = importlib.util.find_spec("executorch")
    roots = spec.submodule_search_locations if spec else None
    return next((path for root in roots or () if (path := Path(root, relative)).exists()), None)


def credit_own_kernels(trial: Trial) -> None:
    """For a backend that rewrites operators to its own instead of delegating: it acted if one of those computes."""
    from etsuite.oracle.replay import op_name
    from etsuite.pipeline import operators

    program = trial.edge.exported_program()
    nodes = operators.computing(operators.nodes_of(program.graph, program.graph_module))
    left = [node for node in nodes if op_name(node).startswith(_EXECUTORCH_KERNELS)]
    taken = [node for node in nodes if node not in left]
    trial.acted = bool(taken)
    trial.result.credited = operators.credited(trial.result.about, taken, left)
