"""What the graphs between Arm's passes mean, and the values and files of a delegate, for `etsuite explain`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.dialect import Dialect
from etsuite.explain.explanation import Explanation
from etsuite.flow.definition import Trial
from etsuite.flows import _folded_quantization as folded
from etsuite.flows.arm import dialect_operators
from etsuite.flows.arm.lowering import ETHOS_U, tosa_graph
from etsuite.flows.arm.tosa_graph import all_values
from etsuite.flows.arm.vela import blame as vela

_STORAGE = ("tosa_special_dtype", "is_input")
_HOLDS_TOSA = ("TOSABackend", ETHOS_U)


def dialect() -> Dialect:
    return Dialect(
        evaluate=_evaluate,
        namespaces=("tosa",),
        metadata=(folded.INPUTS, folded.OUTPUTS, *_STORAGE),
        ignored_metadata=folded.QUANTIZER_RECORDS,
        read_values=_read,
        look_inside=_look_inside,
        files=_files,
    )


def _evaluate(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = op_name(node)
    if name.startswith("tosa."):
        return dialect_operators.evaluate(name.split(".")[1], node, args, kwargs)
    return folded.evaluate(node, args, kwargs)


def _look_inside(trial: Trial, delegate: Any, calls: Sequence[Sequence[Any]]) -> Explanation | None:
    return vela.look_inside(trial, delegate, calls) if delegate.backend_id == ETHOS_U else None


def _files(trial: Trial, delegate: Any) -> dict[str, bytes]:
    if delegate.backend_id not in _HOLDS_TOSA:
        return {}
    of_vela = vela.files(trial, delegate) if delegate.backend_id == ETHOS_U else {}
    return {".tosa": tosa_graph(trial, delegate), **of_vela}


def _read(trial: Trial, delegate: Any, inputs: Sequence[Any]) -> dict[str, Any]:
    """Runs the delegate's TOSA graph, and returns its constants and the result of every operator."""
    if delegate.backend_id not in _HOLDS_TOSA:
        return {}
    arrays = all_values(tosa_graph(trial, delegate), inputs)
    # The model has no array type for bfloat16, and returns its bits.
    return {name: torch.from_numpy(array.copy()) for name, array in arrays.items() if array.dtype.name != "uint16"}
