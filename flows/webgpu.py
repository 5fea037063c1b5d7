"""WebGPU, which lowers through Vulkan's serializer. No wheel's runtime has it."""

from typing import Any

from etsuite.flow.definition import TestFlow
from etsuite.flows._common import shipped_expectations, warm_up
from etsuite.flows.vulkan import GpuRuntime


def _partitioner() -> Any:
    from executorch.backends.webgpu.partitioner import WebGPUPartitioner

    return WebGPUPartitioner()


FLOWS = [
    TestFlow(
        "webgpu",
        backend="webgpu",
        partitioner=_partitioner,
        runner=GpuRuntime(webgpu=True),
        preload=warm_up,
        packages=[f"executorch.backends.{name}" for name in ("webgpu", "vulkan", "transforms")],
        expectations=shipped_expectations("webgpu"),
        description="float; only lowered unless the runtime has WebGPU",
    )
]
