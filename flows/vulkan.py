"""Vulkan. The Linux wheel's runtime lacks the backend, so there its programs are only lowered."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from etsuite.flow.definition import TestFlow
from etsuite.flow.runners import HostRuntime
from etsuite.flows._common import needs_backend_in_runtime, shipped_expectations, warm_up

if TYPE_CHECKING:
    from etsuite.flow.progress import Progress

WEBGPU_VARIABLE = "ETSUITE_WEBGPU_RUNTIME"


@dataclass(frozen=True)
class GpuRuntime(HostRuntime):
    """WebGPU reads Vulkan's programs under Vulkan's name, so only the user can say which of them a runtime holds."""

    webgpu: bool = False

    def unavailable(self, trial: Progress) -> str | None:
        is_webgpu = os.environ.get(WEBGPU_VARIABLE) == "1"
        if self.webgpu and not is_webgpu:
            return f"the installed runtime has no WebGPU backend; if it has, set {WEBGPU_VARIABLE}=1"
        if is_webgpu and not self.webgpu:
            return f"{WEBGPU_VARIABLE}=1 says that the installed runtime has WebGPU in the place of Vulkan"
        return super().unavailable(trial)


def _partitioner() -> Any:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    return VulkanPartitioner()


def _int8_quantizer() -> Any:
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

    return vulkan.VulkanQuantizer().set_global(vulkan.get_symmetric_quantization_config())


def vulkan_flow(name: str, **options: Any) -> TestFlow:
    """`options` are those of `TestFlow`."""
    defaults: dict[str, Any] = {
        "partitioner": _partitioner,
        "runner": GpuRuntime(),
        "requires": [needs_backend_in_runtime("VulkanBackend", "build ExecuTorch with -DEXECUTORCH_BUILD_VULKAN=ON")],
        "preload": warm_up,
        "expectations": shipped_expectations(name),
    }
    return TestFlow(name, backend="vulkan", **(defaults | options))


FLOWS = [
    vulkan_flow("vulkan", description="float"),
    vulkan_flow(
        "vulkan_static_int8_per_channel",
        quantizer=_int8_quantizer,
        description="linear layers with int8 weights; activations stay float",
    ),
]
