"""Runs a snapshot in eager, with its delegates and its memory plan."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import fx
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from etsuite.evaluator.core import Evaluator, fresh
from etsuite.evaluator.nodes import op_name
from etsuite.explain.capture.snapshot import PLACES, Snapshot
from etsuite.explain.dialect import Dialect


class NodeFailed(Exception):
    """A node raised, which is the cause of this exception."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node


class OutsideArena(Exception):
    """The memory plan puts a value where its arena has ended."""


class Overwrite(NamedTuple):
    """Memory that the plan gave to a second value while the first was still needed."""

    owner: fx.Node
    writer: fx.Node
    reader: fx.Node


class Evaluation:
    """One loaded program: its state lasts from call to call."""

    def __init__(
        self, dialect: Dialect, graphs_of: Callable[[Any], tuple[Snapshot, Snapshot]], shared: Collection[str] = ()
    ) -> None:
        """`graphs_of` gives the graph that a delegate was handed, and the graph to run in its place.

        `shared` names the buffers that all the methods have in common.
        """
        self._dialect, self.graphs_of = dialect, graphs_of
        self._states: dict[Any, dict[str, Any]] = {}  # by method, delegate or branch
        self._shared_names = shared
        self._shared: dict[str, Any] = {}
        self._arenas: list[torch.Tensor] = []
        self.kept: Snapshot | None = None  # the graph whose values go into `values`, on its first call
        self.values: dict[fx.Node, Any] = {}
        self.overwrite: Overwrite | None = None  # the first that a node of `kept` meets
        self._stored: list[tuple[fx.Node, range]] = []  # with the addresses of each value
        self._stored_before: dict[fx.Node, int] = {}
        self.delegate_inputs: dict[int, list[list[Any]]] = {}  # of each call, by the id of the delegate's bytes

    def call(self, method: str, snapshot: Snapshot, inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
        """Call one method. Return its outputs, and then the inputs at the positions `written`."""
        self._arenas = [torch.zeros(size, dtype=torch.uint8) for size in snapshot.arenas]
        self._stored = []
        state = self._states.setdefault(method, {})
        state.update(self._shared)
        copies = fresh(list(inputs))
        with torch.no_grad():
            outputs = self._call(snapshot, copies, state, holds_inputs=True)
        self._shared = {name: state[name] for name in self._shared_names if name in state}
        return fresh([*outputs, *(copies[at] for at in written)])

    def _call(self, snapshot: Snapshot, inputs: list[Any], state: dict[str, Any], holds_inputs: bool) -> list[Any]:
        """Call a method or a delegate. Keep what it wrote, and return the user's outputs."""
        values = pytree.tree_leaves(self._run_graph(snapshot, inputs, state, holds_inputs))
        positions = {node.name: at for at, node in enumerate(snapshot.inputs)}
        for (kind, name), value in zip(snapshot.outputs, values, strict=True):
            if kind == OutputKind.BUFFER_MUTATION:
                state[name] = fresh(value)
            elif kind == OutputKind.USER_INPUT_MUTATION and name in positions:
                inputs[positions[name]] = value
        return [v for (kind, _), v in zip(snapshot.outputs, values, strict=True) if kind == OutputKind.USER_OUTPUT]

    def _run_graph(self, snapshot: Snapshot, inputs: Sequence[Any], state: dict[str, Any], holds_inputs: bool) -> Any:
        """Run one graph. `state` has its weights and buffers. If it `holds_inputs`, those go into planned memory."""
        keeps_values = snapshot is self.kept and not self.values
        given = dict(zip(snapshot.inputs, inputs, strict=True))

        def fetch(_: Snapshot, node: fx.Node) -> Any:
            constant = snapshot.constants.get(node.name)
            if constant is None:
                return self._attribute(snapshot, node)
            if constant.name not in state:
                state[constant.name] = constant.value.clone()
            return state[constant.name]

        def read(node: fx.Node, source: fx.Node, value: Any) -> Any:
            if keeps_values and self._arenas:
                self._check_for_overwrite(node, source, value)
            return value

        def adjust(node: fx.Node, _: list[Any], value: Any) -> Any:
            if holds_inputs and node in given:
                value = self._store(node, value)
            if keeps_values and node.op != "output":
                self.values[node] = fresh(value) if self._arenas else value
                self._stored_before[node] = len(self._stored)
            return value

        placeholders = snapshot.graph.find_nodes(op="placeholder")
        arguments = [given[node] if node in given else fetch(snapshot, node) for node in placeholders]
        return Evaluator(fetch=fetch, read=read, call=self._call_node, adjust=adjust).run(snapshot, arguments)

    def _attribute(self, snapshot: Snapshot, node: fx.Node) -> Any:
        """Return the branch, delegate or module that a node names."""
        held = snapshot.attributes[str(node.target)]
        if isinstance(held, Snapshot):
            return partial(self._run_branch, held)
        return held

    def _check_for_overwrite(self, reader: fx.Node, source: fx.Node, value: Any) -> None:
        """Note it if a value has changed since it was made, because a later one was given its memory."""
        if self.overwrite or not isinstance(value, torch.Tensor):
            return
        addresses = _addresses(value)
        made_at = self._stored_before[source]
        owners = [node for node, other in self._stored[:made_at] if _overlap(addresses, other)]
        writers = [node for node, other in self._stored[made_at:] if _overlap(addresses, other)]
        if owners and writers and not torch.equal(value, self.values[source]):
            self.overwrite = Overwrite(owners[-1], writers[0], reader)

    def _call_node(self, node: fx.Node, function: Any, args: Any, kwargs: Any) -> Any:
        """Return a node's value, or raise `NodeFailed` for the innermost node that fails."""
        try:
            return self._compute(node, function, args, kwargs)
        except (NodeFailed, OutsideArena):
            raise
        except Exception as error:
            raise NodeFailed(node) from error

    def _compute(self, node: fx.Node, function: Any, args: Any, kwargs: Any) -> Any:
        if node.op == "call_module" and hasattr(function, "calculate_qparams"):  # an observer only looks
            return args[0]
        if node.op != "call_function" or node.target is torch.ops.higher_order.cond:  # a module, a method or a branch
            return function(*args, **kwargs)
        if node.target is executorch_call_delegate:
            return self._store(node, self.run_delegate(args[0], args[1:]))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if op_name(node).startswith("aten._assert"):
            return None
        outs = _out_arguments(function)
        if outs:
            inputs = {name: value for name, value in kwargs.items() if name not in outs}
            result = function.overloadpacket(*args, **inputs)
            if isinstance(result, torch.Tensor):  # an out variant has no dtype argument: it takes that of its output
                result = result.to(kwargs[outs[0]].dtype)
            return self._store(node, result)
        return self._dialect.evaluate(node, args, kwargs)

    def _run_branch(self, branch: Snapshot, *inputs: Any) -> Any:
        return self._run_graph(branch, inputs, self._states.setdefault(branch, {}), holds_inputs=False)

    def run_delegate(self, delegate: Any, inputs: Sequence[Any]) -> list[Any]:
        """Return a delegate's outputs, by running the graph that stands in for it."""
        handed, current = self.graphs_of(delegate)
        owner = id(delegate.processed_bytes)
        self.delegate_inputs.setdefault(owner, []).append(fresh(list(inputs)))
        pairs = zip(inputs, handed.inputs, current.inputs, strict=True)
        taken = [_as_taken(value, _val(old), _val(new)) for value, old, new in pairs]
        outputs = self._call(current, taken, self._states.setdefault(owner, {}), holds_inputs=False)
        returned = zip(outputs, _output_values(handed), _output_values(current), strict=True)
        return [_as_returned(value, old, new) for value, old, new in returned]

    def _store(self, node: fx.Node, result: Any) -> Any:
        """Move a node's values to where the memory plan puts them, so that a plan that overlaps them shows."""
        if not self._arenas or not node.meta[PLACES]:
            return result
        values, layout = pytree.tree_flatten(result)
        for at, (value, place) in enumerate(zip(values, node.meta[PLACES], strict=False)):
            if place and isinstance(value, torch.Tensor) and value.numel():
                arena, offset = place
                size = len(self._arenas[arena])
                if offset + value.nbytes > size:
                    raise OutsideArena(f"{node.name} has {value.nbytes} bytes at {offset}, in an arena of {size}")
                value = value.clone()  # it may lie in that memory already
                memory = self._arenas[arena][offset : offset + value.nbytes].view(value.dtype)
                values[at] = memory.as_strided(value.shape, value.stride()).copy_(value)
                self._stored.append((node, _addresses(memory)))
        return layout.unflatten(values)


def _addresses(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _out_arguments(op: Any) -> list[str]:
    """Return the names of the arguments that an operator's out variant writes its results to."""
    if not isinstance(op, torch._ops.OpOverload):
        return []
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _val(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _output_values(snapshot: Snapshot) -> list[Any]:
    nodes = zip(snapshot.outputs, pytree.tree_leaves(snapshot.graph.output_node().args[0]), strict=True)
    return [_val(node) for (kind, _), node in nodes if kind == OutputKind.USER_OUTPUT]


def _is_in_memory_order(old: Any, new: Any) -> bool:
    """Return whether `new` is `old`, with its dimensions in the order in which they lie in memory.

    A delegate is handed bytes. So a pass may declare a channels_last tensor as the NHWC tensor that it is.
    """
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or old.is_contiguous():
        return False
    return new.is_contiguous() and str(list(new.shape)) == str([old.shape[dim] for dim in old.dim_order()])


def _has_other_rank(value: Any, declared: Any) -> bool:
    tensors = isinstance(value, torch.Tensor) and isinstance(declared, torch.Tensor)
    return tensors and value.dim() != declared.dim() and str(value.numel()) == str(declared.numel())


def _as_taken(value: Any, old: Any, new: Any) -> Any:
    """Return a delegate's input as its graph now declares it. `old` and `new` are the two declarations."""
    if _is_in_memory_order(old, new):
        return value.permute(old.dim_order()).contiguous()
    if _has_other_rank(value, new):
        return value.reshape([int(size) for size in new.shape])
    return value


def _as_returned(value: Any, old: Any, new: Any) -> Any:
    """Return a delegate's output as the program around it expects it."""
    if _is_in_memory_order(old, new):
        return value.permute([old.dim_order().index(dim) for dim in range(old.dim())])
    if _has_other_rank(value, old):
        return value.reshape([int(size) for size in old.shape])
    return value
