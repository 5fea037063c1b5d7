"""Models on which a verdict is easily wrong: a pass of something unchecked, or a failure of something right."""

import dataclasses
import importlib.metadata
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from etsuite import HostRuntime, Subject
from etsuite.cases.catalogue import built_in_cases
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.reports.catalogue.causes import whose_fault

on_1_6_0 = pytest.mark.skipif(importlib.metadata.version("executorch") != "1.6.0", reason="a fault of 1.6.0")


@pytest.fixture
def changed(registry):
    return lambda name, **fields: dataclasses.replace(registry.select([name])[0], **fields)


@pytest.fixture(scope="module")
def run_built_in(pool, registry):
    cases = {case.id: case for case in built_in_cases()}

    def run(flow, name, **fields):
        return pool.run(Job(cases[name], registry.select([flow])[0] if isinstance(flow, str) else flow, **fields))

    return run


@dataclasses.dataclass(frozen=True)
class Editing(HostRuntime):
    """The real runtime, with `edit` applied to each row of its outputs."""

    edit: object = None

    def run(self, trial, samples):
        return [self.edit(row) for row in super().run(trial, samples)]


def count_calls(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * m.calls


def count_slowly(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x * (1 + m.calls // 4)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (count_calls, "Python state in calls"),
        (count_slowly, "Python state in calls"),
        (lambda m, x: x + torch.rand_like(x), "random numbers"),
        (lambda m, x: x + random.random(), "random numbers"),
        (lambda m, x: x * 1.001 if torch.compiler.is_exporting() else x + 0, "another branch on export"),
    ],
)
def test_a_graph_that_is_not_the_model_is_invalid_and_the_reason_is_given(run_case, module, forward, reason):
    result = run_case("portable", lambda: (module(forward), torch.randn(2, 8)))
    assert (result.verdict, result.stage) == ("invalid", "reference")
    assert reason in result.message


def test_a_graph_that_differs_from_eager_by_rounding_is_the_model(run_case, module):
    def forward(m, x):
        return x / 3 if torch.compiler.is_exporting() else x * (1 / 3)

    assert run_case("portable", lambda: (module(forward), torch.randn(64))).verdict == "pass"


def test_what_a_program_writes_to_its_inputs_is_judged(run_built_in, changed):
    assert run_built_in("portable", "written_input[two_inputs]").verdict == "pass"
    second_wrong = Editing(edit=lambda row: [row[0], row[1] * 1.1, row[2]])
    result = run_built_in(changed("portable", runner=second_wrong), "written_input[two_inputs]")
    assert (result.verdict, result.output) == ("mismatch", 2)
    assert result.worst.startswith("the value written to input 2")


def test_written_inputs_that_a_runner_omits_are_said_to_be_unchecked(run_built_in, changed):
    result = run_built_in(changed("portable", runner=Editing(edit=lambda row: row[1:])), "written_input[linear]")
    assert result.verdict == "pass"
    assert "were not judged" in result.unchecked[0]


@on_1_6_0
@pytest.mark.parametrize(
    ("flow", "case", "verdict", "stage", "at_fault"),
    [
        ("xnnpack", "written_input[addmm_alpha]", "mismatch", "compare", "backend"),
        ("xnnpack", "transposed_input[linear]", "error", "run", "backend"),
        ("xnnpack_static_int8", "joined_head[boxes_and_scores]", "quant_loss", "compare", "quantizer"),
        ("xnnpack_static_int8", "folded_norm[conv2d]", "mismatch", "quantize", "quantizer"),
        ("portable", "several_conds[both_needed]", "mismatch", "compare", "export"),
    ],
)
def test_a_fault_that_no_plain_output_shows_is_found(run_built_in, flow, case, verdict, stage, at_fault):
    result = run_built_in(flow, case)
    assert (result.verdict, result.stage, whose_fault(result)) == (verdict, stage, at_fault)


@pytest.mark.parametrize("flow", ["xnnpack", "xnnpack_static_int8"])
@pytest.mark.parametrize(
    "case",
    [
        "ill_conditioned[mean_of_normalized]",
        "ill_conditioned[floor_of_tanh]",
        "joined_head[like_ranges]",
        "module_kind[weight_norm]",
        "module_kind[exported]",
        "module_kind[cache_of_trainable_weights]",
    ],
)
def test_a_right_result_raises_no_alarm(run_built_in, flow, case):
    result = run_built_in(flow, case)
    assert result.verdict == "pass", result.message


def test_an_output_that_is_only_rounding_noise_blames_no_backend(run_case, module):
    def build():
        return module(lambda m, x: F.layer_norm(m.fc(x), [9]).mean(-1), fc=nn.Linear(9, 9)), torch.randn(6, 9)

    assert {run_case(flow, build).verdict for flow in ("xnnpack", "xnnpack_static_int8")} == {"invalid"}


@pytest.mark.parametrize("wrong", [lambda y: y + 1, lambda y: torch.where(y == 1, 0.5, y), torch.abs])
def test_a_step_that_may_fall_either_way_allows_nothing_else(run_built_in, changed, wrong):
    flow = changed("portable", runner=Editing(edit=lambda row: [wrong(row[0])]))
    assert run_built_in(flow, "ill_conditioned[floor_of_tanh]").verdict == "mismatch"


@pytest.mark.parametrize("flow", ["xnnpack", "xnnpack_static_int8"])
def test_a_model_that_came_quantized_is_judged_as_quantized_and_left_as_it_is(run_built_in, changed, flow):
    result = run_built_in(flow, "module_kind[already_quantized]")
    assert (result.verdict, result.quantized_ops, result.output_quant[0].scale) == ("pass", 1, 0.08)
    three_steps_off = changed(flow, runner=Editing(edit=lambda row: [row[0] + 0.24]))
    assert run_built_in(three_steps_off, "module_kind[already_quantized]").verdict == "mismatch"


def dynamic_linear(*dims, shape=(2, 3, 4)):
    return lambda: (nn.Linear(4, 4), torch.randn(shape), (dict(enumerate(dims)),))


def test_the_declared_bounds_are_run_however_far_they_are(run_case):
    result = run_case("portable", dynamic_linear(None, Dim("length", min=2, max=256)))
    assert (result.verdict, result.unchecked) == ("pass", [])
    assert result.shapes == [[[2, length, 4]] for length in (3, 2, 256, 129)]


def test_samples_of_several_sizes_get_the_bounds_that_they_lack(run_case):
    def build():
        samples = [(torch.randn(rows, 4),) for rows in (3, 2)]
        return Subject(nn.Linear(4, 4), samples, dynamic_shapes=({0: Dim("rows", min=2, max=9)},))

    assert run_case("portable", build).shapes == [[[3, 4]], [[2, 4]], [[9, 4]]]


@pytest.mark.parametrize(
    ("dims", "note"),
    [
        ((Dim.AUTO,), "Dimension 0 of input 0 has no upper bound"),
        ((Dim("batch", max=5), None, Dim.AUTO), "Export fixed dimension 2 of input 0 at 4"),
    ],
)
def test_a_size_that_is_not_run_is_named(run_case, dims, note):
    result = run_case("portable", dynamic_linear(*dims))
    assert result.verdict == "pass"
    assert note in " ".join(result.unchecked)


def test_a_bound_that_is_too_large_to_run_is_named(run_case):
    result = run_case("portable", dynamic_linear(Dim("batch", max=2**30)), stages=DEFAULT_STAGES[:2])
    assert "The upper bound [1073741824, 3, 4] was not run" in result.unchecked[0]


def test_a_case_whose_only_dynamic_size_export_fixed_is_invalid(run_case):
    result = run_case("portable", dynamic_linear(None, None, Dim.AUTO))
    assert (result.verdict, result.stage) == ("invalid", "reference")
    assert result.message.startswith("export fixed dimension 2 of input 0 at 4")


def test_an_operator_left_in_float_gets_no_credit(run_case, module):
    def build():
        return module(lambda m, x: m.conv(x).softmax(-1), conv=nn.Conv2d(2, 3, 1)), torch.randn(1, 2, 4, 5)

    result = run_case("xnnpack_static_int8", build, ops=("conv2d", "convolution", "softmax"))
    assert (result.credited, result.credited_in_float) == (["conv2d", "convolution"], ["softmax"])
    integers = run_case("xnnpack_static_int8", lambda: (module(lambda m, x: x.flip(0)), torch.arange(4)))
    assert (integers.quantized_ops, integers.float_ops) == (0, 0)
