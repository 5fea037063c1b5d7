"""Notes the code in other files that a pass or a visitor relies on. A fault in that code shows as one of theirs."""

import dataclasses
import math
import re
import sys
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import fx
from torch.export import ExportedProgram

from etsuite.explain.capture.source import code_at, code_of, is_library
from etsuite.pipeline.frames import Owner, owner_of, package_path
from etsuite.reports.results.record import Culprit

_DATA = (dict, list, tuple, set, frozenset, int, float)


class Rewrite(NamedTuple):
    """A helper that was handed the whole graph, with copies of that graph from before and after it ran."""

    code: Culprit
    before: Any
    after: Any


class LostValue(NamedTuple):
    """A number that a data class was given, and did not keep."""

    record: Culprit
    field: str
    given: float
    kept: float | None


@cache
def is_particular(file: str) -> bool:
    """Return whether this is code of a backend, of ExecuTorch or of the user, and not what all of those stand on."""
    return not is_library(file) and owner_of(file) not in (Owner.SHARED, Owner.SUITE)


class HelperTracer:
    """Traces one run of a pass, or one call of a visitor."""

    def __init__(
        self, owner: Any, file: str, proven: Collection[CodeType] = (), copy: Callable[[Any], Any] | None = None
    ) -> None:
        """`file` is the owner's. `proven` has the code that earlier passes ran, and `copy` copies a graph."""
        self.ran: dict[CodeType, dict[str, Any]] = {}  # all that is particular, each with its globals
        self.rewrites: list[Rewrite] = []
        self.lost: list[LostValue] = []
        self._helpers: dict[CodeType, bool] = {}  # and whether each is the way into its file
        self._owner, self._file, self._proven, self._copy = owner, file, proven, copy

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if not is_particular(code.co_filename):
            return self._follow_record(frame) if code.co_name == "__init__" else None
        self.ran.setdefault(code, frame.f_globals)
        if code.co_filename == self._file or not frame.f_back:
            return None
        caller = frame.f_back.f_code
        if self._is_helper(frame, caller):
            is_inner = caller in self._helpers and caller.co_filename == code.co_filename
            self._helpers[code] = self._helpers.get(code) or not is_inner
            if caller.co_filename == self._file:
                return self._follow_rewrite(frame)
        return None

    def _is_helper(self, frame: FrameType, caller: CodeType) -> bool:
        code = frame.f_code
        if code.co_name == "__del__":  # the garbage collector runs it, in the midst of any code
            return False
        called_by_owner = caller.co_filename == self._file
        is_inherited = code.co_varnames[:1] == ("self",) and frame.f_locals.get("self") is self._owner
        if not is_inherited:
            return called_by_owner or caller in self._helpers
        # What drives every pass of a base class has been seen to work, once another pass has run on it.
        is_asked_for_something = called_by_owner and code.co_argcount > 1 and code.co_name != caller.co_name
        return is_asked_for_something or code not in self._proven

    def helpers(self) -> list[Culprit]:
        """Return the functions and the tables that were used. Those that no earlier pass used come first."""
        entered = [code for code, is_entry in self._helpers.items() if is_entry]
        functions = sorted(entered, key=lambda code: code in self._proven)
        own = {code: names for code, names in self.ran.items() if code.co_filename == self._file}
        tables = [_table(name, names) for code, names in own.items() for name in code.co_names]
        return [*map(code_at, functions), *dict.fromkeys(filter(None, tables))]

    def mentions(self, word: str) -> bool:
        """Return whether any of the code that ran has this word in a name or in a string."""
        texts = (text for code in self.ran for text in (*code.co_names, *code.co_varnames, *code.co_consts))
        return any(isinstance(text, str) and word in text for text in texts)

    def _follow_rewrite(self, frame: FrameType) -> Any:
        given = list(frame.f_locals.values())
        graph = next((value for value in given if isinstance(value, fx.GraphModule | ExportedProgram)), None)
        copy = self._copy
        if graph is None or copy is None or any(isinstance(value, fx.Node) or value is self._owner for value in given):
            return None
        before = copy(graph)

        def note(result: Any) -> None:
            left = result if isinstance(result, fx.GraphModule | ExportedProgram) else graph
            self.rewrites.append(Rewrite(code_at(frame.f_code), before, copy(left)))

        return on_return(frame, note)

    def _follow_record(self, frame: FrameType) -> Any:
        """The constructor of a data class is generated code, which has no file."""
        if not frame.f_back or frame.f_back.f_code.co_filename != self._file:
            return None
        given = dict(frame.f_locals)
        record = given.pop("self", None)
        if not dataclasses.is_dataclass(record):
            return None

        def note(_: Any) -> None:
            fields = {field.name for field in dataclasses.fields(record)}
            for name, value in given.items():
                kept = getattr(record, name, None) if name in fields else None
                if _is_number(value) and (kept is None or _is_number(kept)) and kept != value:
                    self.lost.append(LostValue(code_of(record), name, value, kept))

        return on_return(frame, note)


def on_return(frame: FrameType, then: Callable[[Any], None]) -> Any:
    """Return the local trace function that calls `then` with the frame's result."""
    frame.f_trace_lines = False

    def on_event(_: FrameType, event: str, result: Any) -> Any:
        if event == "return":
            then(result)
        return on_event

    return on_event


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _table(name: str, names: dict[str, Any]) -> Culprit | None:
    """Find where a global is defined, if it is data that its module has imported."""
    value = names.get(name)
    if not isinstance(value, _DATA) or _line_that_assigns(names.get("__file__") or "", name):
        return None
    for module in list(sys.modules.values()):
        held = getattr(module, "__dict__", {})
        file = held.get("__file__")
        if held.get(name) is value and file and is_particular(file) and (line := _line_that_assigns(file, name)):
            return Culprit(name, package_path(file), line, False)
    return None


@cache
def _line_that_assigns(file: str, name: str) -> int:
    if not Path(file).is_file():
        return 0
    lines = Path(file).read_text(encoding="utf-8", errors="replace").split("\n")
    return next((number for number, text in enumerate(lines, 1) if re.match(rf"{re.escape(name)} *[:=]", text)), 0)
