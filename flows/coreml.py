"""Core ML. Only Apple's systems can execute it, so elsewhere its programs are only lowered."""

from functools import partial
from typing import Any

from etsuite.flow.definition import TestFlow, needs_module
from etsuite.flows._common import needs_backend_in_runtime, shipped_expectations, warm_up


def _partitioner(target: str) -> Any:
    import coremltools
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    system = coremltools.target[target]
    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=system)
    # Core ML can hold a model's state only from iOS 18 on. Before that, ExecuTorch keeps it.
    return CoreMLPartitioner(compile_specs=specs, take_over_mutable_buffer=system >= coremltools.target.iOS18)


def _int8_quantizer() -> Any:
    from coremltools.optimize.torch.quantization import LinearQuantizerConfig
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

    return CoreMLQuantizer(LinearQuantizerConfig())  # symmetric, 8 bits, a scale per weight channel


def coreml_flow(name: str, *, target: str, **options: Any) -> TestFlow:
    """`target` names the oldest system to run on, such as "iOS17". `options` are those of `TestFlow`."""
    defaults: dict[str, Any] = {
        "partitioner": partial(_partitioner, target),
        "precision": "float16",  # the backend's default
        "requires": [
            needs_module("coremltools", "pip install coremltools"),
            needs_backend_in_runtime("CoreMLBackend", "use macOS"),
        ],
        "preload": warm_up,
        "packages": ["executorch.backends.apple.coreml"],
        "expectations": shipped_expectations(name),
    }
    return TestFlow(name, backend="coreml", **(defaults | options))


FLOWS = [
    # Inputs in float16 need iOS 16.
    coreml_flow("coreml", target="iOS16", description="float16, for iOS 16"),
    coreml_flow(
        "coreml_static_int8",
        target="iOS17",
        quantizer=_int8_quantizer,
        timeout=900.0,  # its quantizer exports hundreds of patterns, which takes minutes the first time
        description="int8, for iOS 17",
    ),
]
