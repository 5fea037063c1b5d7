"""Runs a snapshot in eager, with its delegates and its memory plan."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import fx
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from etsuite.evaluator.replay import fresh, op_name
from etsuite.explain.capture.snapshot import PLACES, Snapshot
from etsuite.explain.dialect import Dialect


class NodeFailed(Exception):
    """A node raised, which is the cause of this exception."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node


class Overwrite(NamedTuple):
    """Memory that the plan gave to a second value while the first was still needed."""

    owner: fx.Node
    writer: fx.Node
    reader: fx.Node


class Evaluation:
    """One loaded program: its state lasts from call to call."""

    def __init__(self, dialect: Dialect, graphs_of: Callable[[Any], tuple[Snapshot, Snapshot]]) -> None:
        """`graphs_of` gives the graph that a delegate was handed, and the graph to run in its place."""
        self._dialect, self.graphs_of = dialect, graphs_of
        self._states: dict[Any, dict[str, Any]] = {}
        self._arenas: list[torch.Tensor] = []
        self.kept: Snapshot | None = None  # the graph whose values go into `values`, on its first call
        self.values: dict[fx.Node, Any] = {}
        self.overwrite: Overwrite | None = None  # the first that a node of `kept` meets
        self._stored: list[tuple[fx.Node, range]] = []  # with the addresses of each value
        self._stored_before: dict[fx.Node, int] = {}
        self.delegate_inputs: dict[int, list[list[Any]]] = {}  # of each call, by the id of the delegate's bytes

    def run(self, snapshot: Snapshot, samples: Sequence[Sequence[Any]], written: Sequence[int]) -> list[list[Any]]:
        """For each sample the outputs, and then the inputs at the positions `written`."""
        self._arenas = [torch.zeros(size, dtype=torch.uint8) for size in snapshot.arenas]
        rows = []
        with torch.no_grad():
            for sample in samples:
                inputs = fresh(list(sample))
                outputs = self._call(snapshot, inputs, None)
                rows.append(fresh([*outputs, *(inputs[at] for at in written)]))
        return rows

    def _call(self, snapshot: Snapshot, inputs: list[Any], owner: int | None) -> list[Any]:
        state = self._states.setdefault(owner, {})
        values = pytree.tree_leaves(self._run_graph(snapshot, inputs, state, holds_inputs=owner is None))
        positions = {node.name: at for at, node in enumerate(snapshot.inputs)}
        for (kind, name), value in zip(snapshot.outputs, values, strict=True):
            if kind == OutputKind.BUFFER_MUTATION:
                state[name] = fresh(value)
            elif kind == OutputKind.USER_INPUT_MUTATION and name in positions:
                inputs[positions[name]] = value
        return [v for (kind, _), v in zip(snapshot.outputs, values, strict=True) if kind == OutputKind.USER_OUTPUT]

    def _run_graph(self, snapshot: Snapshot, inputs: Sequence[Any], state: dict[str, Any], holds_inputs: bool) -> Any:
        values = dict(zip(snapshot.inputs, inputs, strict=True))
        keep = snapshot is self.kept and not self.values
        unread = {node: len(node.users) for node in snapshot.graph.nodes}
        for node in snapshot.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if keep and self._arenas:
                self._check_inputs(node, values)
            if node.op == "output":
                return args[0]
            if constant := snapshot.constants.get(node.name):
                if constant.name not in state:
                    state[constant.name] = constant.value.clone()
                values[node] = state[constant.name]
            elif node.op == "placeholder":
                values[node] = self._store(node, values[node]) if holds_inputs else values[node]
            else:
                try:
                    values[node] = self._run_node(snapshot, node, args, kwargs)
                except NodeFailed:
                    raise
                except Exception as error:
                    raise NodeFailed(node) from error
            if keep:
                self.values[node] = fresh(values[node]) if self._arenas else values[node]
                self._stored_before[node] = len(self._stored)
            for source in node.all_input_nodes:
                unread[source] -= 1
                if not unread[source]:
                    del values[source]

    def _check_inputs(self, reader: fx.Node, values: dict[fx.Node, Any]) -> None:
        for source in reader.all_input_nodes:
            if isinstance(value := values[source], torch.Tensor) and not self.overwrite:
                mine, made = _addresses(value), self._stored_before[source]
                sharing = [
                    (at, node)
                    for at, (node, other) in enumerate(self._stored)
                    if max(mine.start, other.start) < min(mine.stop, other.stop)
                ]
                owners = [node for at, node in sharing if at < made]
                writers = [node for at, node in sharing if at >= made]
                if owners and writers and not torch.equal(value, self.values[source]):
                    self.overwrite = Overwrite(owners[-1], writers[0], reader)

    def _run_node(self, snapshot: Snapshot, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.op in ("get_attr", "call_module"):
            held = snapshot.attributes[str(node.target)]
            if isinstance(held, Snapshot):
                held = partial(self._run_branch, held)
            if node.op == "get_attr":
                return held
            return args[0] if hasattr(held, "calculate_qparams") else held(*args, **kwargs)  # an observer only looks
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        if node.target is executorch_call_delegate:
            return self._store(node, self.run_delegate(args[0], args[1:]))
        if node.target is torch.ops.higher_order.cond:
            return (args[1] if args[0] else args[2])(*args[3])
        if node.target is operator.getitem:
            return args[0][args[1]]
        if op_name(node).startswith("aten._assert"):
            return None
        if isinstance(node.target, torch._ops.OpOverload) and (outs := _out_arguments(node.target)):
            inputs = {name: value for name, value in kwargs.items() if name not in outs}
            return self._store(node, node.target.overloadpacket(*args, **inputs))
        return self._dialect.evaluate(node, args, kwargs)

    def _run_branch(self, branch: Snapshot, *inputs: Any) -> Any:
        return self._run_graph(branch, inputs, self._states.setdefault(branch, {}), holds_inputs=False)

    def run_delegate(self, delegate: Any, inputs: Sequence[Any]) -> list[Any]:
        handed, current = self.graphs_of(delegate)
        owner = id(delegate.processed_bytes)
        self.delegate_inputs.setdefault(owner, []).append(fresh(list(inputs)))
        pairs = zip(inputs, handed.inputs, current.inputs, strict=True)
        outputs = self._call(current, [_as_taken(value, _val(old), _val(new)) for value, old, new in pairs], owner)
        returned = zip(outputs, _output_values(handed), _output_values(current), strict=True)
        return [_as_returned(value, old, new) for value, old, new in returned]

    def _store(self, node: fx.Node, result: Any) -> Any:
        """Move a node's values to where the memory plan puts them, so that a plan that overlaps them shows."""
        if not self._arenas or not (places := node.meta[PLACES]):
            return result
        values, layout = pytree.tree_flatten(result)
        for at, (value, place) in enumerate(zip(values, places, strict=False)):
            if place and isinstance(value, torch.Tensor) and value.numel():
                value, (arena, offset) = value.clone(), place
                memory = self._arenas[arena][offset : offset + value.nbytes].view(value.dtype)
                values[at] = memory.as_strided(value.shape, value.stride()).copy_(value)
                self._stored.append((node, _addresses(memory)))
        return layout.unflatten(values)


def _addresses(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def _out_arguments(op: torch._ops.OpOverload) -> set[str]:
    return {argument.name for argument in op._schema.arguments if argument.is_out}


def _val(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _output_values(snapshot: Snapshot) -> list[Any]:
    nodes = zip(snapshot.outputs, pytree.tree_leaves(snapshot.graph.output_node().args[0]), strict=True)
    return [_val(node) for (kind, _), node in nodes if kind == OutputKind.USER_OUTPUT]


def _is_in_memory_order(old: Any, new: Any) -> bool:
    """A delegate is handed bytes. So a pass may declare a channels_last tensor as the NHWC tensor that it is."""
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or old.is_contiguous():
        return False
    return new.is_contiguous() and str(list(new.shape)) == str([old.shape[dim] for dim in old.dim_order()])


def _has_other_rank(value: Any, declared: Any) -> bool:
    tensors = isinstance(value, torch.Tensor) and isinstance(declared, torch.Tensor)
    return tensors and value.dim() != declared.dim() and str(value.numel()) == str(declared.numel())


def _as_taken(value: Any, old: Any, new: Any) -> Any:
    if _is_in_memory_order(old, new):
        return value.permute(old.dim_order()).contiguous()
    return value.reshape([int(size) for size in new.shape]) if _has_other_rank(value, new) else value


def _as_returned(value: Any, old: Any, new: Any) -> Any:
    if _is_in_memory_order(old, new):
        return value.permute([old.dim_order().index(dim) for dim in range(old.dim())])
    return value.reshape([int(size) for size in old.shape]) if _has_other_rank(value, old) else value
