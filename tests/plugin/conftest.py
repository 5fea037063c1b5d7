import json
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest


class Folder:
    """A user's folder, in which the real commands run."""

    def __init__(self, path):
        self.path = path

    def write(self, name, text):
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def start(self, program, *args, **options):
        command = (
            [sys.executable, "-P", "-m", "pytest"]
            if program == "pytest"
            else [Path(sysconfig.get_path("scripts"), program)]
        )
        return subprocess.Popen(
            [*command, *args], cwd=self.path, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )

    def run(self, program, *args, **options):
        process = self.start(program, *args, **options)
        output = process.communicate(timeout=900)[0]
        return subprocess.CompletedProcess(args, process.returncode, output)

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
