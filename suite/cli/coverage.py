"""`etsuite coverage`: how much of a backend the cases of some runs reach."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from etsuite.cli.common import Json, Verbose, print_json, row_limit, warn, width
from etsuite.reports.render.layout import Table
from etsuite.reports.results.text import count, printable, some
from etsuite.reports.store.folder import load_run, why_partial


def coverage(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs made with --et-coverage.")],
    data_file: Annotated[Path, typer.Option(help="Where to write coverage.py's data.")] = Path("etsuite.coverage"),
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Show the reach of runs by pass and visitor, and write coverage.py's data for `coverage html` and Codecov."""
    from etsuite.reach import summary
    from etsuite.reach.store import load_parts

    parts, warnings = [], []
    for folder in runs:
        run, own = load_run(folder, lean=True), load_parts(folder)
        parts += own
        warnings += [f"the run in {folder} {reason}" for reason in why_partial(run, shard_is_whole=True)]
        if untraced := sorted({case for part in own for case in part.untraced}):
            warnings.append(f"{folder} lacks the lines of {count(len(untraced), 'case')}: {some(untraced)}")
    reaches = summary.combine(parts)
    if not reaches.sources:
        raise typer.BadParameter(
            "the flows of these runs have no backend packages. To fix: set packages= of the TestFlow"
        )
    tables = summary.tables(reaches)
    if absent := summary.write_data(reaches, data_file):
        warnings.append(f"{data_file} leaves out files that are edited or missing here: {some(absent, 2)}")
    warn(warnings)
    if as_json:
        print_json({name: table.records() for name, table in tables.items()} | {"warnings": warnings})
        return

    shown = ["name", "kind", "statements", "reached", "percent", "cases"]
    rows = [
        [*(row[key] for key in shown), f"{Path(row['file']).name}:{row['line']}"]
        for row in tables["classes"].records()
        if row["kind"] != "other"
    ]
    typer.echo(f"Statements by folder\n{tables['folders'].terminal(width())}\n")
    typer.echo("Passes and visitors, the most unreached statements first, and those never imported last")
    typer.echo(Table([*shown, "where"], rows).terminal(width(), row_limit(verbose)))
    typer.echo(f"\nTo see each line: coverage html --data-file={printable(shlex.quote(str(data_file)))}")
