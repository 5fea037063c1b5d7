"""`etsuite check`."""

import contextlib
import shlex
from typing import Annotated

import typer

from etsuite.cli.common import Flows, Json, print_json, registry
from etsuite.cli.subjects import find_case
from etsuite.flow.registry import require
from etsuite.pipeline.job import Job
from etsuite.reports.record import Result
from etsuite.reports.text import describe, printable
from etsuite.workers.pool import Pool, Settings


def check(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION|FILE.pt2", help="The model to check.")],
    flow: Flows,
    draws: Annotated[int, typer.Option(min=0, max=1000, help="Also test this many draws like the given inputs.")] = 0,
    seed: Annotated[int, typer.Option(help="Seeds torch before FUNCTION is called.")] = 0,
    timeout: Annotated[float | None, typer.Option(min=0.001, help="Seconds. Default: the flow's limit.")] = None,
    stock: Annotated[bool, typer.Option("--stock", help="Leave torch and ExecuTorch unpatched.")] = False,
    as_json: Json = False,
) -> None:
    """Give the verdict on your own model. FUNCTION() returns (module, inputs) or (module, inputs, dynamic_shapes)."""
    known = registry()
    flows = known.select(flow)
    require(flows)
    results = []
    with contextlib.closing(Pool(flows, Settings(stock=stock, timeout=timeout))) as pool:
        pool.supervisor(flows[0], stock)  # it imports the backend while the user's file is imported here
        case = find_case(target, draws)
        for chosen in flows:
            result = pool.run(Job(case, chosen, seed))
            options = [
                f"--{name}={value}" for name, value in (("draws", draws), ("seed", seed), ("timeout", timeout)) if value
            ]
            words = ["etsuite", "check", target, "--flow", known.spec_of(chosen), *options, *["--stock"] * stock]
            result.command = shlex.join(words)
            results.append(result)
            if not as_json:
                typer.echo(_report(result))
    if as_json:
        print_json(results)
    raise typer.Exit(int(any(result.fails_run for result in results)))


def _report(result: Result) -> str:
    head = printable(f"{result.verdict}: {result.case} on {result.flow}")
    lines = (
        [describe(result)] if result.fails_run else [head, *[printable(f"  {result.message}")] * bool(result.message)]
    )
    figures = {"SNR (dB)": result.snr_db, "cosine": result.cosine, "max error": result.max_error}
    figures |= {"error / bound": result.bound_ratio, **result.metrics}
    facts = {
        "evidence": result.evidence,
        "figures": ", ".join(f"{name} {value:.6g}" for name, value in figures.items() if value is not None),
        "delegated": _listed(result.delegated_ops),
        "on the CPU": _listed(result.cpu_ops),
        "evaluated in eager": ", ".join(result.eager_ops),
        "quantized operators": ""
        if result.quantized_ops is None
        else f"{result.quantized_ops}, {result.float_ops} left in float",
    }
    return "\n".join([*lines, *(printable(f"  {name}: {text}") for name, text in facts.items() if text)])


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(name if number == 1 else f"{name} x{number}" for name, number in counts.items())
