"""Checks the code that all of XNNPACK's visitors share, for `etsuite explain`: the tensors, and then the bytes."""

import copy
import dataclasses
import enum
import json
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from executorch.backends.xnnpack import serialization
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.operators.quant_params import QuantParams
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir._serialize._dataclass import _DataclassEncoder
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from torch import fx

from etsuite.evaluator.nodes import op_name
from etsuite.explain.capture.source import code_of, describe_node
from etsuite.explain.explanation import Explanation, suspect
from etsuite.flow.definition import Trial
from etsuite.oracle import qdq

# How a convolution's weight is stored: with its input channels last, or for a depthwise one with its output channels.
_WEIGHT_ORDERS = ((0, 2, 3, 1), (1, 2, 3, 0))


class _Defined(NamedTuple):
    """A tensor that a visitor had defined."""

    node: fx.Node
    params: Any  # the QuantParams that the visitor gave for it
    record: Any  # an XNNTensorValue, or an XNNQuantizedTensorValue that holds one
    program: Any
    graph: Any  # the XNNGraph


def look_inside(trial: Trial, delegate: Any, calls: Sequence[Sequence[Any]]) -> Explanation | None:
    """Serialize the delegate again, and compare each step's product with what that step was given."""
    if delegate.backend_id != XnnpackBackend.__name__:
        return None
    tensors, result = _serialize(delegate)
    for tensor in tensors:
        if found := _check_quantization(tensor) or _check_contents(tensor, result.data_store_output):
            return found
    if not tensors:
        return None
    difference = next(_differences(tensors[0].graph, _read_back(result.processed_bytes), "graph"), None)
    if difference is None:
        return None
    return Explanation(
        culprit=code_of(xnnpack_graph_serialize.convert_to_flatbuffer),
        sentence=f"Suspected: the delegate's bytes are not what the visitors handed on: {difference}.",
        suspects=[suspect(code_of(_DataclassEncoder.default), "It turns the visitors' records into JSON.")],
    )


def _serialize(delegate: Any) -> tuple[list[_Defined], Any]:
    tensors, define = [], NodeVisitor.define_tensor

    def noting(visitor: Any, node: fx.Node, graph: Any, *args: Any, **options: Any) -> None:
        count = len(graph.xvalues)
        define(visitor, node, graph, *args, **options)
        if len(graph.xvalues) > count:
            record = graph.xvalues[-1].xvalue_union
            tensors.append(_Defined(node, options.get("quant_params"), record, visitor.exported_program, graph))

    with mock.patch.object(NodeVisitor, "define_tensor", noting):
        return tensors, XnnpackBackend.preprocess(copy.deepcopy(delegate.original_module), delegate.compile_specs)


def _blame(code: Any, tensor: _Defined, what: str) -> Explanation:
    sentence = f"Suspected: every graph is right, but the record of the tensor {tensor.node.name} {what}."
    reader = next((user for user in tensor.node.users if op_name(user)), tensor.node)
    node = tensor.node if op_name(tensor.node) and not qdq.is_qdq(tensor.node) else reader
    return Explanation(culprit=code_of(code), sentence=sentence, node=describe_node(node))


def _check_quantization(tensor: _Defined) -> Explanation | None:
    held = getattr(tensor.record, "quant_params", None)
    nodes = [tensor.node] if qdq.is_qdq(tensor.node) else list(tensor.node.users)
    wanted = [params for node in nodes if (params := qdq.static_params(node))]
    if not wanted or held is None or not hasattr(held, "zero_point") or tensor.params is None:
        return None
    if any((held.scale, held.zero_point) == (params.scale, params.zero_point) for params in wanted):
        return None
    what = f"has the scale {held.scale:.6g} and the zero point {held.zero_point}"
    what += f", and the graph has {wanted[0].scale:.6g} and {wanted[0].zero_point}"
    was_given_that = (tensor.params.scale, tensor.params.zp) == (held.scale, held.zero_point)
    return _blame(QuantParams.from_q_dq_node if was_given_that else NodeVisitor.get_quant_params, tensor, what)


def _check_contents(tensor: _Defined, store: Any) -> Explanation | None:
    """Check the shape of any tensor, and the values of a float32 constant."""
    record, declared = getattr(tensor.record, "tensor_value", tensor.record), tensor.node.meta.get("val")
    shape = list(declared.shape) if isinstance(declared, torch.Tensor) else record.dims
    if all(isinstance(size, int) for size in shape) and math.prod(record.dims) != math.prod(shape):
        return _blame(NodeVisitor.define_tensor, tensor, f"has the shape {record.dims} for {shape}")
    spec = next((s for s in tensor.program.graph_signature.input_specs if s.arg.name == tensor.node.name), None)
    value = {**tensor.program.constants, **tensor.program.state_dict}.get(spec.target) if spec else None
    if value is None or value.dtype != torch.float32 or record is not tensor.record or not record.constant_buffer_idx:
        return None
    key = tensor.graph.constant_data[record.constant_buffer_idx].named_key
    entries = (files[key] for files in (store.pte_data, *store.external_data.values()) if key in files)
    stored = torch.frombuffer(bytearray(bytes(store.buffers[next(entries).buffer_index])), dtype=torch.float32)
    if _is_stored_as(value.detach(), stored, tensor.node):
        return None
    return _blame(NodeVisitor.get_serialized_buffer_index, tensor, "holds other values, or holds them in another order")


def _is_stored_as(value: torch.Tensor, stored: torch.Tensor, node: fx.Node) -> bool:
    def same(first: torch.Tensor, second: torch.Tensor) -> bool:
        return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)

    convolutions = [user for user in node.users if op_name(user) == "aten.convolution.default"]
    if value.dim() == 4 and any(user.args[1] is node and not user.args[6] for user in convolutions):
        return any(same(value.permute(order).flatten(), stored) for order in _WEIGHT_ORDERS)
    return same(value.flatten().sort().values, stored.sort().values)  # its visitor chooses the order


def _read_back(data: bytes) -> Any:
    start, size = (int.from_bytes(data[at : at + 4], "little") for at in (10, 14))  # as the header gives them
    with tempfile.TemporaryDirectory() as folder:
        schema, graph = Path(folder, "schema.fbs"), Path(folder, "graph.bin")
        schema.write_bytes(resources.files(serialization).joinpath("schema.fbs").read_bytes())
        graph.write_bytes(data[start : start + size])
        _flatc_decompile(folder, str(schema), str(graph), ["--raw-binary"])
        text = graph.with_suffix(".json").read_text()
    return json.loads(re.sub(r"(?<=: )(-?(?:inf|nan))\b", r'"\1"', text))


def _differences(given: Any, read: Any, path: str) -> Iterator[str]:
    if dataclasses.is_dataclass(given):
        for field in dataclasses.fields(given):
            value, place = getattr(given, field.name), f"{path}.{field.name}"
            kind = read.get(f"{field.name}_type", type(value).__name__)
            if dataclasses.is_dataclass(value) and kind != type(value).__name__:
                yield f"{place} is a {kind}, and not a {type(value).__name__}"
            elif field.name in read:
                yield from _differences(value, read[field.name], place)
            elif value:
                yield f"{place} is missing"
    elif isinstance(given, list | tuple):
        if len(given) != len(read):
            yield f"{path} has {len(read)} items, and not {len(given)}"
        for at, pair in enumerate(zip(given, read, strict=False)):
            yield from _differences(*pair, f"{path}[{at}]")
    elif given is not None and not _reads_as(given, read):
        yield f"{path} is {read}, and not {given}"


def _reads_as(given: Any, read: Any) -> bool:
    if isinstance(given, enum.Enum):
        return read in (given.name, given.value)
    if isinstance(given, float) or isinstance(read, float) or read in ("inf", "-inf", "nan"):
        wanted, found = float(torch.tensor(float(given), dtype=torch.float32)), float(read)
        # flatc prints six decimal places.
        return math.isclose(wanted, found, rel_tol=1e-6, abs_tol=1e-6) or (math.isnan(wanted) and math.isnan(found))
    return bool(given == read)
