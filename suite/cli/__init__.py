"""The `etsuite` command."""

import os
import signal
import sys
from typing import Any

import typer

from etsuite.cli import check, coverage, doctor, explain, faults, flows, fuzz, gate, reduce, report, watch
from etsuite.cli.common import INTERRUPTED, with_equals_signs
from etsuite.cli.stored import holding_large_runs
from etsuite.flow.exits import ONLY_IN_A_SCRIPT, USAGE, guarding_exit
from etsuite.flow.registry import UsageError
from etsuite.reports.results.record import ReportError
from etsuite.reports.results.text import printable_lines

_PYTEST_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(help="Test ExecuTorch backends.", add_completion=False, pretty_exceptions_enable=False)


@app.command(context_settings=_PYTEST_ARGUMENTS, add_help_option=False)
def run(context: typer.Context) -> None:
    """Run the built-in cases under pytest, from any folder. Takes --flow and every other pytest argument."""
    import pytest

    from etsuite.plugin.options import help_text

    if {"-h", "--help"} & set(context.args):
        typer.echo(help_text())
        raise typer.Exit
    raise typer.Exit(int(pytest.main(["--et-builtin", *with_equals_signs(context.args)], plugins=[_OwnUsage()])))


class _OwnUsage:
    """A wrong flag would otherwise get the usage of "pytest.main()"."""

    def pytest_addoption(self, parser: Any) -> None:
        parser.prog = "etsuite run"


for _command in (flows.flows, doctor.doctor, check.check, explain.explain, fuzz.fuzz, faults.faults, coverage.coverage):
    app.command()(_command)
app.command(context_settings=_PYTEST_ARGUMENTS)(watch.watch)
for _on_runs in (gate.diff, gate.accept, report.merge, report.report, gate.expect, report.history):
    app.command()(holding_large_runs()(_on_runs))
reduce.register(app)


def main() -> None:
    """Exit as pytest does: 0 nothing unexpected, 1 something unexpected, 2 interrupted, 4 wrong usage, 5 unchecked."""
    with guarding_exit() as guard:
        guard.status = _run_command()
    sys.exit(guard.status)


def _run_command() -> int:
    command = typer.main.get_command(app)
    try:
        with command.make_context("etsuite", sys.argv[1:] or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except (UsageError, ReportError) as error:
        typer.echo("error: " + "\n".join(printable_lines(str(error))), err=True)
        return USAGE
    except SystemExit as error:  # no command of ours ends this way
        typer.echo(f"error: imported code called sys.exit({error.code!r}). {ONLY_IN_A_SCRIPT}", err=True)
        return USAGE
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again, as it flushes at exit
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return INTERRUPTED
    except typer.TyperException as error:
        error.show()  # type: ignore[attr-defined]  # typer keeps the class that declares it private
        return USAGE
    return 0
