"""A pluggable test suite for ExecuTorch backends.

Exports are lazy: the pytest plugin loads into every pytest run, and must not bring torch with it.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "Case": "cases.case",
    "Subject": "cases.case",
    "Unavailable": "cases.case",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
