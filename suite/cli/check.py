"""`etsuite check`."""

import contextlib
import dataclasses
import enum
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from etsuite.cases.case import Case
from etsuite.cli.common import UNCHECKED, Flows, Json, print_json, prints_to_stderr, registry
from etsuite.cli.subjects import find_case
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError, require
from etsuite.pipeline.job import DEFAULT_STAGES, Job, Listener
from etsuite.pipeline.shipped.files import flaw_of
from etsuite.recognise.recogniser import Recogniser
from etsuite.reports.catalogue.faults import load_catalogue
from etsuite.reports.results.record import Result
from etsuite.reports.results.requirements import parse_goal
from etsuite.reports.results.text import (
    count,
    first_line,
    marked_verdict,
    outcome_in_words,
    printable,
    printable_lines,
    quantized_share,
)
from etsuite.reports.store.folder import RunWriter
from etsuite.workers.pool import Pool, Settings

TracebackStyle = enum.StrEnum("TracebackStyle", ["auto", "long", "short", "line", "native", "no"])


def check(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION|FILE.pt2|FILE.pte", help="The model to check.")],
    flow: Flows,
    draws: Annotated[int, typer.Option(min=0, max=1000, help="Also test this many draws like the given inputs.")] = 0,
    seed: Annotated[int, typer.Option(help="Seeds torch before FUNCTION is called.")] = 0,
    timeout: Annotated[float | None, typer.Option(min=0.001, help="Seconds. Default: by the model's size.")] = None,
    requirements: Annotated[
        list[str] | None,
        typer.Option("--require", metavar="'METRIC>=X'", help="A right program that misses it is `unmet`. Repeatable."),
    ] = None,
    stock: Annotated[bool, typer.Option("--stock", help="Leave torch and ExecuTorch unpatched.")] = False,
    as_json: Json = False,
    report_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the run there, for `etsuite report` and `etsuite diff`.")
    ] = None,
    tb: Annotated[TracebackStyle, typer.Option(help="How much of a traceback to show.")] = TracebackStyle.auto,
    reference: Annotated[
        str, typer.Option(metavar="FILE.py:FUNCTION", help="For a .pte: the model that it is judged against.")
    ] = "",
    data: Annotated[
        Path | None, typer.Option(metavar="FILE.ptd", help="For a .pte: its weights. Default: the .ptd beside it.")
    ] = None,
) -> None:
    """Give the verdict on your own model. FUNCTION() returns (module, inputs), and maybe kwargs and dynamic_shapes."""
    from etsuite.plugin.failure_text import can_be_explained, explain_command

    given = {"reference": reference, "data": data, "draws": draws, "seed": seed, "timeout": timeout}
    options = [f"--{name}={value}" for name, value in given.items() if value] + (["--stock"] if stock else [])
    required = _read_requirements(requirements or [])
    options += [f"--require={requirement}" for requirement in required]
    if reference:
        flaw = flaw_of(Path(target), ".pte") or (data and flaw_of(data, ".ptd"))
        if flaw:
            raise UsageError(flaw)
    elif data:
        raise UsageError("--data is for a .pte, which needs --reference too")
    results = []
    with prints_to_stderr(as_json), contextlib.ExitStack() as stack:
        known = registry()
        flows, catalogue = known.select(flow), load_catalogue()
        require(flows)
        pool = stack.enter_context(contextlib.closing(Pool(flows, Settings(stock=stock, timeout=timeout))))
        recogniser = Recogniser(catalogue, pool)
        pool.supervisor(flows[0], stock)  # it imports the backend while the user's file is imported here
        started = time.monotonic()
        case, stages = find_case(reference or target, draws), DEFAULT_STAGES
        if reference:
            from etsuite.pipeline.shipped.stages import shipped_stages

            case = dataclasses.replace(case, id=Path(target).name)
            stages = shipped_stages(Path(target).absolute(), data and data.absolute())
        writer = _begin_run(report_dir, case, flows, seed) if report_dir else None
        for chosen in flows:
            progress = _Progress(chosen, started)
            progress.stage_started("starting")
            job = Job(case, chosen, seed, stages, require=required)
            result = pool.run(job, listener=progress)
            recogniser.name_fault(job, result, progress.will_look_for_fault)
            result.command = shlex.join(["etsuite", "check", target, "--flow", known.spec_of(chosen), *options])
            explain = "" if reference else explain_command(target, known.spec_of(chosen), seed)
            result.explain_command = explain if can_be_explained(result) else ""
            results.append(result)
            if writer:
                writer.add(result)
            if not as_json:
                typer.echo(_report(result, tb, explain))
        for warning in sorted(pool.warnings):
            typer.echo(printable(warning), err=True)
        if writer:
            _finish_run(writer, pool, time.monotonic() - started)
    if as_json:
        print_json(results)
    raise typer.Exit(_exit_code(results))


def _read_requirements(texts: Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(str(parse_goal(text)) for text in texts)
    except ValueError as error:
        raise UsageError(f"--require: {error}") from None


def _exit_code(results: Sequence[Result]) -> int:
    """Return 0 only if the model ran on every flow, and was right."""
    if any(result.fails_run for result in results):
        return 1
    unchecked = [result.flow for result in results if result.verdict in ("lowered", "unsupported")]
    if unchecked:
        typer.echo(printable(f"Nothing shows that the model is right on {', '.join(unchecked)}."), err=True)
        return UNCHECKED
    return 0


class _Progress(Listener):
    def __init__(self, flow: TestFlow, started: float) -> None:
        super().__init__()
        self._flow, self._started = flow, started

    def stage_started(self, stage: str) -> None:
        if stage != "quantize" or self._flow.quantize:
            self._say(stage)

    def will_run_again(self, first: Result) -> None:
        self._say(f"{outcome_in_words(first)}: {first_line(first.message)}")
        self._say("running it again, to see whether the failure repeats")

    def will_look_for_fault(self) -> None:
        self._say("trying parts of the model, to see whether the fault is a known one")

    def _say(self, text: str) -> None:
        typer.echo(f"{time.monotonic() - self._started:5.0f} s  {self._flow.name}: {text}", err=True)


def _begin_run(folder: Path, case: Case, flows: Sequence[TestFlow], seed: int) -> RunWriter:
    from etsuite.plugin import provenance

    info = provenance.new_run(shlex.join(["etsuite", *sys.argv[1:]]), seed, flows)
    info.plan, info.packages = {flow.name: [case.id] for flow in flows}, provenance.packages(flows)
    info.narrowed_by = [case.id]
    return RunWriter(folder, info)


def _finish_run(writer: RunWriter, pool: Pool, seconds: float) -> None:
    from etsuite.reports.render.page import write_reports

    info = writer.info
    info.seconds, info.shortcuts, info.warnings = round(seconds, 2), sorted(pool.shortcuts), sorted(pool.warnings)
    write_reports(writer.finish())
    typer.echo(printable(f"Results and tables: {writer.folder}"), err=True)


def _report(result: Result, style: str, explain: str) -> str:
    from etsuite.plugin.failure_text import failure_text

    if result.fails_run:
        return "\n".join([failure_text(result, style, explain), *_facts(result)])
    lines = [printable(f"{marked_verdict(result)}: {result.case} on {result.flow}")]
    lines += [f"  {line}" for line in printable_lines(result.message)]
    if result.left_in_float:
        lines.append("  The quantizer left the whole model in float, so this shows no support for quantization.")
    lines += [printable(f"  not checked: {sentence}") for sentence in result.unchecked]
    lines += _facts(result)
    if explain and (result.cpu_ops or result.quantized_ops):
        questions = {"the loss by layer": result.quantized_ops, "why operators stay on the CPU": result.cpu_ops}
        lines.append(
            printable(f"  to see {' and '.join(text for text, asked in questions.items() if asked)}: {explain}")
        )
    return "\n".join(lines)


def _facts(result: Result) -> list[str]:
    figures = {"SNR (dB)": result.snr_db, "cosine": result.cosine, "max error": result.max_error}
    figures |= {"error / bound": result.bound_ratio, **result.metrics}
    size = [] if result.pte_bytes is None else [count(result.pte_bytes, "byte"), count(result.delegates, "delegate")]
    facts = {
        "evidence": "" if result.fails_run and result.evidence == "none" else result.evidence,
        "run by": result.runner,
        "figures": ", ".join(f"{name} {value:.6g}" for name, value in figures.items() if value is not None),
        "program": ", ".join(size),
        "backends": ", ".join(result.backends),
        "delegated": _listed(result.delegated_ops),
        "on the CPU": _listed(result.cpu_ops) or ("nothing" if result.delegates else ""),
        "evaluated in eager": ", ".join(result.eager_ops),
        "quantization": "" if result.quantized_ops is None else quantized_share(result),
        "judged one by one": count(result.stretches, "layer") if result.stretches else "",
        "etsuite's own error": "" if result.suite_fault else result.suite_error,  # `describe` shows it for a fault
    }
    return [printable(f"  {name}: {text}") for name, text in facts.items() if text]


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(name if number == 1 else f"{name} x{number}" for name, number in counts.items())
