"""The oracle for a quantized program whose quantized graph is not at hand."""

import dataclasses
from collections.abc import Mapping

import torch

from etsuite.oracle.finding import Finding, pooled, snr_db
from etsuite.oracle.judge import Oracle
from etsuite.oracle.quantized import DB_PER_BIT, Samples
from etsuite.oracle.quantized_reference import QuantizedReference
from etsuite.oracle.reference import Reference

_ASSUMED_BITS = 8
_OTHER_CALIBRATION_DB = 12.0  # what ranges four times as wide cost
_HIGHEST_FLOOR_DB = 2 * DB_PER_BIT * _ASSUMED_BITS


class LossOracle(Oracle):
    """Asks only whether an output is still the float model's. If not, it cannot tell whose fault that is.

    `like` is the same model, quantized anew. Where that loses little, the floor is up to twice as high as usual.
    """

    def __init__(
        self, reference: Reference, precision: str, like: QuantizedReference | None, output_dtypes: Mapping[str, str]
    ) -> None:
        super().__init__(reference, precision, None, output_dtypes)
        self._like = like

    def _judge_output(self, got: Samples, samples: list[int], output: int) -> list[Finding]:
        findings = self._judge_loss(got, samples, output, _ASSUMED_BITS)
        failures = [_of_unknown_origin(finding) for finding in findings if not finding.passes]
        return failures or self._judge_by_likeness(got, samples, output)

    def _judge_by_likeness(self, got: Samples, samples: list[int], output: int) -> list[Finding]:
        """Fail an output that loses much more than the same model does when it is quantized anew."""
        model = self._models(samples, output)
        if not self._like or not model[0].is_floating_point() or self._selection(samples[0], output):
            return []
        like = [torch.as_tensor(self._like.runs[sample].values[output]) for sample in samples]
        if [value.shape for value in like] != [value.shape for value in model]:
            return []
        reached = snr_db(*pooled(got, model))
        possible = snr_db(*pooled(like, model))
        if reached >= min(possible - _OTHER_CALIBRATION_DB, _HIGHEST_FLOOR_DB):
            return []
        message = (
            f"the result is {reached:.1f} dB from the float model, and quantizing that anew gives {possible:.1f} dB"
        )
        return [Finding("mismatch", message)]


def _of_unknown_origin(finding: Finding) -> Finding:
    """Return a finding of loss as a mismatch, which does not blame the quantizer."""
    message = finding.message.replace("quantized graph", "result")
    return dataclasses.replace(finding, verdict="mismatch", message=message, in_quantized_graph=False)
