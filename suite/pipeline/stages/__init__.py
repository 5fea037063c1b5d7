"""The eight stages. A flow, or a test, can put its own function in the place of any."""

from etsuite.pipeline.stages.lowering import after_lower, lower, lower_with, serialize
from etsuite.pipeline.stages.preparing import after_build, build, export_module, reference, require_methods
from etsuite.pipeline.stages.quantizing import after_export, calibrate, export, float_module, quantize
from etsuite.pipeline.stages.running import compare, compare_with, oracle_for, run, runner_for

__all__ = [
    "after_build",
    "after_export",
    "after_lower",
    "build",
    "calibrate",
    "compare",
    "compare_with",
    "export",
    "export_module",
    "float_module",
    "lower",
    "lower_with",
    "oracle_for",
    "quantize",
    "reference",
    "require_methods",
    "run",
    "runner_for",
    "serialize",
]
