"""XNNPACK, executed by the wheel's runtime."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from etsuite.flow.definition import TestFlow
from etsuite.flows._common import shipped_expectations, warm_up
from etsuite.flows._external_weights import lower_with_external_weights, serialize_with_external_weights
from etsuite.flows._xnnpack_dialect import dialect


def _partitioner() -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()


def int8_quantizer(*, per_channel: bool = True, dynamic: bool = False) -> Any:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=per_channel, is_dynamic=dynamic)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def _quantize_int4(module: Any) -> Any:
    from etsuite.flows._int4 import quantize_linears

    return quantize_linears(module, group_size=32)


def _data_keys(delegate: bytes) -> list[str]:
    """A weight's key is the SHA-256 of its bytes. The runtime crashes if it is in neither the .pte nor a .ptd."""
    return [key.decode() for key in re.findall(rb"\0((?:scale_)?[0-9a-f]{64})\0", delegate)]


def xnnpack_flow(name: str, *, quantizer: Callable[[], Any] | None = None, **options: Any) -> TestFlow:
    """`options` are those of `TestFlow`."""
    defaults: dict[str, Any] = {
        "partitioner": _partitioner,
        "preload": warm_up,
        "expectations": shipped_expectations(name),
        "dialect": dialect,
        "data_keys": _data_keys,
    }
    return TestFlow(name, backend="xnnpack", quantizer=quantizer, **(defaults | options))


FLOWS = [
    xnnpack_flow("xnnpack", description="float"),
    xnnpack_flow(
        "xnnpack_external_weights",
        steps={"lower": lower_with_external_weights, "serialize": serialize_with_external_weights},
        description="float, with the weights in a .ptd file",
    ),
    xnnpack_flow(
        "xnnpack_dynamic_int8_per_channel",
        quantizer=partial(int8_quantizer, dynamic=True),
        description="int8 weights, activations quantized at run time",
    ),
    xnnpack_flow(
        "xnnpack_static_int8_per_channel",
        quantizer=int8_quantizer,
        aliases=["xnnpack_static_int8"],
        description="int8, a scale per weight channel",
    ),
    xnnpack_flow(
        "xnnpack_static_int8_per_tensor",
        quantizer=partial(int8_quantizer, per_channel=False),
        description="int8, one scale per weight",
    ),
    xnnpack_flow(
        "xnnpack_static_int8_quantized_io",
        quantizer=int8_quantizer,
        quantized_io=True,
        description="int8, and the program takes and returns integers",
    ),
    xnnpack_flow(
        "xnnpack_dynamic_int8_int4_weights",
        steps={"quantize": _quantize_int4},
        description="linear layers with 4-bit weights in groups of 32, activations quantized at run time",
    ),
]
