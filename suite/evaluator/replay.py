"""Runs an exported program with the evaluator, on a private copy of its graph and its state."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import Evaluator, call_graph, fresh
from etsuite.evaluator.nodes import branch_of, has_fact, input_nodes, schema_of
from etsuite.operator_facts import Fact

# Gets the value of every node after a call, and says something about one output.
Reader = Callable[[Mapping[fx.Node, Any]], Any]

_WITHOUT_HOOKS = Evaluator()
_LARGE_WEIGHT = 10_000  # elements


@dataclass
class Outputs:
    """What one call gave."""

    values: list[Any]
    readings: dict[int, Any] = field(default_factory=dict)  # what each reader said, by the position of its output


class Replay:
    """A snapshot of a program, which later passes over that program cannot change.

    `written` holds the positions of the inputs that the program writes. Their new values follow its outputs.
    """

    def __init__(self, program: ExportedProgram, written: Sequence[int] = ()) -> None:
        self.written = tuple(written)
        self._written_names = [input_nodes(program)[at].name for at in written]
        self.module = _snapshot(program.graph_module)
        input_specs = [copy.copy(spec) for spec in program.graph_signature.input_specs]
        output_specs = [copy.copy(spec) for spec in program.graph_signature.output_specs]
        stored = {**program.constants, **program.state_dict}
        self.state = {spec.target: fresh(stored[spec.target]) for spec in input_specs if spec.target in stored}

        # With these, a replay can stand in for an ExportedProgram.
        self.graph_module = self.module
        self.graph: fx.Graph = self.module.graph
        self.graph_signature = ExportGraphSignature(input_specs, output_specs)
        self.state_dict = self.state
        self.constants: dict[str, Any] = {}  # they are in the state

    @property
    def graphs(self) -> list[fx.Graph]:
        """The graph, and those of all its branches and loops."""
        return [module.graph for module in self.module.modules() if isinstance(module, fx.GraphModule)]

    @property
    def output_nodes(self) -> list[Any]:
        """The node behind each value that a run gives. A constant output stands for itself."""
        return self._judged(self.graph.output_node().args[0], input_nodes(self))

    def in_runtime_order(self, values: Sequence[Any]) -> list[Any]:
        """Return the values of a call as the runtime does: with the written inputs ahead of the outputs."""
        split = len(values) - len(self.written)
        return [*values[split:], *values[:split]]

    def run(
        self,
        samples: Sequence[Sequence[Any]],
        evaluator: Evaluator = _WITHOUT_HOOKS,
        prepare: Callable[[Any], Any] | None = None,
        readers: Mapping[int, Reader] | None = None,
    ) -> list[Outputs]:
        """Call the graph on each flat sample in turn. `prepare`, if given, copies every weight and input first.

        `readers` are given by the position of their output. They cost memory, as no value is freed during a call.
        """
        readings: list[dict[int, Any]] = []

        def run(*arguments: Any) -> Any:
            if not readers:
                readings.append({})
                return evaluator.run(self.module, arguments)
            values: dict[fx.Node, Any] = {}
            returned = evaluator.run(self.module, arguments, kept=values)
            readings.append({at: read(values) for at, read in readers.items()})
            return returned

        calls = call_graph(self, samples, run, prepare or self._copied_unless_only_read)
        return [Outputs(self._judged(returned, given), readings.pop()) for returned, given in calls]

    def _copied_unless_only_read(self, value: Any) -> Any:
        return value if id(value) in self._only_read else fresh(value)

    @functools.cached_property
    def _only_read(self) -> set[int]:
        """The ids of the large weights that no operator writes or makes a view of. Copying them outlasts a run."""
        found = set()
        for spec, node in zip(self.graph_signature.input_specs, self.graph.find_nodes(op="placeholder"), strict=True):
            weight = self.state.get(spec.target)
            if torch.is_tensor(weight) and weight.numel() >= _LARGE_WEIGHT and all(map(_only_reads, node.users)):
                found.add(id(weight))
        return found

    def _judged(self, returned: Any, given: Sequence[Any]) -> list[Any]:
        """Return the user's outputs, and then the inputs that were written.

        A graph either writes to an input in place, or returns the input's new value among its own outputs.
        """
        pairs = list(zip(self.graph_signature.output_specs, returned, strict=True))
        outputs = [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]
        new = {spec.target: value for spec, value in pairs if spec.kind == OutputKind.USER_INPUT_MUTATION}
        written = [new.get(name, given[at]) for at, name in zip(self.written, self._written_names, strict=True)]
        return outputs + written


def _only_reads(node: fx.Node) -> bool:
    schema = schema_of(node)
    if schema is None or has_fact(node, Fact.MOVES | Fact.CASTS) or "norm" in schema.name:  # a norm may keep statistics
        return False
    return not any(argument.alias_info for argument in schema.arguments)


def _snapshot(module: fx.GraphModule) -> fx.GraphModule:
    """Copy a module's graph. Its branches are copied too, because quantizers edit them in place."""
    copied = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in copied.graph.nodes:
        branch = branch_of(node)
        if branch:
            setattr(copied, node.target, _snapshot(branch))
    return copied


def with_same_strides(tree: Any) -> Any:
    """Copy the tensors in a tree, so that a slice or an expanded tensor stays one.

    `fresh` would make them dense, and a program is exported for the layout of its inputs.
    """

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        clone = tensor.detach().clone()
        if clone.stride() == tensor.stride() or not tensor.numel():
            return clone
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.detach().as_strided((span,), (1,)).clone()
        return memory.as_strided(tensor.shape, tensor.stride())

    return pytree.tree_map_only(torch.Tensor, copied, tree)
