"""Copies of a graph and its weights, taken between passes."""

import copy
import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from etsuite.explain.capture.source import target_name

PLACES = "planned_memory"  # the key under which a snapshot keeps the arena and offset of each of a node's values
# The keys of `node.meta` that torch, torchao and ExecuTorch keep for their own records.
_RECORDS = {
    "val", "tensor_meta", "example_value", "stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn",
    "from_node", "seq_nr", "original_aten", "debug_handle", "delegation_tag", "custom", "quantization_annotation",
    "quantization_tag", "spec", "unbacked_bindings", "desc", "requested_name", "mutation_region_id", "grapharg",
    "tensor_dict", "is_submodule_output", "constant_tag", "annotations", "eager_input_vals", "_shape_env",
    "submodule_program", "backend_id", "compile_spec", "toplevel_input_specs_to_delete",
    "toplevel_output_specs_to_delete", "is_submodule", "et_init_buffer", PLACES,
}  # fmt: skip
_SAMPLED = 4096  # elements that are read to tell whether a tensor has changed since it was last seen


@dataclass(frozen=True)
class Constant:
    name: str  # in the program's state
    value: torch.Tensor
    digest: str


@dataclass(eq=False)
class Snapshot:
    graph: fx.Graph
    constants: dict[str, Constant]  # by the name of the node that gives it
    attributes: dict[str, Any]  # by target: a branch's Snapshot, a delegate or a module
    outputs: list[tuple[OutputKind, str]]
    arenas: list[int]  # sizes in bytes, once memory is planned
    fingerprint: str

    def nodes(self) -> Iterator[fx.Node]:
        """With those of its branches."""
        yield from self.graph.nodes
        for held in self.attributes.values():
            if isinstance(held, Snapshot):
                yield from held.nodes()

    def delegates(self) -> Iterator[Any]:
        for held in self.attributes.values():
            if isinstance(held, Snapshot):
                yield from held.delegates()
            elif hasattr(held, "backend_id"):
                yield held

    @property
    def inputs(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder" and node.name not in self.constants]


def extra_metadata(node: fx.Node) -> dict[str, Any]:
    """What passes have noted on a node. It may change what the node means."""
    return {
        str(key): value
        for key, value in node.meta.items()
        if key not in _RECORDS and (not isinstance(value, dict | list | None) or value)
    }


def stable_repr(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def type_of(node: fx.Node) -> str:
    """`float32[2, 3]`, as the graph declares it."""
    tensors = [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]
    return ", ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors)


def _places(node: fx.Node) -> list[tuple[int, int] | None]:
    specs = pytree.tree_leaves(node.meta.get("spec"))
    places = [None if getattr(spec, "mem_offset", None) is None else (spec.mem_id, spec.mem_offset) for spec in specs]
    return places if any(places) else []


def _digest(tensor: torch.Tensor) -> str:
    data = tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return hashlib.sha256(data.tobytes()).hexdigest()[:8]


class Camera:
    """Takes snapshots. Those of equal graphs are one object, and equal weights are copied once."""

    def __init__(self, ignored_metadata: Collection[str] = ()) -> None:
        self._ignored = ignored_metadata
        self._snapshots: dict[tuple[Any, str], Snapshot] = {}
        self._digests: dict[tuple[Any, ...], tuple[str, torch.Tensor]] = {}
        self._copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def take(self, module: fx.GraphModule, programs: Sequence[ExportedProgram], scope: Any = None) -> Snapshot:
        """`programs` may hold the graph's weights, the likeliest first. Graphs of two scopes are never equal."""
        nodes = list(module.graph.nodes)
        constants, attributes = self._lifted(nodes, programs), {}
        for node in nodes:
            if node.op in ("get_attr", "call_module"):
                held = attrgetter(node.target)(module)
                if isinstance(held, torch.Tensor):
                    constants[node.name] = self._constant(node.target, held)
                else:
                    attributes[node.target] = (
                        self.take(held, (), (scope, node.target)) if isinstance(held, fx.GraphModule) else held
                    )
        outputs = _output_kinds(nodes[-1], programs)
        fingerprint = self._fingerprint(nodes, constants, attributes, outputs)
        if (key := (scope, fingerprint)) not in self._snapshots:
            arenas = list(module.meta.get("non_const_buffer_sizes", ()))
            self._snapshots[key] = Snapshot(self._copy(nodes), constants, attributes, outputs, arenas, fingerprint)
        return self._snapshots[key]

    def _lifted(self, nodes: list[fx.Node], programs: Sequence[ExportedProgram]) -> dict[str, Constant]:
        unknown = {node.name for node in nodes if node.op == "placeholder"}
        found = {}
        for program in programs:
            for spec in program.graph_signature.input_specs if unknown else ():
                name = spec.arg.name
                value = program.state_dict.get(spec.target, program.constants.get(spec.target))
                if name in unknown and spec.kind == InputKind.USER_INPUT:
                    unknown.remove(name)
                elif name in unknown and isinstance(value, torch.Tensor) and not is_fake(value):
                    unknown.remove(name)
                    found[name] = self._constant(spec.target or name, value)
        return found

    def _constant(self, name: str, tensor: torch.Tensor) -> Constant:
        if is_fake(tensor):
            return Constant(name, tensor, "")
        data = tensor.detach()
        form = (data.shape, data.stride(), data.dtype)
        # An edit through `.data` leaves the version as it was, so some elements are read too.
        sample = _digest(data.reshape(-1)[:: max(1, data.numel() // _SAMPLED)])
        key = (data.data_ptr(), tensor._version, sample, *form)
        if key not in self._digests:
            self._digests[key] = _digest(data), data  # held, so that no other tensor gets its address
        digest = self._digests[key][0]
        if (digest, *form) not in self._copies:
            self._copies[digest, *form] = data.clone()
        return Constant(name, self._copies[digest, *form], digest)

    def _fingerprint(
        self, nodes: list[fx.Node], constants: dict[str, Constant], attributes: dict[str, Any], outputs: Any
    ) -> str:
        """It leaves out the names of nodes, which change whenever a pass traces the graph."""
        position = {node: at for at, node in enumerate(nodes)}
        parts: list[Any] = [outputs]
        for node in nodes:
            metadata = {key: value for key, value in extra_metadata(node).items() if key not in self._ignored}
            parts += [node.op, target_name(node), type_of(node), metadata, _places(node)]
            parts.append(pytree.tree_leaves(node.args[0]) if node.op == "output" else (node.args, node.kwargs))
            parts[-1] = fx.node.map_arg(parts[-1], lambda source: f"%{position.get(source)}")
            if constant := constants.get(node.name):
                parts.append((constant.digest, constant.value.shape, constant.value.dtype))
        for held in attributes.values():
            parts.append(held.fingerprint if isinstance(held, Snapshot) else id(getattr(held, "processed_bytes", None)))
        return hashlib.sha256(stable_repr(parts).encode(errors="replace")).hexdigest()

    def _copy(self, nodes: list[fx.Node]) -> fx.Graph:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in nodes:
            made = copies[node] = graph.node_copy(node, copies.__getitem__)
            made.name = node.name  # which the copy may have lost, if it is that of a built-in function
            made.meta = {k: copy.copy(v) if isinstance(v, dict | list) else v for k, v in node.meta.items()}
            made.meta = {key: value for key, value in made.meta.items() if key not in self._ignored}
            made.meta[PLACES] = _places(node)
        return graph


def _output_kinds(output: fx.Node, programs: Sequence[ExportedProgram]) -> list[tuple[OutputKind, str]]:
    count = len(pytree.tree_leaves(output.args[0]))
    for program in programs:
        if len(specs := program.graph_signature.output_specs) == count:
            return [(spec.kind, spec.target or "") for spec in specs]
    return [(OutputKind.USER_OUTPUT, "")] * count
