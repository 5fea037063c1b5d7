"""`etsuite faults`."""

from typing import Annotated

import typer

from etsuite.cli.common import Json, print_json, prints_to_stderr, registry, width
from etsuite.flow.registry import UsageError, suggest
from etsuite.reports.catalogue.faults import load_catalogue
from etsuite.reports.render import faults_text
from etsuite.reports.results import globs


def faults(
    fault_id: Annotated[str, typer.Argument(metavar="[ID]", help="Show this fault in full.", show_default=False)] = "",
    flow: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only the faults of these flows.")] = None,
    as_json: Json = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a page with a table for each severity.")] = False,
) -> None:
    """List the catalogued faults of backends, the most serious first."""
    if as_json and markdown:
        raise UsageError("give --json or --markdown, not both")
    with prints_to_stderr(as_json):
        known, found = registry(), load_catalogue().ranked()
        names = [chosen.name for chosen in known.select(flow)] if flow else list(known.flows)
    if fault_id:
        ids = [fault.id for fault in found]
        found = [fault for fault in found if fault.id == fault_id.lower()]
        if not found:
            raise UsageError(f"{fault_id}: no such fault.{suggest(fault_id.lower(), ids)} `etsuite faults` lists them.")
    if flow:
        found = [fault for fault in found if any(map(fault.is_on, names))]

    if as_json:
        print_json(found)
    elif markdown:
        typer.echo(faults_text.page(found), nl=False)
    elif not found:
        typer.echo(f"The catalogue has no {f'fault {fault_id}' if fault_id else 'fault'} on these flows.")
    elif fault_id:
        first_listed = (name for glob in found[0].flows for name in names if globs.matches(glob, name))
        typer.echo(faults_text.details(found[0], next(first_listed, "")))
    else:
        typer.echo(faults_text.listing(found, width()))
