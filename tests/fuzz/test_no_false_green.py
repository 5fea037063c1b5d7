"""A hunt is green only if it ran graphs, on the code as it is now, and the catalogue has each of their causes."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from etsuite.cli import app
from etsuite.flow.registry import UsageError
from etsuite.flows._common import executorch_path
from etsuite.fuzz.campaign import Campaign, Plan
from etsuite.fuzz.state import Settings, open_state
from etsuite.reports.catalogue.faults import load_catalogue


def hunt(flow, folder, numbers):
    """Runs these graphs against the built-in catalogue, and returns the findings."""
    folder.mkdir(exist_ok=True)
    state = open_state(folder, Settings(flow.name, 0, (), {}))
    state.unfinished = list(numbers)
    Campaign(flow, state, Plan(graphs=len(numbers), seconds=600), load_catalogue(), folder, lambda _: None).run()
    return json.loads((folder / "findings.json").read_text())


@pytest.mark.slow
def test_a_dropped_bias_is_a_new_cause_and_its_fix_is_not_resumed_over(registry, tmp_path, monkeypatch):
    backends = tmp_path / "executorch/backends"
    shutil.copytree(executorch_path("backends/xnnpack"), backends / "xnnpack")
    for path in executorch_path("backends").iterdir():
        if path.name not in ("xnnpack", "__pycache__"):
            (backends / path.name).symlink_to(path)
    visitor = backends / "xnnpack/operators/op_linear.py"
    right = visitor.read_text()
    visitor.write_text(right.replace("bias_id=bias_id", "bias_id=XNN_INVALID_VALUE_ID"))
    monkeypatch.syspath_prepend(tmp_path)

    (finding,) = hunt(registry.flows["xnnpack"], tmp_path / "hunt", [55])  # pad, linear and relu
    assert (finding["culprit"]["name"], finding["fault"]) == ("LinearVisitor", "")

    assert hunt(registry.flows["xnnpack"], tmp_path / "hunt", []) == [finding]
    visitor.write_text(right)
    with pytest.raises(UsageError, match=r"cannot resume .*op_linear.py:\d+ was edited"):
        hunt(registry.flows["xnnpack"], tmp_path / "hunt", [])


@pytest.mark.slow
@pytest.mark.long
def test_wrong_numbers_without_a_culprit_are_known_by_their_trigger(registry, tmp_path, monkeypatch):
    monkeypatch.setattr("etsuite.fuzz.triage._EXPLAIN_BUDGET", 0)  # the search is long, and finds no culprit
    (finding,) = hunt(registry.flows["xnnpack_static_int8_per_channel"], tmp_path, [1084])
    assert (finding["fault"], finding["triggers"]) == ("xnnpack-int8-returned-clamped", ["second_reader"])


def test_a_hunt_that_ran_no_graph_is_not_green(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    done = CliRunner().invoke(app, ["fuzz", "--flow", "portable", "--minutes", "1e-9", "--out", str(tmp_path)])
    assert (done.exit_code, "NO GRAPH PASSED" in done.stdout) == (5, True)
