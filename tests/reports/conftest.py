import itertools

import pytest
import typer
from typer.testing import CliRunner

from etsuite.cli import triage
from etsuite.reports.record import FAILING, Result, RunInfo
from etsuite.reports.store import RunWriter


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
    app = typer.Typer()
    triage.register(app)
    return lambda *args: CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)


@pytest.fixture
def hostile():
    return (
        '=1+1 </script><script>window.hacked=1</script><img src=x onerror="window.hacked=1"> a|b [x](y) *z* \x1b[2J\0'
    )
