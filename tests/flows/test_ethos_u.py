"""Programs that Vela compiled, on the emulator and in ExecuTorch's own runtime."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from etsuite.flows.arm.emulator.blob import Blob, Port, Target, read_blob
from etsuite.flows.arm.emulator.errors import IllegalProgram, NotModelled
from etsuite.flows.arm.emulator.npu import decode
from etsuite.flows.arm.ethos_u import check_fit
from etsuite.flows.arm.runner import ArmRunner

pytest.importorskip("tosa_reference_model")
pytest.importorskip("ethosu")


def pool(x):
    return functional.max_pool2d(x, (2, 3), (3, 2), (0, 1))


# Each takes whether to be the model that Vela gets wrong, or its near twin.
MODELS = {
    "convolution": lambda function, wrong: (nn.Conv2d(4, 6, 3, 2, 1, groups=2), (torch.randn(1 + wrong, 4, 8, 8),)),
    "pool": lambda function, wrong: (function(pool), (torch.randn(1 + wrong, 4, 9, 11),)),
    "minimum": lambda function, wrong: (function(lambda x: x.amin(1, keepdim=not wrong)), (torch.randn(4, 8),)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_program_that_vela_gets_wrong_fails_and_its_twin_passes(run, function, name):
    wrong = run("arm_ethos_u55", lambda: MODELS[name](function, True))
    assert (wrong.verdict, wrong.culprit.name, wrong.culprit.confirmed) == ("mismatch", "Vela", False)
    assert wrong.message.startswith("Vela's program differs from its TOSA graph")
    twin = run("arm_ethos_u55", lambda: MODELS[name](function, False))
    assert (twin.verdict, twin.evidence, twin.runner) == ("pass", "emulator", "etsuite Ethos-U emulator")


@pytest.mark.parametrize("flow", ["arm_ethos_u55", "arm_ethos_u85"])
def test_a_blob_that_lacks_an_output_of_its_graph_makes_vela_the_suspect(run, flow):
    result = run(flow, "lost_output")
    assert result.message == "the TOSA graph has 1 input and 2 outputs, and Vela's blob lists 1 input and 1 output"
    assert (result.verdict, result.culprit.name, result.culprit.confirmed) == ("error", "Vela", False)


@pytest.mark.parametrize(
    ("flow", "last"),
    [
        ("arm_ethos_u55+macs=32", nn.ReLU),  # there Vela gets a fused table wrong, which the last test shows
        ("arm_ethos_u55_a16w8+memory_mode=Sram_Only", nn.Tanh),
        ("arm_ethos_u65+macs=512", nn.Tanh),
        ("arm_ethos_u85_a16w8+macs=2048+memory_mode=Dedicated_Sram_256KB", nn.Tanh),
    ],
)
def test_other_npus_and_widths_equal_the_reference_model(run, flow, last):
    def build():
        layers = nn.Conv2d(5, 19, 3, padding=1), nn.Conv2d(19, 19, 3, 2, groups=19), nn.AvgPool2d(2), last()
        return nn.Sequential(*layers), (torch.randn(1, 5, 9, 9),)

    result = run(flow, build)
    assert (result.verdict, result.evidence) == ("pass", "emulator"), result.message


def test_the_weight_formats_of_the_u85_equal_the_reference_model(run):
    def build():
        few_values, sparse = nn.Conv2d(128, 96, 3, bias=False), nn.Conv2d(96, 64, 3, padding=1)
        few_values.weight.data.sign_()
        sparse.weight.data[:, ::2] = 0
        return nn.Sequential(few_values, sparse), (torch.randn(1, 128, 4, 4),)

    def formats(trial):
        operations = decode(read_blob(trial.delegates[0].processed_bytes)).operations
        orders = [operation.weights.order for operation in operations if getattr(operation, "weights", None)]
        return {"fast": sum(order.is_fast for order in orders), "sparse": sum(order.is_sparse for order in orders)}

    result = run("arm_ethos_u85+macs=512+memory_mode=Sram_Only", build, probe=formats)
    assert (result.verdict, result.evidence) == ("pass", "emulator"), result.message
    assert result.metrics["fast"] and result.metrics["sparse"]


def test_the_cpu_kernels_are_the_runtimes_own(run, function):
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    result = run("arm_ethos_u55", lambda: (function(torch.tril), (image,)))
    assert (result.verdict, result.stage, "different dim orders" in result.message) == ("error", "run", True)


def patched(flow, target, **how):
    """The flow, with something replaced while its programs run."""

    class Patched(ArmRunner):
        def run(self, trial, samples):
            with mock.patch(target, **how):
                return super().run(trial, samples)

    return dataclasses.replace(flow, runner=Patched())


def test_one_step_off_the_reference_model_fails_though_the_oracle_allows_it(run, registry):
    def one_step_off(data, port, blank):
        output = torch.frombuffer(bytearray(data), dtype=blank.dtype)
        output[output.argmax()] -= 1
        return output.reshape(blank.shape)

    flow = patched(registry.flows["arm_ethos_u55"], "etsuite.flows.arm.ethos_u._output", new=one_step_off)
    result = run(flow, "linear")
    assert (result.verdict, result.bound_ratio < 1) == ("mismatch", True)
    assert result.message.endswith("is off in 1 of 64 elements, by up to 1")


def test_a_program_that_is_not_modelled_cannot_pass(run, registry):
    target, stop = "etsuite.flows.arm.emulator.npu.decode", NotModelled("the command 0x0004")
    result = run(patched(registry.flows["arm_ethos_u55"], target, side_effect=stop), "add")
    assert (result.verdict, result.evidence, result.runner) == ("lowered", "reference", "TOSA reference model")
    assert result.message.endswith("does not model the command 0x0004")


def test_without_a_compiler_only_a_program_that_is_all_delegated_passes(run, registry):
    obstacle = "there is no C++ compiler. To fix: install g++"
    target = "etsuite.flow.runners.DelegateModel.obstacle"
    flow = patched(registry.flows["arm_ethos_u55"], target, new=lambda self, trial: obstacle)
    whole, partly = run(flow, "add"), run(flow, "add_and_topk")
    assert (whole.verdict, whole.evidence) == ("pass", "emulator")
    assert (partly.verdict, partly.eager_ops) == ("lowered", ["aten.topk.default"])
    assert partly.unchecked[0].endswith("To fix: install g++.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(8, torch.int8)], "the delegate has 1 inputs and outputs, and its blob lists 1 input and 1 output"),
        ([(8, torch.int16), (8, torch.int8)], r"input 0 of the delegate is torch.int16 \[8\]"),
        ([(8, torch.int8), (9, torch.int8)], "output 0 .* and its blob has 8 integers of 8 bits for it"),
    ],
)
def test_a_blob_must_fit_its_delegate(arguments, message):
    port = Port((1, 1, 1, 1, 1, 8), element_size=1, offset=0, region=1)
    blob = Blob(Target("u55", 128), b"", b"", 8, [port], [port])
    with pytest.raises(IllegalProgram, match=message):
        check_fit(blob, [torch.zeros(size, dtype=dtype) for size, dtype in arguments])


def test_vela_loads_a_fused_table_past_the_memory_of_a_small_npu(run):
    result = run(
        "arm_ethos_u55+macs=32", lambda: (nn.Sequential(nn.AvgPool2d(2), nn.Tanh()), (torch.randn(1, 5, 8, 8),))
    )
    assert (result.verdict, result.culprit.name) == ("error", "Vela")
    assert "writes bytes 2,048 to 2,303 of the on-chip tables" in result.message
