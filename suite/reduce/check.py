"""The comparison that a script makes in the oracle's place.

Its tolerance lies between the oracle's bound and the error that was seen, at their geometric mean. So the script fails
now, and does not go on failing over rounding once the fault is mended.
"""

import math
from pathlib import Path
from typing import Any

import torch

from etsuite.oracle.floats import limit_for, roundings, typical
from etsuite.oracle.quantized import DB_PER_BIT
from etsuite.oracle.replay import is_float
from etsuite.pipeline.trial import Trial
from etsuite.reports.record import Result

_CLOSE = """\
TOLERANCES = {tolerances}  # one for each output


def check(actual, expected):
    assert len(actual) == len(expected), f"got {{len(actual)}} outputs, expected {{len(expected)}}"
    for got, wanted, tolerance in zip(actual, expected, TOLERANCES):
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance)
"""
_BIAS = """\
    bias = (actual[{at}] - expected[{at}]).mean().abs()
    assert bias <= {limit:.2g}, f"the mean error is {{bias:.3g}}"
"""
_LOSS = """\
def check(actual, expected):
    for got, wanted in zip(actual, expected):
        assert got.shape == wanted.shape, f"got the shape {{got.shape}}, expected {{wanted.shape}}"
        snr = 20 * torch.log10(wanted.double().norm() / (got.double() - wanted.double()).norm())
        assert torch.equal(got, wanted) or snr >= {floor:g}, f"quantized, it is {{snr:.1f}} dB from the float model"
"""


def save_outputs(path: Path, trial: Trial) -> None:
    """A stage that goes before `compare`."""
    quantized, expected = trial.quantized_reference, trial.reference.native
    precision = max(trial.reference.dtype, getattr(torch, trial.flow.precision), key=lambda t: torch.finfo(t).eps)
    saved = {
        "actual": trial.outputs,
        "model": expected,
        "expected": [run.values for run in quantized.runs] if quantized else expected,
        "bits": [lineage.bits for lineage in quantized.lineage] if quantized else [None] * len(expected[0]),
        "steps": [params and params.scale for params in quantized.params] if quantized else [None] * len(expected[0]),
        "terms": trial.reference.longest_sum,
        "dtype": trial.reference.dtype if trial.flow.precision == "float32" else precision,
    }
    torch.save(saved, path)


def check_source(path: Path, result: Result) -> str:
    saved = torch.load(path)
    if result.verdict == "quant_loss":
        return _LOSS.format(floor=DB_PER_BIT * min(filter(None, saved["bits"]), default=8))
    if result.wrong_before_lowering:
        saved |= {"actual": saved["expected"], "expected": saved["model"]}
    margin = math.sqrt(max(result.bound_ratio or 1.0, 1.0))
    tolerances, bias = [], ""
    for at, (bits, step) in enumerate(zip(saved["bits"], saved["steps"], strict=True)):
        if not is_float(first := saved["expected"][0][at]) and not (torch.is_tensor(first) and first.is_complex()):
            tolerances.append({"rtol": 0.0, "atol": 0.0})
            continue
        error, wanted = _errors(saved["actual"], saved["expected"], at)
        scale, peak = typical(wanted), float(error.abs().max()) if margin > 1 and error.numel() else 0.0
        if bits:
            atol = max(1.5 * (step or scale / 2 ** (bits - 2)), peak / margin)
            tolerances.append({"rtol": 0.0, "atol": atol})
            if 0 < peak <= atol:
                bias += _BIAS.format(at=at, limit=abs(float(error.mean())) / margin)
        else:
            bound = limit_for(dtype := saved["dtype"]) * roundings(dtype, saved["terms"]) * torch.finfo(dtype).eps
            seen = float((error.abs() / (wanted.abs() + (scale or 1.0))).max()) if peak else 0.0
            rtol = max(seen / margin, bound / 2) if margin > 1 else math.sqrt(bound)
            tolerances.append({"rtol": rtol, "atol": rtol * (scale or 1.0)})
    shown = [{key: float(f"{value:.3g}") for key, value in tolerance.items()} for tolerance in tolerances]
    return _CLOSE.format(tolerances=shown) + bias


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
