"""A recipe runs as ExecuTorch's own session runs it, or is refused."""

import pytest
import torch

from etsuite.flows import xnnpack
from etsuite.flows.recipes import built_in_recipe, recipe_flow

FLOAT, INT8 = "xnnpack_fp32", "xnnpack_pt2e_int8_static_per_channel"


def changed(name, quantization=None, stages=(), **fields):
    """A flow for a built-in recipe with these fields, and with these of its quantization."""

    def make():
        from executorch.export import StageType

        recipe = built_in_recipe("xnnpack", name)
        vars(recipe).update(fields)
        if stages:
            recipe.pipeline_stages = [StageType[stage] for stage in stages]
        if quantization:
            vars(recipe.quantization_recipe).update(quantization)
        return recipe

    return recipe_flow("changed", make, xnnpack.FLOWS[0], quantizes="float" if name == FLOAT else "pt2e")


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = torch.nn.Linear(8, 8), 1.0

    def forward(self, x):
        return self.linear(x) * self.gain


def gain():
    return Gain(), (torch.randn(4, 8),)


def doubled(model):
    model.gain = 2.0
    return model


@pytest.mark.parametrize(
    ("name", "fields"),
    [(FLOAT, {"source_transform_passes": [doubled]}), (INT8, {"pre_trace_hooks": [lambda _, model: doubled(model)]})],
)
def test_a_source_transform_or_a_hook_that_breaks_the_model_is_caught(run, name, fields):
    result = run(changed(name, **fields), gain)
    assert (result.verdict, result.at_fault) == ("mismatch", "export"), result.message


def test_what_a_source_transform_returns_is_what_is_lowered(run):
    transform = [lambda model: torch.nn.Sequential(model, torch.nn.Hardtanh(-99, 99))]
    result = run(changed(FLOAT, source_transform_passes=transform), gain)
    assert result.verdict == "pass", result.message
    assert "aten.hardtanh.default" in result.delegated_ops


def test_strict_decides_how_the_model_is_traced(run):
    class NotForDynamo(Gain):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    def build():
        return NotForDynamo(), (torch.randn(4, 8),)

    assert [run(changed(FLOAT, strict=strict), build).verdict for strict in (True, False)] == ["error", "pass"]


def test_the_recipes_own_inputs_calibrate_it(run):
    result = run(changed(INT8, {"calibration_inputs_fn": lambda: [(torch.full((4, 8), 25.5),)]}), gain)
    assert result.input_quant[0].scale == pytest.approx(25.5 / 255, rel=0.01)


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (changed(INT8, {"is_qat": True}), "sets is_qat, which cannot be honoured"),
        (changed(INT8, {"train_fn": print}), "sets train_fn, which cannot be honoured"),
        (changed(INT8, {"dynamic_batch_size": True}), "sets dynamic_batch_size, which cannot be honoured"),
        (changed(FLOAT, fuse_everything=True), "sets fuse_everything, which cannot be honoured"),
    ],
)
def test_a_field_that_would_be_dropped_is_refused(run, flow, message):
    result = run(flow, gain)
    assert result.fails_run
    assert message in result.message


def test_quantizers_that_the_recipes_stages_leave_out_are_refused(run):
    result = run(changed(INT8, stages=["TORCH_EXPORT", "TO_EDGE_TRANSFORM_AND_LOWER", "TO_EXECUTORCH"]), gain)
    assert result.fails_run
    assert "settings for QUANTIZE" in result.message
