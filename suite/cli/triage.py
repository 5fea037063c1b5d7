"""The commands that work on stored runs. Each imports what it needs, so that `etsuite --help` stays quick."""

import contextlib
import enum
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from etsuite.reports.results.record import ReportError
from etsuite.reports.results.text import count, printable
from etsuite.reports.store.folder import Run, gc_paused, load_run, save_run, why_partial

_ROWS = 20

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, with every row.")]
OnlyFlows = Annotated[
    list[str] | None, typer.Option("--flow", metavar="NAME[,NAME...]", help="Compare only these flows.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help=f"Print every row, not the first {_ROWS}.")]


class Format(enum.StrEnum):
    html = "html"
    md = "md"
    csv = "csv"


class TableName(enum.StrEnum):
    results = "results"
    verdicts = "verdicts"
    operators = "operators"
    accuracy = "accuracy"
    delegation = "delegation"
    support = "support"


def register(app: typer.Typer) -> None:
    for command in (diff, accept, merge, report, expect, history):
        app.command()(_within_memory()(gc_paused()(command)))


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ReportError("there is too little memory for these runs. Give fewer at a time, or free some.") from None


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD[:FLOW]", help="The earlier run's folder, or expectations.")],
    new: Annotated[Path, typer.Argument(metavar="NEW[:FLOW]", help="The later run's folder.")],
    verbose: Verbose = False,
    as_json: Json = False,
    flow: OnlyFlows = None,
) -> None:
    """Show what changed between two runs, by cause. Exits 1 if anything regressed, or if a run is partial.

    With two different flows, as RUN:FLOW RUN:FLOW, show them side by side. That exits 1 only if a run is partial.
    """
    from etsuite.cli.stored import diff_stored, stored_flow
    from etsuite.reports.render.diff import Diff
    from etsuite.reports.render.side_by_side import SideBySide, side_by_side

    (old, old_flow), (new, new_flow) = _folder_and_flow(old), _folder_and_flow(new)
    if bool(old_flow) != bool(new_flow) or (old_flow and flow):
        raise typer.BadParameter("name a flow for both runs, as RUN:FLOW RUN:FLOW, or for neither, or use --flow")
    after = _load(new)
    found: Diff | SideBySide
    if not old_flow:
        found = diff_stored(_load_baseline(old), after, flow or [])
    else:
        before = after if new == old else _load(old)
        old_flow, new_flow = stored_flow(old_flow, before), stored_flow(new_flow, after)
        if old_flow.casefold() == new_flow.casefold():
            found = diff_stored(before, after, [new_flow])
        else:
            found = side_by_side((before, old_flow), (after, new_flow))
    if as_json:
        _print_json(found.as_dict())
    else:
        typer.echo(found.terminal(_width(), None if verbose else _ROWS))
    raise typer.Exit(int(found.regressed if isinstance(found, Diff) else bool(found.gaps)))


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
    as_json: Json = False,
) -> None:
    """Judge a run as diff does, and if nothing regressed, write the next baseline. Exits 1 if it writes none.

    A case that the run did not check keeps its old result, and a figure that slipped a little keeps its old value.
    """
    from etsuite.cli.stored import diff_stored
    from etsuite.reports.baseline.accept import next_baseline

    old = _load_baseline(baseline, lean=False) if baseline else None
    found = diff_stored(old, _load(run, lean=False), flow or [])
    can_be_forced = not why_partial(found.run) and not found.changes["suite_fault"]
    accepted = can_be_forced and (force or not found.regressed)
    if accepted:
        save_run(next_baseline(old if isinstance(old, Run) else None, found, out))
    if as_json:
        _print_json(found.as_dict() | {"accepted": accepted})
    else:
        typer.echo(found.terminal(_width(), None if verbose else _ROWS))
        if accepted:
            typer.echo(printable(f"Accepted. The next baseline is in {out}"))
        elif can_be_forced:
            typer.echo("Not accepted. If these changes are meant, add --force.")
        else:
            typer.echo("Not accepted. A partial run, or one in which etsuite itself failed, never is.")
    raise typer.Exit(0 if accepted else 1)


def _folder_and_flow(given: Path) -> tuple[Path, str]:
    """Both may hold a colon, so the folder is the longest start that exists."""
    if given.exists():
        return given, ""
    parts = str(given).split(":")
    splits = ((Path(":".join(parts[:at])), ":".join(parts[at:])) for at in range(len(parts), 0, -1))
    return next((split for split in splits if split[0].is_dir()), (Path(parts[0]), ":".join(parts[1:])))


def merge(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="A new folder for the merged run.")],
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Merge without a missing shard, into an incomplete run.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Join the shards and flows of one night into one run."""
    from etsuite.reach.store import copy_parts
    from etsuite.reports.render.documents import summary_json
    from etsuite.reports.render.page import write_reports
    from etsuite.reports.render.tables import terminal_summary
    from etsuite.reports.store.files import PAGE_FILE, TABLE_FILES, refuse_run_file
    from etsuite.reports.store.merge import merge_runs

    merged = merge_runs([_load(folder, lean=False) for folder in runs], out, allow_missing)
    _warn(merged.warnings)
    for name in (*TABLE_FILES, PAGE_FILE):
        if (out / name).is_symlink():
            refuse_run_file(out / name)
    save_run(merged)
    copy_parts(runs, out)
    write_reports(merged)
    if as_json:
        _print_json(summary_json(merged))
    else:
        typer.echo(terminal_summary(merged, _width()))
        typer.echo(printable(f"Merged {count(len(runs), 'run')}, {count(len(merged.results), 'result')}, into {out}"))


def report(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    format: Annotated[
        Format | None, typer.Option(help="Default: by the suffix of --out, or text for the terminal.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: standard output.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="An earlier run's folder, or expectations: adds the diff against it.")
    ] = None,
    table: Annotated[TableName | None, typer.Option(help="Only this table. `support` is one to publish.")] = None,
    max_bytes: Annotated[int | None, typer.Option(min=1000, help="Shorten Markdown's tables to fit this size.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if the run is partial or empty, or holds anything unexpected.")
    ] = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Show a run, or write it as one offline HTML page, as Markdown or as CSV."""
    from etsuite.cli.stored import diff_stored
    from etsuite.reports.render import documents
    from etsuite.reports.store.files import refuse_run_file, replace_file, writing

    if as_json and format:
        raise typer.BadParameter("give --json or --format, not both")
    kind = "json" if as_json else format or (out.suffix[1:].lower() if out else "text")
    if kind not in ("json", "text", *Format):
        raise typer.BadParameter(f"the name {out} does not tell the format: add --format html, md or csv")
    if table and kind == "html":
        raise typer.BadParameter("the HTML page is always whole: leave --table out, or choose md or csv")
    if baseline and (table or kind == "csv"):
        raise typer.BadParameter("a single table has no place for a diff: leave --baseline out, or use etsuite diff")
    if max_bytes and kind != "md":
        raise typer.BadParameter("only Markdown can be shortened: add --format md")
    if out:
        refuse_run_file(out)

    loaded = _load(run)
    found = diff_stored(_load_baseline(baseline), loaded) if baseline else None
    if kind == "html":
        from etsuite.reports.render.page import render_html

        text = render_html(loaded, found)
    elif kind == "md":
        text = documents.render_markdown(loaded, found, table, max_bytes)
    elif kind == "csv":
        text = documents.named_table(loaded, table or "results").csv()
    elif kind == "json":
        text = _json(documents.named_table(loaded, table).records() if table else documents.summary_json(loaded, found))
    else:
        text = documents.render_text(loaded, found, table, _width(), verbose)

    if out:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, [text.encode()])
        typer.echo(printable(f"Wrote {out}"))
    else:
        typer.echo(text, nl=False)
    if check:
        problems = [f"the run {reason}" for reason in why_partial(loaded)]
        problems += found.gaps if found else loaded.info.gaps
        results = found.judged if found else loaded.results
        if unexpected := sum(result.fails_run and result.verdict != "not_run" for result in results):
            problems.append(f"the run holds {count(unexpected, 'unexpected result')}")
        for problem in problems:
            typer.echo(f"check failed: {problem}", err=True)
        raise typer.Exit(1 if problems else 0)


def expect(
    runs: Runs,
    out: Annotated[Path, typer.Option(metavar="FILE|DIR", help="A .toml file, or a folder for one file per flow.")],
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop cases that no longer exist, where the runs can show that.")
    ] = False,
    as_json: Json = False,
    figures: Annotated[
        bool, typer.Option(help="Record SNR, size, metrics and evidence. Wrong numbers get their SNR either way.")
    ] = True,
) -> None:
    """Write or update expectations from runs. Keeps your comments and reasons."""
    from etsuite.reports.baseline.expect import record_expectations
    from etsuite.reports.baseline.thresholds import load_thresholds
    from etsuite.reports.catalogue.faults import load_catalogue
    from etsuite.reports.render.layout import Table

    catalogue, loaded = load_catalogue(), [_load(folder, lean=False) for folder in runs]
    for result in (result for run in loaded for result in run.results):
        catalogue.label(result)  # which may have grown since the run
    updates = record_expectations(loaded, out, prune, figures=figures, thresholds=load_thresholds(Path.cwd()))
    files = Table(
        ["file", "added", "changed", "unchanged", "pruned"],
        [[str(update.path), update.added, update.changed, update.unchanged, update.pruned] for update in updates],
    )
    removed, unmatched = (
        Table(["entry", "flow", "verdict", "reason"], [[e.where, e.flow, e.verdict, e.reason] for e in entries])
        for entries in ([e for u in updates for e in u.removed], [e for u in updates for e in u.unmatched])
    )
    not_pruned = [reason for update in updates for reason in update.not_pruned]
    _warn([f"not pruned: {reason}" for reason in not_pruned])
    if as_json:
        tables = {"files": files, "removed": removed, "unmatched": unmatched}
        _print_json({name: table.records() for name, table in tables.items()} | {"not_pruned": not_pruned})
        return
    typer.echo(files.terminal(_width()))
    for title, entries in [("Entries removed", removed), ("Entries that match nothing in these runs", unmatched)]:
        if entries.rows:
            typer.echo(f"\n{title} (by their line before this update)\n{entries.terminal(_width(), _ROWS)}")


def history(
    runs: Runs,
    case: Annotated[str, typer.Option(help="Only the cases whose id contains this text.")] = "",
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Over many runs: since when each case fails, which are flaky, and the trend of each flow."""
    from etsuite.reports.render.history import read_history

    found = read_history(runs, case)
    _warn(found.warnings)
    if as_json:
        _print_json({name: getattr(found, name).records() for name in ("failing", "flaky", "trends")})
        return
    for title, cases in [("Failing when last run", found.failing), ("Flaky", found.flaky)]:
        typer.echo(f"{title}: {count(len(cases.rows), 'case')}")
        typer.echo(cases.terminal(_width(), None if verbose else _ROWS) + "\n" if cases.rows else "")
    typer.echo(f"Trends\n{found.trends.terminal(_width(), keys=2)}")


def _load(folder: Path, lean: bool = True) -> Run:
    run = load_run(folder, lean=lean)
    _warn(run.warnings)
    return run


def _load_baseline(path: Path, lean: bool = True) -> Run | Path:
    """Load a run. Expectations stay a path, since which of them hold depends on the run that they meet."""
    from etsuite.reports.baseline.accepted import holds_a_run

    if path.exists() and not holds_a_run(path):
        return path
    return _load(path, lean)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {printable(warning)}", err=True)


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def _print_json(value: object) -> None:
    typer.echo(_json(value), nl=False)


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns
