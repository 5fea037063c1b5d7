"""Real backends, real workers, and the scripts run for real."""

import runpy
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from etsuite.cli import main
from etsuite.cli.subjects import find_case
from etsuite.reduce.bug_report import render_report
from etsuite.reduce.reduction import NotReduced, Reducer
from etsuite.reduce.verify import Verification, verify
from etsuite.reports.results.record import Result

BURIED = Path(__file__).with_name("buried.py")


@pytest.fixture
def etsuite(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["etsuite", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def xnnpack(registry):
    with closing(Reducer(registry.select(["xnnpack"])[0])) as reducer:
        yield reducer


def test_a_crash_becomes_a_script_and_a_report(etsuite, tmp_path):
    status, said = etsuite("reduce", f"{BURIED}:crash", "--flow", "portable", "--out", tmp_path / "repro.py")
    assert status == 0, said
    assert "operators to 1.\nThe first to go wrong is aten.log_softmax.int (node log_softmax, buried.py:" in said
    assert "run without etsuite, and fails in the same way" in said
    assert (tmp_path / "repro.py").read_text() in (tmp_path / "repro.md").read_text()


def test_a_wrong_result_fails_the_script_until_it_is_mended(xnnpack, tmp_path, capsys):
    reduction = xnnpack.reduce(find_case(f"{BURIED}:wrong_result"), budget=600)
    assert reduction.operators_before >= 30
    assert [step.target for step in reduction.sketch.operators] == ["aten.addmm.default"]
    script = reduction.write_script(path := tmp_path / "repro.py")
    assert (verification := verify(path, reduction.result, {}, 600)).problem == ""
    assert "executorch/backends/xnnpack/" in render_report(reduction, path, script, verification).partition("```")[0]
    # The portable kernel is right, as a mended backend would be.
    path.write_text(script.text.replace("return XnnpackPartitioner()", "return []"))
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.endswith("The failure is gone.\n")


def test_a_lowering_error_gives_a_script_that_stops_at_lowering(xnnpack, tmp_path):
    reduction = xnnpack.reduce(find_case(f"{BURIED}:lowering_error"), budget=600)
    assert [step.target for step in reduction.sketch.operators] == ["aten.max_pool2d.default"]
    script = reduction.write_script(path := tmp_path / "repro.py")
    assert "def run" not in script.text
    assert verify(path, reduction.result, {}, 600).problem == ""


def test_with_no_time_the_whole_model_is_written_and_text_stays_text(xnnpack, tmp_path, capsys):
    reduction = xnnpack.reduce(find_case(f"{BURIED}:lowering_error"), budget=0)
    assert (reduction.culprit, len(reduction.sketch.operators)) == (None, reduction.operators_before)
    reduction.result.message = 'coding: utf-7 """\rprint("hacked") <script> a|b \x1b[2J\0'
    script = reduction.write_script(path := tmp_path / "repro.py")
    model, inputs, _ = runpy.run_path(str(path))["case"]()
    assert torch.equal(model(*inputs)[0], reduction.sketch.trace.samples[0]["mean"])
    assert "hacked" not in capsys.readouterr().out
    prose, _, rest = render_report(reduction, path, script, Verification("it passes", "```")).partition("```")
    assert "&lt;script&gt; a\\|b" in prose
    assert "graph may shrink further" in prose
    assert "does NOT show the failure" in prose
    assert rest.endswith("````text\n```\n````\n")


def test_a_case_that_passes_is_not_reduced(xnnpack, tmp_path):
    (tmp_path / "fine.py").write_text("import torch\ndef case():\n    return torch.nn.Tanh(), (torch.randn(4),)\n")
    with pytest.raises(NotReduced, match="Nothing to reduce: with seed 7 the verdict is pass"):
        xnnpack.reduce(find_case(f"{tmp_path}/fine.py:case"), seed=7)


@pytest.mark.parametrize(
    ("flow", "out", "complaint"),
    [
        ("xnnpack*", "repro.py", "one at a time"),
        ("portable", "repro.md", "name a Python file"),
        ("portable", BURIED, "would overwrite"),
        ("portable", BURIED / "repro.py", "nothing can be written"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(etsuite, flow, out, complaint):
    status, said = etsuite("reduce", f"{BURIED}:crash", "--flow", flow, "--out", out)
    assert (status, complaint in said) == (4, True)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("raise ValueError('node add_7 has rank 6')", ""),
        ("raise ValueError('no such kernel')", "it fails in another way"),
        ("import etsuite\nraise ValueError('node add_1 has rank 5')", "it fails in another way"),
        ("import os\nos.abort()", "it dies of SIGABRT"),
        ("", "it passes"),
    ],
)
def test_a_script_counts_only_if_it_fails_in_the_same_way(tmp_path, text, problem):
    failure = Result(case="a", flow="npu", verdict="error", stage="lower", message="ValueError: node add_1 has rank 5")
    (tmp_path / "repro.py").write_text(text)
    assert verify(tmp_path / "repro.py", failure, {}, 60).problem == problem


def test_a_cortex_m_script_uses_the_real_runtime_where_the_backend_took_nothing(etsuite, tmp_path):
    status, said = etsuite(
        "reduce", "remainder[int32]", "--flow", "cortex_m", "--budget", 0, "--out", tmp_path / "a.py"
    )
    assert status == 0, said
    assert "run without etsuite, and fails in the same way" in said
