"""How the built-in families declare cases: `@cases` with the smoke tier applied, and shorthands on top of it."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from etsuite.cases import declare
from etsuite.cases.calls import Call, call
from etsuite.cases.case import Cases
from etsuite.cases.declare import Axis
from etsuite.cases.operands import tensor
from etsuite.cases.values import Domain, signed
from etsuite.operators import _axes as ax
from etsuite.operators._smoke import SMOKE

SHAPE = (2, 3, 4, 5)  # no two sizes alike, so that a swapped dimension shows
Vary = Sequence[Axis | tuple[Axis, ...]]
Ops = str | Sequence[str]


def cases(
    *, op: Ops = (), name: str | None = None, vary: Vary = (), **options: Any
) -> Callable[[Callable[..., Call | None]], Cases]:
    """`op` defaults to the name. From a tuple in `vary` the name picks one axis, the same one every time."""

    def decorate(function: Callable[..., Call | None]) -> Cases:
        stem = name or function.__name__.strip("_")
        axes = [axis if isinstance(axis, Axis) else _pick(axis, stem) for axis in vary]
        return declare.cases(op=op or stem, name=stem, vary=axes, smoke=SMOKE, **options)(function)

    return decorate


def _pick(choice: tuple[Axis, ...], stem: str) -> Axis:
    return max(choice, key=lambda axis: hashlib.sha256(f"{stem}:{axis.label}".encode()).digest())


def forms(
    name: str, op: Ops = (), /, *, vary: Vary = (), cross: Sequence[Axis] = (), tags: Sequence[str] = (), **calls: Call
) -> Cases:
    """One case for each labelled call. The axes in `vary` act on the first, those in `cross` on all."""
    return cases(op=op, name=name, vary=vary, cross=cross, tags=tags, form=calls)(lambda form: form)


def single(name: str, plain: Call, vary: Vary, op: Ops = ()) -> Cases:
    return cases(op=op, name=name, vary=vary)(lambda: plain)


def unary(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    op: Ops = (),
    values: Domain = signed,
    ints: bool = True,
    common: bool = False,
    also: Vary = (),
    **arguments: Sequence[Any],
) -> Cases:
    """An elementwise operator of one tensor. Other keywords list the values of its optional arguments.

    A `common` one has a kernel of its own in most backends, so it meets more of the dtypes and sizes.
    """
    small, large = (ax.rank0, *ax.any_empty[:2]), (ax.rank7, ax.long, ax.dynamic_batch, ax.dynamic_dim(3, high=33))
    rarer: Vary = [ax.float16, ax.other_float, small, large] if common else [ax.any_float + small + large]
    vary: list[Axis | tuple[Axis, ...]] = [
        ax.channels_last,
        ax.nonfinite,
        *rarer,
        *([(ax.int32, ax.int64, ax.int8)] if ints else []),
        *also,
    ]
    return cases(op=op, name=name or function.__name__, vary=vary, **arguments)(
        lambda **chosen: call(function, tensor(*SHAPE, values=values), **chosen)
    )


# What moves data without arithmetic can be wrong in layout, element size and sizes alone.
MOVES: Vary = [(*ax.any_float, ax.dynamic_batch), (ax.int32, ax.int64, ax.int8, ax.boolean)]
