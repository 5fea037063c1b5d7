"""`etsuite flows`."""

from typing import Annotated, Any

import typer

from etsuite.cli.common import Json, print_json, prints_to_stderr, registry
from etsuite.flow.definition import TestFlow
from etsuite.flow.options import SEPARATOR
from etsuite.flow.registry import UsageError, describe_need, unmet_requirements
from etsuite.reports.results.text import printable


def flows(
    name: Annotated[
        str, typer.Argument(metavar="[NAME]", help="Only this flow, with its options.", show_default=False)
    ] = "",
    as_json: Json = False,
) -> None:
    """List every flow, whether it can run here, and the command that would fix it."""
    with prints_to_stderr(as_json):
        known = registry()
        chosen = known.select([name]) if name else known.flows.values()
        rows = [_row(flow, known.conflict(flow.name)) for flow in chosen]
    if not name:
        rows += [_described(plugin, "", "broken", problems=[error]) for plugin, error in known.broken.items()]
    if as_json:
        print_json(rows)
        return
    widest = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        aliases = f" (alias {', '.join(row['aliases'])})" if row["aliases"] else ""
        typer.echo(printable(f"{row['name']:<{widest}}  {row['status']:<11}  {row['description']}{aliases}".rstrip()))
        for problem in row["problems"]:
            typer.echo(printable(f"    {problem}"))
        for line in _option_lines(row) if name else ():
            typer.echo(printable(f"    {line}"))
    if not name:
        typer.echo("\n`etsuite flows NAME` lists a flow's options. --flow also takes recipe:NAME and upstream:NAME.")


def _option_lines(row: dict[str, Any]) -> list[str]:
    lines = []
    for option in row["options"]:
        default, *others = option["choices"]
        lines += [f"{option['name']}: {option['description']}", f"    {', '.join([f'{default} (default)', *others])}"]
    if not lines:
        return ["It has no options."]
    first = row["options"][0]
    return [*lines, f"For example: --flow {row['name']}{SEPARATOR}{first['name']}={first['choices'][-1]}"]


def _row(flow: TestFlow, fault: str | None) -> dict[str, Any]:
    try:
        missing = unmet_requirements(flow)
    except UsageError as error:
        missing, fault = [], str(error)
    if fault:
        status = "broken"
    elif missing:
        status = "lowers only" if all(requirement.to_run_only for requirement in missing) else "missing"
    else:
        status = "ready"
    problems = [fault] if fault else [describe_need(requirement) for requirement in missing]
    return _described(flow.name, flow.backend, status, problems) | {
        "aliases": list(flow.aliases),
        "description": flow.description,
        "options": [{"name": o.name, "choices": o.spellings, "description": o.description} for o in flow.options],
    }


def _described(name: str, backend: str, status: str, problems: list[str]) -> dict[str, Any]:
    return {
        "name": name,
        "backend": backend,
        "status": status,
        "problems": problems,
        "aliases": [],
        "description": "",
        "options": [],
    }
