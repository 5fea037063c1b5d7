"""Listens to partitioners while a program is lowered. It runs in the worker, and changes no decision.

A partitioner gives a reason through ExecuTorch's `WhyNoPartition` or `WhyNoPartitionReporter`, or logs or prints it
while it is asked about a node. Where it gives none, the reason says what was seen: that it has no rule for the
operator, the line at which its check said no, or that it accepted the node and then left it out.
"""

import contextlib
import io
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

from executorch.exir.backend.canonical_partitioners.config_partitioner import (
    ConfigerationBasedPartitioner,
    format_target_name,
)
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner

from etsuite.evaluator.nodes import computing, nodes_of, op_name
from etsuite.explain.layers.groups import module_of
from etsuite.oracle import qdq

_REASONS = "etsuite_cpu_reasons"  # in a node's metadata, which follows it into the lowered program
_FRAMEWORK = ("torch.", "executorch.exir.", __name__)


@dataclass
class _Heard:
    """What is known of one node."""

    stated: list[str] = field(default_factory=list)
    logged: list[str] = field(default_factory=list)
    accepted: bool | None = None  # None if no check that can be watched was asked
    refused_at: str = ""


class Reasons:
    def __init__(self) -> None:
        self._heard: dict[fx.Node, _Heard] = defaultdict(_Heard)
        self._partitioned = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with (
            _intercept(WhyNoPartition, "__call__", self._note_reason),
            _intercept(WhyNoPartitionReporter, "report_reject", self._note_reason),
            _intercept(Partitioner, "__call__", self._partition),
        ):
            yield

    def for_program(self, program: ExportedProgram) -> Iterator[dict[str, Any]]:
        """The fields of a `LeftOnCpu`, for each operator of the lowered program."""
        unseen = "A pass added it after partitioning." if self._partitioned else "No partitioner was seen to run."
        for node in computing(nodes_of(program.graph, program.graph_module)):
            reasons = node.meta.get(_REASONS) or ((unseen, False),)
            yield {
                "op": op_name(node),
                "module": module_of(node),
                "reason": " ".join(text for text, _ in reasons),
                "node": node.name,
                "stated": any(stated for _, stated in reasons),
            }

    def _note_reason(self, original: Callable[..., None], reporter: Any, node: fx.Node, reason: str) -> None:
        self._heard[node].stated.append(str(reason))
        original(reporter, node, reason)

    def _partition(self, original: Callable[..., Any], partitioner: Any, exported_program: ExportedProgram) -> Any:
        self._partitioned = True
        # Before it partitions, a partitioner is asked which operators to keep whole, and may give its reasons then.
        earlier = {(id(node.graph), node.name): (node, heard) for node, heard in self._heard.items() if heard.stated}
        with contextlib.ExitStack() as stack:
            if isinstance(partitioner, ConfigerationBasedPartitioner):
                for rule in partitioner.target_partitioner_configs.values():
                    stack.enter_context(_intercept(rule, "check_constraints", self._ask_rule))
            else:
                stack.enter_context(_intercept(CapabilityBasedPartitioner, "__init__", self._watch_support))
            result = original(partitioner, exported_program)
        module = result.tagged_exported_program.graph_module
        checked = {node.graph for node, heard in self._heard.items() if heard.accepted is not None}
        watched = checked or isinstance(partitioner, ConfigerationBasedPartitioner)
        for node in computing(nodes_of(module.graph, module)):
            if node.meta.get("delegation_tag") not in result.partition_tags:
                whole = next((earlier[key] for key in _ancestors(node) if key in earlier), None)
                passed_over = bool(watched) and node.graph is not module.graph and node.graph not in checked
                reason = _reason(partitioner, node, self._heard[node], whole, passed_over)
                node.meta[_REASONS] = (*node.meta.get(_REASONS, ()), reason)
        # These are for this partitioner alone, if the flow has several.
        self._heard = defaultdict(_Heard)
        return result

    def _watch_support(self, original: Callable[..., None], finder: Any, *args: Any, **kwargs: Any) -> None:
        original(finder, *args, **kwargs)
        finder.operator_support = _WatchedSupport(finder.operator_support, self._ask)

    def _ask_rule(self, original: Callable[..., bool], node: fx.Node, ep: ExportedProgram) -> bool:
        return self._ask(node, partial(original, node, ep))

    def _ask(self, node: fx.Node, check: Callable[[], bool]) -> bool:
        heard = self._heard[node]
        with _capturing_output() as lines, _tracing_refusals() as places:
            heard.accepted = bool(check())
        if heard.accepted:
            heard.stated.clear()  # one check may refuse what another then takes
        else:
            heard.logged += lines
            heard.refused_at = places[-1] if places else ""
        return heard.accepted


def not_rewritten(node: fx.Node) -> dict[str, Any]:
    """The fields of a `LeftOnCpu`, for a backend that rewrites quantized operators and has no partitioner."""
    if qdq.works_on_floats(node):
        reason = "It works on floats: the quantizer did not quantize it, or no pass folded its quantization into it."
    else:
        reason = "It works on integers, but no pass rewrote it to one of the backend's operators."
    return {"op": op_name(node), "module": module_of(node), "reason": reason, "node": node.name, "stated": False}


@dataclass
class _WatchedSupport:
    support: Any
    ask: Callable[[fx.Node, Callable[[], bool]], bool]

    def is_node_supported(self, submodules: Any, node: fx.Node) -> bool:
        return self.ask(node, partial(self.support.is_node_supported, submodules, node))


def _reason(
    partitioner: Any, node: fx.Node, heard: _Heard, whole: tuple[fx.Node, _Heard] | None, passed_over: bool
) -> tuple[str, bool]:
    """A sentence, and whether it quotes the partitioner. Of several reasons, the first is the most specific.

    `whole` is the operator that this one was decomposed from, if the partitioner refused that.
    `passed_over` says that the node is in a branch of which the partitioner checked nothing.
    """
    name = type(partitioner).__name__
    if words := heard.stated[:1] or list(dict.fromkeys(heard.logged)):
        return f"{name}: {_sentence(' '.join(words))}", True
    if whole:
        return f"{name} refused the {op_name(whole[0])} that this comes from: {_sentence(whole[1].stated[0])}", True
    if heard.accepted:
        return f"{name} accepted this operator, but left it out of every partition, and gave no reason.", False
    if heard.refused_at:
        return f"{name} gave no reason. Its check said no at {heard.refused_at}.", False
    by_rules = isinstance(partitioner, ConfigerationBasedPartitioner)
    if (
        by_rules
        and format_target_name(getattr(node.target, "__name__", "")) not in partitioner.target_partitioner_configs
    ):
        return f"{name} has no rule for this operator.", False
    if passed_over:
        return f"{name} checked nothing in the branch or loop that holds this operator.", False
    return f"{name} did not take this operator, and gave no reason.", False


def _place(frame: FrameType) -> str:
    """The file, from its top-level package on, and the line."""
    package = frame.f_globals.get("__package__")
    depth = len(package.split(".")) if package else 0
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-depth - 1 :])}:{frame.f_lineno}"


def _sentence(words: str) -> str:
    return " ".join(words.split()).removesuffix(".") + "."


def _ancestors(node: fx.Node) -> Iterator[tuple[int, str]]:
    """The graph and the name of each node that this one was traced or decomposed from."""
    sources = list(node.meta.get("from_node") or ())
    while sources:
        source = sources.pop()
        sources += source.from_node
        yield source.graph_id, source.name


def _intercept(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Patch a method with a function that gets the original first."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


@contextlib.contextmanager
def _capturing_output() -> Iterator[list[str]]:
    """What is printed, and what a backend logs at any level. The list is whole once the block has ended."""
    lines: list[str] = []

    def is_enabled(original: Callable[..., bool], logger: logging.Logger, level: int) -> bool:
        return not logger.name.startswith(_FRAMEWORK) or original(logger, level)

    def handle(original: Callable[..., None], logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.startswith(_FRAMEWORK):
            original(logger, record)
        elif not isinstance(record.msg, WhyNoPartition):
            lines.append(record.getMessage())

    with (
        _intercept(logging.Logger, "isEnabledFor", is_enabled),
        _intercept(logging.Logger, "handle", handle),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        yield lines
    lines += filter(str.strip, printed.getvalue().splitlines())


@contextlib.contextmanager
def _tracing_refusals() -> Iterator[list[str]]:
    """For each return from a backend's function, its place if it gave False. The last is the outermost function's."""
    places: list[str] = []

    def on_event(frame: FrameType, event: str, value: Any) -> None:
        if event == "return" and not str(frame.f_globals.get("__name__")).startswith(_FRAMEWORK):
            places.append(_place(frame) if value is False else "")

    previous = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield places
    finally:
        sys.setprofile(previous)
