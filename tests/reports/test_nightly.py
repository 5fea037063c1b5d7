"""The nightly workflow's own script, over several nights of stored shards."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / ".github" / "night.sh"


def test_a_complete_night_is_the_baseline_until_one_regresses(result, store, tmp_path):
    (folder := tmp_path / "runner").mkdir()

    def night(verdict, shards=(1, 2), **env):
        """Returns the exit code, and whether the night became the baseline."""
        for name in ("shards", "night"):
            shutil.rmtree(folder / name, ignore_errors=True)
        for index in shards:
            results = [result(f"add[{index}]", verdict), result(f"pad[{index}]", "error", message="never recorded")]
            shutil.copytree(store(results, shard=(index, 2), selection="all").folder, folder / "shards" / str(index))
        (output := folder / "output").write_text("")
        env |= {"ETSUITE": str(Path(sysconfig.get_path("scripts"), "etsuite")), "GITHUB_OUTPUT": str(output)}
        env |= {"GITHUB_STEP_SUMMARY": str(folder / "step.md")}
        done = subprocess.run([SCRIPT, "compare"], cwd=folder, env=os.environ | env, capture_output=True)
        return done.returncode, bool(output.read_text())

    assert night("pass", shards=[1]) == (1, False)
    assert night("pass") == (0, True)
    assert night("mismatch") == (1, False)
    assert "Newly failing: 2 cases" in (folder / "step.md").read_text()
    assert night("mismatch", ACCEPT="true") == (0, True)
