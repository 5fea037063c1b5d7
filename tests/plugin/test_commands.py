import json
import subprocess
import sys

import pytest
import torch

from etsuite.cli.check import _exit_code, _report
from etsuite.cli.subjects import find_case
from etsuite.pipeline.job import Job
from etsuite.reports.results.record import Result

MODELS = """
    import os, torch

    print("loading")
    os.write(1, b"a native library's banner")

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
    args = ["--flow", "portable,flows.py:LOUD", "--json", "--report-dir=run"]
    done = folder.run("etsuite", "check", "mine.py:linear", *args, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert [(r["flow"], r["verdict"]) for r in json.loads(done.stdout)] == [("portable", "pass"), ("loud", "mismatch")]
    assert "loading" in done.stderr and "portable: lower" in done.stderr
    report = folder.run("etsuite", "report", "run", "--check")
    assert report.returncode == 1 and "mine.py:linear" in report.stdout


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [(["pass", "fallback"], 0), (["pass", "lowered"], 5), (["unsupported"], 5), (["lowered", "mismatch"], 1)],
)
def test_check_exits_0_only_if_the_model_ran_on_every_flow(verdicts, code):
    assert _exit_code([Result(case="c", flow="f", verdict=verdict) for verdict in verdicts]) == code


def test_check_says_what_a_pass_leaves_out_and_where_to_look_next():
    fields = {"quantized_ops": 0, "float_ops": 2, "cpu_ops": {"aten.sin.default": 2}, "pte_bytes": 1200}
    result = Result(case="c", flow="f", verdict="pass", unchecked=["No size above 8."], suite_error="OSError", **fields)
    text = _report(result, "auto", "etsuite explain c")
    assert text.startswith("pass (in float): c on f")
    for part in ("not checked: No size above 8.", "1,200 bytes", "sin.default x2", "OSError", "CPU: etsuite explain c"):
        assert part in text


def test_a_function_that_exits_is_invalid(tmp_path, pool, registry, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "script.py").write_text("import sys\ndef build(): sys.exit(0)")
    result = pool.run(Job(find_case(f"{tmp_path}/script.py:build"), registry.flows["portable"]))
    assert result.verdict == "invalid" and result.fails_run


def test_commands_find_opinfo_cases():
    assert find_case("opinfo.add[0]").tags == {"opinfo"}


def test_check_takes_a_saved_program_with_its_dynamic_shapes(tmp_path, pool, registry):
    shapes = {"input": {0: torch.export.Dim("batch", min=2, max=8)}}
    program = torch.export.export(torch.nn.Linear(4, 3), (), {"input": torch.randn(3, 4)}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    result = pool.run(Job(find_case(str(tmp_path / "model.pt2")), registry.flows["xnnpack"]))
    assert result.verdict == "pass", result.message
    assert "dynamic" in result.tags


@pytest.mark.parametrize("command", [["doctor"], ["explain", "flows.py:model"]])
def test_a_command_that_ran_no_program_does_not_exit_0(folder, command):
    folder.write(
        "flows.py",
        """
        from etsuite import HostRuntime, TestFlow
        class Absent(HostRuntime):
            def unavailable(self, trial):
                return "no board"
        def model():
            import torch
            return torch.nn.ReLU(), (torch.randn(4),)
        FLOW = TestFlow("mine", backend="mine", runner=Absent())
        """,
    )
    done = folder.run("etsuite", *command, "--flow", "flows.py:FLOW")
    assert (done.returncode, "no board" in done.stdout) == (5, True), done.stdout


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
