"""The check of a pull request, by its own script, in a repository that holds the example backend."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
RIGHT = "lambda x: numpy.maximum(x, 0)"


@pytest.mark.slow
def test_a_slip_that_no_declared_case_shows_is_red_and_an_old_fault_is_not(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    def commit(kernel):
        (tmp_path / "tinyvm/machine.py").write_text(machine.replace(RIGHT, kernel))
        git("add", "tinyvm")
        git("commit", "-qm", "Change relu")

    shutil.copytree(PROJECT / "examples/tinyvm/src/tinyvm", tmp_path / "tinyvm", ignore=lambda *_: ["__pycache__"])
    machine = (tmp_path / "tinyvm/machine.py").read_text()
    git("init", "-qb", "main")
    commit("lambda x: numpy.maximum(x, x.ndim == 2)")
    git("checkout", "-qb", "change")
    commit("lambda x: numpy.maximum(x, x.ndim in (2, 3))")

    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    only_these = "relu[2x3x4x5- or relu[2x3x4x5+rank2+batch1 or relu[2x3x4x5+rank3+batch1"
    command = [PROJECT / ".github/pull-request.sh", "tinyvm/flow.py:FLOWS", "main", "-k", only_these]
    env = os.environ | {"PATH": path, "PYTHONPATH": str(tmp_path), "OUT": "out"}
    env.pop("GITHUB_STEP_SUMMARY", None)
    done = subprocess.run(command, cwd=tmp_path, env=env, text=True, capture_output=True)

    assert done.returncode == 1, done.stdout + done.stderr
    assert git("branch", "--show-current") == "change"
    results = map(json.loads, (tmp_path / "out/head/results.jsonl").read_text().splitlines())
    generated = [result for result in results if "+" in result["case"]]
    found = {(result["case"].split("+")[1], result["verdict"], result["expected"]) for result in generated}
    assert found == {("rank3", "mismatch", False), ("rank2", "mismatch", True)}
    broke, old = (tmp_path / "out/summary.md").read_text().split("## Old faults")
    assert "something got worse" in broke and "tinyvm/machine.py:" in broke and "rank3" in broke and "rank2" in old
