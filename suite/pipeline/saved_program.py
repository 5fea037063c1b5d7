"""A subject from a .pt2 file."""

from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from etsuite.cases.case import Subject
from etsuite.cases.given import given_subject
from etsuite.evaluator.nodes import input_nodes


class _Positional(torch.nn.Module):
    """Takes the program's inputs as one flat list, keyword arguments included."""

    def __init__(self, program: ExportedProgram, spec: Any) -> None:
        super().__init__()
        self.inner, self._spec = program.module(check_guards=False), spec

    def forward(self, *leaves: Any) -> Any:
        args, kwargs = self._spec.unflatten(leaves)
        return self.inner(*args, **kwargs)


def load_subject(path: Path, draws: int = 0) -> Subject:
    program = torch.export.load(path)
    if program.example_inputs is None:
        raise ValueError(f"{path.name} was saved without example inputs")
    leaves, spec = pytree.tree_flatten(program.example_inputs)
    shapes = [getattr(node.meta.get("val"), "shape", ()) for node in input_nodes(program)]
    dims = [
        {at: _dim(program, n) for at, n in enumerate(shape) if isinstance(n, torch.SymInt)} or None for shape in shapes
    ]
    return given_subject(_Positional(program, spec), leaves, (tuple(dims),) if any(dims) else None, draws)


def _dim(program: ExportedProgram, size: torch.SymInt) -> Any:
    if not (bounds := program.range_constraints.get(size.node.expr)):
        return Dim.AUTO
    return Dim.DYNAMIC(min=int(bounds.lower), max=int(bounds.upper) if bounds.upper < 2**62 else None)
