"""Checks that the exported graph is the model, and finds the likely reason if it is not."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from etsuite.cases.case import Inputs
from etsuite.oracle.judge import Oracle
from etsuite.oracle.reference import Reference
from etsuite.pipeline.samples import restoring_buffers, run_eager
from etsuite.reports.results.text import first_line


def export_difference(reference: Reference) -> str:
    """How the exported graph differs from eager mode. Empty if it does so by rounding at most."""
    generator = torch.get_rng_state()
    try:
        graph = [run.values for run in reference.replay.run(reference.samples)]
    except Exception as error:
        return f"it raises {type(error).__name__}: {first_line(str(error))}"
    if _identical(graph, reference.native):
        return ""
    if not torch.equal(generator, torch.get_rng_state()):  # the oracle would take that for a sensitive model
        return "each call gives other values"
    # The oracle accepts what is near either eager or the graph. With the graph in both places, it judges eager.
    finding = Oracle(reference.with_native(graph), "float32").judge(reference.native).finding
    return "" if finding.verdict == "pass" else finding.message


def likely_reason(module: torch.nn.Module, samples: Sequence[Inputs]) -> str:
    """Why a model may differ from its exported graph, found by calling it again."""
    generators, attributes = _generator_states(), python_state(module)
    runs = []
    for _ in range(2):
        with restoring_buffers(module):
            runs.append(run_eager(module, samples))
    if _generator_states() != generators:
        return "The model draws random numbers. Pass them in as an input."
    if changed := [name for name, value in python_state(module).items() if attributes.get(name) != value]:
        return f"The model keeps Python state in {', '.join(changed[:3])}, which export freezes. Keep it in a buffer."
    if not _identical(*runs):
        return "The model keeps Python state from call to call, which export freezes. Keep it in a buffer."
    return (
        "The model probably takes another branch on export (torch.compiler.is_exporting() and the like), "
        "or export fixed a size or a Python value that it branches on."
    )


def python_state(module: torch.nn.Module) -> dict[str, Any]:
    """A summary of the plain attributes of a module and its children, which changes when they do."""

    def summary(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return id(value), value._version
        return len(value) if isinstance(value, list | dict | set) else repr(value)

    kinds = (int, float, str, type(None), list, dict, set, torch.Tensor)
    return {
        f"{path}.{name}".lstrip("."): summary(value)
        for path, child in module.named_modules()
        for name, value in vars(child).items()
        if isinstance(value, kinds) and not isinstance(child, torch.fx.GraphModule)  # which caches its code
    }


def _generator_states() -> object:
    return torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(numpy.random.get_state())


def _identical(first: list[list[Any]], second: list[list[Any]]) -> bool:
    def same(a: Any, b: Any) -> bool:
        if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
            return type(a) is type(b) and a == b
        return (a.shape, a.dtype) == (b.shape, b.dtype) and bool(((a == b) | ((a != a) & (b != b))).all())

    return all(len(a) == len(b) and all(map(same, a, b)) for a, b in zip(first, second, strict=True))
