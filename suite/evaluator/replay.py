"""Runs an exported program's graph node by node, on a private copy of its state."""

import copy
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.utils import _pytree as pytree

from etsuite.oracle.ties import Selection, selection_behind
from etsuite.steps.eager import fresh as fresh
from etsuite.steps.eager import returned_inputs as returned_inputs
from etsuite.steps.running import call_graph


def op_name(node: fx.Node) -> str:
    """`aten.add.Tensor`, for an ATen or an edge-dialect node. Empty for anything that is no operator."""
    schema = getattr(node.target, "_schema", None) if node.op == "call_function" else None
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}" if schema else ""


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def with_same_strides(tree: Any) -> Any:
    """Like `fresh`, but a slice or an expanded tensor stays one. A program is exported for the layout of its inputs."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if (clone := tensor.detach().clone()).stride() == tensor.stride() or not tensor.numel():
            return clone
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.detach().as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())

    return pytree.tree_map_only(torch.Tensor, copied, tree)


def input_nodes(program: Any) -> list[fx.Node]:
    """The placeholders of the inputs that a caller gives."""
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    return [node for spec, node in zip(specs, nodes, strict=True) if spec.kind == InputKind.USER_INPUT]


def branch_of(node: fx.Node) -> fx.GraphModule | None:
    """The graph that a node hands to `cond` or to a loop."""
    held = getattr(node.graph.owning_module, str(node.target), None) if node.op == "get_attr" else None
    return held if isinstance(held, fx.GraphModule) else None


def _snapshot(module: fx.GraphModule) -> fx.GraphModule:
    """With its branches, which quantizers edit in place."""
    copied = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in copied.graph.nodes:
        if branch := branch_of(node):
            setattr(copied, node.target, _snapshot(branch))
    return copied


@dataclass
class Outputs:
    """What one call gave."""

    values: list[Any]
    selections: dict[int, Selection] = field(default_factory=dict)  # by position, for outputs that are indices


class Replay:
    """A snapshot of a program, which later passes over that program cannot change.

    `written` holds the positions of the inputs that the program writes. Their new values follow its outputs.
    """

    def __init__(self, program: ExportedProgram, written: Sequence[int] = ()) -> None:
        self.written = tuple(written)
        self._written_names = [input_nodes(program)[at].name for at in written]
        self.module = self.graph_module = _snapshot(program.graph_module)
        self.graph: fx.Graph = self.module.graph
        inputs, outputs = program.graph_signature.input_specs, program.graph_signature.output_specs
        self.graph_signature = ExportGraphSignature([*map(copy.copy, inputs)], [*map(copy.copy, outputs)])
        stored = {**program.constants, **program.state_dict}
        self.state = self.state_dict = {
            spec.target: fresh(stored[spec.target]) for spec in inputs if spec.target in stored
        }
        self.constants: dict[str, Any] = {}  # they are in the state

    @property
    def output_nodes(self) -> list[Any]:
        return self._judged(self.graph.output_node().args[0], input_nodes(self))

    def in_runtime_order(self, values: Sequence[Any]) -> list[Any]:
        """With the written inputs ahead of the outputs."""
        split = len(values) - len(self.written)
        return [*values[split:], *values[:split]]

    def run(
        self,
        samples: Sequence[Sequence[Any]],
        interpreter: Callable[..., fx.Interpreter] = fx.Interpreter,
        prepare: Callable[[Any], Any] = fresh,
    ) -> list[Outputs]:
        """Call the graph on each flat sample in turn. `prepare` copies every weight and input first."""
        # Indices are judged against the tensor that they point into, so then intermediate values must be kept.
        readers = {at: reader for at, node in enumerate(self.output_nodes) if (reader := selection_behind(node))}
        selections: list[dict[int, Selection]] = []

        def run(*arguments: Any) -> Any:
            running = interpreter(self.module, garbage_collect_values=not readers, graph=self.graph)
            running.extra_traceback = False
            values = running.run(*arguments, enable_io_processing=False)
            selections.append({at: read(running.env) for at, read in readers.items()})
            return values

        return [Outputs(self._judged(*call), selections.pop()) for call in call_graph(self, samples, run, prepare)]

    def _judged(self, returned: Any, given: Sequence[Any]) -> list[Any]:
        """A graph either writes to an input in place, or returns the input's new value among its own outputs."""
        pairs = list(zip(self.graph_signature.output_specs, returned, strict=True))
        new = {spec.target: value for spec, value in pairs if spec.kind == OutputKind.USER_INPUT_MUTATION}
        outputs = [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]
        return outputs + [new.get(name, given[at]) for at, name in zip(self.written, self._written_names, strict=True)]


def producer(node: fx.Node) -> fx.Node:
    """The operator that made a value, looking through the unpacking of several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node
