"""The case that a command's argument names: FILE.py:FUNCTION, FILE.pt2, or a built-in case's id."""

import importlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from etsuite.cases.case import Case, Subject
from etsuite.cases.catalogue import built_in_cases, cases_in
from etsuite.cases.given import given_subject
from etsuite.flow.registry import UsageError, import_file, suggest
from etsuite.graphs.ids import GraphId, is_graph_id


def find_case(target: str, draws: int = 0) -> Case:
    """`draws` adds that many samples, drawn like the given one, to a user's function or program."""
    location, _, name = target.rpartition(":")
    if location.lower().endswith(".py"):
        module = import_file(Path(location))
        if not callable(function := getattr(module, name, None)):
            raise UsageError(f"{location} defines no function {name}.{suggest(name, vars(module))}")
        return Case(f"{Path(location).name}:{name}", partial(_from_function, function, draws))
    if target.lower().endswith(".py"):
        raise UsageError(f"{target}: name the function too, as {target}:FUNCTION")
    if target.lower().endswith(".pte"):
        raise UsageError(
            f"{target} holds no graph to work on. Give the model that it was made from, as FILE.py:FUNCTION. "
            f"To judge the file itself: etsuite check {target} --reference FILE.py:FUNCTION --flow NAME"
        )
    if target.lower().endswith(".pt2"):
        if not (path := Path(target)).is_file():
            raise UsageError(f"{target}: no such file")
        return Case(path.name, partial(_from_program, path.resolve(), draws))
    if is_graph_id(target):
        from etsuite.graphs.generator import graph_case

        if len(graphs := GraphId.parse(target)) > 1:
            raise UsageError(f"{target} is a range. Name one graph, such as {graphs[0]}.")
        return graph_case(graphs[0])
    from etsuite.cases.generated.crossing import call_with_id  # it imports torch

    cases = {case.id: case for case in (*built_in_cases(), *_opinfo_cases())}
    case = cases.get(target) or call_with_id(target, cases)
    if case is None:
        raise UsageError(f"{target} is no FILE.py:FUNCTION, FILE.pt2 or built-in case.{suggest(target, cases)}")
    return case


def _opinfo_cases() -> Iterator[Case]:
    from etsuite.plugin.arguments import opinfo_modules  # it imports pytest, which `etsuite --help` can do without

    for name in opinfo_modules().values():
        for value in vars(importlib.import_module(name)).values():
            yield from cases_in(value)


def _from_function(function: Any, draws: int) -> Subject:
    returned = function()
    if isinstance(returned, Subject):
        return returned
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3, 4):
        raise TypeError("the function must return (module, inputs), followed by kwargs or dynamic_shapes or both")
    module, inputs, *rest = returned
    kwargs = rest.pop(0) if len(rest) == 2 or (rest and _are_keywords(rest[0])) else None
    return given_subject(module, inputs, rest[0] if rest else None, draws, kwargs)


def _are_keywords(value: Any) -> bool:
    """Dynamic shapes by name hold only containers and None, and no tensor."""
    import torch

    if not isinstance(value, Mapping):
        return False
    plain = any(
        item is not None and not isinstance(item, dict | list | tuple | torch.export.Dim) for item in value.values()
    )
    return plain or torch.utils._pytree.tree_any(torch.is_tensor, dict(value))


def _from_program(path: Path, draws: int) -> Subject:
    from etsuite.pipeline.saved_program import load_subject

    return load_subject(path, draws)
