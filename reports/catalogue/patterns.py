"""Patterns of operators, such as `linear > relu > cat`, and where a graph has them."""

import difflib
import functools
import importlib.util
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Self

import msgspec

from etsuite.operator_facts import CONTROL_FLOW, OPERATORS, operator_named

ANY = "*"


class Node(msgspec.Struct, frozen=True, array_like=True):
    """One operator of a graph."""

    operator: str  # its short name
    sources: tuple[str, ...]  # the nodes whose results it reads


Graph = Mapping[str, Node]  # by name, each after its sources


def family(operator: str) -> str:
    """Return the name of an operator's family, or its own name if it has none."""
    return operator_named(operator).family or operator


class Pattern(msgspec.Struct, frozen=True):
    """Operators, and which of them reads which."""

    nodes: tuple[tuple[str, ...], ...]  # the operators that each may be
    edges: tuple[tuple[int, int], ...]  # from a node to a later one that reads it

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a pattern from its text.

        `>` leads to the next operator, `|` gives a choice, and a comma starts a part that need not be connected.
        """
        nodes: list[tuple[str, ...]] = []
        edges = []
        for chain in text.lower().split(","):
            for position, choices in enumerate(chain.split(">")):
                if position:
                    edges.append((len(nodes) - 1, len(nodes)))
                nodes.append(tuple(op for word in choices.split("|") for op in _operators(word.strip())))
        return cls(tuple(nodes), tuple(edges))

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """Return the pattern that is the whole of a graph."""
        position = {name: at for at, name in enumerate(graph)}
        edges = {(position[source], position[name]) for name, node in graph.items() for source in node.sources}
        return cls(tuple((node.operator,) for node in graph.values()), tuple(sorted(edges)))

    def could_be_among(self, operators: Collection[str]) -> bool:
        """Return whether a model could have this pattern, where only its operators are known."""
        return all(ANY in choices or not set(choices).isdisjoint(operators) for choices in self.nodes)

    def places(self, graph: Graph, chosen: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
        """Yield the names of the nodes, for each place where the graph has this pattern."""
        at = len(chosen)
        if at == len(self.nodes):
            yield chosen
            return
        sources = {chosen[source] for source, reader in self.edges if reader == at}
        for name, node in graph.items():
            fits = node.operator in self.nodes[at] or ANY in self.nodes[at]
            if fits and name not in chosen and sources.issubset(node.sources):
                yield from self.places(graph, (*chosen, name))

    def is_in(self, graph: Graph) -> bool:
        """Return whether the graph has this pattern anywhere."""
        return self.could_be_among([node.operator for node in graph.values()]) and any(self.places(graph))


def _operators(word: str) -> list[str]:
    """Return the short names that a word of a pattern stands for."""
    families = _families()
    if word in families:
        return sorted(families[word])
    if word == ANY:
        return [ANY]
    namespace, _, name = word.rpartition("::")
    name, known = name.strip("_"), _known_operators()
    is_checked = known and namespace in ("", "aten")
    if not re.fullmatch(r"(\w+::)?\w+", word) or (is_checked and name not in known):
        nearest = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, sorted(known), n=1))
        raise ValueError(
            f"{word!r} is no operator.{nearest} Give the short name of one of ATen's, NAMESPACE::NAME for any other, "
            f"{ANY}, or one of {', '.join(families)}"
        )
    return [name]


@functools.cache
def _families() -> dict[str, list[str]]:
    """Return the operators of each family, by its word in a pattern, such as `@clamp`."""
    families: dict[str, list[str]] = {}
    for name, operator in OPERATORS.items():
        if operator.family:
            families.setdefault(f"@{operator.family}", []).append(name)
    return families


@functools.cache
def _known_operators() -> frozenset[str]:
    """Return the short names of torch's operators, without importing it. They are unknown if it is not installed."""
    spec = importlib.util.find_spec("torchgen")
    table = Path(spec.origin if spec and spec.origin else "").parent / "packaged/ATen/native/native_functions.yaml"
    if not table.is_file():
        return frozenset()
    names = re.findall(r"^- func: (\w+)", table.read_text(encoding="utf-8"), re.MULTILINE)
    return frozenset({name.lower().strip("_") for name in names} | set(CONTROL_FLOW))
