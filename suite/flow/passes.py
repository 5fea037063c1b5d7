"""Flows that put an edge-dialect pass under test."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from etsuite.flow.definition import TestFlow
from etsuite.flow.products import Split
from etsuite.flow.progress import Stop
from etsuite.operator_facts import short_op
from etsuite.steps.lowering import lower_program

if TYPE_CHECKING:
    from torch import fx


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
    step = partial(apply_pass, make_pass=make_pass, removes=tuple(removes))
    return TestFlow(
        name,
        backend=options.pop("backend", "passes"),
        steps={"lower": step, **options.pop("steps", {})},
        split=partial(_split_by_changes, options.get("compile_config")),
        **options,
    )


def apply_pass(program: Any, compile_config: Any, make_pass: Callable[..., Any], removes: Sequence[str] = ()) -> Any:
    """Apply the pass, and check that it removed what it should. This is the lower step of a pass's flow."""
    from etsuite.evaluator.nodes import nodes_of, op_name

    edge = lower_program(program, compile_config=compile_config)
    wants_program = "exported_program" in inspect.signature(make_pass).parameters
    edge = edge.transform([make_pass(exported_program=edge.exported_program()) if wants_program else make_pass()])
    module = edge.exported_program().graph_module
    names = {op_name(node) for node in nodes_of(module.graph, module)}
    if kept := sorted(name for name in names if name and _is_among(name, removes)):
        raise Stop("mismatch", f"the pass should remove {', '.join(kept)}, and did not")
    return edge


def _split_by_changes(make_config: Callable[[], Any] | None, program: Any, edge: Any) -> Split:
    """Return the operators that the pass changed, and those that it left as they were."""
    from etsuite.evaluator.nodes import operators_of

    # A pass may edit the very nodes that it is given, so the graph before it is made afresh.
    untouched = lower_program(program, compile_config=make_config() if make_config else None)
    before = {node: _describe(node) for node in operators_of(untouched.exported_program().graph_module)}
    after = [_describe(node) for node in operators_of(edge.exported_program().graph_module)]
    unchanged = {description[:2] for description in after}
    left = [node for node, description in before.items() if description[:2] in unchanged]
    rewritten = [node for node, description in before.items() if description[:2] not in unchanged]
    return Split(rewritten, left, acted=Counter(before.values()) != Counter(after))


def _describe(node: fx.Node) -> tuple[str, str, str]:
    """Its operator, its options and what feeds it. Not its name, which changes whenever a pass traces the graph."""
    from torch.fx.node import map_arg

    from etsuite.evaluator.nodes import op_name

    sources = [source.name if source.op == "placeholder" else op_name(source) for source in node.all_input_nodes]
    return op_name(node), str(map_arg((node.args, node.kwargs), lambda _: None)), str(sources)


def _is_among(op: str, names: Sequence[str]) -> bool:
    return any(op == name if name.count(".") == 2 else short_op(op) == short_op(name) for name in names)
