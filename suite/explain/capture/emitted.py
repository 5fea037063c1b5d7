"""Reads a finished program back, and holds it against the last graph, which is what the emitter was given."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import memory, schema
from executorch.exir._serialize import _program as pte_format
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.tensor import TensorSpec
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.evaluator.nodes import branch_of, input_nodes, op_name, schema_of
from etsuite.explain.capture.helpers import is_particular
from etsuite.explain.capture.source import code_at, code_of, describe_node
from etsuite.explain.explanation import Explanation, suspect
from etsuite.reports.results.record import Culprit

# The numbers that the runtime has for these types.
_SCALAR_TYPES = {
    torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4, torch.float16: 5,
    torch.float32: 6, torch.float64: 7, torch.bool: 11, torch.bfloat16: 15,
}  # fmt: skip
_VIEW = "executorch_prim::et_view"


class _Differs(Exception):
    def __init__(self, what: str, record: Any, node: fx.Node) -> None:
        self.what, self.record, self.node = what, record, node


class Emitted:
    """The program that a watched run has emitted, and the code that made each of its records."""

    def __init__(self) -> None:
        self.manager: Any = None  # the ExecutorchProgramManager
        self.is_faithful = False  # once read back: all of it could be compared, and it is the graph
        self._makers: dict[int, tuple[Any, list[Culprit]]] = {}  # by the id of the record

    def note_makers(self) -> None:
        """Wrap the constructors of the program's records. Nothing takes that back."""
        for cls in vars(schema).values():
            if isinstance(cls, type) and dataclasses.is_dataclass(cls):
                cls.__init__ = self._noting(cls.__init__)  # type: ignore[method-assign]

    def _noting(self, constructor: Any) -> Any:
        @functools.wraps(constructor)
        def noting(record: Any, *args: Any, **options: Any) -> None:
            constructor(record, *args, **options)
            if self.manager is None:
                self._makers[id(record)] = record, _callers()

        return noting

    def first_difference(self) -> Explanation | None:
        """Compare what the emitter made, and then the bytes that were written of that."""
        if self.manager is None:
            return None
        try:
            emitted_is_faithful = self._compare(self.manager.executorch_program)
        except _Differs as difference:
            return self._blame_emitter(difference)
        try:
            read = pte_format.deserialize_pte_binary(bytes(self.manager.buffer))
            self.is_faithful = self._compare(read.program) and emitted_is_faithful
        except _Differs as difference:
            sentence = f"Suspected: the emitter's program is right, but in the bytes of the .pte {difference.what}."
            writer = code_of(pte_format.serialize_pte_binary)
            return Explanation(culprit=writer, sentence=sentence, node=describe_node(difference.node))
        return None

    def _compare(self, program: schema.Program) -> bool:
        plans = [plan for plan in program.execution_plan if plan.name in self.manager.methods]
        compared = [_Method(self.manager.exported_program(plan.name), plan, program).compare() for plan in plans]
        return all(compared)

    def _blame_emitter(self, difference: _Differs) -> Explanation:
        _, makers = self._makers.get(id(difference.record), (None, []))
        maker, *callers = makers or [code_of(self.manager)]
        others = [suspect(caller, f"It called {maker.name}.") for caller in callers]
        others.append(suspect(code_of(difference.record), "It is the record's class."))
        sentence = f"Suspected: this line made a record that is not what the last graph has: {difference.what}."
        return Explanation(culprit=maker, sentence=sentence, node=describe_node(difference.node), suspects=others)


def _callers() -> list[Culprit]:
    """Return the line that is calling a constructor, and the nearest caller of that in another file."""
    found: dict[str, Culprit] = {}
    frame = sys._getframe(2)
    while frame.f_back and len(found) < 2 and is_particular(frame.f_code.co_filename):
        if frame.f_code.co_filename not in found:
            found[frame.f_code.co_filename] = code_at(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return list(found.values())


class _Method:
    """Compares one method. It raises `_Differs` at the first difference."""

    def __init__(self, graph: ExportedProgram, plan: schema.ExecutionPlan, program: schema.Program) -> None:
        self._graph, self._plan, self._program = graph, plan, program
        self._indices: dict[int, int] = {}  # of the values that were found right, by the id of their spec
        self._is_complete = True
        stored = {**graph.constants, **graph.state_dict}
        specs = graph.graph_signature.input_specs
        self._constants = {spec.arg.name: stored[spec.target] for spec in specs if spec.target in stored}

    def compare(self) -> bool:
        """Return whether all of it could be compared. The instructions of branches and loops cannot."""
        graph, plan = self._graph.graph, self._plan
        if any(map(branch_of, graph.nodes)):
            return False
        output = graph.output_node()
        self._values(input_nodes(self._graph), plan.inputs, plan, output, "input")
        nodes = [node for node in graph.nodes if schema_of(node) or node.target is executorch_call_delegate]
        steps = [instruction.instr_args for instruction in plan.chains[0].instructions]
        calls = [step for step in steps if isinstance(step, schema.DelegateCall) or self._kernel_of(step)]
        if len(calls) != len(nodes):
            raise _Differs(f"it has {len(calls)} calls, and the graph has {len(nodes)}", plan.chains[0], output)
        for node, call in zip(nodes, calls, strict=True):
            if node.target is executorch_call_delegate:
                self._delegate(node, call)
            else:
                self._operator(node, call)
        self._values(pytree.tree_leaves(output.args[0]), plan.outputs, plan, output, "output")
        return self._is_complete

    def _kernel_of(self, step: Any) -> str:
        if not isinstance(step, schema.KernelCall):
            return ""
        kernel = self._plan.operators[step.op_index]
        return "" if kernel.name == _VIEW else f"{kernel.name.replace('::', '.')}.{kernel.overload or 'default'}"

    def _operator(self, node: fx.Node, call: Any) -> None:
        name, arguments = op_name(node), schema_of(node).arguments
        if self._kernel_of(call) != name or len(call.args) < len(arguments):
            raise _Differs(f"{name} has become another call, {self._kernel_of(call) or 'of a delegate'}", call, node)
        for at, (argument, index) in enumerate(zip(arguments, call.args, strict=False)):
            given = node.args[at] if at < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
            self._value(given, index, call, node, f"the argument {argument.name} of {name}")

    def _delegate(self, node: fx.Node, call: Any) -> None:
        if not isinstance(call, schema.DelegateCall):
            raise _Differs(f"a delegate has become {self._kernel_of(call)}", call, node)
        reference = self._plan.delegates[call.delegate_index].processed
        delegate = getattr(self._graph.graph_module, str(node.all_input_nodes[0].target))
        if self._program.backend_delegate_data[reference.index].data != delegate.processed_bytes:
            raise _Differs("a delegate has other bytes than its backend gave", reference, node)
        results = pytree.tree_leaves(node.meta["spec"])
        self._values([*node.args[1:], *results], call.args, call, node, "a delegate's argument")

    def _values(self, given: Sequence[Any], indices: Sequence[int], holder: Any, node: fx.Node, name: str) -> None:
        if len(given) != len(indices):
            raise _Differs(f"{name} has {len(indices)} items, and not {len(given)}", holder, node)
        for at, (value, index) in enumerate(zip(given, indices, strict=True)):
            self._value(value, index, holder, node, f"{name} {at}" if holder is self._plan else f"{name}, item {at},")

    def _value(self, given: Any, index: int, holder: Any, node: fx.Node, name: str) -> None:
        """`holder` is the record that refers to the value by its index."""
        held = self._plan.values[index].val if index >= 0 else schema.Null()
        spec = given.meta.get("spec") if isinstance(given, fx.Node) else given
        if isinstance(spec, list | tuple) and isinstance(given, fx.Node) and len(spec) == 1:
            spec = spec[0]
        if isinstance(spec, TensorSpec):
            self._tensor(given, spec, index, holder, node, name)
        elif isinstance(given, fx.Node):
            return  # a size, which is computed as the program runs
        elif isinstance(given, list | tuple) and isinstance(held, schema.DoubleList | schema.BoolList):
            if list(given) != list(held.items):
                raise _Differs(f"{name} is {held.items}, and not {list(given)}", held, node)
        elif isinstance(given, list | tuple) and hasattr(held, "items"):
            self._values(given, held.items, held, node, name)
        elif given is None and isinstance(held, schema.Tensor):
            return  # an empty tensor stands for one that is left out
        elif given is None or isinstance(given, bool | int | float | str | list | tuple) or given in _SCALAR_TYPES:
            wanted = _SCALAR_TYPES[given] if isinstance(given, torch.dtype) else given
            if not _same_scalar(_scalar(held), wanted):
                raise _Differs(f"{name} is {_scalar(held)!r}, and not {wanted!r}", held, node)
        elif isinstance(given, torch.dtype):
            self._is_complete = False

    def _tensor(self, given: Any, spec: TensorSpec, index: int, holder: Any, node: fx.Node, name: str) -> None:
        held = self._plan.values[index].val
        if self._indices.get(id(spec)) == index:
            return
        if not isinstance(held, schema.Tensor):
            raise _Differs(f"{name} is no tensor", holder, node)
        try:
            self._fields(given, spec, held, node, name)
        except _Differs:
            if id(spec) in self._indices:  # the tensor has a right record, and this is another's
                raise _Differs(f"{name} is another tensor than the graph gives there", holder, node) from None
            raise
        self._indices[id(spec)] = index

    def _fields(self, given: Any, spec: TensorSpec, held: schema.Tensor, node: fx.Node, name: str) -> None:
        if list(held.sizes) != list(spec.shape):
            raise _Differs(f"{name} has the shape {held.sizes}, and not {list(spec.shape)}", held, node)
        if held.scalar_type != _SCALAR_TYPES.get(spec.dtype, held.scalar_type):
            raise _Differs(f"{name} has the type {held.scalar_type.name}, and not {spec.dtype}", held, node)
        if list(held.dim_order) != list(spec.dim_order):
            raise _Differs(f"{name} has the order {list(held.dim_order)}, and not {list(spec.dim_order)}", held, node)
        place = held.allocation_info
        if place and spec.mem_offset is not None:
            self._place(place, spec, node, name)
        while isinstance(given, fx.Node) and given.target is memory.view:
            given = given.args[0]
        if isinstance(given, fx.Node) and given.name in self._constants:
            self._constant(self._constants[given.name], held, node, name)
        elif isinstance(given, fx.Node) and given.meta["spec"] is spec:
            self._is_complete &= _lies_as_declared(given.meta.get("val"), held.dim_order)

    def _place(self, place: schema.AllocationDetails, spec: TensorSpec, node: fx.Node, name: str) -> None:
        offset = place.memory_offset_high << 32 | place.memory_offset_low
        if (place.memory_id, offset) != (spec.mem_id, spec.mem_offset):
            planned = f"the plan has arena {spec.mem_id} at {spec.mem_offset}"
            raise _Differs(f"{name} lies in arena {place.memory_id} at {offset}, and {planned}", place, node)

    def _constant(self, value: Any, held: schema.Tensor, node: fx.Node, name: str) -> None:
        is_outside = held.extra_tensor_info and held.extra_tensor_info.location == schema.TensorDataLocation.EXTERNAL
        if held.allocation_info or is_outside or not value.numel():
            return  # it is state, or its bytes are in another file
        laid_out = value.detach().permute(list(held.dim_order)) if value.dim() == len(held.sizes) else value.detach()
        wanted = laid_out.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        buffer = self._program.constant_buffer[held.data_buffer_idx]
        if not bytes(buffer.storage).startswith(wanted):  # padding may follow
            raise _Differs(f"{name} is a constant, and has other bytes than the graph's", buffer, node)


def _scalar(held: Any) -> Any:
    if isinstance(held, schema.Double):
        return float(held.double_val)  # an infinity is held as text
    if isinstance(held, schema.Int | schema.Bool | schema.String):
        return dataclasses.astuple(held)[0]
    return None if isinstance(held, schema.Null) else type(held).__name__


def _same_scalar(first: Any, second: Any) -> bool:
    return bool(first == second or (first != first and second != second))


def _lies_as_declared(value: Any, dim_order: Sequence[int]) -> bool:
    """Return whether the strides that the graph gives a value are those of this order of dimensions."""
    with contextlib.suppress(RuntimeError, AttributeError):
        return bool(value.permute(list(dim_order)).is_contiguous())
    return False
