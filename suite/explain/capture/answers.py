"""How far apart two answers are. The oracle says whether one is right; this says whether two are the same."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from etsuite.oracle.finding import rms

Answer = Sequence[Sequence[Any]]  # the outputs for each sample

_SAME = 0.25  # of the distance from the right answer. Rounding differs between eager and a backend
_SAME_IF_INCOMPARABLE = 0.05
_SAME_VALUE = {16: 1e-2, 32: 1e-4, 64: 1e-4}  # by the bits of a float


def _flat(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(0 if value is None else value)
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double().reshape(-1)


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None


def same_form(first: Answer, second: Answer) -> bool:
    return [[*map(_form, row)] for row in first] == [[*map(_form, row)] for row in second]


def _relative(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    finite = first.isfinite() & second.isfinite()
    if not (finite | (first == second) | (first.isnan() & second.isnan())).all():
        return math.inf
    return rms(first[finite] - second[finite]) / (max(rms(first[finite]), rms(second[finite])) or 1.0)


def distance(first: Answer, second: Answer, output: int | None = None) -> float:
    """The relative error of one output, or of the worst. It is infinite where shapes or special values differ."""
    if [len(row) for row in first] != [len(row) for row in second]:
        return math.inf
    worst = 0.0
    for at in range(len(first[0])) if output is None or output >= len(first[0]) else [output]:
        columns = [[row[at] for row in answer] for answer in (first, second)]
        tensors = all(isinstance(value, torch.Tensor) for column in columns for value in column)
        if tensors and not same_form(columns[:1], columns[1:]):
            return math.inf
        worst = max(worst, _relative(*(torch.cat([*map(_flat, column)]) for column in columns)))
    return worst


def same_answer(first: Answer, wrong: Answer, right: Answer, output: int | None = None) -> bool:
    error = distance(wrong, right, output)
    return distance(first, wrong, output) <= (_SAME * error if math.isfinite(error) else _SAME_IF_INCOMPARABLE)


def same_value(first: Any, second: Any) -> bool:
    """Whether two values of a node differ only by rounding."""
    if not isinstance(first, torch.Tensor) or _form(first) != _form(second):
        return False
    if first.dtype in (torch.int8, torch.uint8, torch.int16):
        steps = (first.int() - second.int()).abs()
        return not steps.numel() or (int(steps.max()) <= 1 and int(steps.sum()) <= max(1, steps.numel() // 4))
    bits = torch.finfo(first.dtype).bits if first.is_floating_point() else 32
    return _relative(_flat(first), _flat(second)) <= _SAME_VALUE.get(bits, 0.1)
