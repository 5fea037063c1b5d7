"""Converts a trial's inputs and outputs, where its program takes and returns integers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from etsuite.flow.definition import Trial
from etsuite.reports.results.record import QuantParams
from etsuite.steps.integer_io import Formats, strip_conversions, to_floats, to_integers


def strip(trial: Trial) -> None:
    assert trial.quantization, "only a quantized program has conversions to strip"
    found, formats = trial.quantization, strip_conversions(trial.program)
    inputs, outputs = _params(formats[0], len(found.inputs)), _params(formats[1], len(found.outputs))
    trial.note_quantization(dataclasses.replace(found, inputs=inputs, outputs=outputs, integer_io=formats))


def quantize_inputs(trial: Trial, sample: Sequence[Any]) -> list[Any]:
    return to_integers(sample, _formats(trial)[0])


def dequantize_outputs(trial: Trial, outputs: Sequence[Any]) -> list[Any]:
    return to_floats(outputs, _formats(trial)[1], trial.reference.native[0])


def _formats(trial: Trial) -> tuple[Formats, Formats]:
    return (trial.quantization and trial.quantization.integer_io) or ({}, {})


def _params(formats: Formats, count: int) -> list[QuantParams | None]:
    return [QuantParams(float(formats[at][0]), int(formats[at][1])) if at in formats else None for at in range(count)]
