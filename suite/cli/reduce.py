"""`etsuite reduce`. It imports torch only once it runs, so that `etsuite --help` stays quick."""

import os
import shlex
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from etsuite.reports.results.text import count, printable


def register(app: typer.Typer) -> None:
    app.command()(reduce)


def reduce(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION|FILE.pt2|CASE_ID", help="The case that fails.")],
    flow: Annotated[str, typer.Option(metavar="NAME", help="The flow that it fails on.")],
    out: Annotated[Path, typer.Option(help="The script to write. A .md report goes beside it.")] = Path("repro.py"),
    seed: Annotated[int, typer.Option(help="The seed of the run in which it failed.")] = 0,
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Stop after this much shrinking.")] = 150,
    timeout: Annotated[
        float | None, typer.Option(min=0.1, metavar="SECONDS", help="The limit for one attempt. Default: the flow's.")
    ] = None,
) -> None:
    """Shrink a failing case to a few operators, and write a script and a bug report. Exits 1 if no script shows it."""
    from etsuite.cli.common import one_flow
    from etsuite.cli.subjects import find_case
    from etsuite.flow.registry import require
    from etsuite.reports.store.files import writing

    started = time.monotonic()
    require(flows := [one_flow(flow, "Reduce")])
    _check_out(out, [target, flow])
    case = find_case(target)

    from etsuite.reduce.bug_report import findings, render_report
    from etsuite.reduce.reduction import NotReduced, Reducer
    from etsuite.reduce.verify import verify

    def say(text: str) -> None:
        typer.echo(printable(f"{time.monotonic() - started:5.0f} s  {text}"), err=True)

    say(f"running {case.id} on {flows[0].name}")
    try:
        with closing(Reducer(flows[0], timeout=timeout, say=say)) as reducer:
            reduction = reducer.reduce(case, seed, budget)
    except NotReduced as reason:
        typer.echo(printable(str(reason)))
        raise typer.Exit(1) from None
    script = reduction.write_script(out)
    say(f"running the script, after {count(reduction.attempts, 'attempt')}")
    verification = verify(out, reduction.result, flows[0].env(), reduction.timeout)
    with writing(report := out.with_suffix(".md")):
        report.write_text(render_report(reduction, out, script, verification), encoding="utf-8")
    say("done")

    lines = findings(reduction, script, verification)
    if verification.problem:
        again = shlex.join(["etsuite", "check", f"{out}:case", "--flow", flow])
        lines += [*(f"    {line}" for line in verification.output.splitlines()), f"To see the failure: {again}"]
    files = [out, report, *([out.with_suffix(".pt")] if script.stored else []), *reduction.write_compiler_report(out)]
    typer.echo("\n".join(map(printable, [*lines, f"Wrote {', '.join(map(str, files))}"])))
    raise typer.Exit(int(bool(verification.problem)))


def _check_out(out: Path, sources: list[str]) -> None:
    """Before the search, and not after it."""
    from etsuite.flow.registry import UsageError

    if out.suffix != ".py" or out.is_dir():
        raise UsageError(f"--out {out}: name a Python file, such as repro.py")
    if any(Path(source.rpartition(":")[0]).resolve() == out.resolve() for source in sources):
        raise UsageError(f"--out {out} would overwrite the file that is being read. Choose another name.")
    folder = next(folder for folder in out.absolute().parents if folder.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"--out {out}: nothing can be written in {folder}. Choose a place that can.")
