"""Cases, and the vocabulary that declares them. docs/cases.md is its manual.

At run time each name is imported on first use, since the pytest plugin imports `case` and must not bring torch with it.
"""

from typing import TYPE_CHECKING

from etsuite._lazy import lazy_exports

if TYPE_CHECKING:
    from etsuite.cases.calls import call
    from etsuite.cases.case import ZERO_OUTPUT, Case, Cases, Subject, Unavailable
    from etsuite.cases.declare import Axis, cases
    from etsuite.cases.operands import constant, dynamic, index, layer, mask, scalar_input, state, tensor, weight
    from etsuite.cases.shorthands import unary
    from etsuite.cases.values import between, exactly, nonzero, positive, signed
else:
    __getattr__ = lazy_exports(__name__)

__all__ = [
    "ZERO_OUTPUT", "Axis", "Case", "Cases", "Subject", "Unavailable", "between", "call", "cases", "constant", "dynamic",
    "exactly", "index", "layer", "mask", "nonzero", "positive", "scalar_input", "signed", "state", "tensor", "unary",
    "weight",
]  # fmt: skip
