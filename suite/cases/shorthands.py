"""Declarations that fit on one line."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from etsuite.cases import axes
from etsuite.cases.calls import call
from etsuite.cases.case import Cases
from etsuite.cases.declare import Vary, cases
from etsuite.cases.operands import tensor
from etsuite.cases.values import Domain, signed

SHAPE = (2, 3, 4, 5)  # no two sizes alike, so that a swapped dimension shows
_ELEMENTWISE: Vary = [
    *(axes.channels_last, axes.float16, axes.bfloat16, axes.nonfinite),
    *(axes.rank0, axes.empty(1), axes.rank7, axes.long, axes.dynamic_batch),
]


def unary(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    op: str | Sequence[str] = (),
    values: Domain = signed,
    vary: Vary = _ELEMENTWISE,
    smoke: bool | Container[str] = True,
    **arguments: Any,
) -> Cases:
    """An elementwise operator of one tensor. Other keywords list the values of its optional arguments."""
    name = name or function.__name__
    return cases(op=op or name, name=name, vary=vary, smoke=smoke, **arguments)(
        lambda **chosen: call(function, tensor(*SHAPE, values=values), **chosen)
    )
