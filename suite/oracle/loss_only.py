"""The oracle for a quantized program whose quantized graph is not at hand."""

import dataclasses
from collections.abc import Mapping

import torch

from etsuite.oracle.finding import Finding, pooled, snr_db
from etsuite.oracle.judge import Oracle, QuantizedReference
from etsuite.oracle.quantized import DB_PER_BIT
from etsuite.oracle.reference import Reference

_ASSUMED_BITS = 8
_OTHER_CALIBRATION_DB = 12.0  # what ranges four times as wide cost


class LossOracle(Oracle):
    """Asks only whether an output is still the float model's. If not, it cannot tell whose fault that is.

    `like` is the same model, quantized anew. Where that loses little, the floor is up to twice as high as usual.
    """

    def __init__(
        self, reference: Reference, precision: str, like: QuantizedReference | None, output_dtypes: Mapping[str, str]
    ) -> None:
        super().__init__(reference, precision, None, output_dtypes)
        self._like = like

    def _judge_output(self, got: list[torch.Tensor], samples: list[int], at: int) -> list[Finding]:
        model = [self._model(n, at) for n in samples]
        findings = [f for f in self._judge_loss(got, model, samples, at, _ASSUMED_BITS) if f.verdict != "pass"]
        return [_of_unknown_origin(finding) for finding in findings] or self._judge_by_likeness(got, model, samples, at)

    def _judge_by_likeness(
        self, got: list[torch.Tensor], model: list[torch.Tensor], samples: list[int], at: int
    ) -> list[Finding]:
        if not self._like or not model[0].is_floating_point() or self._selection(samples[0], at):
            return []
        like = [torch.as_tensor(self._like.runs[n].values[at]) for n in samples]
        if [value.shape for value in like] != [value.shape for value in model]:
            return []
        reached, possible = snr_db(*pooled(got, model)), snr_db(*pooled(like, model))
        if reached >= min(possible - _OTHER_CALIBRATION_DB, 2 * DB_PER_BIT * _ASSUMED_BITS):
            return []
        message = (
            f"the result is {reached:.1f} dB from the float model, and quantizing that anew gives {possible:.1f} dB"
        )
        return [Finding("mismatch", message)]


def _of_unknown_origin(finding: Finding) -> Finding:
    message = finding.message.replace("quantized graph", "result")
    return dataclasses.replace(finding, verdict="mismatch", message=message, in_quantized_graph=False)
