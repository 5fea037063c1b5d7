"""A script is written and run for each kind of flow that executes here, on a real fault of that flow."""

import dataclasses
import importlib.metadata
import runpy
from contextlib import closing

import pytest
import torch

from etsuite import Case, Subject
from etsuite.cases.catalogue import built_in_cases
from etsuite.reduce.reduction import Reducer
from etsuite.reduce.verify import verify

pytestmark = pytest.mark.skipif(importlib.metadata.version("executorch") != "1.6.0", reason="faults of 1.6.0")

# The flow, a case that fails on it, and something that the script must hold.
FAULTS = [
    ("xnnpack", "written_input[addmm_alpha]", "in_model_order("),
    ("xnnpack", "methods[state_only_read]", "def look_up(self"),
    ("xnnpack_static_int8", "folded_norm[conv2d]", "before_rounding("),
    ("arm_ethos_u55", "compiled[conv1d_sigmoid_pad]", "class Npu"),
]
MORE_FAULTS = [
    ("xnnpack", "transposed_input[linear]", "torch.empty_strided("),
    ("xnnpack_static_int8", "methods[state_only_read]", "observe_method("),
    ("xnnpack_static_int8", "joined_head[boxes_and_scores]", "check_loss("),
    ("xnnpack_static_int8_quantized_io", "several_conds[both_needed]", "strip_conversions("),
    ("xnnpack_dynamic_int8_int4_weights", "addmm[alpha=2.0]", "quantize_linears("),
    ("decompose_batch_norm", "remainder[int32]", "class DecomposeBatchNorm"),
    ("arm_tosa_fp", "module_kind[already_quantized]", "quantized_decomposed"),
    ("arm_ethos_u55", "conv2d_then[relu_cat]", "--arena-cache-size"),
    ("arm_ethos_u85", "cosine_similarity[6x7]", "class U85WeightOrder"),
    ("arm_vgf_fp", "two_moves[select-flatten]", "VgfCompileSpec"),
    ("openvino_int8", "mul[broadcast-channels_last]", "fold_quantize=False"),
]
FAULTS += [pytest.param(*fault, marks=pytest.mark.long) for fault in MORE_FAULTS]


@pytest.fixture(scope="module")
def cases():
    return {case.id: case for case in built_in_cases()}


@pytest.fixture(scope="module")
def write_script(registry, cases, tmp_path_factory):
    reducers = {}

    def write(name, case):
        flow = registry.select([name])[0]
        if missing := flow.missing():
            pytest.skip(f"needs {missing[0].what}")
        if name not in reducers:
            while reducers:
                reducers.popitem()[1].close()
            reducers[name] = Reducer(dataclasses.replace(flow, preload=None), say=lambda _: None)
        reduction = reducers[name].reduce(cases[case], budget=0, explain=False)
        path = tmp_path_factory.mktemp("script") / "repro.py"
        return reduction, path, reduction.write_script(path)

    yield write
    for reducer in reducers.values():
        reducer.close()


@pytest.mark.parametrize(("flow", "case", "text"), FAULTS)
def test_the_script_fails_as_the_case_does_without_etsuite(write_script, flow, case, text):
    reduction, path, script = write_script(flow, case)
    assert (script.gaps, text in script.text) == ([], True)
    verification = verify(path, reduction.result, reduction.flow.env(), 600)
    assert verification.problem == "", verification.output


def test_a_script_takes_a_tuple_of_partitioners_and_passes_once_the_fault_is_gone(registry, cases, tmp_path, capsys):
    def partitioners():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return (XnnpackPartitioner(),)

    flow = dataclasses.replace(registry.flows["xnnpack"], partitioner=partitioners, preload=None)
    with closing(Reducer(flow, say=lambda _: None)) as reducer:
        reduction = reducer.reduce(cases["written_input[addmm_alpha]"], budget=0, explain=False)
    script = reduction.write_script(path := tmp_path / "repro.py")
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(path), run_name="__main__")
    path.write_text(script.text.replace("(XnnpackPartitioner(),)", "()"))
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.endswith("The failure is gone.\n")


def test_a_failure_that_needs_the_check_of_the_ir_is_reduced_with_that_check(registry, tmp_path):
    def build():
        class Hypotenuse(torch.nn.Module):  # the edge dialect has no such operator
            def forward(self, x):
                return torch.hypot(x.relu(), x)

        return Subject(Hypotenuse(), [(torch.randn(2, 3),)], checks_ir=True)

    flow = dataclasses.replace(registry.flows["portable"], preload=None)
    with closing(Reducer(flow, say=lambda _: None)) as reducer:
        reduction = reducer.reduce(Case("checked", build), explain=False)
    assert [step.target for step in reduction.sketch.operators] == ["aten.hypot.default"]
    reduction.write_script(path := tmp_path / "repro.py")
    with pytest.raises(Exception, match="not in Core ATen opset"):
        runpy.run_path(str(path), run_name="__main__")
