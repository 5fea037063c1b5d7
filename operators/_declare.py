"""How the built-in families declare cases: `@cases` with the smoke tier applied, and shorthands on top of it."""

from collections.abc import Callable, Sequence
from typing import Any

from etsuite.cases import axes as ax
from etsuite.cases import declare, shorthands
from etsuite.cases.calls import Call
from etsuite.cases.case import Cases
from etsuite.cases.declare import Axis, Vary
from etsuite.operators._smoke import SMOKE

SHAPE = shorthands.SHAPE
Ops = str | Sequence[str]
# What moves data without arithmetic can be wrong in layout, element size and sizes alone.
MOVES: Vary = [(*ax.any_float, ax.dynamic_batch), (ax.int32, ax.int64, ax.int8, ax.boolean)]


def cases(*, op: Ops = (), name: str | None = None, **options: Any) -> Callable[[Callable[..., Call | None]], Cases]:
    """`op` defaults to the name."""

    def decorate(function: Callable[..., Call | None]) -> Cases:
        stem = name or function.__name__.strip("_")
        return declare.cases(op=op or stem, name=stem, smoke=SMOKE, **options)(function)

    return decorate


def forms(
    name: str, op: Ops = (), /, *, vary: Vary = (), cross: Sequence[Axis] = (), tags: Sequence[str] = (), **calls: Call
) -> Cases:
    """One case for each labelled call. The axes in `vary` act on the first, those in `cross` on all."""
    return cases(op=op, name=name, vary=vary, cross=cross, tags=tags, form=calls)(lambda form: form)


def single(name: str, plain: Call, vary: Vary, op: Ops = ()) -> Cases:
    return cases(op=op, name=name, vary=vary)(lambda: plain)


def unary(
    function: Callable[..., Any], *, ints: bool = True, common: bool = False, also: Vary = (), **options: Any
) -> Cases:
    """A `common` operator has a kernel of its own in most backends, so it meets more of the dtypes and sizes."""
    small, large = (ax.rank0, *ax.any_empty[:2]), (ax.rank7, ax.long, ax.dynamic_batch, ax.dynamic_dim(3, high=33))
    rarer: Vary = [ax.float16, ax.other_float, small, large] if common else [ax.any_float + small + large]
    vary: Vary = [ax.channels_last, ax.nonfinite, *rarer, *([(ax.int32, ax.int64, ax.int8)] if ints else []), *also]
    return shorthands.unary(function, vary=vary, smoke=SMOKE, **options)
