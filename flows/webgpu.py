"""WebGPU, which lowers through Vulkan's serializer. No wheel's runtime has it."""

import os
from typing import Any

from etsuite.flow.definition import Requirement, TestFlow
from etsuite.flows._common import shipped_expectations, warm_up
from etsuite.flows.vulkan import WEBGPU_VARIABLE, GpuRuntime

_RUNTIME = Requirement(
    "a runtime that has WebGPU",
    f"build ExecuTorch with it, and set {WEBGPU_VARIABLE}=1",
    lambda: os.environ.get(WEBGPU_VARIABLE) == "1",
    to_run_only=True,
)


def _partitioner() -> Any:
    """Make the partitioner as ExecuTorch's own tester does. By itself it takes all that Vulkan's runtime has."""
    from executorch.backends.webgpu.partitioner import WebGPUPartitioner
    from executorch.backends.webgpu.test.tester import WEBGPU_SUPPORTED_OPS

    return WebGPUPartitioner({"skip_bool_tensors": True}, operator_allowlist=WEBGPU_SUPPORTED_OPS)


FLOWS = [
    TestFlow(
        "webgpu",
        backend="webgpu",
        partitioner=_partitioner,
        runner=GpuRuntime(webgpu=True),
        requires=[_RUNTIME],
        preload=warm_up,
        packages=[f"executorch.backends.{name}" for name in ("webgpu", "vulkan", "transforms")],
        expectations=shipped_expectations("webgpu"),
        description="float",
    )
]
