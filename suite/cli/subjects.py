"""The case that a command's argument names: FILE.py:FUNCTION, FILE.pt2, or a built-in case's id."""

import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from etsuite.cases.case import Case, Subject
from etsuite.cases.catalogue import built_in_cases, cases_in
from etsuite.cases.given import given_subject
from etsuite.flow.registry import UsageError, import_file, suggest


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
    if target.lower().endswith(".pt2"):
        if not (path := Path(target)).is_file():
            raise UsageError(f"{target}: no such file")
        return Case(path.name, partial(_from_program, path.resolve(), draws))
    cases = {case.id: case for case in (*built_in_cases(), *_opinfo_cases())}
    if target not in cases:
        raise UsageError(f"{target} is no FILE.py:FUNCTION, FILE.pt2 or built-in case.{suggest(target, cases)}")
    return cases[target]


def _opinfo_cases() -> Iterator[Case]:
    from etsuite.plugin.arguments import opinfo_modules  # it imports pytest, which `etsuite --help` can do without

    for name in opinfo_modules().values():
        for value in vars(importlib.import_module(name)).values():
            yield from cases_in(value)


def _from_function(function: Any, draws: int) -> Subject:
    returned = function()
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise TypeError("the function must return (module, inputs) or (module, inputs, dynamic_shapes)")
    return given_subject(returned[0], returned[1], returned[2] if len(returned) == 3 else None, draws)


def _from_program(path: Path, draws: int) -> Subject:
    from etsuite.pipeline.saved_program import load_subject

    return load_subject(path, draws)
