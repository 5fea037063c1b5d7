"""The choices of a generated call. Each has a label, which is its part of the id and says all that it does."""

import ast
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from etsuite.cases import axes
from etsuite.cases.calls import Call
from etsuite.cases.declare import show_value
from etsuite.cases.generated.aten_call import live_output, name_of, overload_named, with_overload
from etsuite.cases.operands import TensorSpec, layer

_RANKS = (1, 2, 3, 4, 5)
_COUNTS = (1, 2, 3, 5, 6, 11)  # of a list of tensors. Backends have kernels for up to five, and split longer ones
_BROADCAST_OPERANDS = 3  # the first so many tensors of a call
_NEW_SIZES = (2, 3, 2, 3)  # of the dimensions that a higher rank adds
_DECLARED_VALUES = 4  # of one argument, from the other cases of its operator
_DIM_ARGUMENT = re.compile(r"(start_|end_)?dims?\d?|dimension|axis")


class Choice(NamedTuple):
    """One value of one factor. A call takes at most one value of each factor."""

    factor: str
    label: str
    is_often_declined: bool = False  # then a backend may leave the call to the CPU, and show nothing of its others


# The factors that are the same for every operator.
_AXES = {
    "dtype": [axes.float16, axes.bfloat16, axes.int32, axes.int64, axes.int8, axes.boolean],
    "layout": [axes.channels_last, axes.first_channels_last, axes.all_channels_last],
    "size": [axes.batch1, axes.size1(1), axes.size1(2), axes.dynamic_batch, axes.dynamic_dim(2)],
    "operands": [axes.last_constant, axes.first_constant, axes.weights_as_inputs, axes.as_buffers],
}
_AXIS_NAMED = {axis.label: axis for of_factor in _AXES.values() for axis in of_factor}
_OFTEN_DECLINED = {axis.label for axis in (*_AXES["dtype"], axes.dynamic_batch, axes.dynamic_dim(2))}
_OFTEN_DECLINED |= {axes.weights_as_inputs.label}


def offered(call: Call, relatives: Sequence[Call]) -> list[Choice]:
    """Return the choices for a call, in the order in which they apply. `relatives` are its operator's other calls."""
    found = [Choice("overload", f"as.{name}") for name in _other_overloads(call)]
    if any(_is_tensor_list(value) for value in call.kwargs.values()):
        found += [Choice("count", f"count{count}") for count in _COUNTS]
    found += [Choice("rank", f"rank{rank}") for rank in _RANKS]
    for argument in overload_named(name_of(call))._schema.arguments:
        declared = [other.kwargs[argument.name] for other in relatives if argument.name in other.kwargs]
        labels = map(_label_of, _values_for(argument, call.kwargs[argument.name], declared))
        found += [Choice(argument.name, f"{argument.name}={label}") for label in dict.fromkeys(labels) if label]
    for factor, of_factor in _AXES.items():
        found += [Choice(factor, axis.label, axis.label in _OFTEN_DECLINED) for axis in of_factor]
    found.append(Choice("operands", "same_tensor"))
    found += [Choice("size", f"broadcast{at}") for at in range(len(call.tensors[:_BROADCAST_OPERANDS]))]
    return found + [Choice("context", name) for name in _CONTEXTS]


def chosen(call: Call, labels: Iterable[str]) -> Call | None:
    """Return the call with these choices made, or None if one of them does not apply or changes nothing."""
    changed: Call | None = call
    for label in labels:
        changed = changed and _apply(changed, label)
    return changed


def _apply(call: Call, label: str) -> Call | None:
    if not isinstance(call.function, partial) or call.function.func is _in_context:  # a context comes last
        return None
    name, has_value, value = label.partition("=")
    counted = re.fullmatch(r"(rank|count|broadcast)(\d{1,2})", label)
    if has_value:
        return _with_argument(call, name, value)
    if counted:
        change = {"rank": _with_rank, "count": _with_count, "broadcast": _with_broadcast}[counted[1]]
        return change(call, int(counted[2]))
    if label.startswith("as."):
        return _as_overload(call, label.removeprefix("as."))
    if label == "same_tensor":
        return _with_same_tensor(call)
    if label in _CONTEXTS:
        return _with_context(call, label)
    if label in _AXIS_NAMED and _data(call):
        with contextlib.suppress(ValueError):  # such as a dynamic size for a constant
            changed = _AXIS_NAMED[label].change(call)
            return changed if changed and _forms(changed) != _forms(call) else None
    return None


def _forms(call: Call) -> list[Any]:
    return [(spec.role, spec.shape, spec.dtype, spec.channels_last) for spec in call.tensors]


def _data(call: Call) -> list[TensorSpec]:
    return [spec for spec in call.tensors if spec.role == "input" and not spec.selects]


# Arguments


def _values_for(argument: Any, value: Any, declared: list[Any]) -> Iterator[Any]:
    """Yield other values of an argument: from its type, from its spelling, and from the declared cases."""
    kind = str(argument.real_type)
    if kind.startswith("Optional"):
        yield None
    if "Tensor" in kind and not isinstance(value, int | float):
        return
    if argument.has_default_value():
        yield argument.default_value
    if "bool" in kind:
        yield from (True, False)
    elif _DIM_ARGUMENT.fullmatch(argument.name) and "List" not in kind:
        yield from (0, 1, 2, 3, -1, -2, -3)
    elif _DIM_ARGUMENT.fullmatch(argument.name):
        yield from ([0], [1], [-1], [-2], [1, 2], [-1, -2], [0, -1])
        yield [dim - len(value) for dim in value or ()]  # the same order, counted from the end
    elif isinstance(value, list | tuple) and len(value) > 1:
        yield [value[0]]  # which stands for all dimensions
        yield list(reversed(value))
    elif isinstance(value, float) or (isinstance(value, int) and "number" in kind):
        yield from (-value, 0.0, 2, 0.5)
    elif isinstance(value, int):
        yield from (-value, value + 1)
    labels = [label for label in dict.fromkeys(map(_label_of, declared)) if label]
    yield from map(_read_value, labels[:_DECLARED_VALUES])


def _label_of(value: Any) -> str:
    """Return a value's label, or nothing if the value could not be read back from it."""
    with contextlib.suppress(ValueError):
        label = show_value("", value)
        if "+" not in label and _read_value(label) == (list(value) if isinstance(value, tuple) else value):
            return label
    return ""


def _read_value(label: str) -> Any:
    if label == "empty":
        return []
    if re.fullmatch(r"[-\d.]+x([-\d.]+x?)*", label):
        return [_read_value(item) for item in label.split("x") if item]
    if isinstance(vars(torch).get(label), torch.dtype):
        return getattr(torch, label)
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(label)
    return label


def _with_argument(call: Call, name: str, label: str) -> Call | None:
    if name not in call.kwargs or _label_of(call.kwargs[name]) == label:
        return None
    return replace(call, kwargs={**call.kwargs, name: _read_value(label)})


def _other_overloads(call: Call) -> list[str]:
    packet, _, own = name_of(call).partition(".")
    return [name for name in sorted(overload_named(packet).overloads()) if name != own and _as_overload(call, name)]


def _as_overload(call: Call, name: str) -> Call | None:
    """Spell a call with another overload of its operator. Arguments of the same name keep their values."""
    packet, _, own = name_of(call).partition(".")
    if name == own or name not in overload_named(packet).overloads():
        return None
    schema = overload_named(f"{packet}.{name}")._schema
    gives_tensor = bool(schema.returns) and "Tensor" in str(schema.returns[0].type)
    if (
        schema.is_mutable
        or not gives_tensor
        or not all(each.name in call.kwargs or each.has_default_value() for each in schema.arguments)
    ):
        return None
    arguments = {each.name: call.kwargs.get(each.name, each.default_value) for each in schema.arguments}
    return with_overload(call, f"{packet}.{name}", arguments)


# Operands


def _with_rank(call: Call, rank: int) -> Call | None:
    """Add or drop leading dimensions, in each input that has the rank of the first."""
    inputs = [spec for spec in call.tensors if spec.role == "input"]
    if not inputs or len(inputs[0].shape) == rank or not 0 < rank <= max(_RANKS):
        return None
    alike = [spec for spec in inputs if len(spec.shape) == len(inputs[0].shape)]

    def change(spec: Any) -> Any:
        if spec not in alike:
            return spec
        return replace(spec, shape=(*_NEW_SIZES, 2, *spec.shape)[-rank:], channels_last=False)

    return call.map(change)


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, TensorSpec) for item in value)


def _with_count(call: Call, count: int) -> Call | None:
    for name, value in call.kwargs.items():
        if _is_tensor_list(value) and len(value) != count:
            copies = [replace(value[at % len(value)]) for at in range(count)]
            return replace(call, kwargs={**call.kwargs, name: copies})
    return None


def _with_broadcast(call: Call, position: int) -> Call | None:
    """Give one tensor of several a last size of 1, so that it has to be broadcast to the others."""
    tensors = call.tensors
    if len(tensors) < 2 or position >= len(tensors) or tensors[position].shape[-1:] in ((), (1,)):
        return None
    narrowed = replace(tensors[position], shape=(*tensors[position].shape[:-1], 1))
    return call.map(lambda spec: narrowed if spec is tensors[position] else spec)


def _with_same_tensor(call: Call) -> Call | None:
    data = _data(call)
    if len(data) < 2 or (data[0].shape, data[0].dtype) != (data[-1].shape, data[-1].dtype):
        return None
    return call.map(lambda spec: data[0] if spec is data[-1] else spec)


# Contexts. A backend fuses, lays out and quantizes an operator by its neighbours.


def _with_context(call: Call, name: str) -> Call | None:
    data, output = _data(call), live_output(call)
    if not data or output is None or not output.is_floating_point() or not data[0].dtype.is_floating_point:
        return None
    convolution = None
    if "conv" in name:
        shape = data[0].shape if name == "after_conv" else output.shape
        if len(shape) != 4 or not isinstance(shape[1], int):
            return None
        convolution = replace(layer(torch.nn.Conv2d, shape[1], shape[1], 1), dtype=data[0].dtype)
    function = partial(_in_context, name, call.function)
    return replace(call, function=function, args=(convolution,)).tagged("chain").about(*_CONTEXTS[name].ops)


def _in_context(name: str, function: Callable[..., Any], convolution: Any, /, **arguments: Any) -> Any:
    context, first = _CONTEXTS[name], next(iter(arguments))

    def before(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return context.before(value, convolution) if is_float else value

    arguments[first] = pytree.tree_map(before, arguments[first])
    return context.after(pytree.tree_leaves(function(**arguments))[0], convolution)


class _Context(NamedTuple):
    """What is done to the first operand and to the first result. Each function also gets a convolution layer."""

    ops: tuple[str, ...]
    before: Callable[[Any, Any], Any] = lambda x, convolution: x
    after: Callable[[Any, Any], Any] = lambda y, convolution: y


_CONTEXTS = {
    "between_adds": _Context(("add",), lambda x, _: x + x, lambda y, _: y + y),
    "after_conv": _Context(("conv2d", "convolution"), before=lambda x, convolution: convolution(x)),
    "then_conv": _Context(("conv2d", "convolution"), after=lambda y, convolution: convolution(y)),
    "then_relu": _Context(("relu",), after=lambda y, _: y.relu()),
    "returned_and_read": _Context(("add",), after=lambda y, _: (y, y + y)),
    "also_returned_channels_last": _Context((), after=lambda y, _: (y, y.to(memory_format=torch.channels_last))),
}
