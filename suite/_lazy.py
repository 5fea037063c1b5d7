"""Makes a package's exports on first use, from the imports that it lists for type checkers."""

import ast
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str) -> Callable[[str], Any]:
    """A module-level `__getattr__`."""

    @functools.cache
    def sources() -> dict[str, str | None]:
        nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[package])))
        return {alias.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}

    def find(name: str) -> Any:
        if name not in sys.modules[package].__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{sources()[name]}.{name}")

    return find
