import json

import torch

from etsuite.cli.subjects import find_case
from etsuite.pipeline.job import Job

MODELS = """
    import torch

    def linear():
        return torch.nn.Linear(4, 3), (torch.randn(2, 4),)
"""
FLOWS = """
    from etsuite import TestFlow

    class Eager:
        evidence = "reference"
        def unavailable(self, trial): return None
        def run(self, trial, samples): return [[value * 1.03 for value in row] for row in trial.reference.native]

    IDLE = TestFlow("idle", backend="portable", partitioner=list)
    LOUD = TestFlow("loud", backend="portable", runner=Eager())
"""


def test_check_gives_a_verdict_per_flow(folder):
    folder.write("mine.py", MODELS)
    folder.write("flows.py", FLOWS)
    done = folder.run("etsuite", "check", "mine.py:linear", "--flow", "portable,flows.py:LOUD", "--json")
    assert done.returncode == 1
    assert [(r["flow"], r["verdict"]) for r in json.loads(done.stdout)] == [("portable", "pass"), ("loud", "mismatch")]


def test_check_takes_a_saved_program_with_its_dynamic_shapes(tmp_path, pool, registry):
    shapes = {"input": {0: torch.export.Dim("batch", min=2, max=8)}}
    program = torch.export.export(torch.nn.Linear(4, 3), (), {"input": torch.randn(3, 4)}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    result = pool.run(Job(find_case(str(tmp_path / "model.pt2")), registry.flows["xnnpack"]))
    assert result.verdict == "pass", result.message
    assert "dynamic" in result.tags


def test_doctor_passes_a_sound_flow_and_names_what_ails_others(folder):
    folder.write("flows.py", FLOWS)
    done = folder.run("etsuite", "doctor", "--flow", "portable,flows.py:IDLE,flows.py:LOUD", "--json")
    rows = json.loads(done.stdout)
    assert done.returncode == 1
    assert [(row["flow"], row["check"]) for row in rows if row["status"] == "failed"] == [
        ("idle", "delegates"),
        ("loud", "runs"),
    ]
    assert [row["status"] for row in rows[:6]] == ["ok", "ok", "skipped", "ok", "ok", "ok"]
