"""`@cases`: one function and a few lists of values give many cases, each with a stable id."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etsuite.cases.calls import Call
from etsuite.cases.case import Case, Cases
from etsuite.cases.operands import dynamic

Row = tuple[int, ...]  # which value each parameter takes
Change = tuple[int, int]  # a parameter, and a value other than its first
_WIDEST = 3  # changes in one row: each is another chance that a backend declines the case, and hides the others
_LABEL = re.compile(r"[\w.=+-]+")  # safe in a node id and in a shell


@dataclass(frozen=True)
class Axis:
    """One way to vary any call. `change` returns None for a call that it does not apply to."""

    label: str
    change: Callable[[Call], Call | None]

    def __and__(self, other: Axis) -> Axis:
        return Axis(f"{self.label}-{other.label}", lambda call: (first := self.change(call)) and other.change(first))


Vary = Sequence[Axis | tuple[Axis, ...]]


def cases(
    *,
    op: str | Sequence[str] = (),
    name: str | None = None,
    vary: Vary = (),
    cross: Sequence[Axis] = (),
    pairs: bool = True,
    tags: Sequence[str] = (),
    smoke: bool | Container[str] = True,
    **parameters: Sequence[Any] | Mapping[str, Any],
) -> Callable[[Callable[..., Call | None]], Cases]:
    """Turns a function that returns `call(...)`, or None to leave a combination out, into cases.

    Each parameter is a list of values, or a dict from label to value. The first values make the plain case. Then come
    each other value alone and, with `pairs`, enough combinations that every two values meet. The axes in `vary` are
    applied to the plain case; those in `cross` meet every value. Of a tuple in `vary` the name picks one axis, the same
    every time. `smoke` is all, none, or the ids in the smoke tier.
    """
    ops = (op,) if isinstance(op, str) else tuple(op)
    if isinstance(tags, str) or not all(tag.isidentifier() for tag in tags):
        raise ValueError(f"tags={tags!r} must be a list of identifiers, since they become pytest marks")
    for argument, axes, kinds in (("vary", vary, (Axis, tuple)), ("cross", cross, Axis)):
        if not isinstance(axes, Sequence) or not all(isinstance(axis, kinds) for axis in axes):
            raise TypeError(f"{argument} must be a list of Axis objects")
    for key, values in parameters.items():
        if isinstance(values, str) or not isinstance(values, Sequence | Mapping) or not values:
            raise TypeError(f"{key}={values!r} must be a non-empty list of values, or a dict from label to value")

    def declare(function: Callable[..., Call | None]) -> Cases:
        stem = name or function.__name__.strip("_")
        if not _LABEL.fullmatch(stem):
            raise ValueError(f"name={stem!r} may hold only letters, digits and _.=+-")
        try:
            inspect.signature(function).bind(**parameters)
        except TypeError as error:
            raise TypeError(f"{stem}() does not match the parameters of @cases: {error}") from None
        grid = _Grid(stem, function, parameters, cross)

        def listed() -> Iterator[Case]:
            seen = set()
            for label, call in grid.calls([_pick(choice, stem) for choice in vary], pairs):
                case_id = f"{stem}[{label}]"
                if case_id in seen or not _LABEL.fullmatch(label):
                    raise ValueError(f"{case_id}: a label must be unique and hold only letters, digits and _.=+-")
                seen.add(case_id)
                call = call.tagged(*tags) if tags else call
                yield Case(
                    case_id,
                    call.build,
                    ops=tuple(dict.fromkeys((*ops, *call.extra_ops))),
                    tags=call.tags,
                    smoke=smoke if isinstance(smoke, bool) else case_id in smoke,
                )

        return Cases(listed)

    return declare


def _pick(choice: Axis | tuple[Axis, ...], stem: str) -> Axis:
    if isinstance(choice, Axis):
        return choice
    return max(choice, key=lambda axis: hashlib.sha256(f"{stem}:{axis.label}".encode()).digest())


class _Grid:
    """The combinations of one declaration. The axes that are crossed act as a last parameter."""

    def __init__(
        self,
        stem: str,
        function: Callable[..., Call | None],
        parameters: Mapping[str, Sequence[Any] | Mapping[str, Any]],
        cross: Sequence[Axis],
    ) -> None:
        self.stem, self.function, self.cross = stem, function, cross
        self.values = {key: list(v.values() if isinstance(v, Mapping) else v) for key, v in parameters.items()}
        self.labels = [
            list(values) if isinstance(values, Mapping) else [_label(key, value) for value in values]
            for key, values in parameters.items()
        ] + [["", *(axis.label for axis in cross)]]
        self.plain_label = "-".join(next(iter(v)) for v in parameters.values() if isinstance(v, Mapping))
        self.plain: Row = (0,) * len(self.labels)

    def calls(self, vary: Sequence[Axis], pairs: bool) -> Iterator[tuple[str, Call]]:
        plain = self._call(self.plain)
        if plain is None:
            raise ValueError(f"{self.stem}() returned None for the first value of every parameter")
        inputs_first = sorted(plain.tensors, key=lambda spec: spec.role != "input")
        shape = show_shape(inputs_first[0].shape) if inputs_first else "plain"
        yield self.plain_label or shape, plain
        for row in self._rows(pairs):
            if call := self._call(row):
                yield "-".join(labels[at] for labels, at in zip(self.labels, row, strict=True) if at), call
        for axis in vary:
            if (varied := axis.change(plain)) is None:
                raise ValueError(f"vary: {axis.label} does not apply to the plain case of {self.stem}")
            yield axis.label, varied

    def _call(self, row: Row) -> Call | None:
        call = self.function(**{key: values[at] for (key, values), at in zip(self.values.items(), row, strict=False)})
        if call is not None and not isinstance(call, Call):
            raise TypeError(f"{self.stem}() must return call(...) or None, not {type(call).__name__}")
        return self.cross[row[-1] - 1].change(call) if call and row[-1] else call

    def _rows(self, pairs: bool) -> Iterator[Row]:
        """Each value alone, which names the cause of a failure; then the pairs of values; then the crossed axes.

        Those axes stay out of the pairs: a backend that declines channels_last would hide what it does with the rest.
        """
        changes = [(column, at) for column, labels in enumerate(self.labels) for at in range(1, len(labels))]
        for change in changes:
            yield _with(self.plain, change)
        values = [change for change in changes if change[0] < len(self.values)]
        if pairs:
            yield from self._cover([(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0]], values)
        yield from self._cover([(value, axis) for axis in changes[len(values) :] for value in values], values)

    def _cover(self, wanted: list[tuple[Change, Change]], values: list[Change]) -> Iterator[Row]:
        """Greedily, rows in which each wanted pair meets."""
        missing = set(wanted)
        for pair in wanted:
            if pair not in missing or self._call(row := _with(self.plain, *pair)) is None:
                continue
            chosen = list(pair)
            for change in values:
                helps = any((min(change, other), max(change, other)) in missing for other in chosen)
                if helps and len(chosen) < _WIDEST and not row[change[0]] and self._call(wider := _with(row, change)):
                    row = wider
                    chosen.append(change)
            missing.difference_update(itertools.combinations(sorted(chosen), 2))
            yield row


def _with(row: Row, *changes: Change) -> Row:
    changed = dict(changes)
    return tuple(changed.get(column, at) for column, at in enumerate(row))


def show_shape(shape: Sequence[int | dynamic]) -> str:
    return "x".join(size.name if isinstance(size, dynamic) else str(size) for size in shape) or "rank0"


def _label(key: str, value: Any) -> str:
    if key == "shape":
        return show_shape(value)
    if key == "dtype":
        return show_value(key, value)
    return key if value is True else f"{key}={show_value(key, value)}"


def show_value(key: str, value: Any) -> str:
    """Return a value as it stands in an id. `key` names it in the error, if it has no such form."""
    if isinstance(value, list | tuple):
        # A trailing x tells a one-element list from its element.
        return "x".join(show_value(key, item) for item in value) + ("x" if len(value) == 1 else "") or "empty"
    if isinstance(value, dynamic):
        return value.name
    text = str(value).removeprefix("torch.")
    if not _LABEL.fullmatch(text):
        raise ValueError(f"{key}: {value!r} has no readable label; pass a dict from label to value")
    return text
