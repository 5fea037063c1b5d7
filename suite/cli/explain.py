"""`etsuite explain`. It imports torch only once it runs, so that `etsuite --help` stays quick."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from etsuite.cases.case import CAME_QUANTIZED
from etsuite.cli.common import UNCHECKED, Json, one_flow, print_json, prints_to_stderr, width
from etsuite.cli.progress import Progress
from etsuite.cli.subjects import find_case
from etsuite.explain import explanation as report
from etsuite.explain.cpu import jobs as cpu
from etsuite.explain.culprit.dump import Dump
from etsuite.explain.culprit.find import find_culprit
from etsuite.explain.layers import jobs as layers
from etsuite.flow.registry import UsageError, require
from etsuite.pipeline.job import Job, Listener
from etsuite.pipeline.stretches.saved import WRONG_STRETCHES
from etsuite.recognise.recogniser import Recogniser
from etsuite.reports.catalogue.faults import load_catalogue
from etsuite.reports.render import faults_text
from etsuite.reports.results.record import FAILING, STAGES, Result
from etsuite.reports.results.text import count, printable_lines
from etsuite.workers.pool import Pool, Settings


def explain(
    target: Annotated[str, typer.Argument(metavar="CASE_ID|FILE.py:FUNCTION|FILE.pt2", help="The case to explain.")],
    flow: Annotated[str, typer.Option(metavar="NAME", help="The flow to run it on.")],
    seed: Annotated[int, typer.Option(help="The seed of the run in which it failed.")] = 0,
    draws: Annotated[int, typer.Option(min=0, max=1000, help="Also test this many draws like the given inputs.")] = 0,
    timeout: Annotated[
        float | None, typer.Option(min=0.001, metavar="SECONDS", help="The limit for one run. Default: by its size.")
    ] = None,
    target_snr: Annotated[
        float, typer.Option(metavar="DB", help="What a quantized model should reach with some layers in float.")
    ] = layers.TARGET_DB,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the graph after each pass, and the backend's files.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Name the pass, visitor or layer behind a failure, and say why operators stayed on the CPU."""
    with prints_to_stderr(as_json):
        flows, catalogue = [one_flow(flow, "Explain")], load_catalogue()
    if not math.isfinite(target_snr):
        raise UsageError(f"--target-snr {target_snr}: give a number of decibels, such as 30.")
    require(flows)
    progress = Progress()
    pool = Pool(flows, Settings(timeout=timeout), progress.tick)
    with prints_to_stderr(as_json), contextlib.closing(pool), contextlib.closing(progress):
        pool.supervisor(flows[0], False)  # it imports the backend while the case is imported here
        job = Job(find_case(target, draws), flows[0], seed)
        folder = Dump(dump) if dump else None
        progress.show(f"starting {job.flow.name}")
        result = pool.run_once(dataclasses.replace(job, cuts="also_float"), listener=progress)
        progress.close()
        typer.echo(report.heading(result), err=as_json)
        stretches = progress.attachments.get(WRONG_STRETCHES, ())
        explanation = find_culprit(pool, job, result, progress.show, folder.write if folder else None, stretches)
        if folder:
            for name, data in explanation.files.items():
                folder.write(name, data)
        left, ranking = [], None
        if not result.layer:  # each takes runs of the whole model, and neither says more about a wrong layer
            left = _left_on_cpu(pool, job, result, progress.show)
            ranking = _ranking(pool, job, result, progress.show, target_snr)
        fault = Recogniser(catalogue, pool).name_fault(job, result, lambda: progress.show("looking for a known fault"))

    if as_json:
        print_json(_document(result, explanation, left, ranking))
    else:
        known = "\n".join(faults_text.recognised(fault)) if fault else ""
        sections = [known, layers.render(ranking) if ranking else "", cpu.render(left)]
        if folder:
            sections.append(f"Wrote {count(len(folder.written), 'file')} to {folder.folder}.")
        texts = ["\n".join(printable_lines(section)) for section in sections if section]
        typer.echo("\n\n".join([report.render(result, explanation, width()), *texts]))
    if result.verdict in ("lowered", "unsupported"):
        raise typer.Exit(UNCHECKED)
    raise typer.Exit(int(result.verdict in FAILING))


def _ranking(
    pool: Pool, job: Job, result: Result, progress: Callable[[str], None], target_db: float
) -> layers.LayerReport | None:
    """Rank the layers by their loss, if the model was quantized: by the flow, or before it came."""
    came_quantized = CAME_QUANTIZED in result.tags
    if result.stage not in STAGES[STAGES.index("export") + 1 :] or not (job.flow.quantize or came_quantized):
        return None
    return layers.explain_layers(pool, job, progress, target_db, came_quantized)


def _left_on_cpu(pool: Pool, job: Job, result: Result, progress: Callable[[str], None]) -> list[cpu.LeftOnCpu]:
    """It takes a run of its own, since the verdict must come from one that nothing watched."""
    if not result.cpu_ops or not job.flow.is_delegated:
        return []
    progress("asking the partitioner about what it left on the CPU")
    lowering, listener = dataclasses.replace(job, stages=job.stages[: STAGES.index("lower") + 1]), Listener()
    pool.run_once(cpu.with_reasons(lowering), fresh=True, allowance=result.seconds, listener=listener)
    return cpu.left_on_cpu(listener.attachments)


def _document(
    result: Result, explanation: report.Explanation, left: Any, ranking: layers.LayerReport | None
) -> dict[str, Any]:
    return {
        **{
            name: getattr(result, name)
            for name in ("case", "flow", "verdict", "stage", "message", "snr_db", "fault", "layer")
        },
        **{name: value for name, value in msgspec.structs.asdict(explanation).items() if name != "files"},
        "left_on_cpu": left,
        "layers": ranking.layers if ranking else [],
        "float_layers": ranking.float_layers if ranking else None,
        "layers_note": ranking.note if ranking else "",
    }
