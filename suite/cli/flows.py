"""`etsuite flows`."""

from typing import Any

import typer

from etsuite.cli.common import Json, print_json, prints_to_stderr, registry
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError, describe_need, unmet_requirements
from etsuite.reports.text import printable


def flows(as_json: Json = False) -> None:
    """List every flow, whether it can run here, and the command that would fix it."""
    with prints_to_stderr(as_json):
        known = registry()
        rows = [_row(flow, known.conflict(flow.name)) for flow in known.flows.values()]
    rows += [_described(name, "", "broken", problems=[error]) for name, error in known.broken.items()]
    if as_json:
        print_json(rows)
        return
    widest = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        aliases = f" (alias {', '.join(row['aliases'])})" if row["aliases"] else ""
        typer.echo(printable(f"{row['name']:<{widest}}  {row['status']:<11}  {row['description']}{aliases}".rstrip()))
        for problem in row["problems"]:
            typer.echo(printable(f"    {problem}"))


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
    }


def _described(name: str, backend: str, status: str, problems: list[str]) -> dict[str, Any]:
    return {"name": name, "backend": backend, "status": status, "problems": problems, "aliases": [], "description": ""}
