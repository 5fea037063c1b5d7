"""XNNPACK, executed by the wheel's runtime."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from etsuite.flow.definition import DelegateFacts, TestFlow
from etsuite.flows._common import shipped_expectations, warm_up
from etsuite.flows._external_weights import lower_with_external_weights, serialize_with_external_weights
from etsuite.flows._xnnpack_dialect import dialect
from etsuite.steps.delegate_models import Delegate

_XVALUES, _XVALUE_TYPE = 8, 4  # the places of XNNGraph.xvalues, and of an XValue's type, in their tables of fields
_QUANTIZED_TENSOR = 2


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


def _read_delegates(delegates: Sequence[Delegate]) -> DelegateFacts:
    return DelegateFacts(is_quantized=any(_has_quantized_tensor(delegate.processed_bytes) for delegate in delegates))


def _has_quantized_tensor(delegate: bytes) -> bool:
    """The wheel has no reader for XNNPACK's schema.fbs, so this follows the fields by their numbers."""
    from flatbuffers.table import Table

    start = int.from_bytes(delegate[10:14], "little")  # the header says where the flatbuffer is
    graph = Table(delegate, start + int.from_bytes(delegate[start : start + 4], "little"))
    xvalues = graph.Offset(_XVALUES)
    for at in range(graph.VectorLen(xvalues)):
        value = Table(delegate, graph.Indirect(graph.Vector(xvalues) + 4 * at))
        if delegate[value.Pos + value.Offset(_XVALUE_TYPE)] == _QUANTIZED_TENSOR:
            return True
    return False


def xnnpack_flow(name: str, *, quantizer: Callable[[], Any] | None = None, **options: Any) -> TestFlow:
    """`options` are those of `TestFlow`."""
    defaults: dict[str, Any] = {
        "partitioner": _partitioner,
        "preload": warm_up,
        "expectations": shipped_expectations(name),
        "dialect": dialect,
        "data_keys": _data_keys,
        "read_delegates": _read_delegates,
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
