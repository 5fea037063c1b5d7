"""The outcome of judging one output, and the error figures that go into the tables."""

import math
from dataclasses import dataclass

import torch

from etsuite.reports.results.record import Verdict

EXACT_DB = 300.0  # JSON has no infinity
_SEVERITY = ("pass", "quant_loss", "imprecise", "mismatch")


@dataclass(frozen=True)
class Finding:
    verdict: Verdict = "pass"
    message: str = ""
    ratio: float | None = None  # the largest error over its bound
    worst: str = ""
    output: int | None = None
    in_quantized_graph: bool = False  # that graph has the same fault, before any backend sees it
    unequal_elements: int | None = None  # of those that have no bound: integers, indices, NaN and infinities

    @property
    def rank(self) -> tuple[int, float]:
        return _SEVERITY.index(self.verdict), self.ratio or 0.0


def element(actual: torch.Tensor, expected: torch.Tensor, badness: torch.Tensor) -> str:
    """The worst element, in words."""
    at = int(badness.reshape(-1).double().argmax())
    index = [int(i) for i in torch.unravel_index(torch.tensor(at), actual.shape)] if actual.dim() else []
    got, wanted = (t.reshape(-1)[at].item() for t in (actual, expected))
    spec = ".9g" if isinstance(got, float) else ""
    return f"at {index}: got {got:{spec}}, expected {wanted:{spec}}"


def wrong_elements(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, what: str) -> Finding:
    if not wrong.any():
        return Finding(ratio=0.0)
    message = f"{what} differ in {int(wrong.sum())} of {wrong.numel()} elements"
    errors = (actual.double() - expected.double()).abs().nan_to_num(math.inf)
    worst = element(actual, expected, torch.where(wrong, errors, -1.0))
    return Finding("mismatch", message, worst=worst, unequal_elements=int(wrong.sum()))


def special_values(actual: torch.Tensor, expected: torch.Tensor) -> Finding:
    """NaN and infinities must match by position and sign."""
    same = (actual == expected) | (actual.isnan() & expected.isnan()) | (actual.isfinite() & expected.isfinite())
    return wrong_elements(actual, expected, ~same, "NaN or infinities")


def rms(values: torch.Tensor) -> float:
    peak = float(values.abs().max()) if values.numel() else 0.0
    return peak * float((values / peak).square().mean().sqrt()) if peak else 0.0


def snr_db(actual: torch.Tensor, expected: torch.Tensor) -> float:
    signal, noise = rms(expected), rms(actual - expected)
    if noise == 0 or signal == 0:
        return EXACT_DB if noise == 0 else -EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 20 * (math.log10(signal) - math.log10(noise))))


def pooled(*series: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each series as one float64 vector, keeping the positions that are finite in all of them."""
    vectors = [torch.cat([t.double().reshape(-1) for t in tensors]) for tensors in series]
    finite = torch.stack([v.isfinite() for v in vectors]).all(0)
    return [v[finite] for v in vectors]


def figures(actual: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    error, norms = (actual - expected).abs(), (rms(actual), rms(expected))
    cosine = float(((actual / norms[0]) * (expected / norms[1])).mean()) if all(norms) else float(norms[0] == norms[1])
    return {
        "snr_db": snr_db(actual, expected),
        "cosine": min(cosine, 1.0),
        "max_error": float(error.max()),
        "mean_error": float(error.mean()),
    }
