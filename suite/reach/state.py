"""Notices that a backend has kept something from a case: in a cache, a global, a class or a closure.

The next case would use that without running the lines that made it, and so would not be known to depend on them.
"""

import collections
import contextlib
import copyreg
import functools
import gc
import operator
import re
import sys
import types
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_CACHE = type(functools.cache(len))
_CONTAINERS = (
    *(dict, list, set, tuple, frozenset, collections.deque, collections.UserDict, types.SimpleNamespace),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
    *(types.CellType, types.MethodType, staticmethod, classmethod, property, functools.partial),
)


class BackendState:
    """All that the modules' globals lead to, as far as it is a container or the backend's own."""

    def __init__(self, modules: Sequence[types.ModuleType]) -> None:
        self._names = {module.__name__ for module in modules}
        self._holders: list[Any] = []
        self._caches: list[Any] = []
        self._with_counters: list[dict[Any, Any]] = []
        # A counter is no result: each case that it concerns runs the line that raises it.
        texts = (Path(module.__file__ or "").read_text(errors="replace") for module in modules)
        self._counters = {name for text in texts for name in re.findall(r"\b(\w+) \+= 1\b", text)}
        others = (module for module in list(sys.modules.values()) if type(module) is types.ModuleType)
        seen = {id(sys.modules), *(id(vars(module)) for module in others if module.__name__ not in self._names)}
        # Python's own notes, of warnings shown and of how to copy a class, are no state of the backend's.
        seen.update(id(vars(module).setdefault("__warningregistry__", {})) for module in modules)
        pending: list[Any] = [vars(module) for module in modules]
        while pending:
            value = pending.pop()
            if id(value) in seen or not (self._is_own(value) or issubclass(type(value), _CONTAINERS)):
                continue
            seen.add(id(value))
            if type(value) is _CACHE:
                self._caches.append(value)
                pending.append(value.__wrapped__)
                continue
            if issubclass(type(value), type):
                with contextlib.suppress(Exception):
                    copyreg._slotnames(value)  # type: ignore[attr-defined]
            has_counters = type(value) is dict and not self._counters.isdisjoint(value)
            (self._with_counters if has_counters else self._holders).append(value)
            pending += gc.get_referents(value)
        self._held, self._misses = self._look()

    def _is_own(self, value: Any) -> bool:
        is_definition = issubclass(type(value), (type, types.FunctionType, _CACHE))
        module = getattr(value if is_definition else type(value), "__module__", None)
        return isinstance(module, str) and module in self._names

    def _look(self) -> tuple[list[Any], list[int]]:
        held = gc.get_referents(*self._holders)
        for names in self._with_counters:
            held += [value for name, value in names.items() if type(value) is not int or name not in self._counters]
        return held, [cache.cache_info().misses for cache in self._caches]

    def has_changed(self) -> bool:
        held, misses = self._look()
        return misses != self._misses or len(held) != len(self._held) or not all(map(operator.is_, held, self._held))
