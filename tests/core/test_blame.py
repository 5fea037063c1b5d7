"""What is not the backend's fault is not put down to it, and the reverse."""

import dataclasses

import pytest
import torch
from torch import nn

from etsuite import Subject, Unavailable, pass_flow
from etsuite.operators import memory
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.reports.catalogue.causes import whose_fault


def linear():
    return nn.Linear(4, 3), torch.randn(2, 4)


def before(name, stage):
    at = [known for known, _ in DEFAULT_STAGES].index(name)
    return (*DEFAULT_STAGES[:at], ("own", stage), *DEFAULT_STAGES[at:])


def test_an_exception_in_the_oracle_is_a_fault_of_etsuite(run_case):
    def break_the_oracle(trial):
        trial.reference.longest_sum = "many"

    result = run_case("xnnpack", linear, stages=before("compare", break_the_oracle))
    assert (result.suite_fault, whose_fault(result), result.fails_run) == (True, "etsuite", True)
    assert result.suite_error.startswith("TypeError")


def test_artifacts_that_cannot_be_saved_change_no_verdict(run_case, tmp_path):
    (tmp_path / "file").touch()
    result = run_case("xnnpack", linear, keep_artifacts=str(tmp_path / "file"))
    assert (result.verdict, result.suite_fault, result.fails_run) == ("pass", True, True)
    assert "the artifacts were not saved" in result.suite_error


def test_artifacts_are_saved_where_a_quantizer_left_a_tracing_tensor_in_the_graph(pool, registry, tmp_path):
    [case] = [case for case in memory.several_conds if case.id == "several_conds[both_needed]"]
    flow = dataclasses.replace(registry.flows["cortex_m"], backend="arm")
    plain, kept = (pool.run(Job(case, flow, keep_artifacts=folder)) for folder in (None, str(tmp_path)))
    assert (kept.verdict, kept.stage, kept.suite_error) == (plain.verdict, plain.stage, "")
    assert list(tmp_path.glob("*/*/inputs.pt"))


def test_a_score_that_raises_is_a_fault_of_the_case(run_case):
    result = run_case("xnnpack", lambda: Subject(nn.Linear(4, 3), [(torch.randn(2, 4),)], score=lambda *_: 1 / 0))
    assert (result.verdict, whose_fault(result)) == ("invalid", "case")


def test_pytest_fail_in_a_stage_is_an_error(run_case):
    result = run_case("portable", linear, stages=before("run", lambda trial: pytest.fail("too large")))
    assert (result.verdict, result.stage, result.message) == ("error", "own", "Failed: too large")


def test_a_missing_package_is_skipped_and_not_unsupported_by_the_backend(run_case):
    def offline():
        raise Unavailable("no network")

    skipped = run_case("portable", linear, stages=before("run", lambda trial: pytest.importorskip("no_such_package")))
    for result in (skipped, run_case("portable", offline)):
        assert (result.verdict, result.skipped) == ("unsupported", True)


@pytest.mark.parametrize("name", ["digamma", "sinc"])
def test_an_operator_without_a_kernel_that_a_pass_put_in_is_the_backends_error(run_case, name):
    def make_pass():
        from executorch.exir.dialects._ops import ops
        from executorch.exir.pass_base import ExportPass

        class Swap(ExportPass):
            def call_operator(self, op, args, kwargs, meta):
                return super().call_operator(getattr(ops.edge.aten, name).default, args, kwargs, meta)

        return Swap()

    flow = dataclasses.replace(pass_flow("swap", make_pass), backend="portable")
    result = run_case(flow, lambda: (nn.Tanh(), torch.rand(4) + 1))
    assert (result.verdict, result.stage, whose_fault(result)) == ("error", "serialize", "backend")
    assert name in result.message
