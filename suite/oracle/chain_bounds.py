"""How far one output of a quantized chain may be from its graph. All sizes are in steps of the output's scale."""

import math

import torch

from etsuite.oracle.finding import rms

_MARGIN = 1.5  # over the furthest of the runs with other roundings
_SHARED_MOVE = 0.25  # of what the furthest element moved, rounded up to whole steps
_NOISE_OF_TIES = 0.6  # steps RMS: what is beyond this has been amplified
_PEAK_OF_NOISE = 4  # times its RMS


class ChainBounds:
    """They start as those of a single operator, and each run with other roundings can widen them.

    In a deep network one tie changes all later roundings. Then the errors are noise, and any element may be its peak.
    """

    def __init__(self, wanted: torch.Tensor, bits: int) -> None:
        centred = wanted - wanted.mean()
        self._signal = centred / (rms(centred) or 1.0)
        self._count, self._bits = wanted.numel(), bits
        self._rms = self._mean = self._gain = self._noise = 0.0  # the largest that any run had
        self._elements = torch.zeros_like(wanted)

    def widen(self, moved: torch.Tensor) -> None:
        """`moved` is how far one run with other roundings is from the graph."""
        self._noise = max(self._noise, rms(moved - moved.mean()) - _NOISE_OF_TIES)
        by_chance = _PEAK_OF_NOISE * self._noise / math.sqrt(self._count)
        self._rms = max(self._rms, rms(moved))
        self._mean = max(self._mean, abs(float(moved.mean())), by_chance)
        # A lean in the larger values alone looks like a gain.
        self._gain = max(self._gain, self._gain_of(moved), by_chance, self._mean / 2)
        self._elements = self._elements.maximum(moved.abs())

    def measure(self, error: torch.Tensor) -> dict[str, tuple[float, float]]:
        """Each size of the error with its bound, under the words that describe it."""
        few = min(1.0, 0.02 + 2 / self._count)  # the share of elements that may be a step off, whatever the runs show
        lean = few + math.sqrt(few / self._count)
        multiplier = 2.0 ** (self._bits - 16)  # one of 16 bits is off by a step at the ends of a 16-bit range
        each_bound = self._element_bounds()
        worst = int((error.abs() / each_bound).argmax())
        return {
            "is {:.3g} steps RMS": (rms(error), math.sqrt(few) + _MARGIN * self._rms),
            "is on average {:.3g} steps": (abs(float(error.mean())), lean + _MARGIN * self._mean),
            "is scaled {:.3g} steps": (self._gain_of(error), lean + multiplier + _MARGIN * self._gain),
            "has an element {:.3g} steps": (abs(float(error[worst])), float(each_bound[worst])),
        }

    def _gain_of(self, error: torch.Tensor) -> float:
        return abs(float((error * self._signal).mean()))

    def _element_bounds(self) -> torch.Tensor:
        """Few runs can miss what moves an element, so each counts as moving a part of what the furthest did."""
        most = round(float(self._elements.max()), 2)
        shared = max(math.ceil(most * _SHARED_MOVE), _PEAK_OF_NOISE * self._noise)
        return 1.25 + _MARGIN * self._elements.clamp(min=min(most, shared))
