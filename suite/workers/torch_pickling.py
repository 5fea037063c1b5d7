"""Pickles those objects of torch that it refuses to pickle, or that it would change on the way."""

import ctypes
import importlib
import pkgutil
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.proxy import _COPY_META_FIELDS
from torch.nn.utils import parametrize
from torch.utils._config_module import ConfigModule
from torch.utils.hooks import RemovableHandle

# What a node keeps when its graph is exported again. The rest holds fake tensors, which belong to one process.
_NODE_META = ("stack_trace", *_COPY_META_FIELDS)


def reduce_torch_value(value: Any) -> Any:
    """As `__reduce__` would, or None for a value that needs no help."""
    kind: Any = type(value)
    if kind is torch._ops._Ops:
        return pkgutil.resolve_name, ("torch:ops",)
    if kind is torch._ops._OpNamespace:
        return pkgutil.resolve_name, (f"torch:ops.{value.name}",)
    if issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return pkgutil.resolve_name, (f"torch:ops.{value}",)
    if issubclass(kind, torch._ops.HigherOrderOperator):
        return _load_higher_order_operator, (kind, value.namespace, value.name())
    if kind is torch.Tensor and _is_plain(value):
        return _reduce_tensor(value)
    if kind is torch.UntypedStorage and value.device.type == "cpu":
        return _load_storage, (bytearray((ctypes.c_char * value.nbytes()).from_address(value.data_ptr())),)
    # The guards of an exported module are wrapped in a patch of torch's configuration, which holds these two.
    if issubclass(kind, ConfigModule):
        return importlib.import_module, (value.__name__,)
    if kind is ContextVar and ".ConfigPatch[" in value.name:
        return partial(ContextVar, default=Context().run(value.get)), (value.name,)
    if kind is fx.Node:
        return _find_node, (value.graph, value.name)
    if kind is fx.Graph:
        return _reduce_graph(value)
    if issubclass(kind, fx.GraphModule):
        return _reduce_graph_module(value)
    if issubclass(kind, torch.nn.Module) and parametrize.is_parametrized(value):
        # Its class was made on the fly, and so travels by value. Only that class's __getstate__ refuses.
        return object.__new__, (kind,), super(kind, value).__getstate__()
    return None


@dataclass
class WithHookIds:
    """Loads as `value`. Each process numbers hooks from 0, so a new hook could replace one that a module came with."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _reserve_hook_ids, (self.value, RemovableHandle.next_id)


def _reserve_hook_ids(value: Any, next_id: int) -> Any:
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_id)
    return value


def _load_higher_order_operator(kind: type, namespace: str, name: str) -> Any:
    """Loading `kind` has imported the module that registers the operator."""
    return getattr(getattr(torch.ops, namespace), name)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not special


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """torch gives each pickled tensor a copy of its storage, so that views of one tensor would come apart."""
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    requires_grad = tensor.requires_grad and tensor.is_leaf  # a computed tensor arrives without its history
    return _load_tensor, (tensor.untyped_storage(), tensor.dtype, view, requires_grad, vars(tensor))


def _load_storage(data: bytearray) -> torch.UntypedStorage:
    # The copy is aligned as kernels expect, and can be resized.
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage() if data else torch.UntypedStorage()


def _load_tensor(
    storage: torch.UntypedStorage, dtype: torch.dtype, view: Any, requires_grad: bool, attributes: dict[str, Any]
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype).set_(storage, *view).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


@dataclass(frozen=True)
class _NodeName:
    name: str


def _name_of(node: fx.Node) -> Any:
    return _NodeName(node.name)


def _reduce_graph(graph: fx.Graph) -> tuple[Any, ...]:
    """As a flat list: nodes are linked to each other, and pickle would recurse once for each."""
    rows = []
    for node in graph.nodes:
        arguments = fx.map_arg((node.args, node.kwargs), _name_of)
        meta = {key: node.meta[key] for key in _NODE_META if key in node.meta}
        rows.append((node.name, node.op, node.target, arguments, node.type, meta))
    return _load_graph, (rows, graph._codegen), {"_owning_module": graph.owning_module}


def _load_graph(rows: list[tuple[Any, ...]], codegen: Any) -> fx.Graph:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for name, op, target, arguments, annotation, meta in rows:
        args, kwargs = fx.node.map_aggregate(arguments, lambda a: nodes[a.name] if isinstance(a, _NodeName) else a)
        nodes[name] = graph.create_node(op, target, args, kwargs, name, annotation)
        nodes[name].meta.update(meta)
    graph.set_codegen(codegen)
    return graph


def _find_node(graph: fx.Graph, name: str) -> fx.Node:
    return next(node for node in graph.nodes if node.name == name)


def _reduce_graph_module(module: fx.GraphModule) -> tuple[Any, ...]:
    """torch pickles the generated source and traces it again, which fails on an exported module."""
    own_class = type(module)  # each GraphModule has a class to itself, which holds its forward
    state = vars(module) | {"meta": {key: value for key, value in module.meta.items() if key == "custom"}}
    return _new_graph_module, (own_class.__base__, own_class.__name__), state, None, None, _fill_graph_module


def _new_graph_module(base: Any, name: str) -> Any:
    module = base.__new__(base)
    type(module).__name__ = name
    return module


def _fill_graph_module(module: fx.GraphModule, state: dict[str, Any]) -> None:
    vars(module).update(state)
    module.recompile()
