import contextlib
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from etsuite.cli import app
from etsuite.reports.results.record import COLUMNS, FAILING, Column, ReportError, Result, RunInfo
from etsuite.reports.store.folder import RunWriter


@pytest.fixture
def result():
    """A result on the flow `npu`, about the operator that its id starts with, which the backend took."""

    def make(case, verdict="pass", **fields):
        operator = case.partition("[")[0]
        took = verdict not in ("fallback", "unsupported")
        ran = verdict in ("pass", "fallback", "imprecise", "mismatch", "quant_loss")
        defaults = {
            "flow": "npu",
            "stage": "lower" if verdict in FAILING and not ran else "compare",
            "evidence": "runtime" if ran else "none",
            "about": [operator],
            "credited": [operator] if took else [],
            "delegates": int(took),
        }
        return Result(case=case, verdict=verdict, **defaults | fields)

    return make


@pytest.fixture
def store(tmp_path):
    """Stores results as a finished run."""
    numbers = itertools.count(1)

    def make(results, executorch="1.6.0", **fields):
        number = next(numbers)
        plan = {}
        for result in results:
            plan.setdefault(result.flow, []).append(result.case)
        defaults = {"plan": plan, "packages": {"executorch": executorch}, "started": f"2026-01-{number:02}T02:00:00Z"}
        writer = RunWriter(tmp_path / f"run{number}", RunInfo(**defaults | fields))
        for result in results:
            writer.add(result)
        return writer.finish()

    return make


@pytest.fixture
def cli():
    return lambda *args: CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)


class Runner:
    """A fresh machine with a checkout, as each job of the nightly workflow gets.

    The script's `etsuite` hands its arguments to this process, which saves starting Python four times a night.
    """

    STAND_IN = '#!/bin/bash\n(IFS=$\'\\t\'; echo "$*") >&"$REQUESTS"\nread -r status\nexit "$status"\n'

    def __init__(self, folder, origin, cli):
        self.folder, self._cli = folder, cli
        shutil.copytree(Path(__file__).parents[2] / ".github", folder / ".github")
        (folder / "etsuite").write_text(self.STAND_IN)
        (folder / "etsuite").chmod(0o755)
        subprocess.run(["git", "init", "-q", folder], check=True)
        subprocess.run(["git", "-C", folder, "remote", "add", "origin", origin], check=True)

    def step(self, *args, **env):
        """Runs night.sh. The output is that of its `etsuite` commands."""
        reading, writing = os.pipe()
        files = {"ETSUITE": "etsuite", "GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "step.md"}
        env = {**os.environ, **{name: str(self.folder / file) for name, file in files.items()}, **env}
        command, output = [self.folder / ".github/night.sh", *args], ""
        options = {"cwd": self.folder, "env": env | {"REQUESTS": str(writing)}, "pass_fds": [writing]}
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **options) as script,
            open(reading) as requests,
        ):
            os.close(writing)
            for request in requests:
                status, printed = self._etsuite(request.rstrip("\n").split("\t"))
                output += printed
                print(status, file=script.stdin, flush=True)
        return subprocess.CompletedProcess(args, script.returncode, output)

    def _etsuite(self, args):
        with contextlib.chdir(self.folder):
            try:
                done = self._cli(*args)
            except ReportError as error:
                return 4, str(error)
        return done.exit_code, done.output


@pytest.fixture
def origin(tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "origin"], check=True)
    return tmp_path / "origin"


@pytest.fixture
def runner(tmp_path, origin, cli):
    numbers = itertools.count()
    return lambda: Runner(tmp_path / f"runner{next(numbers)}", origin, cli)


@pytest.fixture
def new_column():
    """Declares a column for a field that no report shows otherwise."""
    COLUMNS.append(Column("pte_sha256", "Program digest", in_accuracy=True))
    yield
    COLUMNS.pop()


@pytest.fixture
def hostile():
    return (
        '=1+1 </script><script>window.hacked=1</script><img src=x onerror="window.hacked=1"> a|b [x](y) *z* \x1b[2J\0'
    )
