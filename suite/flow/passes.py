"""Flows that put an edge-dialect pass under test."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from etsuite.flow.definition import TestFlow
from etsuite.reports.record import short_op

if TYPE_CHECKING:
    from torch import fx

    from etsuite.pipeline.trial import Trial


def pass_flow(name: str, make_pass: Callable[..., Any], *, removes: Sequence[str] = (), **options: Any) -> TestFlow:
    """A flow that applies a pass, checks that the operators in `removes` are gone, and runs the result.

    `make_pass` is the pass's class, or a function that makes the pass. If it has a parameter `exported_program`, it
    gets the program. `removes` holds overloads ("aten.add.Tensor") or short names ("add"). A case that the pass leaves
    as it was is a `fallback`. `options` are those of `TestFlow`.
    """
    if not (inspect.isroutine(make_pass) or isinstance(make_pass, type | partial)):
        raise TypeError(f"make_pass takes a function or class that makes the pass, not a {type(make_pass).__name__}")
    if isinstance(removes, str) or not all(isinstance(op, str) for op in removes):
        raise TypeError(f'removes={removes!r}: give a list of names, such as ["aten.add.Tensor"]')
    for option in ("partitioner", "passes"):
        if option in options:
            raise TypeError(f"pass_flow takes no {option}=; for passes ahead of a backend use TestFlow(passes=...)")
    stages = {"lower": partial(_apply, make_pass, tuple(removes)), **options.pop("stages", {})}
    return TestFlow(name, backend=options.pop("backend", "passes"), stages=stages, **options)


def _apply(make_pass: Callable[..., Any], removes: Sequence[str], trial: Trial) -> None:
    from etsuite.oracle.replay import op_name
    from etsuite.pipeline import operators, stages
    from etsuite.pipeline.trial import Stop

    stages.lower_with(trial, [])
    program = trial.edge.exported_program()
    # Described now, since a pass may edit these very nodes.
    before = {node: _describe(node) for node in _computing(program)}
    wants_program = "exported_program" in inspect.signature(make_pass).parameters
    trial.edge = trial.edge.transform([make_pass(exported_program=program) if wants_program else make_pass()])
    after = _computing(trial.edge.exported_program())
    if kept := sorted({op_name(node) for node in after if _is_among(op_name(node), removes)}):
        raise Stop("mismatch", f"the pass should remove {', '.join(kept)}, and did not")

    trial.acted = Counter(before.values()) != Counter(map(_describe, after))
    unchanged = {_describe(node)[:2] for node in after}
    left = [node for node, description in before.items() if description[:2] in unchanged]
    rewritten = [node for node, description in before.items() if description[:2] not in unchanged]
    trial.result.credited = operators.credited(trial.result.about, rewritten, left)


def _computing(program: Any) -> list[fx.Node]:
    from etsuite.pipeline import operators

    return operators.computing(operators.nodes_of(program.graph, program.graph_module))


def _describe(node: fx.Node) -> tuple[str, str, str]:
    """Its operator, its options and what feeds it. Not its name, which changes whenever a pass traces the graph."""
    from torch.fx.node import map_arg

    from etsuite.oracle.replay import op_name

    sources = [source.name if source.op == "placeholder" else op_name(source) for source in node.all_input_nodes]
    return op_name(node), str(map_arg((node.args, node.kwargs), lambda _: None)), str(sources)


def _is_among(op: str, names: Sequence[str]) -> bool:
    return any(op == name if name.count(".") == 2 else short_op(op) == short_op(name) for name in names)
