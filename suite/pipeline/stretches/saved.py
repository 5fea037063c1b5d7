"""A stretch as a case of its own, so that `etsuite explain` can search the passes on a few operators."""

from __future__ import annotations

import dataclasses
import io
from functools import partial
from typing import TYPE_CHECKING

from etsuite.cases.case import STRETCH, Case, Subject
from etsuite.pipeline.job import DEFAULT_STAGES, Job

if TYPE_CHECKING:
    from etsuite.flow.definition import Trial
    from etsuite.pipeline.stretches.cutting import Stretch

WRONG_STRETCHES = "stretches.wrong"  # an attachment: the wrong layer by itself, and then between its neighbours


def save(stretch: Stretch) -> bytes:
    """Return a stretch with its samples. An exported program keeps the metadata of its nodes, and a pickle does not."""
    import torch

    from etsuite.pipeline.stretches.cutting import side_by_side

    module, samples = side_by_side([stretch])
    program, saved = io.BytesIO(), io.BytesIO()
    torch.export.save(torch.export.export(module, samples[0]), program)
    torch.save((program.getvalue(), samples), saved)
    return saved.getvalue()


def job_for(saved: bytes, whole: Job) -> Job:
    """Return the job that takes a saved stretch through the flow. It is as quantized as it is meant to be."""
    case = Case(whole.case.id, partial(_load, saved), tags=frozenset({STRETCH}))
    stages = tuple((name, _leave_as_it_is if name == "quantize" else None) for name, _ in DEFAULT_STAGES)
    return dataclasses.replace(whole, case=case, stages=stages, require=(), cuts="nothing")


def _load(saved: bytes) -> Subject:
    import torch

    program, samples = torch.load(io.BytesIO(saved))
    return Subject(torch.export.load(io.BytesIO(program)).module(check_guards=False), samples)


def _leave_as_it_is(trial: Trial) -> None:
    pass
