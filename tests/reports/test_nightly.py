"""The nightly workflow's own script, over nights of stored shards. A bare repository stands in for GitHub."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from etsuite.reports.store.folder import load_run

GITHUB = Path(__file__).parents[2] / ".github"
KNOWN = """
[[expect]]
flow = "npu"
verdict = "error"
stage = "lower"
message = "no padding"
cases = ["pad"]
"""


@pytest.fixture
def deliver(store, tmp_path):
    """Puts results where the workflow downloads them, in two shards from machines with different Pythons."""
    (tmp_path / "known.toml").write_text(KNOWN)

    def deliver(machine, results, shards=(1, 2)):
        for index in shards:
            facts = {"packages": {"executorch": "1.6.0", "python": f"3.11.{index}"}, "selection": "all"}
            run = store(results[index - 1 :: 2], shard=(index, 2), **facts)
            info = json.loads((run.folder / "run.json").read_text())
            info["expectations"] = {"npu": str(tmp_path / "known.toml")}
            (run.folder / "run.json").write_text(json.dumps(info))
            shutil.copytree(run.folder, machine.folder / "shards" / (str(index) if len(shards) > 1 else ""))

    return deliver


def test_a_week_of_nights(runner, deliver, result, origin):
    def night(results, shards=(1, 2), **env):
        """Plays the workflow's last job on a machine that has nothing of earlier nights, and returns its summary."""
        machine = runner()
        deliver(machine, results, shards)
        assert machine.step("fetch", "npu").returncode == 0
        done = machine.step("compare", **env)
        assert done.returncode in (0, 1), done.stdout
        assert (machine.folder / "output").exists() == (done.returncode == 0)
        if done.returncode:
            return next(line for line in done.stdout.splitlines() if line.startswith(("Regressed", "These runs")))
        assert machine.step("publish", "npu").returncode == 0
        return "green"

    def cases(snr_db=42.0, add="pass", pad="error"):
        return [result("add", add), result("conv", snr_db=snr_db), result("pad", pad, message="no padding")]

    # A first night is held to the flow's own expectations, and a red one is no baseline.
    assert night(cases(add="mismatch")) == "Regressed. Newly failing: 1."
    assert night(cases()) == "green"
    # A partial night: one that lacks a shard, and one that checked a single case.
    assert "INCOMPLETE" in night(cases(), shards=[1], ACCEPT="true")
    assert night([result("add"), result("conv", "unsupported", skipped=True)]) == "green"
    # A fix, and a slow drift from the figure that the partial night kept.
    assert night(cases(snr_db=40.0, pad="pass")) == "green"
    # The flow's own expectations would excuse the fault that came back.
    assert night(cases(snr_db=38.0)) == "Regressed. Newly failing: 1. SNR down: 1."
    assert night(cases(snr_db=38.0, pad="pass"), ACCEPT="true") == "green"
    assert night(cases(snr_db=37.0, pad="pass")) == "green"
    # With the store lost too, a regression is still red.
    subprocess.run(["git", "-C", origin, "update-ref", "-d", "refs/etsuite/baselines/npu"], check=True)
    assert night(cases(add="mismatch")) == "Regressed. Newly failing: 1."


def test_a_folder_that_is_used_twice_never_judges_old_shards(runner, deliver, result):
    machine = runner()
    deliver(machine, [result("add"), result("mul")])
    assert machine.step("compare").returncode == 0
    assert machine.step("compare").returncode == 1
    # The night that follows is cut short, and the next moves its run into the folder that is there already.
    deliver(machine, [result("add"), result("mul")])
    shutil.copytree(machine.folder / "shards/1", machine.folder / "run")
    shutil.move(machine.folder / "run", machine.folder / "shards/1")
    assert "both shard 1/2" in machine.step("compare").stdout
    assert not (machine.folder / "shards").exists()
    assert len(load_run(machine.folder / "baseline").results) == 2


def test_a_store_that_cannot_be_reached_is_not_taken_for_an_empty_one(runner, origin):
    shutil.rmtree(origin)
    assert runner().step("fetch", "npu").returncode != 0


def test_a_night_does_not_replace_a_baseline_that_it_never_saw(runner, result, store):
    machines = [runner(), runner()]
    for machine, case in zip(machines, ["add", "mul"], strict=True):
        assert machine.step("fetch", "npu").returncode == 0
        shutil.copytree(store([result(case)]).folder, machine.folder / "baseline")
    assert [bool(machine.step("publish", "npu").returncode) for machine in machines] == [False, True]


def test_the_baseline_keeps_the_record_of_lines(runner, deliver, result):
    night, later = runner(), runner()
    deliver(night, [result("add"), result("mul")])
    (night.folder / "shards/1/coverage").mkdir()
    (night.folder / "shards/1/coverage/part.jsonl.gz").write_bytes(b"\0lines")
    assert [night.step(*words).returncode for words in (["compare"], ["publish", "npu"])] == [0, 0]
    assert later.step("fetch", "npu").returncode == 0
    assert (later.folder / "baseline/coverage/part.jsonl.gz").read_bytes() == b"\0lines"


def test_a_shard_that_could_not_start_fails(runner):
    assert runner().step("shard", "npu", "1/2", ETSUITE="false").returncode == 1


def test_the_workflows_use_every_core_and_no_action_for_node_20():
    first_on_node_24 = {
        "checkout": 5, "setup-python": 6, "upload-artifact": 6, "download-artifact": 7, "setup-micromamba": 3,
    }  # fmt: skip
    text = "".join(path.read_text() for path in (GITHUB / "workflows").iterdir())
    used = set(re.findall(r"uses: [\w-]+/([\w/-]+)@v(\d+)", text))
    assert {name for name, version in used if int(version) >= first_on_node_24.get(name, 99)} == set(first_on_node_24)
    assert len(used) == len(first_on_node_24)
    assert "-n logical" in text and "-n auto" not in text
