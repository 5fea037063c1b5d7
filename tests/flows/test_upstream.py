import dataclasses
import subprocess

import pytest
import torch

from etsuite import Subject
from etsuite.flow.registry import UsageError
from etsuite.flows import upstream


@pytest.fixture(scope="module")
def theirs():
    from executorch.backends.test.suite.flows import xnnpack

    return xnnpack


def test_an_xfail_pattern_expects_the_failure_of_its_cases_only(run, theirs):
    def no_tester(*_):
        raise RuntimeError("no licence")

    flow = upstream.adapt(
        dataclasses.replace(theirs.XNNPACK_TEST_FLOW, tester_factory=no_tester, xfail_patterns=["big"])
    )
    foreseen, other = (run(flow, "add", id=name) for name in ("test_big_add", "test_add"))
    assert (foreseen.verdict, foreseen.fails_run) == ("error", False), foreseen.message
    assert (other.verdict, other.fails_run) == ("error", True)


def test_a_quantized_flow_is_found_by_name_and_calibrated_on_every_sample(run):
    def build():
        return Subject(torch.nn.Linear(8, 8), [(torch.randn(8, 8),), (10 * torch.randn(8, 8),)])

    result = run("upstream:xnnpack_static_int8_per_channel", build)
    assert (result.flow, result.verdict) == ("upstream:xnnpack_static_int8_per_channel", "pass")
    assert (result.evidence, result.quantized_ops) == ("runtime", 1)
    assert result.snr_db > 25


def test_a_float_flow_passes_what_it_takes_and_no_more(run, theirs):
    taken, left = (run(upstream.adapt(theirs.XNNPACK_TEST_FLOW), model) for model in ("linear", "atan2"))
    assert (taken.verdict, taken.evidence, taken.credited) == ("pass", "runtime", ["linear"])
    assert (left.verdict, left.evidence, left.credited) == ("fallback", "runtime", [])


def test_a_skip_pattern_is_a_declared_limit(run, theirs):
    flow = upstream.adapt(dataclasses.replace(theirs.XNNPACK_TEST_FLOW, skip_patterns=["test_add"]))
    result = run(flow, "add", id="test_add_f32")
    assert (result.verdict, result.message) == ("unsupported", "ExecuTorch's flow skips 'test_add'")


def test_a_delegate_that_only_eager_would_run_is_not_a_pass(run, theirs):
    flow = upstream.adapt(dataclasses.replace(theirs.XNNPACK_TEST_FLOW, supports_serialize=False))
    result = run(flow, "add")
    assert (result.verdict, result.evidence) == ("lowered", "none")


def test_tosa_runs_on_the_reference_model(run):
    pytest.importorskip("tosa_reference_model")
    from executorch.backends.test.suite.flows import arm

    result = run(upstream.adapt(arm.ARM_TOSA_INT_FLOW), "add_and_topk")
    assert (result.verdict, result.evidence, result.credited) == ("pass", "reference", ["add"])
    assert result.eager_ops == ["aten.topk.default"]


def test_qualcomm_is_not_imported_without_its_sdk(monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("it started to import the flow"))
    with pytest.raises(UsageError, match="set QNN_SDK_ROOT"):
        upstream.find("qnn_8a8w")


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UsageError, match="Did you mean xnnpack"):
        upstream.find("xnpack")
