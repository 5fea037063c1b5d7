"""A pluggable test suite for ExecuTorch backends.

Exports are lazy: the pytest plugin loads into every pytest run, and must not bring torch with it.
`etsuite run` imports this package before pytest does, hence PYTEST_DONT_REWRITE.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "cases.case": ("Case", "Cases", "Subject", "Unavailable"),
    "flow.definition": ("Limit", "Requirement", "Runner", "TestFlow", "needs_module"),
    "flow.command": ("CommandRunner",),
    "flow.passes": ("pass_flow",),
    "pipeline.reference_runner": ("run_in_eager",),
    "flow.runners": ("HostRuntime",),
    "pipeline.trial": ("Stop", "Trial"),
    "reports.record": ("Result",),
}
_EXPORTS = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted([*_EXPORTS, "checks"])


def __getattr__(name: str) -> Any:
    if name == "checks":
        return import_module(f"{__name__}.pipeline.checks")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
