"""Plants a slip in ExecuTorch: in a copy of its files, or in one process that has imported it."""

import ast
import contextlib
import importlib.util
import inspect
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def copy_of_executorch() -> Iterator[Path]:
    """A tree of links to the installed package's files."""
    installed = importlib.util.find_spec("executorch").submodule_search_locations[0]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(installed, Path(folder, "executorch"), copy_function=os.symlink)
        yield Path(folder)


@contextlib.contextmanager
def replaced(path: Path, text: str | None) -> Iterator[None]:
    """Replace, add or delete one file of the copy. Writing through its link would change the installed file."""
    installed = path.readlink() if os.path.lexists(path) else None
    _remove(path)
    try:
        if text is not None:
            path.write_text(text, encoding="utf-8")
        yield
    finally:
        _remove(path)
        if installed:
            path.symlink_to(installed)


def _remove(path: Path) -> None:
    """Delete a file and its bytecode, which Python would take for that of a text with the same size and time."""
    path.unlink(missing_ok=True)
    for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        bytecode.unlink()


def plant(file: str, right: str, wrong: str) -> None:
    """Edit a file of ExecuTorch in this process alone, which must be thrown away. It costs no new import.

    `file` is under executorch/. The edit must lie in one function, in one assignment, or in a dataclass's fields.
    """
    module = importlib.import_module(f"executorch/{file}".removesuffix(".py").replace("/", "."))
    source = inspect.getsource(module)
    if source.count(right) != 1:
        raise ValueError(f"{file} has {source.count(right)} of {right!r}. The slips are for executorch 1.6.0.")
    tree = ast.parse(source.replace(right, wrong))
    line = source[: source.index(right)].count("\n") + 1
    outer = _statement_at(tree, line)
    owner, statement = module, outer
    if isinstance(outer, ast.ClassDef):
        owner, statement = _class_named(module, outer.name), _statement_at(outer, line)

    if isinstance(statement, ast.FunctionDef):
        name = statement.name if statement.name in vars(owner) else f"_{owner.__name__}{statement.name}"  # private
        _replace_code(vars(owner)[name] or _registered(module, statement.name), compile(tree, module.__file__, "exec"))
    elif owner is not module and isinstance(statement, ast.Assign):
        _execute(statement, module, made := {})
        for name, value in made.items():
            setattr(owner, name, value)
    else:
        _execute(outer, module, made := {})
        for name in made.keys() - {"__annotations__"}:
            _replace_in_executorch(vars(module)[name], name, made[name])


def _statement_at(parent: ast.Module | ast.ClassDef, line: int) -> ast.stmt:
    return [statement for statement in parent.body if statement.lineno <= line][-1]


def _class_named(module: types.ModuleType, name: str) -> type:
    """Find a class of a module. A decorator that registers a class may not return it."""
    classes = [value for value in vars(module).values() if inspect.isclass(value)]
    classes += [subclass for cls in classes for subclass in type.__subclasses__(cls)]
    return next(cls for cls in classes if (cls.__module__, cls.__name__) == (module.__name__, name))


def _registered(module: types.ModuleType, name: str) -> object:
    """Find a function that a decorator has put in one of its module's tables, and has not returned."""
    tables = [value for value in vars(module).values() if isinstance(value, dict)]
    return next(value for table in tables for value in table.values() if getattr(value, "__name__", "") == name)


def _replace_code(decorated: object, module_code: types.CodeType) -> None:
    function = inspect.unwrap(getattr(decorated, "fget", decorated))
    codes = [module_code]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    function.__code__ = next(code for code in codes if code.co_qualname == function.__qualname__)
    if hasattr(decorated, "cache_clear"):
        decorated.cache_clear()


def _execute(statement: ast.stmt, module: types.ModuleType, made: dict[str, object]) -> None:
    exec(compile(ast.Module([statement], []), module.__file__, "exec"), vars(module), made)


def _replace_in_executorch(old: object, name: str, new: object) -> None:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("executorch.") and vars(module).get(name) is old:
            setattr(module, name, new)
