"""Other arguments for an ATen call, and other overloads. Both follow from the operator's schema."""

import ast
import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from etsuite.cases.calls import Call
from etsuite.cases.declare import show_value
from etsuite.cases.generated.aten_call import name_of, overload_named, with_overload

_DECLARED_VALUES = 4  # of one argument, from the other cases of its operator
_DIM_ARGUMENT = re.compile(r"(start_|end_)?dims?\d?|dimension|axis")


def values_for(argument: Any, value: Any, declared: list[Any]) -> Iterator[Any]:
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
    labels = [label for label in dict.fromkeys(map(label_of, declared)) if label]
    yield from map(_read_value, labels[:_DECLARED_VALUES])


def rarer_values_for(argument: Any, value: Any) -> Iterator[Any]:
    """Yield values at the edges of what an argument's type allows.

    No count is 0. Some of torch's kernels divide by one unchecked, which would end the process that collects.
    """
    kind = str(argument.real_type)
    if "ScalarType" in kind:
        yield from (torch.float32, torch.float16, torch.int32, torch.int64, torch.bool)
    elif "bool" in kind or ("Tensor" in kind and not isinstance(value, int | float)):
        return
    elif _DIM_ARGUMENT.fullmatch(argument.name):
        yield from ([], [0, 1], [0, 1, 2, 3], [1, 2, 3], [-3]) if "List" in kind else (-4, 4)
    elif isinstance(value, list | tuple) and value and all(isinstance(item, int) for item in value):
        yield from ([number] * len(value) for number in (1, 3))
        yield from ([item + 1 for item in value], [*value[:-1], value[-1] + 2], [value[0] + 2, *value[1:]])
        yield from ([*value[:-1], -1], [-1, *value[1:]])
    elif "number" in kind or "float" in kind or "Tensor" in kind:
        yield from (1, -1, 3.0, 300, math.inf, -math.inf)
    elif "int" in kind.lower() and "List" not in kind:
        yield from (1, -1, 3, 100, -100)


def label_of(value: Any) -> str:
    """Return a value's label, or nothing if the value could not be read back from it."""
    with contextlib.suppress(ValueError):
        label = show_value("", value)
        if "+" not in label and _read_value(label) == (list(value) if isinstance(value, tuple) else value):
            return label
    return ""


def _read_value(label: str) -> Any:
    if label == "empty":
        return []
    if label in ("inf", "-inf"):
        return float(label)
    if re.fullmatch(r"[-\d.]+x([-\d.]+x?)*", label):
        return [_read_value(item) for item in label.split("x") if item]
    if isinstance(vars(torch).get(label), torch.dtype):
        return getattr(torch, label)
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(label)
    return label


def with_argument(call: Call, name: str, label: str) -> Call | None:
    """Return the call with the value that a label stands for, or None if that changes nothing."""
    if name not in call.kwargs or label_of(call.kwargs[name]) == label:
        return None
    return replace(call, kwargs={**call.kwargs, name: _read_value(label)})


def other_overloads(call: Call) -> list[str]:
    """Return the other overloads that can take the call's arguments."""
    packet, _, own = name_of(call).partition(".")
    return [name for name in sorted(overload_named(packet).overloads()) if name != own and as_overload(call, name)]


def as_overload(call: Call, name: str) -> Call | None:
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
