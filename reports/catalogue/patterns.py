"""Patterns of operators, such as `linear > relu > cat`, and where a graph has them."""

import difflib
import functools
import importlib.util
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Self

import msgspec

ANY = "*"
# Operators that backends handle alike, so that one fault shows with any of them. In a pattern: `@clamp`.
FAMILIES = {
    name: frozenset(operators.split())
    for name, operators in {
        "layer": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d convolution linear",
        "clamp": "relu relu6 hardtanh clamp",
        "arithmetic": "add sub mul div maximum minimum",
        "activation": "sigmoid tanh gelu silu hardswish hardsigmoid elu abs neg leaky_relu sqrt rsqrt log reciprocal",
        "max_pool": "max_pool1d max_pool2d",
        "avg_pool": "avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d",
        "softmax": "softmax log_softmax",
        "join": "cat stack",
        "part": "slice select chunk split split_with_sizes",
        "move": "permute transpose reshape view flatten squeeze unsqueeze expand clone dropout",
    }.items()
}
_CONTROL_FLOW = {"cond", "while_loop", "map_impl", "scan"}
_FAMILY_OF = {operator: name for name, operators in FAMILIES.items() for operator in operators}


class Node(msgspec.Struct, frozen=True, array_like=True):
    operator: str  # its short name
    sources: tuple[str, ...]  # the nodes whose results it reads


Graph = Mapping[str, Node]  # by name, each after its sources


def family(operator: str) -> str:
    return _FAMILY_OF.get(operator, operator)


class Pattern(msgspec.Struct, frozen=True):
    nodes: tuple[tuple[str, ...], ...]  # the operators that each may be
    edges: tuple[tuple[int, int], ...]  # from a node to a later one that reads it

    @classmethod
    def parse(cls, text: str) -> Self:
        """`>` leads to the next operator, `|` gives a choice, and a comma starts a part that need not be connected."""
        nodes: list[tuple[str, ...]] = []
        edges = []
        for chain in text.lower().split(","):
            for position, choices in enumerate(chain.split(">")):
                edges += [(len(nodes) - 1, len(nodes))] if position else []
                nodes.append(tuple(op for word in choices.split("|") for op in _operators(word.strip())))
        return cls(tuple(nodes), tuple(edges))

    @classmethod
    def of(cls, graph: Graph) -> Self:
        position = {name: at for at, name in enumerate(graph)}
        edges = {(position[source], position[name]) for name, node in graph.items() for source in node.sources}
        return cls(tuple((node.operator,) for node in graph.values()), tuple(sorted(edges)))

    def could_be_among(self, operators: Collection[str]) -> bool:
        """For a model of which only the operators are known."""
        return all(ANY in choices or not set(choices).isdisjoint(operators) for choices in self.nodes)

    def places(self, graph: Graph, chosen: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
        """The names of the nodes, for each place where the graph has this pattern."""
        if (at := len(chosen)) == len(self.nodes):
            yield chosen
            return
        sources = {chosen[source] for source, reader in self.edges if reader == at}
        for name, node in graph.items():
            fits = node.operator in self.nodes[at] or ANY in self.nodes[at]
            if fits and name not in chosen and sources.issubset(node.sources):
                yield from self.places(graph, (*chosen, name))

    def is_in(self, graph: Graph) -> bool:
        return self.could_be_among([node.operator for node in graph.values()]) and any(self.places(graph))


def _operators(word: str) -> list[str]:
    """Return the short names that a word of a pattern stands for."""
    if word.startswith("@") and word[1:] in FAMILIES:
        return sorted(FAMILIES[word[1:]])
    if word == ANY:
        return [ANY]
    namespace, _, name = word.rpartition("::")
    name, known = name.strip("_"), _known_operators()
    is_checked = known and namespace in ("", "aten")
    if not re.fullmatch(r"(\w+::)?\w+", word) or (is_checked and name not in known):
        nearest = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, sorted(known), n=1))
        families = ", ".join(f"@{name}" for name in FAMILIES)
        raise ValueError(
            f"{word!r} is no operator.{nearest} Give the short name of one of ATen's, NAMESPACE::NAME for any other, "
            f"{ANY}, or one of {families}"
        )
    return [name]


@functools.cache
def _known_operators() -> frozenset[str]:
    """Return the short names of torch's operators, without importing it. They are unknown if it is not installed."""
    spec = importlib.util.find_spec("torchgen")
    table = Path(spec.origin if spec and spec.origin else "").parent / "packaged/ATen/native/native_functions.yaml"
    if not table.is_file():
        return frozenset()
    names = re.findall(r"^- func: (\w+)", table.read_text(encoding="utf-8"), re.MULTILINE)
    return frozenset({name.lower().strip("_") for name in names} | _CONTROL_FLOW)
