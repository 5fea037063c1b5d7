"""The outcome of judging one output, and the error figures that go into the tables."""

import math
from dataclasses import dataclass

import torch

from etsuite.reports.results.record import Verdict

EXACT_DB = 300.0  # JSON has no infinity
_SEVERITY = ("pass", "quant_loss", "imprecise", "mismatch")


@dataclass(frozen=True)
class Finding:
    """What one rule says about one output."""

    verdict: Verdict = "pass"
    message: str = ""
    ratio: float | None = None  # the largest error over its bound
    worst: str = ""  # the worst element, in words
    has_no_margin: bool = False  # it passes bounds that were widened only until it did, so it has no ratio
    output: int | None = None
    in_quantized_graph: bool = False  # that graph has the same fault, before any backend sees it
    unequal_elements: int | None = None  # of those that have no bound: integers, indices, NaN and infinities

    @property
    def passes(self) -> bool:
        """Whether the rule found nothing wrong."""
        return self.verdict == "pass"

    @property
    def rank(self) -> tuple[int, float]:
        """A key by which the worst finding is the largest."""
        return _SEVERITY.index(self.verdict), 1.0 if self.has_no_margin else self.ratio or 0.0


def describe_worst(actual: torch.Tensor, expected: torch.Tensor, badness: torch.Tensor) -> str:
    """Describe the element with the largest `badness`."""
    at = int(badness.reshape(-1).double().argmax())
    index = []
    if actual.dim():
        index = [int(i) for i in torch.unravel_index(torch.tensor(at), actual.shape)]
    got = actual.reshape(-1)[at].item()
    wanted = expected.reshape(-1)[at].item()
    spec = ".9g" if isinstance(got, float) else ""
    return f"at {index}: got {got:{spec}}, expected {wanted:{spec}}"


def wrong_elements(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, what: str) -> Finding:
    """Return a mismatch if the mask `wrong` has any element. `what` names those in the message."""
    count = int(wrong.sum())
    if not count:
        return Finding(ratio=0.0)
    errors = (actual.double() - expected.double()).abs().nan_to_num(math.inf)
    worst = describe_worst(actual, expected, torch.where(wrong, errors, -1.0))
    message = f"{what} differ in {count} of {wrong.numel()} elements"
    return Finding("mismatch", message, worst=worst, unequal_elements=count)


def special_values(actual: torch.Tensor, expected: torch.Tensor) -> Finding:
    """Judge NaN and infinities, which must match by position and sign."""
    same = (actual == expected) | (actual.isnan() & expected.isnan()) | (actual.isfinite() & expected.isfinite())
    return wrong_elements(actual, expected, ~same, "NaN or infinities")


def rms(values: torch.Tensor) -> float:
    """Return the root mean square. The values are scaled first, so that their squares cannot overflow."""
    if not values.numel():
        return 0.0
    peak = float(values.abs().max())
    if not peak:
        return 0.0
    return peak * float((values / peak).square().mean().sqrt())


def snr_db(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the ratio of signal to noise in dB, within plus and minus `EXACT_DB`."""
    signal, noise = rms(expected), rms(actual - expected)
    if noise == 0:
        return EXACT_DB
    if signal == 0:
        return -EXACT_DB
    decibels = 20 * (math.log10(signal) - math.log10(noise))
    return max(-EXACT_DB, min(EXACT_DB, decibels))


def as_vector(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return all the elements of the tensors as one float64 vector."""
    return torch.cat([tensor.double().reshape(-1) for tensor in tensors])


def pooled(*series: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return each series as one float64 vector, keeping the positions that are finite in all of them."""
    vectors = [as_vector(tensors) for tensors in series]
    finite = torch.stack([vector.isfinite() for vector in vectors]).all(0)
    return [vector[finite] for vector in vectors]


def figures(actual: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    """Return the error figures of one output, from two pooled vectors."""
    error = (actual - expected).abs()
    return {
        "snr_db": snr_db(actual, expected),
        "cosine": _cosine(actual, expected),
        "max_error": float(error.max()),
        "mean_error": float(error.mean()),
    }


def worst_figures(of_outputs: list[dict[str, float]]) -> dict[str, float]:
    """Return the worst value of each figure over the outputs."""
    if not of_outputs:
        return {}
    worst_of = {"snr_db": min, "cosine": min, "max_error": max, "mean_error": max}
    return {name: worst(row[name] for row in of_outputs) for name, worst in worst_of.items()}


def _cosine(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual_size, expected_size = rms(actual), rms(expected)
    if not actual_size or not expected_size:
        return float(actual_size == expected_size)
    cosine = float(((actual / actual_size) * (expected / expected_size)).mean())
    return min(cosine, 1.0)
