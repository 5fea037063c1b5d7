"""Calls an ATen overload that Python's own API does not reach."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch


def aten(name: str) -> Callable[..., Any]:
    """By name, such as `add.Scalar`: a case is pickled for its worker, and `torch.ops` cannot be."""
    return functools.partial(_call, name)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return operator.attrgetter(name)(torch.ops.aten)(*args, **kwargs)
