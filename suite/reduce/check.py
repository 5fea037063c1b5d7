"""The comparison that a script makes in the oracle's place.

Its tolerance lies between the oracle's bound and the error that was seen, at their geometric mean. So the script fails
now, and does not go on failing over rounding once the fault is fixed.
"""

import math
from typing import Any

import torch

from etsuite.evaluator.nodes import is_float
from etsuite.flow.definition import Trial
from etsuite.oracle.finding import rms
from etsuite.oracle.floats import limit_for, roundings, typical
from etsuite.oracle.judge import Oracle
from etsuite.oracle.qdq import Lineage
from etsuite.oracle.quantized import DB_PER_BIT, is_one_operator
from etsuite.reports.results.record import Result

OUTPUTS = "reduce.outputs"  # the name of the attachment
_CLOSE = """\
from etsuite.steps.checking import check_close

def check(actual, expected):
    check_close(actual, expected, tolerances={}, biases={}, rms={})
"""
_LOSS = """\
from etsuite.steps.checking import check_loss

def check(actual, expected):
    check_loss(actual, expected, floor={:g}, parts={})
"""


def send_outputs(trial: Trial) -> None:
    """Attach what `check_source` needs. As a stage it goes before the one that finds the wrong numbers."""
    quantized, expected = trial.quantized_reference, trial.reference.native
    precision = trial.flow.precision if trial.lowering else "float32"
    saved = {
        "actual": trial.outputs,
        "model": expected,
        "expected": [run.values for run in quantized.runs] if quantized else expected,
        "bits": [lineage.bits for lineage in quantized.lineage] if quantized else [None] * len(expected[0]),
        "steps": [params and params.scale for params in quantized.params] if quantized else [None] * len(expected[0]),
        "roundings": [lineage.roundings for lineage in quantized.lineage] if quantized else [],
        "terms": trial.reference.longest_sum,
        "dtype": Oracle(trial.reference, precision).dtype,
        "parts": {at: numbers[0].flatten().tolist() for at, numbers in trial.reference.parts.items()},
        "other_dtypes": list(trial.flow.output_dtypes),
    }
    trial.attach(OUTPUTS, saved)


def check_source(saved: dict[str, Any], result: Result, rewritten: list[list[Any]] | None = None) -> str:
    """`rewritten` holds the outputs of the quantizer's prepared graph, if those are what is wrong."""
    if result.verdict == "quant_loss":
        return _LOSS.format(DB_PER_BIT * min(filter(None, saved["bits"]), default=8), saved["parts"])
    if result.wrong_before_lowering:
        saved = saved | {"actual": rewritten or saved["expected"], "expected": saved["model"]}
    margin = math.sqrt(max(result.bound_ratio or 1.0, 1.0))
    tolerances: list[dict[str, Any]] = []
    biases, spreads = {}, {}
    for at, (bits, step) in enumerate(zip(saved["bits"], saved["steps"], strict=True)):
        if not is_float(first := saved["expected"][0][at]) and not (torch.is_tensor(first) and first.is_complex()):
            either_dtype = str(getattr(first, "dtype", "")).removeprefix("torch.") in saved["other_dtypes"]
            tolerances.append({"rtol": 0.0, "atol": 0.0, **({"check_dtype": False} if either_dtype else {})})
            continue
        error, wanted = _errors(saved["actual"], saved["expected"], at)
        scale, peak = typical(wanted), float(error.abs().max()) if margin > 1 and error.numel() else 0.0
        if bits:
            atol = max(1.5 * (step or scale / 2 ** (bits - 2)), peak / margin)
            tolerances.append({"rtol": 0.0, "atol": _short(atol)})
            if 0 < peak <= atol and is_one_operator(Lineage(bits, saved["roundings"][at]), step):
                biases[at] = _short(abs(float(error.mean())) / margin)
            elif 0 < peak <= atol:
                spreads[at] = _short(rms(error) / margin)
        else:
            bound = limit_for(dtype := saved["dtype"]) * roundings(dtype, saved["terms"]) * torch.finfo(dtype).eps
            seen = float((error.abs() / (wanted.abs() + (scale or 1.0))).max()) if peak else 0.0
            rtol = max(seen / margin, bound / 2) if margin > 1 else math.sqrt(bound)
            tolerances.append({"rtol": _short(rtol), "atol": _short(rtol * (scale or 1.0))})
    return _CLOSE.format(tolerances, biases, spreads)


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def _errors(actual: list[list[Any]], expected: list[list[Any]], at: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The finite errors of one output over all samples, and the right values beside them."""
    errors, values = [], []
    for got, wanted in zip(actual, expected, strict=False):
        right = wanted[at].abs().double() if wanted[at].is_complex() else wanted[at].double()
        comparable = len(got) == len(wanted) and getattr(got[at], "shape", None) == right.shape
        error = got[at] - wanted[at] if comparable else torch.zeros_like(right)
        error = (error.abs() if error.is_complex() else error).double()
        errors.append(error[error.isfinite()])
        values.append(right[error.isfinite()])
    return torch.cat(errors), torch.cat(values)
