import pytest
import torch
from torch import nn

from etsuite import pass_flow

BATCH_NORM = "aten._native_batch_norm_legit_no_training.default"
ARITHMETIC = {"sub", "add", "rsqrt", "mul", "view_copy"}


def batch_norm(*shape, dtype=torch.float32, variance=1.0, channels_last=False, dynamic=None, **options):
    def build():
        kind = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[len(shape)]
        layer = kind(shape[1], **options).requires_grad_(False)
        for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
            tensor.uniform_(0.5, 2)
        layer.running_var *= variance
        layout = torch.channels_last if channels_last else torch.contiguous_format
        shapes = ({dim: torch.export.Dim(f"d{dim}", max=9) for dim in dynamic},) if dynamic else None
        return layer.to(dtype), (torch.randn(shape).to(dtype).contiguous(memory_format=layout),), shapes

    return build


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(batch_norm(6, 3), id="rank2"),
        pytest.param(batch_norm(2, 3, 7, affine=False), id="rank3-no_affine"),
        pytest.param(batch_norm(3, 3, 3, 3, eps=0.1, momentum=0.7), id="rank4-eps-momentum"),
        pytest.param(batch_norm(2, 3, 2, 4, 3), id="rank5"),
        pytest.param(batch_norm(2, 3, 4, 5, dynamic=[0, 2]), id="dynamic"),
    ],
)
def test_batch_norm_becomes_arithmetic(run, build):
    result = run("decompose_batch_norm", build)
    assert (result.verdict, result.evidence, result.credited) == ("pass", "runtime", ["batch_norm"])
    assert {op.split(".")[1] for op in result.cpu_ops} == ARITHMETIC


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(batch_norm(2, 3, 4, 5, dtype=torch.float16, variance=0.0, eps=1e-8), id="eps_below_float16"),
        pytest.param(batch_norm(2, 3, 4, 5, dtype=torch.bfloat16), id="bfloat16"),
        pytest.param(batch_norm(2, 3, 4, 5, channels_last=True), id="channels_last"),
    ],
)
def test_other_types_and_layouts_are_kept(run, build):
    result = run("decompose_batch_norm", build)
    assert result.verdict == "pass"
    assert BATCH_NORM not in result.cpu_ops


def test_a_case_that_the_pass_leaves_alone_is_a_fallback(run):
    result = run("decompose_batch_norm", "linear")
    assert (result.verdict, result.credited) == ("fallback", [])


def test_only_the_rewritten_operator_is_credited(run):
    def build():
        layer, inputs, _ = batch_norm(6, 3)()
        return nn.Sequential(layer, nn.Tanh()), inputs

    assert run("decompose_batch_norm", build).credited == ["batch_norm"]


def test_a_pass_that_forgets_eps_is_caught(run):
    def make_pass():
        from etsuite.flows._batch_norm import DecomposeBatchNorm

        class ForgetsEps(DecomposeBatchNorm):
            def call_operator(self, op, args, kwargs, meta):
                return super().call_operator(op, (*args[:-1], 0.0), kwargs, meta)

        return ForgetsEps()

    result = run(pass_flow("wrong", make_pass, removes=[BATCH_NORM]), batch_norm(6, 3, eps=0.5))
    assert (result.verdict, result.stage) == ("mismatch", "compare")


@pytest.mark.parametrize("name", [BATCH_NORM, "native_batch_norm_legit_no_training"])
def test_a_pass_that_leaves_its_operator_is_caught(run, name):
    def make_pass(exported_program):
        from executorch.exir.pass_base import ExportPass

        assert exported_program.graph_signature.buffers
        return ExportPass()

    result = run(pass_flow("idle", make_pass, removes=[name]), batch_norm(6, 3))
    assert (result.verdict, result.stage) == ("mismatch", "lower")
    assert result.message == f"the pass should remove {BATCH_NORM}, and did not"


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="make_pass takes a function or class"):
        pass_flow("mine", nn.Identity())
    with pytest.raises(TypeError, match="removes="):
        pass_flow("mine", nn.Identity, removes="add")
