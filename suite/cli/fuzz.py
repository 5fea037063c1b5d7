"""`etsuite fuzz`. It imports torch only once it runs, so that `etsuite --help` stays quick."""

import contextlib
import importlib.metadata
import math
import signal
from pathlib import Path
from typing import Annotated

import typer

from etsuite.cli.common import INTERRUPTED, UNCHECKED, one_flow, width
from etsuite.cli.progress import Progress
from etsuite.flow.registry import UsageError, require
from etsuite.graphs.ids import OPTIONS
from etsuite.reach.reads import watch_reads
from etsuite.reports.catalogue.faults import load_catalogue
from etsuite.reports.results.text import printable
from etsuite.reports.store.files import locked, writing


def fuzz(
    flow: Annotated[str, typer.Option(metavar="NAME", help="The flow to test.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or that of a run to go on with.")],
    graphs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many graphs in all.")] = None,
    minutes: Annotated[float | None, typer.Option(metavar="M", help="Start no graph after this long in all.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=10**12, metavar="N", help="Each seed has graphs of its own.")] = 0,
    jobs: Annotated[int, typer.Option("-n", "--jobs", min=1, max=256, metavar="JOBS", help="Graphs at a time.")] = 1,
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Give the inputs a dynamic batch.")] = False,
    channels_last: Annotated[bool, typer.Option("--channels-last", help="Give channels_last inputs.")] = False,
    float16: Annotated[bool, typer.Option("--float16", help="Use half precision.")] = False,
    large: Annotated[bool, typer.Option("--large", help="Use sizes that a compiler has to cut up.")] = False,
    calls: Annotated[bool, typer.Option("--calls", help="Run generated calls of single operators instead.")] = False,
    reached: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A run with --et-coverage: favour the lines that it missed.")
    ] = None,
    in_order: Annotated[bool, typer.Option("--in-order", help="Run every graph: avoid none and favour none.")] = False,
    timeout: Annotated[
        float | None, typer.Option(min=0.1, metavar="SECONDS", help="The limit for one graph. Default: the flow's.")
    ] = None,
) -> None:
    """Run generated networks, and write a script and a bug report for each cause of failure. Exits 1 for a new one."""
    if graphs is None and minutes is None:
        raise UsageError("say when to stop, with --graphs N or --minutes M")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes {minutes}: give a number above 0")
    switches = dict(zip(OPTIONS, (dynamic, channels_last, float16, large), strict=True))
    if calls and any(switches.values()):
        raise UsageError("--calls chooses sizes, layouts and dtypes by itself. Leave out the options for networks.")
    watch_reads()  # a file that the flow reads must not change either, if the run is to go on later
    chosen = one_flow(flow, "Fuzz")
    require([chosen])

    from etsuite.fuzz.state import CALLS, Settings, open_state
    from etsuite.reach.store import load_parts
    from etsuite.reach.summary import combine

    catalogue = load_catalogue()
    lines = combine(load_parts(reached)).lines if reached else {}
    options = tuple(name for name, is_on in switches.items() if is_on)
    if calls:
        options = (CALLS,)
    versions = {name: importlib.metadata.version(name) for name in ("executorch", "torch")}
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with locked(out):
        state = open_state(out, Settings(chosen.name, seed, options, versions))

        from etsuite.fuzz import summary
        from etsuite.fuzz.campaign import Campaign, CannotFuzz, Plan

        plan = Plan(graphs or math.inf, 60 * (minutes or math.inf), jobs, not in_order, lines, timeout)
        ending = ""
        try:
            with contextlib.closing(Progress(quiet_seconds=15)) as progress:
                campaign = Campaign(chosen, state, plan, catalogue, out, progress.show)
                progress.show(f"resuming after {summary.progress(state)}" if state.graphs else f"starting {chosen}")
                campaign.run()
        except KeyboardInterrupt:
            ending = "Stopped. The same command goes on from here."
        except CannotFuzz as reason:
            ending = f"Stopped, since the graphs do not come as far as the backend: {reason}"
    typer.echo("\n".join(filter(None, [summary.terminal(state, out, width()), printable(ending)])))
    if ending:
        raise typer.Exit(INTERRUPTED)
    if summary.new_causes(state):
        raise typer.Exit(1)
    if summary.unchecked(state):
        raise typer.Exit(UNCHECKED)
