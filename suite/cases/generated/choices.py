"""The choices of a generated call. Each has a label, which is its part of the id and says all that it does."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from etsuite.cases import axes
from etsuite.cases.calls import Call
from etsuite.cases.declare import Axis
from etsuite.cases.generated import arguments
from etsuite.cases.generated.aten_call import invoke_in_place, name_of, overload_named
from etsuite.cases.generated.contexts import CONTEXTS, in_context, is_in_context
from etsuite.cases.operands import TensorSpec
from etsuite.cases.values import between, positive

_RANKS = (1, 2, 3, 4, 5)
_COUNTS = (1, 2, 3, 5, 6, 11)  # of a list of tensors. Backends have kernels for up to five, and split longer ones
_BROADCAST_OPERANDS = 3  # the first so many tensors of a call
_NEW_SIZES = (2, 3, 2, 3)  # of the dimensions that a higher rank adds


class Choice(NamedTuple):
    """One value of one factor. A call takes at most one value of each factor."""

    factor: str
    label: str
    is_paired: bool = True  # it meets every other such choice. The number of calls grows with the square of these

    @property
    def is_often_declined(self) -> bool:
        """Whether a backend may well leave the call to the CPU, and so show nothing of its other choices."""
        return self.factor == "dtype" or self.label in _OFTEN_DECLINED


def _narrowed(label: str, position: int, rank: int) -> Axis:
    """One tensor of several keeps only its last `rank` dimensions, and is broadcast to the others."""

    def change(call: Call) -> Call | None:
        if len(call.data) < 2:
            return None
        chosen = call.data[position]
        return call.map(lambda spec: replace(spec, shape=spec.shape[::-1][:rank][::-1]) if spec is chosen else spec)

    return Axis(label, change)


def _resized(label: str, count: int, change: Callable[[int], int]) -> Axis:
    """The last `count` sizes change, in each input that has the shape of the first."""

    def resize(call: Call) -> Call | None:
        old = call.data[0].shape
        new = (*old[:-count], *(change(size) if isinstance(size, int) else size for size in old[-count:]))
        return call.map(lambda spec: replace(spec, shape=new) if spec in call.data and spec.shape == old else spec)

    return Axis(label, resize)


# The factors that are the same for every operator.
_PAIRED_AXES = {
    "dtype": [axes.float16, axes.bfloat16, axes.int32, axes.int64, axes.int8, axes.boolean],
    "index": [axes.int32_index],
    "layout": [axes.channels_last, axes.first_channels_last, axes.all_channels_last],
    "size": [axes.batch1, axes.size1(1), axes.size1(2), axes.dynamic_batch, axes.dynamic_dim(2)],
    "operands": [axes.last_constant, axes.first_constant, axes.weights_as_inputs, axes.as_buffers],
}
_OTHER_AXES = {
    "dtype": [
        *(axes.int16, axes.uint8, axes.float64),
        *(axes.mixed(torch.float32, torch.int32), axes.mixed(torch.int32, torch.float32)),
    ],
    "layout": [axes.transposed],
    "size": [
        *(axes.rank0, _narrowed("last_rank0", -1, 0), _narrowed("last_rank1", -1, 1), _narrowed("first_rank1", 0, 1)),
        *(_resized("last_size1", 1, lambda _: 1), _resized("one_pixel", 2, lambda _: 1)),
        *(_resized("one_larger", 2, lambda size: size + 1), _resized("much_wider", 1, lambda size: 8 * size + 3)),
    ],
    "operands": [
        *(axes.last_as("last_weight", "weight"), axes.last_as("last_attribute", "attribute")),
        *(axes.last_as("last_learnt_buffer", "learnt"), axes.as_learnt_buffers),
        *(axes.as_attributes, axes.as_unsaved_buffers, axes.transposed_views, axes.offset_views),
    ],
    "values": [
        *(axes.negative, axes.drawn("positive", positive), axes.ties, axes.with_zeros),
        axes.drawn("far_negative", between(-30, -0.1)),
        axes.drawn("large", between(-200, 300)),
        axes.drawn("tiny", between(-0.002, 0.003, ints=(-1, 1))),
    ],
}
_AXES = [(factor, axis) for table in (_PAIRED_AXES, _OTHER_AXES) for factor in table for axis in table[factor]]
_AXIS_NAMED = {axis.label: axis for _, axis in _AXES}
_PAIRED_CONTEXTS = {"between_adds", "after_conv", "then_conv", "then_relu", "returned_and_read"}
_MADE_ALONE = {axis.label for of_factor in _OTHER_AXES.values() for axis in of_factor}
_MADE_ALONE |= {"last_number", "in_place", *(CONTEXTS.keys() - _PAIRED_CONTEXTS)}
_OFTEN_DECLINED = {"dynamic_batch", "dynamic_dim2", "weights_as_inputs", "transposed", "in_cond"}


def offered(call: Call, relatives: Sequence[Call] = ()) -> list[Choice]:
    """Return the choices for a call, in the order in which they apply. `relatives` are its operator's other calls."""
    found = _from_schema(call, relatives) if name_of(call) else []
    general = [(factor, axis.label) for factor, axis in _AXES]
    general += [("operands", "same_tensor"), ("operands", "last_number")]
    general += [("size", f"broadcast{at}") for at in range(len(call.tensors[:_BROADCAST_OPERANDS]))]
    general += [("context", name) for name in ("in_place", *CONTEXTS)]
    return found + [Choice(factor, label, label not in _MADE_ALONE) for factor, label in general]


def _from_schema(call: Call, relatives: Sequence[Call]) -> list[Choice]:
    found = [Choice("overload", f"as.{name}") for name in arguments.other_overloads(call)]
    if any(_is_tensor_list(value) for value in call.kwargs.values()):
        found += [Choice("count", f"count{count}") for count in _COUNTS]
    found += [Choice("rank", f"rank{rank}") for rank in _RANKS]
    for argument in overload_named(name_of(call))._schema.arguments:
        name, value = argument.name, call.kwargs[argument.name]
        declared = [other.kwargs[name] for other in relatives if name in other.kwargs]
        usual = list(map(arguments.label_of, arguments.values_for(argument, value, declared)))
        rarer = map(arguments.label_of, arguments.rarer_values_for(argument, value))
        labels = filter(None, dict.fromkeys([*usual, *rarer]))
        found += [Choice(name, f"{name}={label}", label in usual) for label in labels]
    return found


def chosen(call: Call, labels: Iterable[str]) -> Call | None:
    """Return the call with these choices made, or None if one of them does not apply or changes nothing."""
    changed: Call | None = call
    for label in labels:
        changed = changed and _apply(changed, label)
    return changed


def _apply(call: Call, label: str) -> Call | None:
    if is_in_context(call):  # a context comes last
        return None
    name, has_value, value = label.partition("=")
    counted = re.fullmatch(r"(rank|count|broadcast)(\d{1,2})", label)
    if label in _AXIS_NAMED:
        return _with_axis(call, _AXIS_NAMED[label])
    if label in CONTEXTS:
        return in_context(call, label)
    if label in _BY_LABEL:
        return _BY_LABEL[label](call)
    if has_value:
        return arguments.with_argument(call, name, value)
    if counted:
        change = {"rank": _with_rank, "count": _with_count, "broadcast": _with_broadcast}[counted[1]]
        return change(call, int(counted[2]))
    if label.startswith("as.") and name_of(call):
        return arguments.as_overload(call, label.removeprefix("as."))
    return None


def _with_axis(call: Call, axis: Axis) -> Call | None:
    if not call.data:
        return None
    try:
        changed = axis.change(call)
    except ValueError:  # such as a dynamic size for a constant
        return None
    return changed if changed and _forms(changed) != _forms(call) else None


def _forms(call: Call) -> list[Any]:
    return [vars(spec) for spec in call.tensors]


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
    data = call.data
    if len(data) < 2 or (data[0].shape, data[0].dtype) != (data[-1].shape, data[-1].dtype):
        return None
    return call.map(lambda spec: data[0] if spec is data[-1] else spec)


def _with_last_number(call: Call) -> Call | None:
    """Pass a Python number in the place of the last of several input tensors."""
    if len(call.data) < 2:
        return None
    last = call.data[-1]
    number = 1.5 if last.dtype.is_floating_point else 2
    return call.map(lambda spec: number if spec is last else spec)


def _in_place(call: Call) -> Call | None:
    return replace(call, function=partial(invoke_in_place, name_of(call))) if name_of(call) else None


_BY_LABEL = {"same_tensor": _with_same_tensor, "last_number": _with_last_number, "in_place": _in_place}
