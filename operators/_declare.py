"""How the built-in families declare cases: `@cases` with the smoke tier applied, and shorthands on top of it."""

from collections.abc import Callable, Container, Sequence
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
# With a dimension of size 1, strides no longer tell the two layouts apart.
ONE_CHANNEL = ax.size1(1) & ax.channels_last
ONE_PIXEL = Axis("one_pixel", (ax.size1(2) & ax.size1(3)).change) & ax.channels_last
THIN = [ONE_CHANNEL, ONE_PIXEL]
NHWC = [ax.channels_last, *THIN]
# An elementwise kernel sees one flat run of elements, so where the 1 or the 0 stands makes no difference to it.
ELEMENTWISE: Vary = [ax.channels_last, ONE_CHANNEL, ax.rank0, ax.any_empty[:2]]
LARGE_INT32, LARGE_INT64 = ax.large_int & ax.int32, ax.large_int & ax.int64


def empty(*dims: int) -> list[Axis]:
    return [ax.empty(dim) for dim in dims]


def cases(
    *, op: Ops | None = (), name: str | None = None, smoke: bool | Container[str] = SMOKE, **options: Any
) -> Callable[[Callable[..., Call | None]], Cases]:
    """`op` defaults to the name. It is None where each call names its own operators."""

    def decorate(function: Callable[..., Call | None]) -> Cases:
        stem = name or function.__name__.strip("_")
        return declare.cases(op=() if op is None else op or stem, name=stem, smoke=smoke, **options)(function)

    return decorate


def forms(
    name: str,
    op: Ops | None = (),
    /,
    *,
    vary: Vary = (),
    cross: Sequence[Axis] = (),
    tags: Sequence[str] = (),
    **calls: Call,
) -> Cases:
    """One case for each labelled call. The axes in `vary` act on the first, those in `cross` on all."""
    return cases(op=op, name=name, vary=vary, cross=cross, tags=tags, form=calls)(lambda form: form)


def single(name: str, plain: Call, vary: Vary, op: Ops = ()) -> Cases:
    return cases(op=op, name=name, vary=vary)(lambda: plain)


def unary(
    function: Callable[..., Any], *, ints: bool = True, common: bool = False, also: Vary = (), **options: Any
) -> Cases:
    """A `common` operator has a kernel of its own in most backends, so it meets more of the dtypes and sizes."""
    large = (ax.rank7, ax.long, ax.dynamic_batch, ax.dynamic_dim(3, high=33))
    rarer: Vary = [ax.float16, ax.other_float, large] if common else [ax.any_float + large]
    vary: Vary = [*ELEMENTWISE, ax.nonfinite, *rarer, *([(ax.int32, ax.int64, ax.int8)] if ints else []), *also]
    return shorthands.unary(function, vary=vary, smoke=SMOKE, **options)
