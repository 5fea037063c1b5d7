"""The evaluator: it runs a graph in eager mode, node by node, and calls hooks on the way.

Every run of a graph in etsuite goes through it. The steps use it too, so `etsuite reduce` copies its source into
scripts. That is why it imports nothing of etsuite, and imports torch only when it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import fx

# Each hook returns the value to go on with.
Fetch = Callable[[Any, "fx.Node"], Any]  # (module, node): the weight, branch or submodule that the node names
Read = Callable[["fx.Node", "fx.Node", Any], Any]  # (node, source, the source's value): one argument of the node
Call = Callable[["fx.Node", Any, Any, Any], Any]  # (node, function, args, kwargs): the result of the call
Adjust = Callable[["fx.Node", list[Any], Any], Any]  # (node, its sources' values, its value): after every node


def fetch_attribute(module: Any, node: fx.Node) -> Any:
    """Return the attribute that a node names."""
    return attrgetter(str(node.target))(module)


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Runs graphs in eager mode. The hooks also apply inside branches and the bodies of loops."""

    fetch: Fetch = fetch_attribute
    read: Read = lambda node, source, value: value
    call: Call = lambda node, function, args, kwargs: function(*args, **kwargs)
    adjust: Adjust = lambda node, inputs, result: result

    def run(self, module: Any, inputs: Sequence[Any], kept: dict[fx.Node, Any] | None = None) -> Any:
        """Return what `module.graph` gives for these flat inputs. If `kept` is given, it gets every node's value."""
        graph = module.graph
        values = {} if kept is None else kept
        values.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        last_reader = {source: node for node in graph.nodes for source in node.all_input_nodes}
        for node in graph.nodes:
            values[node] = self.run_node(module, node, values)
            for source in node.all_input_nodes:
                if kept is None and last_reader[source] is node:
                    del values[source]
        return values[graph.output_node()]

    def run_node(self, module: Any, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """Return the value of one node, given those of its sources."""
        import torch

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: self.read(node, arg, values[arg]))
        if node.op == "placeholder":
            result = values[node]
        elif node.op == "output":
            result = args[0]
        elif node.op == "get_attr":
            result = self._attribute(module, node)
        elif node.op == "call_module":
            result = self.call(node, self._attribute(module, node), args, kwargs)
        elif node.op == "call_method":
            result = self.call(node, getattr(args[0], str(node.target)), args[1:], kwargs)
        elif node.target is torch.ops.higher_order.cond:
            condition, if_true, if_false, operands = args
            result = self.call(node, if_true if condition else if_false, operands, {})
        else:
            result = self.call(node, node.target, args, kwargs)
        return self.adjust(node, [values[source] for source in node.all_input_nodes], result)

    def _attribute(self, module: Any, node: fx.Node) -> Any:
        """Return an attribute. A branch or a loop's body becomes a function that runs it with these hooks."""
        import torch

        held = self.fetch(module, node)
        if isinstance(held, torch.fx.GraphModule):
            return lambda *inputs: self.run(held, inputs)
        return held


def fresh(tree: Any) -> Any:
    """A copy that a graph may mutate."""
    import torch

    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), tree)


def call_graph(
    program: Any, samples: Iterable[Sequence[Any]], run: Callable[..., Any], prepare: Callable[[Any], Any]
) -> Iterator[tuple[list[Any], list[Any]]]:
    """All that `run` returns for each flat sample, and that sample. `prepare` copies each weight and input first."""
    import torch

    inputs, outputs = program.graph_signature.input_specs, program.graph_signature.output_specs
    stored = {**program.constants, **program.state_dict}
    state = {spec.target: prepare(stored[spec.target]) for spec in inputs if spec.target in stored}
    for sample in samples:
        given = [prepare(value) for value in sample]
        remaining = iter(given)
        arguments = [next(remaining) if spec.kind.name == "USER_INPUT" else state[spec.target] for spec in inputs]
        with torch.no_grad():
            values = fresh(list(run(*arguments)))
        for spec, value in zip(outputs, values, strict=True):
            if spec.kind.name == "BUFFER_MUTATION":
                state[spec.target] = value
        yield values, given
