"""What the commands that run flows share."""

import shutil
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from etsuite.flow.registry import Registry, import_file

Flows = Annotated[
    list[str], typer.Option("--flow", metavar="NAME", help="A name, a glob, FILE.py:NAME or upstream:NAME.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def registry() -> Registry:
    """With the flows of the working folder's conftest.py, which pytest would see too."""
    conftest = Path("conftest.py")
    if conftest.is_file() and b"pytest_etsuite_flows" in conftest.read_bytes():
        hook = getattr(import_file(conftest), "pytest_etsuite_flows", list)
        return Registry([hook()])
    return Registry()


def print_json(value: object) -> None:
    typer.echo(msgspec.json.format(msgspec.json.encode(value)).decode())


def width() -> int:
    return shutil.get_terminal_size((120, 24)).columns
