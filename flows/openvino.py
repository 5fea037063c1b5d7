"""OpenVINO on the CPU, executed by the wheel's runtime."""

from __future__ import annotations

import dataclasses
import io
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from etsuite.flow.definition import DelegateFacts, LogPatterns, TestFlow, needs_module
from etsuite.flows._common import NO_TELEMETRY, install_extra, shipped_expectations, warm_up
from etsuite.steps.delegate_models import Delegate
from etsuite.steps.quantizing import quantize_module

# Elsewhere an 8-bit tensor may be a boolean mask, or the model's own integers.
_WITH_WEIGHTS = {"Convolution", "Deconvolution", "FullyConnected", "MatMul"}
_QUANTIZED_TYPES = {"i8", "u8", "i4", "u4"}


def _partitioner() -> Any:
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    return OpenvinoPartitioner([CompileSpec("device", b"CPU")])


def _quantizer(reduce_range: bool) -> Any:
    from executorch.backends.openvino.quantizer import OpenVINOQuantizer

    class WithSevenBitWeights(OpenVINOQuantizer):
        def annotate(self, model: Any) -> Any:
            model = super().annotate(model)
            for node in model.graph.nodes:
                specs = getattr(node.meta.get("quantization_annotation"), "input_qspec_map", {})
                for source, spec in specs.items():
                    if source.op == "get_attr" and getattr(spec, "quant_min", None) == -128:
                        specs[source] = dataclasses.replace(spec, quant_min=-64, quant_max=63)
            return model

    return WithSevenBitWeights() if reduce_range else OpenVINOQuantizer()


@cache
def _vnni() -> str:
    """Without these instructions, sums of 8-bit products saturate at 16 bits."""
    return "VNNI" if re.search(r"_vnni\b", Path("/proc/cpuinfo").read_text()) else "no VNNI"


def _read_delegates(delegates: Sequence[Delegate]) -> DelegateFacts:
    return DelegateFacts(is_quantized=any(_is_quantized(delegate.processed_bytes) for delegate in delegates))


def _is_quantized(compiled: bytes) -> bool:
    """Return whether a compiled model quantizes, or has a layer on integers. Only OpenVINO can read its graph."""
    import openvino

    model = openvino.Core().import_model(io.BytesIO(compiled), "CPU").get_runtime_model()
    for layer in model.get_ops():
        kind = layer.get_rt_info()["layerType"].astype(str)
        types = {port.get_element_type().get_type_name() for port in layer.inputs()}
        if kind == "FakeQuantize" or (kind in _WITH_WEIGHTS and types & _QUANTIZED_TYPES):
            return True
    return False


def openvino_flow(name: str, *, quantize: bool = False, reduce_range: bool = False, **options: Any) -> TestFlow:
    """`options` are those of `TestFlow`.

    `reduce_range` keeps weights to 7 bits. With all 8, the backend's own default, sums saturate on x86 without VNNI.
    """
    packages = ("openvino", "nncf") if quantize else ("openvino",)
    defaults: dict[str, Any] = {
        "partitioner": _partitioner,
        "requires": [needs_module(package, install_extra("openvino")) for package in packages],
        "env": NO_TELEMETRY.copy,
        "log_patterns": LogPatterns(noise=["loaded successfully"]),
        "preload": warm_up,
        "read_delegates": _read_delegates,
        "expectations": shipped_expectations(name),
    }
    if quantize:
        defaults |= {
            "quantizer": partial(_quantizer, reduce_range),
            "processor": str if reduce_range else _vnni,
            "rounds_like_graph": False,  # it moves and drops quantize nodes as it compiles
            # OpenVINO recognizes a quantized weight only by the quantize and dequantize pair behind it.
            "steps": {"quantize": partial(quantize_module, fold_quantize=False)},
        }
    return TestFlow(name, backend="openvino", **(defaults | options))


FLOWS = [
    openvino_flow("openvino", description="float, on the CPU"),
    openvino_flow("openvino_int8", quantize=True, description="int8 by NNCF, on the CPU"),
]
