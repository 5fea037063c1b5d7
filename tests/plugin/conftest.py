import json
import multiprocessing
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path

import pytest

# Most of a short run is the import of torch and pandas, which forks of this server share.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "pandas"])
PYTEST_IN_A_FORK = """
import os, sys, pytest
os.chdir(folder)
for descriptor in (1, 2):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
sys.exit(int(pytest.main(list(args))))
"""


class Folder:
    """A user's folder, in which the real commands run."""

    def __init__(self, path):
        self.path = path

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def start(self, program, *args, **options):
        command = (
            [sys.executable, "-P", "-m", "pytest"]
            if program == "pytest"
            else [Path(sysconfig.get_path("scripts"), program)]
        )
        options = {"stderr": subprocess.STDOUT, **options}
        return subprocess.Popen([*command, *args], cwd=self.path, text=True, stdout=subprocess.PIPE, **options)

    def run(self, program, *args, **options):
        process = self.start(program, *args, **options)
        outputs = process.communicate(timeout=900)
        return subprocess.CompletedProcess(args, process.returncode, *outputs)

    def pytest(self, *args):
        """As `run("pytest", ...)`, but quicker to start."""
        with tempfile.NamedTemporaryFile("r") as log:
            names = {"folder": self.path, "log": log.name, "args": args}
            process = FORKS.Process(target=exec, args=(PYTEST_IN_A_FORK, names))
            process.start()
            process.join(900)
            return subprocess.CompletedProcess(args, process.exitcode, log.read())

    def results(self, run="run"):
        lines = (self.path / run / "results.jsonl").read_text().splitlines()
        return {result["case"]: result for result in map(json.loads, lines)}

    def info(self, run="run"):
        return json.loads((self.path / run / "run.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("user"))
