"""Cases, and the vocabulary that declares them. docs/cases.md is its manual.

Exports are lazy, since the pytest plugin imports `case` and must not bring torch with it.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "case": ("ZERO_OUTPUT", "Case", "Cases", "Subject", "Unavailable"),
    "calls": ("call",),
    "declare": ("Axis", "cases"),
    "operands": ("constant", "dynamic", "index", "layer", "mask", "scalar_input", "state", "tensor", "weight"),
    "shorthands": ("unary",),
    "values": ("between", "exactly", "nonzero", "positive", "signed"),
}
_EXPORTS = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
