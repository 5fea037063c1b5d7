"""Estimates which operators an edit is about: from the names in and around it, and from the cases that come near it.

All weights lie between 0 and about 1. They only order cases and add more. None ever leaves a case out.
"""

import ast
import functools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from etsuite.operator_facts import short_op
from etsuite.reach.changes import Found
from etsuite.reach.edits import FUNCTIONS, compiles, lines_of, own_nodes, parse
from etsuite.reach.store import Part

# How much it says that an operator is named in each of these, or that a case runs their rare lines.
_CHANGED, _STATEMENT, _FUNCTION, _FILE = 1.0, 0.8, 0.6, 0.4
_TITLE = 0.6  # of the file, the class or the function
_NOT_RARE = 0.03  # a line that every case runs

_OPERATOR = re.compile(r"\baten(?:\.|::)(\w+)|(\w+)\.(?:default|Tensor|Scalar|vec)\w*")
_DTYPE = re.compile(r"\btorch\.(u?int\d+|bfloat16|float16|float64|half|long|bool)\b")
_PARTITIONING = re.compile(r"partition|support|constraint", re.IGNORECASE)  # in the name of a file or a definition
# Words of code, as the ids and the tags of cases have them.
_SYNONYMS = {
    "fp16": "float16", "half": "float16", "bf16": "bfloat16", "long": "int64", "nhwc": "last", "order": "last",
    "symint": "dynamic", "sym": "dynamic", "concat": "cat", "concatenate": "cat", "param": "constant",
    "static": "constant", "contiguous": "transposed", "inplace": "place",
    "output": "returned", "outputs": "returned", "users": "returned", "scalar": "rank0", "persistent": "unsaved",
}  # fmt: skip


class _Weights(defaultdict[str, float]):
    def __init__(self) -> None:
        super().__init__(float)

    def raise_to(self, name: str, weight: float) -> None:
        self[name] = max(self[name], weight)


@dataclass
class Aim:
    """What the edits of one flow point to."""

    cases: _Weights = field(default_factory=_Weights)  # the recorded cases, by how near they come
    words: _Weights = field(default_factory=_Weights)  # of the code, such as `keepdim`
    dtypes: set[str] = field(default_factory=set)  # that the edited statements name, or the blocks that they guard
    is_partitioning: bool = False  # whether they may make the backend take what it declined
    _named: _Weights = field(default_factory=_Weights)  # operators
    _titles: _Weights = field(default_factory=_Weights)  # runs of words in identifiers, joined
    _reaching: dict[str, float] = field(default_factory=dict)  # operators
    _unseen: float = 0.0  # for an operator that no recorded case is about

    def __post_init__(self) -> None:
        self.weight_of = functools.cache(self._weight_of)

    def _weight_of(self, operator: str) -> float:
        """Return how likely it is that the edits concern an operator, given by its short name."""
        named = (weight * _likeness(operator, name) for name, weight in self._named.items())
        joined = operator.replace("_", "")
        in_title = max(self._titles.get(joined, 0.0), 0.7 * self._titles.get(re.sub(r"\dd$", "", joined), 0.0))
        return max(in_title, *named, 0.0) + self._reaching.get(operator, self._unseen)


def take_aim(
    edits: Sequence[Found], parts: Sequence[Part], sources: Mapping[str, str], about: Mapping[str, Sequence[str]]
) -> Aim:
    """`sources` is the backend's text as it is now, and `about` has the operators of each recorded case."""
    aim, recorded = Aim(), parts[0].sources if parts else {}
    scopes: dict[tuple[str, int], float] = {}
    distinct = {(found.place, found.edit.old_lines): found for found in edits}  # each part of a record lists them all
    for found in distinct.values():
        _add_names(aim, found, sources.get(found.file) or recorded.get(found.file, ""))
        for file, lines, weight in _scopes(found, recorded):
            scopes[file, lines] = max(scopes.get((file, lines), 0.0), weight)
    _add_near_cases(aim, scopes, parts)

    by_operator = defaultdict(list)
    for case in sorted(about):
        for operator in about[case]:
            by_operator[operator].append(aim.cases.get(case, 0.0) / math.sqrt(len(about[case])))
    # Half is for its nearest case, since an edit may concern only one way of calling the operator.
    aim._reaching = {name: (max(near) + sum(near) / len(near)) / 2 for name, near in by_operator.items()}
    aim._unseen = min(statistics.median(aim._reaching.values() or [0.0]), 2 * _NOT_RARE)
    return aim


# Names


def _add_names(aim: Aim, found: Found, text: str) -> None:
    old, new = (_text_of(side, found.edit.is_header) for side in (found.edit.old, found.edit.new))
    around = _around(text, found.edit.line)
    functions = [ast.unparse(node) for node in around if isinstance(node, FUNCTIONS)][-1:]
    scopes = [
        (_operators_in(old) ^ _operators_in(new), _CHANGED),
        (_operators_in("\n".join(_items(found.edit.old) ^ _items(found.edit.new))), _CHANGED),
        (_operators_in(old + new), _STATEMENT),
        *((_operators_in(function), _FUNCTION) for function in functions),
        (_operators_in(text), _FILE),
    ]
    for names, weight in scopes:
        for name in names:
            aim._named.raise_to(name, weight / len(names) ** 0.4)

    titles = [found.file.rpartition("/")[2].removesuffix(".py"), *(getattr(node, "name", "") for node in around)]
    aim.is_partitioning |= bool(_PARTITIONING.search(" ".join([found.file, *titles])))
    for title in titles:
        for run in _runs_of_words(title):
            aim._titles.raise_to(run, _TITLE)
    # A short name, such as `max` or `view`, is more often Python's than an operator's.
    for identifier in re.findall(r"\w*(?:_|[a-z][A-Z])\w+", old + new):
        for run in _runs_of_words(identifier):
            aim._titles.raise_to(run, _TITLE / 4)
    for word in words_of("".join(functions)):
        aim.words.raise_to(word, 0.2)
    for word in words_of(" ".join(titles)) | words_of(old + new):
        aim.words.raise_to(word, 0.5)
    for word in words_of(old) ^ words_of(new):
        aim.words.raise_to(word, 1.0)
    for dtype in _DTYPE.findall(_text_of((*found.edit.old, *found.edit.new), only_header=False)):
        aim.dtypes.add(_SYNONYMS.get(dtype, dtype))


def _text_of(statements: Sequence[ast.AST], only_header: bool) -> str:
    if not only_header:
        return "".join(f"{ast.unparse(statement)}\n" for statement in statements)
    nodes = (node for statement in statements for node in own_nodes(statement) if isinstance(node, ast.expr))
    return "".join(
        f"{ast.unparse(node)}\n" for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Constant)
    )


def _items(statements: Sequence[ast.AST]) -> set[str]:
    """Return the text of each item of the tables in these statements. A table may name many operators."""
    items: set[str] = set()
    for node in (node for statement in statements for node in own_nodes(statement)):
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            items.update(f"{ast.unparse(key or value)}: {ast.unparse(value)}" for key, value in pairs)
        elif isinstance(node, ast.List | ast.Set | ast.Tuple):
            items.update(map(ast.unparse, node.elts))
    return items


def _operators_in(text: str) -> set[str]:
    return {short_op(first or second).removesuffix("_copy") for first, second in _OPERATOR.findall(text)}


def _likeness(operator: str, named: str) -> float:
    """Return 1 for the same operator, and less for a relative, as `layer_norm` is of `native_layer_norm`."""
    if operator.removesuffix("_copy") == named:
        return 1.0
    if "_" in operator and f"_{operator}_" in f"_{named}_":
        return 0.8
    return 0.0


def _split(text: str) -> list[str]:
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Za-z][a-z]*(?:\d+[dD]?)?", text)
    return [_SYNONYMS.get(word.lower(), word.lower()) for word in words]


def words_of(text: str) -> set[str]:
    """Return the words of some code or of a case's id."""
    return {re.sub(r"(?<=[a-rt-z]{3})s$", "", word) for word in _split(text) if len(word) > 2}  # in the singular


def _runs_of_words(identifier: str) -> Iterator[str]:
    """Yield `max`, `maxpool2d`, `pool2d` and so on for `MaxPool2dVisitor`."""
    words = _split(identifier)
    for start in range(len(words)):
        for end in range(start + 1, min(start + 4, len(words)) + 1):
            if len(run := "".join(words[start:end])) > 2:
                yield run


@functools.lru_cache(maxsize=256)
def _definitions(text: str) -> list[ast.AST]:
    nodes = ast.walk(parse(text)) if compiles(text) else ()
    return [node for node in nodes if isinstance(node, (*FUNCTIONS, ast.ClassDef))]


def _around(text: str, line: int) -> list[ast.AST]:
    """Return the classes and the functions that hold a line, from the outside in."""
    return [node for node in _definitions(text) if lines_of(node) >> line & 1]


# Cases that come near


def _scopes(found: Found, recorded: Mapping[str, str]) -> Iterator[tuple[str, int, float]]:
    """Yield the recorded lines of an edit, and then those around them, each with a weight."""
    for file, lines in found.lines.items():
        if lines:
            yield file, lines, _CHANGED
            first = (lines & -lines).bit_length() - 1
            around = _around(recorded.get(file, ""), first)
            yield from ((file, lines_of(node), _FUNCTION) for node in around[-1:] if isinstance(node, FUNCTIONS))
            yield from ((file, lines_of(node), _FILE) for node in around[:1])
    yield found.file, -1, _FILE / 2


def _add_near_cases(aim: Aim, scopes: Mapping[tuple[str, int], float], parts: Sequence[Part]) -> None:
    """Weigh each case by the rarest line that it runs in a scope. A pass acts on the few cases that run its body."""
    files = {file for file, _ in scopes}
    holders: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))  # by file and set of lines
    for part in parts:
        for case, positions in part.cases.items():
            for file, lines in map(part.sets.__getitem__, positions):
                if file in files:
                    holders[file][lines].add(case)
    total = len({case for part in parts for case in part.cases})
    for (file, scope), weight in scopes.items():
        everything = functools.reduce(int.__or__, holders[file], 0) & scope
        for line in range(1, everything.bit_length()):
            if everything >> line & 1:
                cases = set().union(*(own for lines, own in holders[file].items() if lines >> line & 1))
                rarity = max(math.log(total / len(cases)) / math.log(total + 1), _NOT_RARE)
                for case in cases:
                    aim.cases.raise_to(case, weight * rarity)
