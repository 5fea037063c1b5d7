"""What the commands share: their options, exit statuses, flows and ways to print."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import Registry, UsageError, import_file, users_code
from etsuite.reports.render.layout import ROWS
from etsuite.reports.results.text import printable
from etsuite.reports.store.files import as_json_file

INTERRUPTED = 2  # the exit status after Ctrl-C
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
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help=f"Print every row, not the first {ROWS}.")]


def registry() -> Registry:
    """Return the installed flows, and those of the working folder's conftest.py, which pytest would see too."""
    conftest = Path("conftest.py")
    if conftest.is_file() and b"pytest_etsuite_flows" in conftest.read_bytes():
        hook = getattr(import_file(conftest), "pytest_etsuite_flows", list)
        with users_code("the pytest_etsuite_flows hook of conftest.py failed"):
            flows: object = hook()
        return Registry([] if flows is None else [flows])
    return Registry()


def one_flow(spec: str, verb: str) -> TestFlow:
    """Return the one flow that --flow names. `verb` starts the advice that is given if it names several."""
    flows = registry().select([spec])
    if len(flows) > 1:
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
    """Join each flag that takes a path to its value. pytest would take a separate one for a path of tests."""
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in _PATH_FLAGS and not argument.startswith("-"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def print_json(value: object) -> None:
    typer.echo(as_json_file(value).decode(), nl=False)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {printable(warning)}", err=True)


def row_limit(verbose: bool) -> int | None:
    return None if verbose else ROWS


def width() -> int:
    return shutil.get_terminal_size((120, 24)).columns
