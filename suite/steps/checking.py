"""The comparisons that a repro script makes in the oracle's place."""

from collections.abc import Mapping, Sequence
from typing import Any


def check_close(
    actual: Sequence[Any],
    expected: Sequence[Any],
    tolerances: Sequence[Any],
    biases: Mapping[int, float],
    rms: Mapping[int, float],
) -> None:
    """There is a tolerance for each output. `biases` and `rms` hold the largest mean and RMS errors of some."""
    import torch

    assert len(actual) == len(expected), f"got {len(actual)} outputs, expected {len(expected)}"
    for got, wanted, tolerance in zip(actual, expected, tolerances, strict=True):
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance)
    for at, limit in biases.items():
        bias = (actual[at] - expected[at]).mean().abs()
        assert bias <= limit, f"the mean error is {bias:.3g}"
    for at, limit in rms.items():
        error = (actual[at] - expected[at]).square().mean().sqrt()
        assert error <= limit, f"the RMS error is {error:.3g}"


def check_loss(actual: Sequence[Any], expected: Sequence[Any], floor: float, parts: Mapping[int, list[int]]) -> None:
    """For an output that was joined, `parts` holds the number of the part that each element came from."""
    import torch

    for at, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == wanted.shape, f"got the shape {got.shape}, expected {wanted.shape}"
        got, wanted, numbers = got.double().flatten(), wanted.double().flatten(), torch.tensor(parts.get(at, []))
        masks = [numbers == number for number in numbers.unique()] if len(numbers) == len(got) else []
        for chosen in (slice(None), *masks):
            error = (got[chosen] - wanted[chosen]).norm()
            snr = 20 * torch.log10(wanted[chosen].norm() / error)
            assert not error or snr >= floor, f"quantized, it is {snr:.1f} dB from the float model"
