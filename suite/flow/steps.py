"""A flow's steps: the plain functions that its stages call, and that a repro script gets the source of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from etsuite.steps.lowering import lower_program, serialize_program
from etsuite.steps.quantizing import quantize_module

Step = Callable[..., Any]

USUAL_STEPS: Mapping[str, Step] = {"quantize": quantize_module, "lower": lower_program, "serialize": serialize_program}
# What each step may ask for, by the names of its parameters. `run` belongs to the flow's runner.
ARGUMENTS: Mapping[str, tuple[str, ...]] = {
    "quantize": ("module", "calibrate", "quantizer", "workdir"),
    "lower": ("program", "partitioner", "passes", "compile_config", "workdir"),
    "serialize": ("edge", "workdir"),
    "run": ("program", "pte", "samples", "calls", "workdir"),
}
FACTORIES = ("partitioner", "quantizer", "passes", "compile_config")  # arguments that a field of the flow makes


def arguments_of(name: str, step: Step) -> list[str]:
    """The arguments that the step asks for."""
    parameters = inspect.signature(step).parameters
    for parameter in parameters.values():
        is_needed = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if is_needed and parameter.name not in ARGUMENTS[name]:
            raise TypeError(f"the {name} step takes {parameter.name}. It may take any of {', '.join(ARGUMENTS[name])}.")
    return [argument for argument in parameters if argument in ARGUMENTS[name]]
