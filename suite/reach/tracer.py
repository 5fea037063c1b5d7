"""Traces the backend's lines in a zygote and its workers, with coverage.py.

It also notices when a backend keeps something from a case: in a cache, a global, a class or a closure. The next case
would use that without running the lines that made it, and so would not be known to depend on them.
"""

import collections
import contextlib
import copyreg
import cProfile
import functools
import gc
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etsuite.reach import files
from etsuite.reach.edits import IMPORTED
from etsuite.reach.reads import take_reads, watch_reads


@dataclass
class Reach:
    """What ran during one job, or before any."""

    lines: dict[str, int] = field(default_factory=dict)  # by a file's name
    modules: dict[str, Path] = field(default_factory=dict)  # newly imported, and known by their contents
    installed: set[str] = field(default_factory=set)  # top-level packages that are known by their versions
    reads: set[Path] = field(default_factory=set)  # files that were newly read or run
    untraced: set[str] = field(default_factory=set)  # files of the backend that were imported before tracing began
    left_state: bool = False  # the backend kept something, so a later case might not run the lines that made it
    at_start: "Reach | None" = None  # the zygote's, which comes with a worker's first job


class Tracer:
    def __init__(self, traced: Mapping[Path, str]) -> None:
        """`traced` gives the name of each of the backend's Python files."""
        import coverage

        self._names = {str(path): name for path, name in traced.items()}
        folders = {re.sub(r"[*\[\]]", "?", os.path.dirname(path)) for path in self._names}
        # With no pattern at all, coverage.py would trace everything.
        patterns = [f"{folder}/*" for folder in sorted(folders)] or [os.devnull]
        self._coverage = coverage.Coverage(data_file=None, config_file=False, include=patterns)
        self._coverage.set_option("run:core", "ctrace")  # sys.monitoring reports a line only for the first case
        self._coverage.set_option("run:disable_warnings", ["no-data-collected"])
        self._imports = files.Imports()
        watch_reads()
        self._modules: list[str] = []  # of the backend
        self._state: _BackendState | None = None
        self._at_start: Reach | None = None

    def start(self, warm_up: Callable[[], None], records: bool) -> None:
        """Trace the zygote's import and warm-up of the backend. Those lines count for every case.

        A trace that `records` warms up twice. What runs just as often the second time made nothing that was kept, so
        it counts only for the cases that run it themselves.
        """
        reach = Reach()
        self._add_imports(reach)
        reach.untraced = set(reach.lines)
        if records:
            again, resolved = Reach(), functools.cache(os.path.realpath)
            first_calls, later_calls = self._count_calls(warm_up, reach), self._count_calls(warm_up, again)
            for code, calls in first_calls.items():
                name = self._names.get(resolved(code.co_filename), "")
                if later_calls.get(code) == calls and name in reach.lines:
                    repeated = again.lines.get(name, 0) & _own_lines(code)
                    reach.lines[name] &= ~repeated
            reach.modules |= again.modules
            reach.installed |= again.installed
            reach.reads |= again.reads
        else:
            with self._tracing(reach):
                warm_up()
        self._at_start = reach
        self._state = _BackendState([sys.modules[name] for name in self._modules if name in sys.modules])

    def _count_calls(self, function: Callable[[], None], reach: Reach) -> dict[types.CodeType, int]:
        """Trace a function, and return how often each Python function was called in it."""
        with self._tracing(reach), cProfile.Profile(subcalls=False, builtins=False) as profile:
            function()
        return {entry.code: entry.callcount for entry in profile.getstats() if isinstance(entry.code, types.CodeType)}

    @contextlib.contextmanager
    def job(self) -> Iterator[Reach]:
        """The `Reach` is filled in as the block ends."""
        reach, self._at_start = Reach(at_start=self._at_start), None
        imported = len(self._modules)
        with self._tracing(reach):
            yield reach
        reach.left_state = len(self._modules) > imported or self._state is None or self._state.has_changed()

    @contextlib.contextmanager
    def _tracing(self, reach: Reach) -> Iterator[None]:
        with self._coverage.collect():
            yield
        data = self._coverage.get_data()
        for path in data.measured_files() & self._names.keys():
            if lines := sum(1 << line for line in data.lines(path) or ()):
                reach.lines[self._names[path]] = reach.lines.get(self._names[path], 0) | lines
        data.erase()
        reach.reads = take_reads()
        self._add_imports(reach)

    def _add_imports(self, reach: Reach) -> None:
        for module, path in self._imports.take().items():
            if name := self._names.get(str(path)):
                reach.lines[name] = reach.lines.get(name, 0) | IMPORTED
                self._modules.append(module)
            if name or files.is_hashed(module, path):
                reach.modules[module] = path
            elif files.is_installed(path):
                reach.installed.add(module.partition(".")[0])


def _own_lines(code: types.CodeType) -> int:
    """Return the lines of a function, but for its first, and those that it shares with a function inside it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    lines = {line for _, _, line in code.co_lines() if line} - {code.co_firstlineno}
    if code.co_name.startswith("<"):  # a comprehension or a lambda, whose lines are its parent's too
        return 0
    named = {line for other in inner if not other.co_name.startswith("<") for _, _, line in other.co_lines()}
    return sum(1 << line for line in lines - named)


_CACHE = type(functools.cache(len))
_CONTAINERS = (
    *(dict, list, set, tuple, frozenset, collections.deque, collections.UserDict, types.SimpleNamespace),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
    *(types.CellType, types.MethodType, staticmethod, classmethod, property, functools.partial),
)


class _BackendState:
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
