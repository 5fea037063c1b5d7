"""Quantization loss by layer, and the layers to leave in float. This side runs the jobs, and imports no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from etsuite.explain.layers.report import FloatLayers, Layer, LayerReport, Range, quantizer_with, render
from etsuite.flow.definition import Stage
from etsuite.pipeline.job import Job, Listener, StageList
from etsuite.reports.results.record import OUT_OF_BOUNDS
from etsuite.workers.pool import Pool

if TYPE_CHECKING:
    from etsuite.flow.definition import Trial

__all__ = ["TARGET_DB", "FloatLayers", "Layer", "LayerReport", "Range", "explain_layers", "render"]

TARGET_DB = 20.0
_RANKING_ALLOWANCE = 3600.0  # seconds: it runs the model twice for each layer, which no case's time limit expects
_MAX_CHECKS = 3
_PROGRESS, _RANKING, _GRAPH_SNR = "layers.progress", "layers.ranking", "layers.graph_snr"


class _Progress(Listener):
    def __init__(self, show: Callable[[str], None], task: str) -> None:
        super().__init__()
        self._show, self._task = show, task

    def stage_started(self, stage: str) -> None:
        self._show(f"{self._task}: {stage}")

    def attached(self, name: str, value: Any) -> None:
        super().attached(name, value)
        if name == _PROGRESS:
            self._show(f"{self._task}: {value}")


def explain_layers(
    pool: Pool,
    job: Job,
    progress: Callable[[str], None] = lambda _: None,
    target_db: float = TARGET_DB,
    came_quantized: bool = False,
) -> LayerReport:
    """Rank the layers of the job's model. If it is under the target, find layers to leave in float, and check them."""
    flow = job.flow
    if flow.quantizer is not None:
        flow = dataclasses.replace(flow, quantizer=partial(_marking_quantizer, flow.quantizer))
    elif not came_quantized:
        how = "quantizes in its own way, with no quantizer=" if flow.quantize else "does not quantize"
        return LayerReport(target_db=target_db, note=f"There is no ranking of layers: {flow.name} {how}.")
    job = dataclasses.replace(job, keep_artifacts=None, require=(), cuts="nothing")
    at = _position(job.stages, "quantize")
    quantize = partial(_quantize_for_ranking, job.stages[at][1])
    ranking = dataclasses.replace(
        job,
        flow=flow,
        stages=(*job.stages[:at], ("quantize", quantize), ("rank", partial(_rank, target_db))),
    )
    listener = _Progress(progress, "ranking layers")
    result = pool.run_once(ranking, allowance=_RANKING_ALLOWANCE, listener=listener)
    if _RANKING not in listener.attachments:
        note = f"There is no ranking of layers: {result.verdict} at {result.stage}: {result.message}"
        return LayerReport(target_db=target_db, note=note)
    report, proposals = listener.attachments[_RANKING]
    check = partial(_check, pool, job, target_db, progress)
    return msgspec.structs.replace(report, float_layers=_first_that_holds(proposals, check, target_db))


def _first_that_holds(
    proposals: list[FloatLayers], check: Callable[[FloatLayers], FloatLayers], target_db: float
) -> FloatLayers | None:
    """Check the smallest. If it runs but falls short, go on to one whose estimate makes up for what it lost."""
    checked, loss = None, 0.0
    fell_short: dict[int, float] = {}
    for proposal in proposals:
        if proposal.estimated_db - loss >= target_db and len(fell_short) < _MAX_CHECKS:
            checked = msgspec.structs.replace(check(proposal), fell_short=dict(fell_short))
            snr = checked.graph_snr_db if checked.verdict == "lowered" else checked.snr_db
            # More layers in float would only hide a fault of the backend.
            if snr is None or snr >= target_db or checked.verdict in OUT_OF_BOUNDS:
                break
            fell_short[len(proposal.layers)], loss = snr, proposal.estimated_db - snr
    return checked


def _check(
    pool: Pool, job: Job, target_db: float, progress: Callable[[str], None], proposal: FloatLayers
) -> FloatLayers:
    """Take the case through the whole flow, with the lines that the user will paste."""
    assert job.flow.quantizer is not None
    flow = dataclasses.replace(job.flow, quantizer=partial(quantizer_with, proposal.setup, job.flow.quantizer))
    at = _position(job.stages, "export") + 1
    stages = (*job.stages[:at], ("measure", _measure_graph), *job.stages[at:])
    listener = _Progress(progress, f"checking with {len(proposal.layers)} in float")
    result = pool.run_once(dataclasses.replace(job, flow=flow, stages=stages), listener=listener)
    return msgspec.structs.replace(
        proposal,
        verdict=result.verdict,
        message=result.message,
        graph_snr_db=listener.attachments.get(_GRAPH_SNR),
        snr_db=result.snr_db,
        reached=result.verdict in ("pass", "fallback", "unmet")
        and result.snr_db is not None
        and result.snr_db >= target_db,
        delegated_ops=sum(result.delegated_ops.values()),
        cpu_ops=sum(result.cpu_ops.values()),
    )


def _position(stages: StageList, name: str) -> int:
    return [known for known, _ in stages].index(name)


def _marking_quantizer(make_quantizer: Callable[[], Any]) -> Any:
    from etsuite.explain.layers.groups import marking

    return marking(make_quantizer())


def _quantize_for_ranking(own: Stage | None, trial: Trial) -> None:
    from etsuite.explain.layers.groups import keeping_float_weights
    from etsuite.pipeline.execute import stage_of

    with keeping_float_weights():
        (own or stage_of(trial, "quantize"))(trial)


def _rank(target_db: float, trial: Trial) -> None:
    from etsuite.explain.layers.ranking import rank

    trial.attach(_RANKING, rank(trial, target_db, partial(trial.attach, _PROGRESS)))


def _measure_graph(trial: Trial) -> None:
    from etsuite.explain.layers.ranking import worst_snr

    assert trial.quantized_reference is not None
    trial.attach(_GRAPH_SNR, worst_snr([run.values for run in trial.quantized_reference.runs], trial.reference.native))
