"""Running a model in eager mode, and putting a program's outputs in the same order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from etsuite.evaluator.core import fresh

if TYPE_CHECKING:
    import torch


def split_arguments(sample: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments."""
    if sample and getattr(sample[-1], "are_keywords", False):
        return tuple(sample[:-1]), dict(sample[-1])
    return tuple(sample), {}


def call_model(module: torch.nn.Module, samples: Iterable[Any], written: Sequence[int] = ()) -> list[list[Any]]:
    """The flat outputs of each sample, and after them its flat inputs at the positions `written`."""
    import torch
    from torch.utils._pytree import tree_leaves

    rows = []
    for sample in samples:
        args, kwargs = split_arguments(sample)
        with torch.no_grad():
            rows.append(fresh(tree_leaves(module(*args, **kwargs)) + [tree_leaves(sample)[at] for at in written]))
    return rows


def returned_inputs(program: Any) -> list[int]:
    """The positions of the inputs that a lowered program writes. The runtime returns them ahead of the outputs."""
    signature = program.graph_signature
    names = [spec.arg.name for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
    return [names.index(name) for name in signature.user_inputs_to_mutate.values()]


def in_model_order(row: list[Any], sample: Sequence[Any], returned: Sequence[int], written: Sequence[int]) -> list[Any]:
    """The outputs, and then the inputs that the model writes. One that the program leaves alone keeps its value."""
    new = dict(zip(returned, row, strict=False))
    return row[len(returned) :] + [new.get(at, sample[at]) for at in written]
