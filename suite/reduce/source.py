"""Python source for a flow's steps and factories, which needs neither etsuite nor the file that they are in."""

import ast
import builtins
import enum
import inspect
import pkgutil
import sys
import sysconfig
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_Definition = ast.FunctionDef | ast.ClassDef | ast.Lambda


class NoSource(Exception):
    """Something that cannot be written as Python."""


class Source:
    """Collects imports and definitions. Code from a package is imported, and the flow's own code is copied."""

    def __init__(self, reserved: set[str]) -> None:
        self.blocks: list[str] = []
        self._taken = {*reserved, *dir(builtins)}
        self._named: dict[int, tuple[Any, str]] = {}

    def add_factory(self, name: str, factory: Any) -> None:
        if factory is None:
            raise NoSource("a stage of its own stands in for it")
        if isinstance(factory, FunctionType) and _is_own(factory) and id(factory) not in self._named:
            self._named[id(factory)] = factory, name
            self._copy(factory, name)
        else:
            self.blocks.append(f"def {name}():\n    return {self.call(factory)}")

    def call(self, function: Any, more: Sequence[str] = ()) -> str:
        """An expression that calls the function, with what a `partial` binds and then the arguments in `more`."""
        bound = function if isinstance(function, partial) else partial(function)
        return self._call(bound.func, bound.args, bound.keywords, more)

    def add_import(self, statement: str) -> bool:
        """If the statement imports from etsuite, copy what it names instead."""
        if not (imported := _imported(ast.parse(statement).body[0])):
            return False
        for name, value in imported.items():
            self._taken.discard(name)
            if (known := self._name(value, name)) != name:
                self.blocks.append(f"{name} = {known}")
        return True

    def _text(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return f"{self._text(type(value))}[{value.name!r}]"
        if isinstance(value, float):
            return repr(value) if abs(value) < float("inf") else f"float('{value}')"
        if value is None or isinstance(value, int | str | bytes | range):
            return repr(value)
        if type(value) in (list, tuple, set, frozenset):
            items = ", ".join(map(self._text, value))
            return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"
        if type(value) is dict:
            return "{" + ", ".join(f"{self._text(key)}: {self._text(item)}" for key, item in value.items()) + "}"
        if isinstance(value, PurePath):
            return f"{self._text(Path)}({str(value)!r})"
        if isinstance(value, partial):
            return self._call(partial, (value.func, *value.args), value.keywords)
        if (kind := type(value).__name__) in ("dtype", "memory_format", "qscheme") and str(value).startswith("torch."):
            return str(value)
        if kind in ("OpOverload", "OpOverloadPacket"):
            return f"torch.ops.{value}"
        if _is_module(value) or _is_code(value):
            return self._name(value)
        raise NoSource(f"it holds a {kind} that is already built")

    def _call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], more: Sequence[str] = ()) -> str:
        options = [f"{key}={self._text(value)}" for key, value in keywords.items()]
        return f"{self._text(function)}({', '.join([*map(self._text, args), *options, *more])})"

    def _name(self, value: Any, wanted: str = "", scope: dict[str, Any] | None = None) -> str:
        """A global name for the value, defined on first use."""
        if id(value) in self._named:
            return self._named[id(value)][1]
        name = wanted or value.__name__.rpartition(".")[2].strip("<>").replace("lambda", "function")
        if getattr(builtins, name, None) is value or (name == "torch" and value is sys.modules.get(name)):
            return name
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self._named[id(value)] = value, name
        if _is_module(value):
            if _is_own_module(value):
                raise NoSource(f"it passes the module {value.__name__} around")
            self.blocks.append(f"import {_renamed(value.__name__, name)}")
        elif inspect.ismethod(value):
            self.blocks.append(f"{name} = {self._text(value.__self__)}.{value.__name__}")
        elif not _is_code(value):
            self.blocks.append(self._variable(value, name, scope or {}))
        elif _is_own(value):
            self._copy(value, name)
        elif value is getattr(sys.modules.get(module := value.__module__), known := value.__qualname__, None):
            self.blocks.append(f"from {module} import {_renamed(known, name)}")
        else:
            raise NoSource(f"{value.__qualname__} cannot be imported")
        return name

    def _variable(self, value: Any, name: str, scope: dict[str, Any]) -> str:
        """Its value, or else the one statement that gave it that value in its file."""
        blocks, taken, named = len(self.blocks), set(self._taken), dict(self._named)
        try:
            return f"{name} = {self._text(value)}"
        except NoSource:
            del self.blocks[blocks:]
            self._taken, self._named = taken, named  # or else a name that was begun would stay undefined
            file = Path(scope.get("__file__") or "")
            body = ast.parse(file.read_bytes()).body if file.is_file() else []
        names = {key for key, held in scope.items() if held is value}
        found = [node for node in body if names & {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}]
        for node in body:
            if not isinstance(node, ast.ImportFrom) or node.level or not node.module:
                continue
            for alias in (alias for alias in node.names if (alias.asname or alias.name) in names):
                if _is_own_module(sys.modules[node.module]):
                    return self._variable(value, name, vars(sys.modules[node.module]))
                return f"from {node.module} import {_renamed(alias.name, name)}"
        made = [node for node in found if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
        assigned = _value_given(made[0], names) if len(made) == 1 else None
        if assigned is None:
            raise NoSource(f"it holds a {type(value).__name__} that is already built")
        return f"{name} = {ast.unparse(_Linker(self, scope, _bound_in(assigned)).visit(assigned))}"

    def _copy(self, value: Any, name: str) -> None:
        tree, stripper = _definition(value), _Stripper()
        stripper.visit(tree)
        if isinstance(tree, ast.Lambda):
            tree = ast.FunctionDef(name, tree.args, [ast.Return(tree.body)], [], lineno=0)
        tree.name = name
        _Linker(self, _scope(value) | stripper.imported, _bound_in(tree)).visit(tree)
        self.blocks.append(ast.unparse(tree))


class _Stripper(ast.NodeTransformer):
    """Takes out imports from etsuite, and annotations, which would drag in names that the code does not need."""

    def __init__(self) -> None:
        self.imported: dict[str, Any] = {}

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        if node.level:
            raise NoSource(f"it has the line `{ast.unparse(node)}`")
        self.imported |= (imported := _imported(node))
        return None if imported else node

    def visit_Import(self, node: ast.Import) -> ast.AST | None:
        return None if ast.unparse(node) == "import torch" else node  # every script has it

    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = None
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = ast.Constant(ast.unparse(node.annotation))  # a dataclass needs one
        return self.generic_visit(node)


class _Linker(ast.NodeTransformer):
    """Gives every outer name that a definition uses its meaning in the script."""

    def __init__(self, source: Source, scope: dict[str, Any], bound: set[str]) -> None:
        self._source, self._scope, self._bound = source, scope, bound

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id not in self._bound:
            module = self._scope.get(node.value.id)
            if _is_module(module) and _is_own_module(module):
                return ast.Name(self._source._name(getattr(module, node.attr), node.attr, vars(module)))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self._bound or node.id not in self._scope:
            return node
        return ast.Name(self._source._name(self._scope[node.id], node.id, self._scope))


def statements(text: str) -> list[tuple[ast.stmt, str]]:
    """Each top-level statement with its text, comments and decorators included."""
    lines, start, found = text.split("\n"), 0, []
    for node in ast.parse(text).body:
        found.append((node, "\n".join(lines[start : node.end_lineno]).strip("\n")))
        start = node.end_lineno or 0
    return found


def imports_etsuite(node: ast.stmt) -> TypeGuard[ast.ImportFrom]:
    return isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "etsuite"


def _value_given(statement: ast.stmt, names: set[str]) -> ast.expr | None:
    """Return the right side of a statement that assigns to one of these names."""
    if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in names:
        return statement.value
    if isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) in names:
        return statement.value
    return None


def _renamed(known: str, name: str) -> str:
    return known if name == known else f"{known} as {name}"


def _imported(node: ast.stmt) -> dict[str, Any]:
    if not imports_etsuite(node):
        return {}
    return {alias.asname or alias.name: pkgutil.resolve_name(f"{node.module}.{alias.name}") for alias in node.names}


def _is_module(value: Any) -> TypeGuard[ModuleType]:
    """Operator namespaces are modules by type, and cannot be imported."""
    return isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or inspect.isroutine(value)


def _is_own(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "builtins")
    return module is None or "<" in value.__qualname__ or _is_own_module(module)


def _is_own_module(module: ModuleType) -> bool:
    """Whether a script cannot import it: it needs etsuite, or it is a loose file."""
    package = module.__name__.partition(".")[0]
    if package in ("torch", "torchao", "executorch") or package in sys.stdlib_module_names:
        return False
    homes = [package, *(getattr(v, "__module__", "") for v in vars(module).values() if callable(v))]
    if any(str(home).partition(".")[0] == "etsuite" for home in homes):
        return True
    file = Path(getattr(module, "__file__", None) or "")
    return not module.__package__ and not any(map(file.is_relative_to, _INSTALLED))


def _definition(value: Any) -> _Definition:
    value = inspect.unwrap(value)
    try:
        lines, start = inspect.findsource(value)
    except (OSError, TypeError):
        raise NoSource(f"the source of {value.__qualname__} is not on disk") from None
    nodes = list(ast.walk(ast.parse("".join(lines))))
    if value.__name__ == "<lambda>":
        # One line may hold several. The code's own positions lie inside the body of the right one.
        spots = [(line, start) for line, _, start, end in value.__code__.co_positions() if end]
        around = [n for n in nodes if isinstance(n, ast.Lambda) and all(_holds(n.body, spot) for spot in spots)]
        found: list[_Definition] = [node for node in around[::-1] if node.lineno == value.__code__.co_firstlineno]
        if not spots:  # in Python 3.12, one that only returns a constant has no positions
            constants = [repr(constant) for constant in value.__code__.co_consts]
            found = [node for node in found if ast.unparse(node.body) == constants[-1]]  # type: ignore[arg-type]
    else:
        named = [n for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name == value.__name__]
        found = sorted((node for node in named if node.lineno > start), key=lambda node: node.lineno)
    if not found:
        raise NoSource(f"the source of {value.__qualname__} was not found")
    return found[0]


def _holds(node: ast.expr, spot: tuple[Any, Any]) -> bool:
    return (node.lineno, node.col_offset) <= spot <= (node.end_lineno, node.end_col_offset)


def _scope(value: Any) -> dict[str, Any]:
    value = inspect.unwrap(value)
    functions = [member for member in [value, *vars(value).values()] if isinstance(member, FunctionType)]
    scope = dict(value.__globals__ if isinstance(value, FunctionType) else vars(sys.modules[value.__module__]))
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope |= {name: cell.cell_contents for name, cell in cells if name != "__class__"}
    return scope


def _bound_in(tree: ast.AST) -> set[str]:
    bound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
    return bound
