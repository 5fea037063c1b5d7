"""Reads from an error's frames which pass or visitor raised it, and on which node."""

import dis
import itertools
import traceback
from types import FrameType
from typing import Any

import msgspec
from torch import fx

from etsuite.explain.capture.handlers import handler_code, is_visitor, node_handed
from etsuite.explain.capture.messages import Place
from etsuite.explain.capture.source import code_at, describe_node, is_library, is_watching, path_of, within
from etsuite.pipeline.evidence import causes, innermost
from etsuite.reports.results.record import Culprit

_Frames = list[tuple[FrameType, int]]
_NAMES_FOR_A_NODE = ("node", "n")


def _frames(error: BaseException) -> _Frames:
    """From the outermost to the innermost, through the errors that this one wraps."""
    return [entry for link in causes(error) for entry in traceback.walk_tb(link.__traceback__)]


def came_from_watching(error: BaseException) -> bool:
    return is_watching(_frames(error)[-1][0].f_code.co_filename)


def was_refusal(error: BaseException) -> bool:
    """Return whether a backend raised the error on purpose."""
    last = innermost(error).__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or is_library(last.tb_frame.f_code.co_filename):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def in_pass(error: BaseException, code: Culprit) -> Place:
    frames = _frames(error)
    own = [frame for frame, _ in frames if path_of(frame.f_code) == code.file]
    interpreting = [frame for frame, _ in frames if frame.f_code.co_name == "run_node"]
    node = next(filter(None, map(_node_in, [*interpreting[::-1], *own])), None)
    return _place(code, node, frames)


def in_dispatching_pass(error: BaseException, code: Culprit) -> Place:
    """For a pass with no code of its own: the function that its file handed the node to."""
    frames = _frames(error)
    for (caller, _), (frame, _) in itertools.pairwise(frames):
        handed_on = path_of(caller.f_code) == code.file != path_of(frame.f_code)
        if handed_on and node_handed(frame) and not is_visitor(frame):
            return _place(within(code_at(frame.f_code), code), node_handed(frame), frames)
    return in_pass(error, code)


def in_backend(error: BaseException, preprocess: Culprit) -> Place:
    frames = _frames(error)
    handlers = [frame for frame, _ in frames if node_handed(frame) is not None]
    if handler := next(filter(is_visitor, handlers), handlers[0] if handlers else None):
        return _place(handler_code(handler), node_handed(handler), frames)
    # In a `preprocess` that loops over the nodes itself, only an error of its own belongs to the current one.
    last = [frame for frame, _ in frames if not is_library(frame.f_code.co_filename)][-1:]
    own = [frame for frame in last if path_of(frame.f_code) == preprocess.file]
    return _place(preprocess, _node_in(own[0]) if own else None, frames)


def elsewhere(error: BaseException) -> Place | None:
    """For an error outside every pass, as in a partitioner or a verifier."""
    frames = _frames(error)
    outside = [(frame, line) for frame, line in frames if not is_library(frame.f_code.co_filename)]
    if not outside:
        return None
    nodes = [node for frame, _ in outside if (node := node_handed(frame)) is not None]
    nodes += [node for frame, _ in frames if frame.f_code.co_name == "run_node" and (node := _node_in(frame))]
    nodes += filter(None, [_node_observed([frame.f_locals.get("self") for frame, _ in frames])])
    return Place(code_at(outside[-1][0].f_code, outside[-1][1]), describe_node(nodes[-1]) if nodes else None)


def _node_observed(owners: list[Any]) -> fx.Node | None:
    """For an error in a quantizer's observer: the operator whose input or output it looks at."""
    for module in (owner for owner in owners if isinstance(owner, fx.GraphModule)):
        for node in module.graph.find_nodes(op="call_module"):
            if any(module.get_submodule(node.target) is owner for owner in owners):
                return next((near for near in (*node.all_input_nodes, *node.users) if near.op == "call_function"), None)
    return None


def _node_in(frame: FrameType) -> fx.Node | None:
    """The operator that a function is working on: by the usual names, or else the first that it has."""
    nodes = {name: v for name, v in frame.f_locals.items() if isinstance(v, fx.Node) and v.op == "call_function"}
    return next((nodes[name] for name in (*_NAMES_FOR_A_NODE, *nodes) if name in nodes), None)


def _place(code: Culprit, node: fx.Node | None, frames: _Frames) -> Place:
    places = [code_at(frame.f_code, line) for frame, line in frames if not is_library(frame.f_code.co_filename)]
    if own := [place for place in places if place.file == code.file]:
        code = msgspec.structs.replace(code, line=own[-1].line)
    helper = places[-1] if places and places[-1].file != code.file else None
    return Place(code, describe_node(node) if node else None, helper)
