"""What the commands on stored runs share: they load runs, and choose a baseline just as a run under way does."""

import contextlib
import difflib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from etsuite.cli.common import warn
from etsuite.flow.definition import TestFlow
from etsuite.flow.options import SEPARATOR
from etsuite.flow.registry import Registry
from etsuite.reports.baseline.accepted import baseline_of_run, choose_baseline, holds_a_run, load_baseline
from etsuite.reports.baseline.diff import Diff, diff_against
from etsuite.reports.results.record import ReportError
from etsuite.reports.results.text import some
from etsuite.reports.store.folder import Run, gc_paused, load_run

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")]
WholeJson = Annotated[bool, typer.Option("--json", help="Print JSON, with every row.")]


@contextlib.contextmanager
def holding_large_runs() -> Iterator[None]:
    """Wrap a command that loads whole runs: pause the garbage collector, and report a lack of memory."""
    try:
        with gc_paused():
            yield
    except MemoryError:
        raise ReportError("there is too little memory for these runs. Give fewer at a time, or free some.") from None


def load(folder: Path, lean: bool = True) -> Run:
    """Load a run, and print its warnings."""
    run = load_run(folder, lean=lean)
    warn(run.warnings)
    return run


def load_run_or_path(path: Path, lean: bool = True) -> Run | Path:
    """Load a baseline's run. Expectations stay a path, since which of them hold depends on the run that they meet."""
    if path.exists() and not holds_a_run(path):
        return path
    return load(path, lean)


def diff_stored(old: Run | Path | None, new: Run, flows: Sequence[str] = ()) -> Diff:
    """Hold a run against `old`: a run, the path of expectations, or None for the flows' own.

    `flows` has the values of --flow.
    """
    version = new.info.packages.get("executorch", "")
    runs, given = [new], None
    if isinstance(old, Run):
        runs, given = [new, old], baseline_of_run(old)
    elif old:
        given = load_baseline([old], version, given_by_user=True)
    names = [stored_flow(name.strip(), *runs) for value in flows for name in value.split(",")]
    return diff_against(choose_baseline(given, _own_expectations(new), version), new, names)


def stored_flow(name: str, *runs: Run) -> str:
    """Return the name under which one of the runs holds a flow. `name` may be an alias, and in any letter case."""
    held = {flow.casefold(): flow for run in runs for flow in _flows_of(run)}
    if name.casefold() in held:
        return held[name.casefold()]
    plain, separator, options = name.casefold().partition(SEPARATOR)
    if plain in _installed():
        spelled_out = _installed()[plain].name.casefold() + separator + options
        if spelled_out in held:
            return held[spelled_out]
    nearest = difflib.get_close_matches(name.casefold(), held, n=len(held) or 1, cutoff=0)
    others = some(held[flow] for flow in nearest) or "none"
    raise ReportError(f"{runs[0].folder} has no flow {name}. It has {others}.")


def _flows_of(run: Run) -> list[str]:
    return sorted({result.flow for result in run.results})


def _own_expectations(run: Run) -> list[Path]:
    """An installed flow knows where its file is on this machine. For any other, the run says where it was."""
    paths = []
    for name in _flows_of(run):
        flow = _installed().get(name.casefold().partition(SEPARATOR)[0])
        path = flow.expectations if flow else run.info.expectations.get(name)
        if path and Path(path).exists():
            paths.append(Path(path))
    return paths


@functools.cache
def _installed() -> dict[str, TestFlow]:
    """Return the flows of the entry points, by their names and aliases."""
    return {name.casefold(): flow for flow in Registry().flows.values() for name in (flow.name, *flow.aliases)}
