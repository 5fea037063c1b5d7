"""A TOSA flatbuffer as plain data: to read its operators, to run it, and to write a part of it."""

import dataclasses
import importlib
import re
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import flatbuffers
import numpy as np
from tosa import TosaBasicBlock, TosaGraph, TosaOperator, TosaRegion, TosaShape, TosaTensor, Version

from etsuite.flows.arm.reference_model import run_reference_model

_OUTPUTS_FIELD = 12  # where a block's table keeps its outputs
_ENUMS = {"acc_type": "DType", "nan_mode": "NanPropagationMode", "rounding_mode": "RoundingMode", "mode": "ResizeMode"}
_DATA_ALIGNMENT = 8


@dataclass(frozen=True)
class Tensor:
    """A tensor, or a constant shape, whose `dtype` is then SHAPE."""

    name: str
    dtype: str  # as TOSA spells it: "INT8"
    shape: tuple[int, ...]
    data: bytes = b""

    def __str__(self) -> str:
        return f"{self.dtype.lower()}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Operator:
    number: int  # its position in the file that was read, from 0. Constants count
    kind: str  # "CONV2D"
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attribute_type: str  # "Conv2dAttribute"
    fields: dict[str, Any]  # of that, as the flatbuffer's accessors name and give them

    @property
    def is_constant(self) -> bool:
        return self.kind in ("CONST", "CONST_SHAPE")

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields as the specification names them, with plain values."""
        plain = {}
        for field, value in self.fields.items():
            name = re.sub(r"(?<=.)(?=[A-Z])", "_", field).lower()
            if name in _ENUMS:
                plain[name] = _names_of(_ENUMS[name]).get(value, value)
            else:
                plain[name] = value.tolist() if isinstance(value, np.ndarray) else value
        return plain


@dataclass(frozen=True)
class Graph:
    """The main block of a file."""

    version: tuple[int, int, int, bool]
    operators: tuple[Operator, ...]
    tensors: dict[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_plain: bool  # it has no other block, no variable and no data outside it. Only such a graph can be written

    @cached_property
    def producers(self) -> dict[str, Operator]:
        return {name: operator for operator in self.operators for name in operator.outputs}

    @property
    def computing(self) -> list[Operator]:
        return [operator for operator in self.operators if not operator.is_constant]

    def part(self, outputs: Sequence[str], inputs: Collection[str] = ()) -> "Graph":
        """Return what computes these outputs, if it is also given these inputs."""
        given, needed = [*self.inputs, *inputs], set(outputs)
        kept: list[Operator] = []
        for operator in reversed(self.operators):
            if needed.intersection(operator.outputs).difference(given):
                kept.insert(0, operator)
                needed.update(operator.inputs, operator.outputs)
        return dataclasses.replace(
            self,
            operators=tuple(kept),
            tensors={name: tensor for name, tensor in self.tensors.items() if name in needed},
            inputs=tuple(name for name in given if name in needed),
            outputs=tuple(outputs),
        )

    def lines(self) -> list[str]:
        """Return the graph as text. A constant is shown by its type, or by its value if it is small."""
        lines = [f"{name}: {self.tensors[name]} = input" for name in self.inputs]
        for operator in self.computing:
            results = ", ".join(f"{name}: {self.tensors[name]}" for name in operator.outputs)
            arguments = [*map(self._argument, operator.inputs), *(f"{k}={v}" for k, v in operator.attributes.items())]
            lines.append(f"{results} = {operator.kind}({', '.join(arguments)})")
        return [*lines, f"return {', '.join(self.outputs)}"]

    def _argument(self, name: str) -> str:
        tensor, producer = self.tensors[name], self.producers.get(name)
        if not producer or not producer.is_constant:
            return name
        dtype = {"SHAPE": "<i8", "INT8": "i1", "INT16": "<i2", "INT32": "<i4"}.get(tensor.dtype)
        count = int(np.prod(tensor.shape))
        if dtype and (count == 1 or tensor.dtype == "SHAPE"):
            return str(np.frombuffer(tensor.data, dtype, count).tolist())
        return f"const {tensor}"


def read(data: bytes) -> Graph:
    root = TosaGraph.TosaGraph.GetRootAs(data)
    block, version = root.Regions(0).Blocks(0), root.Version()
    is_plain = root.RegionsLength() == root.Regions(0).BlocksLength() == 1
    tensors = []
    for tensor in _items(block, "Tensors"):
        shape, dtype = tuple(_items(tensor, "Shape")), _names_of("DType")[tensor.Type()]
        tensors.append(Tensor(tensor.Name().decode(), dtype, shape, _data_of(tensor)))
        is_plain &= not tensor.Variable() and not tensor.Size()
    for shape in _items(block, "Shapes"):
        tensors.append(Tensor(shape.Name().decode(), "SHAPE", (shape.Rank(),), _data_of(shape)))
    return Graph(
        (version._Major(), version._Minor(), version._Patch(), version._Draft()),
        tuple(_read_operator(number, operator) for number, operator in enumerate(_items(block, "Operators"))),
        {tensor.name: tensor for tensor in tensors},
        _strings(block, "Inputs"),
        _strings(block, "Outputs"),
        is_plain,
    )


def _read_operator(number: int, operator: Any) -> Operator:
    attribute_type, fields = _names_of("Attribute")[operator.AttributeType()], {}
    if table := operator.Attribute():
        module = importlib.import_module(f"tosa.{attribute_type}")
        attribute = getattr(module, attribute_type)()
        attribute.Init(table.Bytes, table.Pos)
        adders = [name for name in vars(module) if name.startswith(f"{attribute_type}Add")]
        for field in (name.removeprefix(f"{attribute_type}Add") for name in adders):
            if not hasattr(attribute, f"{field}AsNumpy"):
                fields[field] = getattr(attribute, field)()
            elif not getattr(attribute, f"{field}IsNone")():
                fields[field] = getattr(attribute, f"{field}AsNumpy")()
    inputs, outputs = _strings(operator, "Inputs"), _strings(operator, "Outputs")
    return Operator(number, _names_of("Op")[operator.Op()], inputs, outputs, attribute_type, fields)


def _items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(at) for at in range(getattr(table, f"{field}Length")())]


def _strings(table: Any, field: str) -> tuple[str, ...]:
    return tuple(item.decode() for item in _items(table, field))


def _data_of(table: Any) -> bytes:
    return table.DataAsNumpy().tobytes() if table.DataLength() else b""


def _enum(name: str) -> Any:
    return getattr(importlib.import_module(f"tosa.{name}"), name)


def _names_of(enum: str) -> dict[int, str]:
    return {value: name for name, value in vars(_enum(enum)).items() if not name.startswith("__")}


def write(graph: Graph) -> bytes:
    """Return the flatbuffer of a plain graph."""
    builder = flatbuffers.Builder()
    tensors = [tensor for tensor in graph.tensors.values() if tensor.dtype != "SHAPE"]
    shapes = [tensor for tensor in graph.tensors.values() if tensor.dtype == "SHAPE"]
    block = _table(
        builder,
        TosaBasicBlock,
        Name=builder.CreateString("main"),
        Operators=_vector(builder, [_write_operator(builder, operator) for operator in graph.operators]),
        Tensors=_vector(builder, [_write_tensor(builder, tensor) for tensor in tensors]),
        Shapes=_vector(builder, [_write_tensor(builder, shape) for shape in shapes]),
        Inputs=_string_vector(builder, graph.inputs),
        Outputs=_string_vector(builder, graph.outputs),
    )
    region = _table(builder, TosaRegion, Name=builder.CreateString("main"), Blocks=_vector(builder, [block]))
    major, minor, patch, draft = graph.version
    version = _table(builder, Version, _Major=major, _Minor=minor, _Patch=patch, _Draft=draft)
    builder.Finish(_table(builder, TosaGraph, Version=version, Regions=_vector(builder, [region])), b"TOSA")
    return bytes(builder.Output())


def _write_operator(builder: Any, operator: Operator) -> int:
    fields = {
        "Op": getattr(_enum("Op"), operator.kind),
        "Inputs": _string_vector(builder, operator.inputs),
        "Outputs": _string_vector(builder, operator.outputs),
    }
    if operator.attribute_type != "NONE":
        values = {key: _array(builder, v) if isinstance(v, np.ndarray) else v for key, v in operator.fields.items()}
        fields["AttributeType"] = getattr(_enum("Attribute"), operator.attribute_type)
        fields["Attribute"] = _table(builder, importlib.import_module(f"tosa.{operator.attribute_type}"), **values)
    return _table(builder, TosaOperator, **fields)


def _write_tensor(builder: Any, tensor: Tensor) -> int:
    name, data = builder.CreateString(tensor.name), _array(builder, np.frombuffer(tensor.data, np.uint8))
    if tensor.dtype == "SHAPE":
        return _table(builder, TosaShape, Name=name, Rank=tensor.shape[0], Data=data)
    shape, dtype = _array(builder, np.array(tensor.shape, np.int32)), getattr(_enum("DType"), tensor.dtype)
    return _table(builder, TosaTensor, Name=name, Shape=shape, Type=dtype, Data=data)


def _table(builder: Any, module: Any, **fields: Any) -> int:
    """Write a table with the functions that the flatbuffer compiler has generated for it in this module."""
    name = module.__name__.rpartition(".")[2]
    getattr(module, f"{name}Start")(builder)
    for field, value in fields.items():
        getattr(module, f"{name}Add{field}")(builder, value)
    return int(getattr(module, f"{name}End")(builder))


def _array(builder: Any, values: np.ndarray) -> int:
    builder.Prep(_DATA_ALIGNMENT, values.nbytes)
    return int(builder.CreateNumpyVector(values))


def _vector(builder: Any, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())


def _string_vector(builder: Any, strings: Sequence[str]) -> int:
    return _vector(builder, list(map(builder.CreateString, strings)))


def all_values(data: bytes, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
    """Run a file on the reference model, and return its main block's constants and the results of its operators."""
    operators = [op for op in read(data).operators if op.kind != "CONST_SHAPE" and len(op.outputs) == 1]
    names = [operator.outputs[0] for operator in operators]
    return dict(zip(names, run_reference_model(_with_outputs(data, names), inputs), strict=True))


def _with_outputs(data: bytes, names: Sequence[str]) -> bytes:
    """A flatbuffer's offsets all point forward. So a list of strings can be replaced by one added at the end.

    Unlike `write`, that works for a file with branches and loops too.
    """
    block = TosaGraph.TosaGraph.GetRootAs(data).Regions(0).Blocks(0)
    field = block._tab.Pos + block._tab.Offset(_OUTPUTS_FIELD)
    buffer = bytearray(data) + bytes(-len(data) % 4)
    start = len(buffer)
    struct.pack_into("<I", buffer, field, start - field)
    buffer += struct.pack("<I", len(names)) + bytes(4 * len(names))
    for at, name in enumerate(map(str.encode, names)):
        slot = start + 4 * (at + 1)
        struct.pack_into("<I", buffer, slot, len(buffer) - slot)
        buffer += struct.pack("<I", len(name)) + name + bytes(4 - len(name) % 4)
    return bytes(buffer)
