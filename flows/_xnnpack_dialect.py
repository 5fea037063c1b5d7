"""What XNNPACK's passes note on nodes, for `etsuite explain`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etsuite.explain.dialect import Dialect, call_operator

if TYPE_CHECKING:
    from torch import fx

_FUSED_ACTIVATION = "XNN_FUSED_ACTIVATION"
# These say how a tensor is laid out or stored, and not what its values are.
_STORAGE = ("XNN_NHWC_NODE", "IS_IMPLICIT_Q_DQ_TAG")
_RECORDS = ("xnn_partitioner_config",)


def dialect() -> Dialect:
    from etsuite.flows._xnnpack_serializer import look_inside

    metadata = (_FUSED_ACTIVATION, *_STORAGE)
    return Dialect(evaluate=_evaluate, metadata=metadata, ignored_metadata=_RECORDS, look_inside=look_inside)


def _evaluate(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    value = call_operator(node, args, kwargs)
    bounds = node.meta.get(_FUSED_ACTIVATION)
    return value.clamp(float(bounds.output_min), float(bounds.output_max)) if bounds else value
