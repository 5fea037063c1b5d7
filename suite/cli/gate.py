"""The commands that hold a run against a baseline, or make one: `etsuite diff`, `accept` and `expect`."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from etsuite.cli.common import Verbose, print_json, row_limit, warn, width
from etsuite.cli.stored import Runs, WholeJson, diff_stored, load, load_run_or_path, stored_flow
from etsuite.reach.store import copy_parts
from etsuite.reports.baseline.diff import Diff, next_baseline
from etsuite.reports.baseline.entries import Entry
from etsuite.reports.baseline.figures import load_thresholds
from etsuite.reports.catalogue.faults import load_catalogue
from etsuite.reports.render.diff import diff_json, diff_text
from etsuite.reports.render.layout import ROWS, Table
from etsuite.reports.render.side_by_side import side_by_side
from etsuite.reports.results.text import printable
from etsuite.reports.store.folder import Run, save_run, why_partial

OnlyFlows = Annotated[
    list[str] | None, typer.Option("--flow", metavar="NAME[,NAME...]", help="Compare only these flows.")
]


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD[:FLOW]", help="The earlier run's folder, or expectations.")],
    new: Annotated[Path, typer.Argument(metavar="NEW[:FLOW]", help="The later run's folder.")],
    verbose: Verbose = False,
    as_json: WholeJson = False,
    flow: OnlyFlows = None,
) -> None:
    """Show what changed between two runs, by cause. Exits 1 if anything regressed, or if a run is partial.

    With two different flows, as RUN:FLOW RUN:FLOW, show them side by side. That exits 1 only if a run is partial.
    """
    old, old_flow = _folder_and_flow(old)
    new, new_flow = _folder_and_flow(new)
    if bool(old_flow) != bool(new_flow) or (old_flow and flow):
        raise typer.BadParameter("name a flow for both runs, as RUN:FLOW RUN:FLOW, or for neither, or use --flow")
    after = load(new)
    if not old_flow:
        _exit_with(diff_stored(load_run_or_path(old), after, flow or []), verbose, as_json)

    before = after if new == old else load(old)
    old_flow, new_flow = stored_flow(old_flow, before), stored_flow(new_flow, after)
    if old_flow.casefold() == new_flow.casefold():
        _exit_with(diff_stored(before, after, [new_flow]), verbose, as_json)

    sides = side_by_side((before, old_flow), (after, new_flow))
    if as_json:
        print_json(sides.as_dict())
    else:
        typer.echo(sides.terminal(width(), row_limit(verbose)))
    raise typer.Exit(int(bool(sides.gaps)))


def _exit_with(found: Diff, verbose: bool, as_json: bool) -> NoReturn:
    if as_json:
        print_json(diff_json(found))
    else:
        typer.echo(diff_text(found, width(), row_limit(verbose)))
    raise typer.Exit(int(found.regressed))


def accept(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    out: Annotated[Path, typer.Option(help="A new folder for the next baseline.")],
    baseline: Annotated[
        Path | None, typer.Option(help="The last baseline's folder, or expectations. Default: the flows' own.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Accept what regressed. A partial run is still refused.")
    ] = False,
    flow: OnlyFlows = None,
    verbose: Verbose = False,
    as_json: WholeJson = False,
) -> None:
    """Judge a run as diff does, and if nothing regressed, write the next baseline. Exits 1 if it writes none.

    A case that the run did not check keeps its old result, and a figure that slipped a little keeps its old value.
    """
    old = load_run_or_path(baseline, lean=False) if baseline else None
    found = diff_stored(old, load(run, lean=False), flow or [])
    can_be_forced = not why_partial(found.run) and not found.changes["suite_fault"]
    accepted = can_be_forced and (force or not found.regressed)
    if accepted:
        save_run(next_baseline(old if isinstance(old, Run) else None, found, out))
        copy_parts([run], out)  # so that the baseline can be the base of --et-changed
    if as_json:
        print_json(diff_json(found) | {"accepted": accepted})
    else:
        typer.echo(diff_text(found, width(), row_limit(verbose)))
        if accepted:
            typer.echo(printable(f"Accepted. The next baseline is in {out}"))
        elif can_be_forced:
            typer.echo("Not accepted. If these changes are meant, add --force.")
        else:
            typer.echo("Not accepted. A partial run, or one in which etsuite itself failed, never is.")
    raise typer.Exit(0 if accepted else 1)


def _folder_and_flow(given: Path) -> tuple[Path, str]:
    """Split RUN:FLOW. Both may hold a colon, so the folder is the longest start that exists."""
    if given.exists():
        return given, ""
    parts = str(given).split(":")
    for at in range(len(parts), 0, -1):
        folder = Path(":".join(parts[:at]))
        if folder.is_dir():
            break
    return folder, ":".join(parts[at:])


def expect(
    runs: Runs,
    out: Annotated[Path, typer.Option(metavar="FILE|DIR", help="A .toml file, or a folder for one file per flow.")],
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop cases that no longer exist, where the runs can show that.")
    ] = False,
    as_json: WholeJson = False,
    figures: Annotated[
        bool, typer.Option(help="Record SNR, size, metrics and evidence. Wrong numbers get their SNR either way.")
    ] = True,
) -> None:
    """Write or update expectations from runs. Keeps your comments and reasons."""
    from etsuite.reports.baseline.expect import record_expectations  # it imports tomlkit

    catalogue = load_catalogue()
    loaded = [load(folder, lean=False) for folder in runs]
    for run in loaded:
        for result in run.results:
            catalogue.label(result)  # the catalogue may have grown since the run
    updates = record_expectations(loaded, out, prune, figures=figures, thresholds=load_thresholds(Path.cwd()))
    files = Table(
        ["file", "added", "changed", "unchanged", "pruned"],
        [[str(update.path), update.added, update.changed, update.unchanged, update.pruned] for update in updates],
    )
    removed = _entry_table([entry for update in updates for entry in update.removed])
    unmatched = _entry_table([entry for update in updates for entry in update.unmatched])
    not_pruned = [reason for update in updates for reason in update.not_pruned]
    warn([f"not pruned: {reason}" for reason in not_pruned])
    if as_json:
        tables = {"files": files, "removed": removed, "unmatched": unmatched}
        print_json({name: table.records() for name, table in tables.items()} | {"not_pruned": not_pruned})
        return
    typer.echo(files.terminal(width()))
    for title, entries in [("Entries removed", removed), ("Entries that match nothing in these runs", unmatched)]:
        if entries.rows:
            typer.echo(f"\n{title} (by their line before this update)\n{entries.terminal(width(), ROWS)}")


def _entry_table(entries: list[Entry]) -> Table:
    rows = [[entry.where, entry.flow, entry.verdict, entry.reason] for entry in entries]
    return Table(["entry", "flow", "verdict", "reason"], rows)
