"""Sorts the operators of a graph into layers. A layer is one operator, with those that are fused to it."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx
from torch.export.graph_signature import InputKind

from etsuite.evaluator.nodes import branch_of, computing, has_fact, is_float, module_of, op_name, producer
from etsuite.evaluator.replay import Replay
from etsuite.operator_facts import Fact, short_op
from etsuite.oracle import qdq

# A model is deep if one path through it has this many layers with weights, or this many layers of any kind.
_DEEP_WEIGHTED, _DEEP_LAYERS = 4, 40


@dataclass(eq=False)
class Layer:
    """Some operators, in the order of their graph. The quantize and dequantize nodes around them are not listed."""

    nodes: list[fx.Node]

    @property
    def name(self) -> str:
        """For example "layer1.0.conv2 (conv2d, relu)". Where the module has other operators too, the node is named."""
        first = self.nodes[0]
        module = module_of(first)
        alike = [node for node in first.graph.nodes if node.target == first.target and module_of(node) == module]
        place = module if module and len(alike) == 1 else f"{module}:{first.name}".lstrip(":")
        return f"{place} ({', '.join(short_op(op_name(node)) for node in computing(self.nodes))})"

    @property
    def only_moves(self) -> bool:
        """Whether it computes nothing. A fault in such a layer is gross, and shows at the model's output."""
        return all(has_fact(node, Fact.MOVES | Fact.CASTS) for node in computing(self.nodes))


class LayeredGraph:
    """A program's graph, as layers. `state` names the buffers that the program writes."""

    def __init__(self, replay: Replay, state: Sequence[str]) -> None:
        self.replay = replay
        self.quantized = qdq.quantized_nodes(replay.graph)
        self.constants = _constants(replay, state)
        self.layers: list[Layer] = []
        self._layer_of: dict[fx.Node, Layer] = {}
        for node in replay.graph.nodes:
            if node not in self.constants and not is_rounding(node):
                self._add(node)

    def _add(self, node: fx.Node) -> None:
        hosts = [source for source in node.all_input_nodes if source in self._layer_of and self._joins(node, source)]
        if hosts:
            self._layer_of[node] = self._layer_of[hosts[0]]
            self._layer_of[node].nodes.append(node)
        elif computing([node]):
            self._layer_of[node] = Layer([node])
            self.layers.append(self._layer_of[node])

    def _joins(self, node: fx.Node, source: fx.Node) -> bool:
        """Return whether a node unpacks its source, or is quantized together with it, as a ReLU with a convolution."""
        if node.target is operator.getitem:
            return True
        return node in self.quantized and producer(source) in self.quantized and len(source.users) == 1

    @property
    def is_deep(self) -> bool:
        weighted: dict[fx.Node, int] = {}  # on the longest path to each node
        all_kinds: dict[fx.Node, int] = {}
        for node in self.replay.graph.nodes:
            sources = node.all_input_nodes
            is_layer = node in self._layer_of and not self._layer_of[node].only_moves and bool(op_name(node))
            has_weights = is_layer and has_fact(node, Fact.WEIGHS) and not self.constants.isdisjoint(sources)
            weighted[node] = max((weighted[source] for source in sources), default=0) + has_weights
            all_kinds[node] = max((all_kinds[source] for source in sources), default=0) + is_layer
        return max(weighted.values()) >= _DEEP_WEIGHTED or max(all_kinds.values()) >= _DEEP_LAYERS

    @property
    def hides_layers(self) -> bool:
        """Whether a branch or a loop holds quantized operators. Those are in no layer."""
        branches = filter(None, map(branch_of, self.replay.graph.nodes))
        return any(qdq.quantized_nodes(branch.graph) for branch in branches)

    def results_of(self, layers: Sequence[Layer]) -> list[fx.Node]:
        """Return the float values that the layers give to the rest of the graph, after their own rounding."""
        inside = {node for layer in layers for node in layer.nodes}
        results = []
        for layer in layers:
            for node in layer.nodes:
                if is_float(node.meta.get("val")) and not inside.issuperset(_readers(node)):
                    results.append(self._rounded(node))
        return results

    def _rounded(self, node: fx.Node) -> fx.Node:
        if producer(node) not in self.quantized:
            return node
        quantizing = (user for user in node.users if qdq.is_quantize(user) and qdq.static_params(user))
        return next((after for user in quantizing for after in user.users if qdq.is_dequantize(after)), node)

    def surroundings(self, layer: Layer) -> list[list[Layer]]:
        """Return a layer with its neighbours on both sides, then with those on either side alone."""
        both, *sides = (self._with(layer, *ways) for ways in [(_feeders, _readers), (_feeders,), (_readers,)])
        return [both, *(side for side in sides if 1 < len(side) < len(both))]

    def _with(self, layer: Layer, *directions: Callable[[fx.Node], Iterable[fx.Node]]) -> list[Layer]:
        """Return a layer with the nearest ones that compute its inputs or read its results, and the moves between."""
        found = {layer}
        for beside in directions:
            pending = [layer]
            while pending:
                nodes = [other for node in pending.pop().nodes for other in beside(node)]
                new = {self._layer_of[node] for node in nodes if node in self._layer_of} - found
                found |= new
                pending += [other for other in new if other.only_moves]
        return [other for other in self.layers if other in found]


def is_rounding(node: fx.Node) -> bool:
    """Return whether a node quantizes, dequantizes, or gives a scale for that."""
    return qdq.is_qdq(producer(node))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the operators that read a value, rounded or not, and the graph's output if that does."""
    for user in node.users:
        if is_rounding(user):
            yield from _readers(user)
        elif not op_name(user) or computing([user]):
            yield user


def _feeders(node: fx.Node) -> Iterable[fx.Node]:
    """Yield the nodes whose values an operator reads, rounded or not."""
    for source in node.all_input_nodes:
        if is_rounding(source):
            yield from _feeders(source)
        else:
            yield source


def _constants(replay: Replay, state: Sequence[str]) -> set[fx.Node]:
    """Return the weights, and what operators compute from them alone."""
    pairs = zip(replay.graph_signature.input_specs, replay.graph.find_nodes(op="placeholder"), strict=True)
    found = {node for spec, node in pairs if spec.kind != InputKind.USER_INPUT and spec.target not in state}
    for node in replay.graph.nodes:
        is_operator = op_name(node) or node.target is operator.getitem
        if is_operator and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found
