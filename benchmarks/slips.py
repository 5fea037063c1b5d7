"""One-line slips in a backend: finding places for them by rule, and planting them."""

import ast
import contextlib
import gc
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_FLIPPED = {ast.Eq: "!=", ast.NotEq: "==", ast.Lt: ">=", ast.GtE: "<", ast.Gt: "<=", ast.LtE: ">"}
_FLIPPED |= {ast.Is: "is not", ast.IsNot: "is", ast.In: "not in", ast.NotIn: "in"}


class Mutant(NamedTuple):
    rule: str
    file: str  # from the top-level package on
    line: int
    start: int  # in bytes, as `ast` counts
    end: int
    wrong: str
    statement: int  # the line on which that starts

    def applied_to(self, text: str) -> str:
        lines = text.encode().split(b"\n")
        old = lines[self.line - 1]
        rest = old[self.end :] if self.wrong else old[self.end :].lstrip().removeprefix(b",")
        lines[self.line - 1] = old[: self.start] + self.wrong.encode() + rest
        return b"\n".join(lines).decode()


def mutants_of(file: str, text: str, reached: int) -> Iterator[Mutant]:
    """Those in statements of functions that ran. `reached` has a bit for each line."""
    for function in ast.walk(ast.parse(text)):
        for statement in _statements(function) if isinstance(function, ast.FunctionDef) else ():
            if reached >> statement.lineno & 1:
                for rule, node, wrong in _slips(statement):
                    if node.lineno == node.end_lineno:
                        place = node.lineno, node.col_offset, node.end_col_offset
                        yield Mutant(rule, file, *place, wrong, statement.lineno)


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler) and not isinstance(child, ast.FunctionDef | ast.Raise):
            yield child
            yield from _statements(child)


def _slips(node: ast.AST) -> Iterator[tuple[str, ast.AST, str]]:
    """In a statement's own expressions, without its messages and annotations."""
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if not isinstance(child, ast.expr | ast.keyword | ast.comprehension) or field in ("annotation", "msg"):
                continue
            number = _number(child)
            if isinstance(node, ast.Subscript) and field == "slice" and isinstance(number, int):
                yield "swapped index", child, str(number ^ 1)
            elif number is not None:
                yield "constant", child, str(not number if isinstance(number, bool) else number + 1)
            elif not isinstance(child, ast.JoinedStr):
                if isinstance(child, ast.keyword) and child.arg:
                    yield "dropped argument", child, ""
                if isinstance(child, ast.Compare) and len(child.ops) == 1:
                    sides = [f"({ast.unparse(side)})" for side in (child.left, *child.comparators)]
                    yield "flipped comparison", child, f" {_FLIPPED[type(child.ops[0])]} ".join(sides)
                yield from _slips(child)


def _number(node: ast.AST) -> float | None:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(value := ast.literal_eval(node), int | float):
            return value
    return None


def plant_in_memory(file: str, text: str) -> None:
    """Give the loaded functions of a module the code that `text` has for them. It saves importing the backend again."""
    path = importlib.import_module(file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")).__file__
    codes, pending = {}, [compile(text, path, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        codes[code.co_qualname, code.co_firstlineno] = code
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    names = [name for name in list(sys.modules) if _file_of(name) == path]
    # A decorator may register a class and return None, so that its module does not hold it.
    classes = [kind for kind in _subclasses(object, set()) if kind.__module__ in names]
    seen, pending, changed = set(), [*(vars(sys.modules[name]) for name in names), *classes], False
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            if value.__code__.co_filename == path:
                old, value.__code__ = value.__code__, codes[value.__code__.co_qualname, value.__code__.co_firstlineno]
                changed |= old != value.__code__
            pending += [value.__dict__, *(value.__closure__ or ())]
        elif isinstance(value, dict | list | tuple | type | staticmethod | classmethod | property | types.CellType):
            pending += gc.get_referents(value)
    if not changed:
        raise LookupError(f"no loaded function of {file} has the slip")


def _subclasses(kind: type, found: set[type]) -> set[type]:
    for child in type.__subclasses__(kind):
        if child not in found:
            found.add(child)
            _subclasses(child, found)
    return found


def _file_of(module: str) -> str | None:
    return vars(sys.modules[module]).get("__file__") if type(sys.modules[module]) is types.ModuleType else None


@contextlib.contextmanager
def copy_of_executorch() -> Iterator[Path]:
    """A tree of links to the installed package's files."""
    installed = importlib.util.find_spec("executorch").submodule_search_locations[0]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(installed, Path(folder, "executorch"), copy_function=os.symlink)
        yield Path(folder)


@contextlib.contextmanager
def replaced(path: Path, text: str) -> Iterator[None]:
    """One file of that copy. Writing through its link would change the installed file."""
    installed = path.readlink()
    path.unlink()
    path.write_text(text, encoding="utf-8")
    try:
        yield
    finally:
        path.unlink()
        path.symlink_to(installed)
