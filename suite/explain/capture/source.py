"""Where code is: a pass's or a visitor's, and the user's line behind a node."""

import contextlib
import functools
import inspect
import os
import re
from pathlib import Path
from types import CodeType
from typing import Any

from torch import fx

from etsuite.evaluator.nodes import module_of, op_name
from etsuite.explain.explanation import NodeInfo
from etsuite.pipeline.frames import Owner, owner_of, package_path
from etsuite.reports.results.record import Culprit

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n?(?:    (.*))?')


def code_of(thing: Any) -> Culprit:
    """The definition of a function, or of an object's class."""
    function = function_of(thing)
    return code_at(function) if function else _class_code(type(inspect.unwrap(thing)))  # type: ignore[arg-type]


def function_of(thing: Any) -> CodeType | None:
    """The code of a function under its wrappers, or None for an object that is called."""
    while isinstance(thing := inspect.unwrap(thing), functools.partial):
        thing = thing.func
    return getattr(thing, "__code__", None)


def code_at(code: CodeType, line: int | None = None) -> Culprit:
    name = code.co_qualname.rpartition("<locals>.")[2]
    return Culprit(name, path_of(code), line or code.co_firstlineno, False)


def within(helper: Culprit, owner: Culprit) -> Culprit:
    return Culprit(f"{helper.name}, in {owner.name}", helper.file, helper.line, False)


def path_of(code: CodeType) -> str:
    return package_path(code.co_filename) if os.path.isabs(code.co_filename) else code.co_filename


def own_methods(cls: type) -> list[CodeType]:
    functions = [getattr(value, "__func__", value) for value in vars(cls).values()]
    return [inspect.unwrap(function).__code__ for function in functions if inspect.isfunction(function)]


def file_of(cls: type) -> str:
    """Its methods know the file even of a class that was sent to the worker by value."""
    written = [code.co_filename for code in own_methods(cls) if code.co_qualname.startswith(cls.__qualname__)]
    with contextlib.suppress(TypeError, OSError):
        written.append(inspect.getfile(cls))
    return written[0] if written else ""


def working_file(cls: type) -> str:
    """The file of a pass's methods. A class that only sets up its base class has them in the base's file."""
    working = (base for base in cls.__mro__ if any(code.co_name != "__init__" for code in own_methods(base)))
    return file_of(next(working, cls))


@functools.cache
def _class_code(cls: type) -> Culprit:
    file = file_of(cls)
    line = min((code.co_firstlineno for code in own_methods(cls) if code.co_filename == file), default=0)
    with contextlib.suppress(OSError):
        # `inspect` would parse the whole file, for each of some hundred passes.
        lines = Path(file).read_text(encoding="utf-8", errors="replace").split("\n")
        heading = re.compile(rf"\s*class {re.escape(cls.__name__)}\b")
        line = next((number for number, text in enumerate(lines, 1) if heading.match(text)), line)
    return Culprit(cls.__name__, package_path(file) if file else "", line, False)


@functools.cache
def is_library(file: str) -> bool:
    """Return whether this is Python's own code, torch's, or the code that does the watching."""
    return owner_of(file) in (Owner.PYTHON, Owner.TORCH) or is_watching(file)


@functools.cache
def is_watching(file: str) -> bool:
    return Path(file).is_relative_to(Path(__file__).parents[1])


def target_name(node: fx.Node) -> str:
    return op_name(node) or getattr(node.target, "__name__", str(node.target))


def describe_node(node: fx.Node) -> NodeInfo:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if owner_of(frame[0]) in (Owner.USER, Owner.BUILT_IN_CASE)]
    file, line, code = users[-1] if users else ("", 0, "")
    return NodeInfo(node.name, target_name(node), module_of(node), file, int(line), code.strip())
