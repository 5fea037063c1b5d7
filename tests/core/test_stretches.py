"""Deep quantized models, on real backends. The faults are planted by passes of the flow."""

import dataclasses
import itertools
import os

import pytest
import torch
from torch import nn

from etsuite import Case, Subject
from etsuite.explain.culprit.find import find_culprit
from etsuite.pipeline.job import Job, Listener
from etsuite.pipeline.stretches.saved import WRONG_STRETCHES
from etsuite.steps.lowering import lower_program

INT8, DYNAMIC = "xnnpack_static_int8", "xnnpack_dynamic_int8_per_channel"
WIDTHS = [24, 32, 40, 48, 56, 64, 16]


def deep(widths=WIDTHS):
    layers = []
    for before, after in itertools.pairwise(widths):
        linear = nn.Linear(before, after)
        nn.init.kaiming_normal_(linear.weight)
        layers += [linear, nn.ReLU()]
    return Subject(nn.Sequential(*layers[:-1]), [(torch.randn(16, widths[0]),)])


def deep_and_normalized():
    """The norm at the end takes most of a gain out again, as those of a transformer do."""
    subject = deep([*WIDTHS, 256, 256, 256, 64])
    return dataclasses.replace(subject, module=subject.module.append(nn.LayerNorm(64)))


def is_cut(program):
    return program.graph_signature.user_inputs[0].startswith("given")


def with_gain(gain, where=lambda program: True):
    """Return a lower step that scales the layer with 48 outputs."""

    def lower(program, partitioner):
        for name, value in program.state_dict.items():
            is_its_scale = "scale" in name and value.shape == (48,)
            if (is_its_scale or value.shape == (48, 40)) and value.is_floating_point() and where(program):
                program.state_dict[name] = (
                    nn.Parameter(value * gain) if isinstance(value, nn.Parameter) else value * gain
                )
        return lower_program(program, partitioner)

    return lower


@pytest.fixture(scope="module")
def lowering_by(registry):
    return lambda step, flow=INT8: dataclasses.replace(registry.select([flow])[0], steps={"lower": step})


@pytest.mark.parametrize("flow", [INT8, DYNAMIC, "arm_ethos_u55"])
def test_each_layer_of_a_right_model_is_judged(run_case, flow):
    result = run_case(flow, deep)
    assert (result.verdict, result.stage, result.stretches, result.unchecked) == ("pass", "compare", 6, [])


def test_a_shallow_model_is_not_cut(run_case):
    result = run_case(INT8, lambda: deep(WIDTHS[:4]))
    assert (result.verdict, result.stretches) == ("pass", 0) and "stretches" not in result.stage_seconds


@pytest.mark.parametrize(("flow", "gain"), [(INT8, 1.004), (DYNAMIC, 1.015)])
def test_a_gain_that_the_output_hides_fails_at_its_layer(run_case, lowering_by, flow, gain):
    faulty = lowering_by(with_gain(gain), flow)
    assert run_case(faulty, deep_and_normalized, cuts="nothing").verdict == "pass"
    result = run_case(faulty, deep_and_normalized)
    assert result.verdict in ("imprecise", "mismatch") and result.stage == "compare"
    assert result.layer.startswith("4 (linear") and result.layer in result.message


def test_a_gross_error_is_named_by_its_layer_too(run_case, lowering_by):
    result = run_case(lowering_by(with_gain(2.0)), deep)
    assert (result.verdict, result.layer, result.output) == ("mismatch", "4 (linear, relu)", 0)


@pytest.mark.parametrize(
    "step",
    [
        with_gain(2.0, is_cut),
        with_gain(1.02, lambda program: len(program.graph_signature.user_outputs) > 1),
    ],
    ids=["gross, in every stretch", "small, at an output"],
)
def test_a_fault_that_only_cutting_causes_does_not_fail_the_model(run_case, lowering_by, step):
    result = run_case(lowering_by(step), deep)
    assert (result.verdict, result.stretches) == ("pass", 5)
    assert "4 (linear, relu)" in result.unchecked[0] and "could hide" in result.unchecked[0]


def test_a_layer_is_named_though_it_does_not_lower_between_both_neighbours(run_case, lowering_by):
    def lower(program, partitioner):
        assert sum(value.dim() == 2 for value in program.state_dict.values()) != 3
        return with_gain(2.0)(program, partitioner)

    assert run_case(lowering_by(lower), deep).layer == "4 (linear, relu)"


def test_one_layer_that_does_not_lower_by_itself_costs_no_other(run_case, lowering_by):
    def lower(program, partitioner):
        assert not is_cut(program) or all(value.shape != (48, 40) for value in program.state_dict.values())
        return lower_program(program, partitioner)

    result = run_case(lowering_by(lower), deep)
    assert (result.verdict, result.stretches) == ("pass", 5)


@pytest.mark.parametrize(("require", "verdict"), [((), "pass"), (("pte_bytes<=1",), "unmet")])
def test_a_crash_in_the_stretches_leaves_the_verdict_and_says_so(run_case, lowering_by, require, verdict):
    def lower(program, partitioner):
        if is_cut(program):
            os.abort()
        return lower_program(program, partitioner)

    result = run_case(lowering_by(lower), deep, require=require)
    assert (result.verdict, result.stage, result.stretches) == (verdict, "compare", 0)
    assert "crash or hang" in result.unchecked[0] and "could hide" in result.unchecked[0]


def test_a_right_chain_has_no_ratio_that_could_be_taken_for_a_margin(run_case, lowering_by):
    result = run_case(lowering_by(with_gain(1.001)), deep, cuts="nothing")
    assert (result.verdict, result.bound_ratio) == ("pass", None)


def test_explain_finds_the_layer_of_a_float_model_and_searches_only_that(pool, registry):
    def negate_one_input(module):
        from executorch.exir.dialects._ops import ops
        from executorch.exir.pass_base import ExportPass

        for node in module.graph.find_nodes(op="call_function", target=ops.edge.aten.linear.default):
            if node.meta["val"].shape[-1] != 48:
                continue
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_function(ops.edge.aten.neg.default, node.args[:1]))
        return ExportPass()(module)

    flow = dataclasses.replace(registry.select(["xnnpack"])[0], passes=lambda: [negate_one_input])
    job, listener = Job(Case("deep", deep), flow, cuts="also_float"), Listener()
    result = pool.run_once(job, listener=listener)
    assert (result.verdict, result.layer) == ("mismatch", "4 (linear)")
    explanation = find_culprit(pool, job, result, stretches=listener.attachments[WRONG_STRETCHES])
    assert (explanation.culprit.name, explanation.node.module) == ("negate_one_input", "4")
    assert "cut out of the model" in explanation.notes[-1]
