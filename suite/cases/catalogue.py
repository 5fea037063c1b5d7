"""The built-in cases: those of the packages in the `etsuite.cases` entry-point group."""

import importlib.metadata
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from etsuite.cases.case import Case, Cases


def built_in_modules() -> dict[Path, str]:
    """The file and import name of each family. A file whose name starts with an underscore is a helper."""
    found: dict[Path, str] = {}
    for entry in importlib.metadata.entry_points(group="etsuite.cases"):
        spec = importlib.util.find_spec(entry.value)
        for folder in (spec and spec.submodule_search_locations) or ():
            files = sorted(Path(folder).resolve().glob("[!_]*.py"))
            found |= {file: f"{entry.value}.{file.stem}" for file in files}
    return found


def cases_in(value: object) -> Iterator[Case]:
    if isinstance(value, Case):
        yield value
    elif isinstance(value, Cases):
        yield from value


def built_in_cases() -> Iterator[Case]:
    for name in built_in_modules().values():
        for value in list(vars(importlib.import_module(name)).values()):
            yield from cases_in(value)
