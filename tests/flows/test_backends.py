"""Each backend acts on a case, and says so only when it did."""

import dataclasses
import os

import pytest
import torch

from etsuite.flows.openvino import openvino_flow


@pytest.fixture
def flow(request, registry):
    flow = registry.flows[request.param]
    if missing := flow.missing():
        pytest.skip(f"needs {missing[0].what}")
    return flow


def on(*names):
    return pytest.mark.parametrize("flow", names, indirect=True)


@on("cortex_m")
def test_cortex_m_takes_a_convolution_with_contiguous_inputs(run, flow):
    result = run(flow, "conv")
    assert (result.verdict, result.evidence, result.credited) == ("pass", "reference", ["conv2d"])
    assert (result.delegates, result.cpu_ops) == (0, {"cortex_m.quantized_conv2d.default": 1})
    assert result.quantized_ops == 1


@on("cortex_m")
def test_cortex_m_is_not_credited_with_what_ran_in_eager(run, flow):
    result = run(flow, "add_and_topk")
    assert (result.verdict, result.credited, result.eager_ops) == ("pass", ["add"], ["aten.topk.default"])


@on("cortex_m")
def test_cortex_m_gets_no_pass_for_quantizing_alone(run, flow):
    result = run(flow, "atan2")
    assert (result.verdict, result.evidence, result.credited) == ("fallback", "runtime", [])


@on("openvino")
def test_openvino_executes_with_telemetry_off(run, flow):
    result = run(flow, "conv", probe=lambda _: {"opted_out": float(os.environ["OPENVINO_TELEMETRY_OPTOUT"])})
    assert (result.verdict, result.evidence, result.metrics) == ("pass", "runtime", {"opted_out": 1})
    assert result.delegated_ops == {"aten.convolution.default": 1}


@on("openvino_int8")
def test_openvino_executes_int8(run, flow):
    result = run(flow, "depthwise")
    assert (result.verdict, result.quantized_ops) == ("pass", 1)
    assert 30 < result.snr_db < 60


@on("openvino_int8")
def test_openvino_with_7_bit_weights_does_not_saturate_on_any_cpu(run, flow):
    result = run(openvino_flow("seven", quantize=True, reduce_range=True), "linear")
    assert (result.verdict, result.quantized_ops) == ("pass", 1)


@on("arm_vgf_fp")
def test_vgf_executes_though_the_users_runtime_folder_is_gone(run_case, flow, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "gone"))
    alone = dataclasses.replace(flow, backend="tests/flows:vgf", preload=None)  # a new worker inherits the variable
    result = run_case(alone, lambda: (torch.nn.ReLU(), (torch.randn(4, 8),)))
    assert (result.verdict, result.evidence, result.message) == ("pass", "emulator", "")


@on("arm_vgf_fp")
def test_vgf_workers_have_no_runtime_folder_to_race_for(flow, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    assert os.path.isdir(flow.env()["XDG_RUNTIME_DIR"])


@on("vulkan_static_int8_per_channel", "coreml")
def test_a_backend_that_the_runtime_lacks_only_lowers(run, flow):
    result = run(flow, "linear")
    if result.evidence == "runtime":
        pytest.skip("this runtime has the backend")
    assert (result.verdict, result.evidence, result.snr_db) == ("lowered", "none", None)
    assert (result.credited, result.cpu_ops) == (["linear"], {})
    assert result.quantized_ops == (1 if flow.quantize else None)
    assert result.pte_bytes > 64 * 16


@on("vulkan")
def test_what_such_a_backend_leaves_still_runs(run, flow):
    result = run(flow, "atan2")
    assert (result.verdict, result.evidence, result.credited) == ("fallback", "runtime", [])
