"""Follows an edit that runs at import to the lines that read what it binds.

Such an edit runs before every case, but an import, a constant or a definition does nothing until its name is read.
An edit that may do more, such as a call or a decorator that registers something, can concern any case.
"""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etsuite.reach.edits import FUNCTIONS, Edit, body_lines, lines_of, own_nodes, parse

Lines = dict[str, int]  # by file

_INERT_DECORATORS = {
    *("staticmethod", "classmethod", "property", "setter", "abstractmethod", "final", "override", "overload"),
    *("cache", "lru_cache", "cached_property", "contextmanager", "dataclass", "unique"),
}
_CHANGES_CONTAINER = {"add", "append", "extend", "insert", "update", "remove", "discard", "pop", "setdefault"}
_LISTS_MODULES = re.compile(r"\b(iter_modules|walk_packages|listdir|scandir|iterdir|r?glob)\(")


class ConcernsAll(Exception):
    """No lines can stand for the edit."""


class _Name(NamedTuple):
    file: str  # that binds it. Empty for an attribute of a class, which any object may have
    text: str


class Readers:
    """Answers for one recorded text of a backend, and the text as it is now. All lines are those of the record."""

    def __init__(self, old: Mapping[str, str], new: Mapping[str, str]) -> None:
        self._old, self._new = old, new

    def of_edit(self, file: str, edit: Edit) -> Lines:
        """Return the lines in functions by which a case depends on an edit at the level of a module or a class."""
        names: set[_Name] = set()
        lines: Lines = defaultdict(int)
        if _only_annotations_differ(edit):
            return lines
        for text, statements in ((self._old, edit.old), (self._new, edit.new)):
            for statement in statements:
                names |= self._bound_by(statement, file, edit.owner, text)
        lines[file] |= _called_lines(edit.old)
        return self._reading(names, lines)

    def is_inert(self, file: str) -> bool:
        """Return whether a new file matters only where an edit uses it."""
        try:
            if _is_found_by_listing(file, self._new) or file.endswith("/__init__.py"):
                return not _tree(self._new[file]).body
            self._require_inert(file, self._new, set())
        except ConcernsAll:
            return False
        return True

    # What a statement binds

    def _bound_by(self, statement: Any, file: str, owner: ast.ClassDef | None, text: Mapping[str, str]) -> set[_Name]:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return self._rebound_by_import(statement, file, text)
        names = {_Name("" if owner else file, name) for name in self._targets(statement, text)}
        # Code outside the backend may read an attribute, and a dataclass or an enum is made of them.
        is_read_here = not owner or all(any(self._statements_reading(name)) for name in names)
        is_field = owner is not None and bool(owner.decorator_list) and not _is_function(statement)
        if owner and (is_field or not is_read_here or _is_special(names)):
            names.add(_Name(file, owner.name))
        return names

    def _targets(self, statement: Any, text: Mapping[str, str]) -> set[str]:
        """Return the names that a statement binds, or whose containers it changes."""
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            if not all(_last_name(decorator) in _INERT_DECORATORS for decorator in statement.decorator_list):
                raise ConcernsAll
            return {statement.name}
        if any(_calls_function_of(node, text) for node in own_nodes(statement)):
            raise ConcernsAll
        if isinstance(statement, ast.Expr):
            called = getattr(statement.value, "func", None)
            if isinstance(called, ast.Attribute) and called.attr in _CHANGES_CONTAINER:
                return {_root_name(called.value)}
            if not isinstance(statement.value, ast.Constant):
                raise ConcernsAll
        if isinstance(statement, ast.With | ast.Raise | ast.Assert | ast.While):
            raise ConcernsAll
        stored = (node for node in own_nodes(statement) if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del))
        found = {_root_name(node) for node in stored if not isinstance(node, ast.Tuple | ast.List | ast.Starred)}
        for inner in _inner_statements(statement):
            is_import = isinstance(inner, ast.Import | ast.ImportFrom)
            found |= set(_imported(inner)) if is_import else self._targets(inner, text)
        return found

    def _rebound_by_import(self, statement: Any, file: str, text: Mapping[str, str]) -> set[_Name]:
        """Return the names that an import gives another meaning than the other text does."""
        other = self._new if text is self._old else self._old
        elsewhere = _imports_of(other.get(file, ""))
        changed = {name: origin for name, origin in _imported(statement).items() if elsewhere.get(name) != origin}
        for name, origin in changed.items():
            if name == "*":
                raise ConcernsAll
            for module in _files_behind(origin, file, text):
                if not _is_imported(module, other):  # so only one of the texts runs it
                    self._require_inert(module, text, set())
        return {_Name(file, name) for name in changed}

    def _require_inert(self, file: str, text: Mapping[str, str], seen: set[str]) -> None:
        """Raise ConcernsAll if importing a file may do more than bind its names."""
        seen.add(file)
        other = self._new if text is self._old else self._old
        for statement in _tree(text[file]).body:
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                self._targets(statement, text)
                continue
            for origin in _imported(statement).values():
                for module in set(_files_behind(origin, file, text)) - seen:
                    if not _is_imported(module, other):
                        self._require_inert(module, text, seen)

    # Who reads it

    def _reading(self, names: set[_Name], lines: Lines) -> Lines:
        """Add the lines that read the names. A reader that runs at import passes the question on to its own names."""
        pending, seen = sorted(names), set(names)
        while pending:
            name = pending.pop()
            for file, place in self._statements_reading(name):
                if place.in_function:
                    lines[file] |= place.lines
                    continue
                if isinstance(place.statement, ast.Import | ast.ImportFrom):
                    aliases = (alias for alias in place.statement.names if alias.name in (name.text, "*"))
                    bound = {_Name(file, alias.asname or name.text) for alias in aliases}
                else:
                    bound = self._bound_by(place.statement, file, place.owner, self._old)
                    lines[file] |= _called_lines([place.statement])
                pending += sorted(bound - seen)
                seen |= bound
        return lines

    def _statements_reading(self, name: _Name) -> Iterator[tuple[str, "_Place"]]:
        module = _module_word(name.file)
        for file, text in self._old.items():
            # Another file comes to a module's name only through that module.
            may_import = not name.file or module in text or name.file.rpartition("/")[0] in file
            if (file == name.file or may_import) and (name.text in text or "import *" in text):
                for place in _places(text):
                    if _reads(place, name, file, module):
                        yield file, place


class _Place(NamedTuple):
    """A statement without those inside it, and the identifiers that it reads."""

    statement: Any
    in_function: bool
    owner: ast.ClassDef | None
    lines: int
    names: frozenset[str]
    attributes: frozenset[str]  # and strings, which `getattr` may take


def _reads(place: _Place, name: _Name, file: str, module: str) -> bool:
    if not name.file:
        return name.text in place.attributes or (bool(place.owner) and name.text in place.names)
    if isinstance(place.statement, ast.ImportFrom):
        source = (place.statement.module or "").rpartition(".")[2]
        takes_it = any(alias.name in (name.text, "*") for alias in place.statement.names)
        return takes_it and file != name.file and source in (module, "")
    if file == name.file:
        return name.text in place.names
    return name.text in place.attributes  # of the module, under whatever name that was imported


@functools.lru_cache(maxsize=1024)
def _tree(text: str) -> ast.Module:
    try:
        return parse(text)
    except (SyntaxError, ValueError):
        raise ConcernsAll from None


@functools.lru_cache(maxsize=1024)
def _places(text: str) -> list[_Place]:
    places = []

    def visit(statement: Any, in_function: bool, owner: ast.ClassDef | None) -> None:
        nodes = list(own_nodes(statement, annotations=not _is_function(statement)))
        names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        attributes |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        lines = lines_of(statement)
        for inner in _inner_statements(statement):
            lines &= ~lines_of(inner) | 1 << getattr(statement, "lineno", 0)
            is_class = isinstance(statement, ast.ClassDef) and not in_function
            inner_owner = statement if is_class else None if _is_function(statement) else owner
            visit(inner, in_function or _is_function(statement), inner_owner)
        places.append(_Place(statement, in_function, owner, lines, frozenset(names), frozenset(attributes)))

    for top in _tree(text).body:
        visit(top, False, None)
    return places


def _inner_statements(statement: Any) -> list[Any]:
    children = ast.iter_child_nodes(statement)
    return [child for child in children if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case)]


def _is_function(statement: Any) -> bool:
    return isinstance(statement, FUNCTIONS)


def _is_special(names: Iterable[_Name]) -> bool:
    """Return whether Python itself reads one of these attributes, as it does `__init__`."""
    return any(name.text.startswith("__") for name in names)


def _called_lines(statements: Sequence[Any]) -> int:
    """Return the bodies of the functions that these statements define."""
    lines = 0
    for statement in statements:
        for node in ast.walk(statement):
            if _is_function(node):
                lines |= body_lines(node)
    return lines


def _only_annotations_differ(edit: Edit) -> bool:
    def header(statement: Any) -> list[str]:
        return [statement.name, *(_shallow(node) for node in own_nodes(statement, annotations=False))]

    statements = (*edit.old, *edit.new)
    is_one_function = len(edit.old) == len(edit.new) == 1 and all(map(_is_function, statements))
    return is_one_function and edit.is_header and header(edit.old[0]) == header(edit.new[0])


def _shallow(node: ast.AST) -> str:
    fields = [value for _, value in ast.iter_fields(node) if not isinstance(value, ast.AST | list | None)]
    return f"{type(node).__name__}{fields}"


def _last_name(node: Any) -> str:
    """Return `cache` for `functools.cache` and for `cache(size)`."""
    node = getattr(node, "func", node)
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _root_name(node: Any) -> str:
    """Return `table` for `table[key]`. What is stored in an attribute may be read under any name."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if not isinstance(node, ast.Name):
        raise ConcernsAll
    return node.id


def _calls_function_of(node: ast.AST, text: Mapping[str, str]) -> bool:
    """Return whether a node calls a function of the backend, which may keep something."""
    return isinstance(node, ast.Call) and any(f"\ndef {_last_name(node)}(" in f"\n{source}" for source in text.values())


# Imports


def _imported(statement: Any) -> dict[str, str]:
    """Return each name that an import binds, with its dotted origin. A relative one starts with dots."""
    if isinstance(statement, ast.Import):
        return {alias.asname or alias.name: alias.name for alias in statement.names} | {
            alias.name.partition(".")[0]: alias.name.partition(".")[0] for alias in statement.names if not alias.asname
        }
    source = "." * statement.level + (f"{statement.module}." if statement.module else "")
    return {alias.asname or alias.name: source + alias.name for alias in statement.names}


def _imports_of(text: str) -> dict[str, str]:
    statements = (node for node in _tree(text).body if isinstance(node, ast.Import | ast.ImportFrom))
    return {name: origin for statement in statements for name, origin in _imported(statement).items()}


def _module_word(file: str) -> str:
    """Return the word by which a file is imported: its own name, or its folder's."""
    return file.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]


def _files_behind(origin: str, importer: str, text: Mapping[str, str]) -> list[str]:
    """Return the backend's files that importing this dotted name runs."""
    dots = len(origin) - len(origin.lstrip("."))
    parts = [*(importer.split("/")[:-dots] if dots else ()), *origin.lstrip(".").split(".")]
    stems = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return [file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py") if file in text]


def _is_imported(module: str, text: Mapping[str, str]) -> bool:
    """Return whether any file of a text imports this one, outside its functions."""
    if module not in text:
        return False
    word = _module_word(module)
    for file, source in text.items():
        may_import = file != module and (word in source or module.endswith("/__init__.py"))
        if may_import and any(module in _files_behind(origin, file, text) for origin in _imports_of(source).values()):
            return True
    return False


def _is_found_by_listing(file: str, text: Mapping[str, str]) -> bool:
    """Return whether a package around a file lists its folder, so that the file needs no import to take effect."""
    around = (name for name in text if name.endswith("/__init__.py") and file.startswith(name.rpartition("/")[0]))
    beside = (
        name for name in text if name.rpartition("/")[0] == file.rpartition("/")[0] and "import_module" in text[name]
    )
    return any(_LISTS_MODULES.search(text[name]) for name in (*around, *beside))
