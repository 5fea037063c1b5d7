"""What the commands that run flows share."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import Registry, UsageError, import_file, users_code

UNCHECKED = 5  # the exit status if nothing is wrong, but not all was checked
_PATH_FLAGS = (
    "--et-report-dir",
    "--et-baseline",
    "--et-changed",
    "--et-durations",
    "--et-calibration-data",
    "--et-evaluation-data",
)

Flows = Annotated[
    list[str], typer.Option("--flow", metavar="NAME", help="A name, a glob, FILE.py:NAME or upstream:NAME.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def registry() -> Registry:
    """With the flows of the working folder's conftest.py, which pytest would see too."""
    conftest = Path("conftest.py")
    if conftest.is_file() and b"pytest_etsuite_flows" in conftest.read_bytes():
        hook = getattr(import_file(conftest), "pytest_etsuite_flows", list)
        with users_code("the pytest_etsuite_flows hook of conftest.py failed"):
            flows: object = hook()
        return Registry([] if flows is None else [flows])
    return Registry()


def one_flow(spec: str, verb: str) -> TestFlow:
    if len(flows := registry().select([spec])) > 1:
        raise UsageError(f"--flow {spec} names {len(flows)} flows. {verb} on one at a time.")
    return flows[0]


@contextlib.contextmanager
def prints_to_stderr(active: bool = True) -> Iterator[None]:
    """Keeps stdout for the JSON that follows, whatever a user's code or its native libraries print meanwhile."""
    if not active:
        yield
        return
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


def with_equals_signs(arguments: list[str]) -> list[str]:
    """pytest takes a plugin's separate value for a test path if that exists, and looks for its settings there."""
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in _PATH_FLAGS and not argument.startswith("-"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def print_json(value: object) -> None:
    typer.echo(msgspec.json.format(msgspec.json.encode(value)).decode())


def width() -> int:
    return shutil.get_terminal_size((120, 24)).columns
