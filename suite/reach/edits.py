"""Compares two versions of a Python file statement by statement, so that comments and layout do not count.

A case runs as before until it comes to a place that differs. So each edit names the old lines that a case must have
run to come there. Sets of lines are integers, with one bit for each line.

To come to a place is not to run all that was added there. So an edit also lists the statements that it adds.
"""

import ast
import difflib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

IMPORTED = 1  # the bit of line 0, which stands for the import of the file
EVERY_LINE = -1
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")


class Statement(NamedTuple):
    """A statement of the new text. It has run if any of its `lines` has."""

    line: int
    lines: int


class Edit(NamedTuple):
    line: int  # in the new text
    old_lines: int
    new_lines: int = 0  # a case that runs one of these now has come to the edit
    added: tuple[Statement, ...] = ()
    old: tuple[Any, ...] = ()  # the statements that differ, in each text
    new: tuple[Any, ...] = ()
    is_header: bool = False  # it is one statement, and those inside it are compared by themselves
    runs_at_import: bool = False  # it is in no function
    owner: ast.ClassDef | None = None  # the class, if it stands right in one


def find_edits(old: str, new: str) -> list[Edit]:
    try:
        before, after = parse(old), parse(new)
    except (SyntaxError, ValueError) as error:  # whoever imports the file meets this
        return [Edit(getattr(error, "lineno", None) or 1, EVERY_LINE)]
    return list(_compare_blocks(before, after, in_function=False))


def compiles(text: str) -> bool:
    try:
        parse(text)
    except (SyntaxError, ValueError):
        return False
    return True


def parse(text: str) -> ast.Module:
    """Return a text's tree, or raise what importing it would."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        compile(tree, "", "exec", dont_inherit=True)  # it finds more, such as a `break` outside a loop
    return tree


def _compare_blocks(old: Any, new: Any, in_function: bool, owner: ast.ClassDef | None = None) -> Iterator[Edit]:
    if isinstance(old, FUNCTIONS) and _changes_scope(old, new):
        yield Edit(new.lineno, body_lines(old), body_lines(new))
    if isinstance(old, ast.ClassDef):
        owner = old
    in_function = in_function or isinstance(old, FUNCTIONS)
    edit = functools.partial(Edit, runs_at_import=not in_function, owner=None if in_function else owner)
    has_locals = in_function and not isinstance(old, ast.ClassDef)
    for block in _BLOCKS:
        before, after = ([s for s in getattr(node, block, ()) if _runs(s, has_locals)] for node in (old, new))
        matcher = difflib.SequenceMatcher(None, [*map(_header, before)], [*map(_header, after)], autojunk=False)
        for kind, start, end, new_start, new_end in matcher.get_opcodes():
            removed, inserted = before[start:end], after[new_start:new_end]
            if len(removed) != len(inserted):
                # Whoever comes to this place ran the old statement here. At a block's end, it ran the one before.
                anchor = before[min(start, len(before) - 1)] if before else old
                shown = after[min(new_start, len(after) - 1)] if after else new
                added = _added(new, removed, inserted)
                yield edit(_first_line(shown), lines_of(anchor), lines_of(shown), added, (*removed,), (*inserted,))
                continue
            for first, second in zip(removed, inserted, strict=True):
                place = _first_line(second), lines_of(first), lines_of(second)
                if type(first) is not type(second):
                    yield edit(*place, _added(new, [first], [second]), (first,), (second,))
                    continue
                if kind != "equal":
                    yield edit(*place, (), (first,), (second,), is_header=True)
                yield from _compare_blocks(first, second, in_function, owner)


def _added(parent: Any, removed: list[Any], inserted: list[Any]) -> tuple[Statement, ...]:
    """Return the statements that were inserted, at any depth, less those that were only indented or moved here."""
    kept = {_header(node) for top in removed for node in ast.walk(top) if isinstance(node, ast.stmt)}
    added = []
    for statement in _expected_to_run(parent):
        is_inserted = any(lines_of(top) >> statement.lineno & 1 for top in inserted)
        if not is_inserted or _header(statement) in kept:
            continue
        lines = lines_of(statement)
        if isinstance(parent, ast.Module) and statement in parent.body:
            lines |= IMPORTED  # which shows even for a file that was imported before the trace began
        added.append(Statement(_first_line(statement), lines))
    return tuple(added)


def _expected_to_run(parent: Any) -> Iterator[ast.stmt]:
    """Yield the statements within `parent` that a passing case can run. A branch that only refuses has none."""
    for block in _BLOCKS:
        nodes = getattr(parent, block, ())
        if block == "body" and isinstance(parent, ast.If) and ast.unparse(parent.test) in _NEVER_TRUE:
            continue
        if nodes and isinstance(nodes[-1], ast.Raise) and not isinstance(parent, (*FUNCTIONS, ast.Module)):
            continue
        for node in nodes:
            if isinstance(node, ast.stmt) and not isinstance(node, ast.Raise | ast.Pass) and _runs(node, True):
                yield node
            yield from _expected_to_run(node)


def _runs(node: ast.AST, in_function: bool) -> bool:
    """False for a docstring and for a function's declarations, which no trace shows."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return False
    declares = isinstance(node, ast.Global | ast.Nonlocal) or (isinstance(node, ast.AnnAssign) and not node.value)
    return not (declares and in_function)


def _header(node: ast.AST) -> str:
    """A statement without the statements inside it."""

    def dump(value: Any) -> str:
        if isinstance(value, list):
            return str([dump(item) for item in value])
        return ast.dump(value) if isinstance(value, ast.AST) else repr(value)

    return type(node).__name__ + dump([value for name, value in ast.iter_fields(node) if name not in _BLOCKS])


def own_nodes(statement: ast.AST, annotations: bool = True) -> Iterator[ast.AST]:
    """Yield the nodes of a statement, without the statements inside it."""
    skipped = _BLOCKS if annotations else (*_BLOCKS, "annotation", "returns")
    for name, value in ast.iter_fields(statement):
        is_block = name in skipped and not isinstance(statement, ast.IfExp | ast.Lambda)
        for child in [] if is_block else value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield child
                yield from own_nodes(child, annotations)


def _first_line(node: Any) -> int:
    starts = [node.pattern] if isinstance(node, ast.match_case) else [node, *getattr(node, "decorator_list", ())]
    return min(getattr(start, "lineno", 1) for start in starts)


def _last_line(node: Any) -> int:
    return int((node.body[-1] if isinstance(node, ast.match_case) else node).end_lineno or 0)


def lines_of(node: ast.AST) -> int:
    """Return the lines of a statement, with its decorators and the statements inside it."""
    return EVERY_LINE if isinstance(node, ast.Module) else _mask(_first_line(node), _last_line(node))


def body_lines(function: Any) -> int:
    return _mask(_first_line(function.body[0]), _last_line(function))


def _mask(first: int, last: int) -> int:
    return (1 << last + 1) - (1 << first)


def _changes_scope(old: Any, new: Any) -> bool:
    """A `yield`, or the first assignment to a name, changes a whole function even from a line that never runs."""
    (old_local, old_traits), (new_local, new_traits) = _scope(old), _scope(new)
    if old_traits != new_traits:
        return True
    moved = old_local ^ new_local
    for function in (old, new):
        moved = moved and moved & {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    return bool(moved)


def _scope(function: Any) -> tuple[set[str], set[str]]:
    """The names that a function binds, and its other traits that hold for all its lines."""
    local = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    traits, pending = set[str](), list(function.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Global | ast.Nonlocal):
            traits.update(f"{type(node).__name__} {name}" for name in node.names)
        elif isinstance(node, ast.Yield | ast.YieldFrom):
            traits.add("generator")
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            local.add(node.id)
        elif isinstance(node, ast.alias):
            local.add(node.asname or node.name.partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            local.add(name)
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.Lambda)):
            pending += ast.iter_child_nodes(node)
    return local, traits
