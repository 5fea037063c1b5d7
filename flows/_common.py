"""What the built-in flows share."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from typing import Any

from etsuite.flow.definition import Limit, Requirement, TestFlow
from etsuite.flow.products import Split

CATALOGUE = Path(__file__).with_name("faults")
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
    return Limit(reason, lambda trial: "dynamic" in trial.traits.tags)


def executorch_path(relative: str) -> Path | None:
    """A file or folder of the installed ExecuTorch, found without importing it."""
    spec = importlib.util.find_spec("executorch")
    roots = spec.submodule_search_locations if spec else None
    return next((path for root in roots or () if (path := Path(root, relative)).exists()), None)


def needs_backend_in_runtime(backend_id: str, fix: str) -> Requirement:
    return Requirement(f"a runtime that has {backend_id}", fix, functools.partial(_runtime_has, backend_id), True)


@functools.cache
def _runtime_has(backend_id: str) -> bool:
    """Asking the runtime itself would import torch. Its libraries hold the name of each backend that they register."""
    folders = filter(None, map(executorch_path, ("extension/pybindings", "lib")))
    libraries = (path for folder in folders for path in folder.iterdir() if {".so", ".dylib"} & set(path.suffixes))
    return any(backend_id.encode() in path.read_bytes() for path in libraries)


def split_by_kernels(edge: Any) -> Split:
    """For a backend that rewrites operators to its own instead of delegating: it acted if one of those computes."""
    from etsuite.evaluator.nodes import op_name, operators_of

    nodes = operators_of(edge.exported_program().graph_module)
    left = [node for node in nodes if op_name(node).startswith(_EXECUTORCH_KERNELS)]
    taken = [node for node in nodes if node not in left]
    return Split(taken, left, acted=bool(taken))
