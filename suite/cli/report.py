"""The commands that show stored runs: `etsuite merge`, `report` and `history`.

Each imports pandas and Jinja only once it runs, so that `etsuite --help` stays quick.
"""

import enum
from pathlib import Path
from typing import Annotated

import typer

from etsuite.cli.common import Verbose, print_json, row_limit, warn, width
from etsuite.cli.stored import Runs, WholeJson, diff_stored, load, load_run_or_path
from etsuite.reports.baseline.diff import Diff
from etsuite.reports.render.diff import diff_text
from etsuite.reports.render.history import read_history
from etsuite.reports.results.text import count, printable
from etsuite.reports.store.files import PAGE_FILE, TABLE_FILES, as_json_file, refuse_run_file, replace_file, writing
from etsuite.reports.store.folder import Run, save_run, why_partial
from etsuite.reports.store.merge import merge_runs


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


def merge(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="A new folder for the merged run.")],
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Merge without a missing shard, into an incomplete run.")
    ] = False,
    as_json: WholeJson = False,
) -> None:
    """Join the shards and flows of one night into one run."""
    from etsuite.reach.store import copy_parts
    from etsuite.reports.render.documents import summary_json
    from etsuite.reports.render.page import write_reports
    from etsuite.reports.render.terminal import terminal_summary

    merged = merge_runs([load(folder, lean=False) for folder in runs], out, allow_missing)
    warn(merged.warnings)
    for name in (*TABLE_FILES, PAGE_FILE):
        if (out / name).is_symlink():
            refuse_run_file(out / name)
    save_run(merged)
    copy_parts(runs, out)
    write_reports(merged)
    if as_json:
        print_json(summary_json(merged))
    else:
        typer.echo(terminal_summary(merged, width()))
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
    as_json: WholeJson = False,
) -> None:
    """Show a run, or write it as one offline HTML page, as Markdown or as CSV."""
    if as_json and format:
        raise typer.BadParameter("give --json or --format, not both")
    kind = "text"
    if as_json:
        kind = "json"
    elif format:
        kind = format
    elif out:
        kind = out.suffix[1:].lower()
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

    loaded = load(run)
    found = diff_stored(load_run_or_path(baseline), loaded) if baseline else None
    text = _render(loaded, found, kind, table, max_bytes, verbose)
    if out:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, [text.encode()])
        typer.echo(printable(f"Wrote {out}"))
    else:
        typer.echo(text, nl=False)
    if check:
        problems = _problems(loaded, found)
        for problem in problems:
            typer.echo(f"check failed: {problem}", err=True)
        raise typer.Exit(1 if problems else 0)


def _render(run: Run, diff: Diff | None, kind: str, table: str | None, max_bytes: int | None, verbose: bool) -> str:
    from etsuite.reports.render.documents import render_markdown, summary_json
    from etsuite.reports.render.tables import make_table
    from etsuite.reports.render.terminal import terminal_summary

    if kind == "html":
        from etsuite.reports.render.page import render_html

        return render_html(run, diff)
    if kind == "md":
        return render_markdown(run, diff, table, max_bytes)
    if kind == "csv":
        return make_table(run, table or "results").csv()
    if kind == "json":
        value = make_table(run, table).records() if table else summary_json(run, diff)
        return as_json_file(value).decode()
    if table:
        return make_table(run, table).terminal(width()) + "\n"
    text = terminal_summary(run, width(), verbose) + "\n"
    if diff:
        text = diff_text(diff, width(), row_limit(verbose)) + "\n\n" + text
    return text


def _problems(run: Run, diff: Diff | None) -> list[str]:
    """Say why --check fails. With a diff, its baseline counts, and not the one that the run was made with."""
    gaps, results = run.info.gaps, run.results
    if diff:
        gaps, results = diff.gaps, diff.judged
    problems = [f"the run {reason}" for reason in why_partial(run)] + gaps
    unexpected = sum(result.fails_run and result.verdict != "not_run" for result in results)
    if unexpected:
        problems.append(f"the run holds {count(unexpected, 'unexpected result')}")
    return problems


def history(
    runs: Runs,
    case: Annotated[str, typer.Option(help="Only the cases whose id contains this text.")] = "",
    verbose: Verbose = False,
    as_json: WholeJson = False,
) -> None:
    """Over many runs: since when each case fails, which are flaky, and the trend of each flow."""
    found = read_history(runs, case)
    warn(found.warnings)
    if as_json:
        print_json({name: getattr(found, name).records() for name in ("failing", "flaky", "trends")})
        return
    for title, cases in [("Failing when last run", found.failing), ("Flaky", found.flaky)]:
        typer.echo(f"{title}: {count(len(cases.rows), 'case')}")
        typer.echo(cases.terminal(width(), row_limit(verbose)) + "\n" if cases.rows else "")
    typer.echo(f"Trends\n{found.trends.terminal(width(), keys=2)}")
