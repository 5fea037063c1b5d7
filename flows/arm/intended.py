"""What Arm's backend documents that it does to a model on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from etsuite.evaluator.core import Evaluator
from etsuite.flow.definition import Limit

if TYPE_CHECKING:
    from etsuite.flow.definition import Trial

OUTPUT_DTYPES = {"int64": "int32"}  # TOSA has no int64


def _masks_a_whole_row(trial: Trial) -> bool:
    """Return whether any attention in the model is given a mask that hides a whole row."""
    import torch

    found = []

    def watch(node: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if function is torch.ops.aten.scaled_dot_product_attention.default:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            if mask is not None:
                hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
                found.append(bool(hidden.all(-1).any()))
        return function(*args, **kwargs)

    trial.reference.replay.run(trial.reference.samples, Evaluator(call=watch))
    return any(found)


def _returns_a_float_limit(trial: Trial) -> bool:
    """Return whether the model gives an infinity, or the largest float of either sign."""
    import torch

    values = [value for row in trial.reference.native for value in row if torch.is_tensor(value)]
    return any(value.is_floating_point() and (value.abs() >= torch.finfo(value.dtype).max).any() for value in values)


REWRITES = (
    Limit("Arm's softmax is documented to differ on a row that is fully masked", _masks_a_whole_row),
    Limit("Arm's quantizer is documented to replace the largest floats by small ones", _returns_a_float_limit),
)
