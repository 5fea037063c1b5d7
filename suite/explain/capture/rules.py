"""Finds the rule by which a partitioner accepted an operator. It is there to keep out what the backend cannot do."""

from types import FrameType
from typing import Any

from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.capture.handlers import is_visitor, node_handed
from etsuite.explain.capture.helpers import on_return
from etsuite.explain.capture.messages import operator_key
from etsuite.explain.capture.source import code_at, own_methods
from etsuite.reports.results.record import Culprit


class RuleTracer:
    """A rule is a method that says yes to a node, and whose own class has the node's operator as a target."""

    def __init__(self) -> None:
        self.rules: dict[str, Culprit] = {}  # by `operator_key`

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        node = node_handed(frame)
        if node is None or not op_name(node) or not is_visitor(frame):
            return None
        cls = type(frame.f_locals["self"])
        targets = [value for name, value in vars(cls).items() if name.startswith("target")]
        if frame.f_code not in own_methods(cls) or not any(_names(value, node) for value in targets):
            return None

        def note(result: Any) -> None:
            if result is True:  # the outermost method returns last
                self.rules[operator_key(op_name(node))] = code_at(frame.f_code)

        return on_return(frame, note)


def _names(value: Any, node: fx.Node) -> bool:
    """Return whether an attribute of a class is the node's operator, its name, or a list with either."""
    if isinstance(value, list | tuple | set | frozenset):
        return any(_names(item, node) for item in value)
    if isinstance(value, str):
        return f".{op_name(node)}".endswith(f".{value}") and "." in value
    return value is node.target
