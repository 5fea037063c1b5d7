"""Finds the code that handles each node, by tracing which functions are handed it. No backend has to declare it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import msgspec
from torch import fx
from torch.export import ExportedProgram

from etsuite.explain.capture.helpers import HelperTracer
from etsuite.explain.capture.source import code_at, code_of, file_of, is_library
from etsuite.reports.results.record import Culprit

_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")


@contextlib.contextmanager
def tracing(on_call: Callable[[FrameType, str, Any], Any] | None) -> Iterator[None]:
    """None pauses the tracing."""
    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


def together(*tracers: Callable[[FrameType, str, Any], Any]) -> Callable[[FrameType, str, Any], Any]:
    """Return one trace function for several. They hear of no library's functions, but of every constructor."""

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if is_library(frame.f_code.co_filename) and frame.f_code.co_name != "__init__":
            return None
        following = [local for tracer in tracers if (local := tracer(frame, event, argument))]

        def on_event(*heard: Any) -> Any:
            for local in following:
                local(*heard)
            return on_event

        return on_event if following else None

    return on_call


def _arguments(frame: FrameType) -> list[Any]:
    code = frame.f_code
    if not code.co_argcount or is_library(code.co_filename):
        return []
    return list(map(frame.f_locals.get, code.co_varnames[: code.co_argcount]))


def node_handed(frame: FrameType) -> fx.Node | None:
    """The first of a call's arguments that is a node, if it is an operator's."""
    node = next((value for value in _arguments(frame) if isinstance(value, fx.Node)), None)
    return node if node is not None and node.op == "call_function" else None


def is_visitor(frame: FrameType) -> bool:
    """Whether a call that was handed a node is that of a method."""
    return frame.f_code.co_varnames[0] == "self" and frame.f_code.co_name not in _CONSTRUCTORS


def handler_code(frame: FrameType) -> Culprit:
    """For a method, the object's own class: a visitor that inherits the method is what sets it up for the operator."""
    function = code_at(frame.f_code)
    if not is_visitor(frame):
        return function
    cls = code_of(frame.f_locals["self"])
    return msgspec.structs.replace(cls, line=function.line) if cls.file == function.file else cls


@dataclass
class _Call:
    frame: FrameType
    node: fx.Node
    code: Culprit
    started: int
    helpers: HelperTracer


class VisitorTracer:
    """A node's visitor is the method that does the most work on it. Where no method takes it, a function will do."""

    def __init__(
        self,
        announce: Callable[[Culprit | None, fx.Node | None], None],
        graph_handed: Callable[[Culprit, Any], Callable[[Any], bool]],
    ) -> None:
        """`graph_handed` hears of a function that is given a whole graph, and so may be a pass of no known kind.

        What it returns is called with the function's result, and says whether the graph has changed.
        """
        self.visitors: dict[str, Culprit] = {}  # by the name of the node
        self.helpers: dict[str, HelperTracer] = {}  # what each of those relied on
        self.constant_writers: dict[str, Culprit] = {}  # the function that was handed each constant
        self.graph: fx.Graph | None = None  # that was visited last
        self._ranks: dict[str, tuple[bool, int]] = {}
        self._open: list[_Call] = []
        self._calls = 0
        self._announce, self._graph_handed = announce, graph_handed

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        self._calls += 1
        # What a method or a constructor calls is its own business.
        if self._open and self._open[-1].frame.f_code.co_varnames[0] == "self":
            return self._open[-1].helpers(frame, event, None)
        if (node := node_handed(frame)) is None:
            if self._open:
                return self._open[-1].helpers(frame, event, None)
            self._note_constant(frame)
            return self._follow_graph(frame)
        self._open.append(call := _Call(frame, node, handler_code(frame), self._calls, _helper_tracer(frame)))
        if is_visitor(frame) or len(self._open) == 1:
            self.graph = node.graph
            self._announce(call.code, node)
        frame.f_trace_lines = False
        return self._on_event

    def _note_constant(self, frame: FrameType) -> None:
        for value in _arguments(frame):
            if isinstance(value, fx.Node) and value.op == "placeholder" and "self" not in frame.f_locals:
                self.constant_writers[value.name] = code_at(frame.f_code)

    def _follow_graph(self, frame: FrameType) -> Any:
        arguments = _arguments(frame)
        graph = next((value for value in arguments if isinstance(value, fx.GraphModule | ExportedProgram)), None)
        if graph is None or frame.f_code.co_name in _CONSTRUCTORS or any(isinstance(v, fx.Node) for v in arguments):
            return None
        has_changed = self._graph_handed(handler_code(frame), graph)

        def on_event(_: FrameType, event: str, result: Any) -> Any:
            if event == "return" and has_changed(result):
                self._ranks.clear()  # what handled the nodes so far was that pass, and no visitor
            return on_event

        frame.f_trace_lines = False
        return on_event

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            call = self._open.pop()
            own = not self._open or self._open[0].node is call.node
            rank = is_visitor(frame), self._calls - call.started
            if (
                own
                and frame.f_code.co_name not in _CONSTRUCTORS
                and rank > self._ranks.get(call.node.name, (False, -1))
            ):
                self._ranks[call.node.name], self.visitors[call.node.name] = rank, call.code
                self.helpers[call.node.name] = call.helpers
            if not self._open:
                self._announce(None, None)
        return self._on_event


def _helper_tracer(frame: FrameType) -> HelperTracer:
    """Return the tracer for what a handler calls. It starts with the handler's own frame."""
    owner = frame.f_locals.get("self")
    tracer = HelperTracer(owner, file_of(type(owner)) if is_visitor(frame) else frame.f_code.co_filename)
    tracer(frame, "call", None)
    return tracer


class PassTracer:
    """Notes the nodes that a pass is handed, and the function that it has for each, if it works by a table of those."""

    def __init__(self, file: str, dispatches: bool, announce: Callable[[fx.Node], None]) -> None:
        """If it `dispatches`, `file` hands nodes to other files. If not, a base class may hand them to `file`."""
        self.handlers: dict[str, Culprit] = {}  # by the name of the node
        self._file, self._dispatches, self._announce = file, dispatches, announce

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        if (node := node_handed(frame)) is not None:
            self._announce(node)
            caller, called = frame.f_back.f_code.co_filename if frame.f_back else "", frame.f_code.co_filename
            handed_on = caller != called and not is_library(caller)
            if handed_on and (caller if self._dispatches else called) == self._file and not is_visitor(frame):
                self.handlers.setdefault(node.name, code_at(frame.f_code))
