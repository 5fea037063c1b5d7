"""A failure keeps where it happened, and a trial can be read at any stage."""

import dataclasses
import inspect

import torch
from torch import nn

from etsuite import Subject, TestFlow, calibrate, float_module, lower_with
from etsuite.pipeline.job import DEFAULT_STAGES


def linear():
    return nn.Linear(4, 3), torch.randn(2, 4)


def typo(node):
    return node.args[7]


def passes():
    from executorch.exir.pass_base import ExportPass

    class WithATypo(ExportPass):
        def call(self, graph_module):
            return [typo(node) for node in graph_module.graph.nodes]

    return [WithATypo()]


def test_an_error_names_the_pass_and_the_line_and_keeps_its_traceback(run_case, registry):
    result = run_case(dataclasses.replace(registry.flows["portable"], passes=passes), linear)
    culprit = result.culprit
    assert (culprit.name, culprit.line, culprit.confirmed) == ("WithATypo", inspect.findsource(typo)[1] + 2, False)
    assert culprit.file.endswith("test_evidence.py")
    assert "return node.args[7]" in result.traceback
    assert "was the direct cause of the following exception" in result.traceback


def test_a_trial_prints_and_names_the_stage_of_what_it_lacks(run_case):
    def look(trial):
        raise ValueError(f"{trial} {trial.edge if hasattr(trial, 'program') else ''}")

    early = run_case("portable", linear, stages=(("look", look),))
    assert early.message == "ValueError: <Trial of case on portable, at look>"
    later = run_case("portable", linear, stages=(*DEFAULT_STAGES[:4], ("look", look)))
    assert later.message == "NotMadeYet: trial.edge is made by the lower stage, which has not run"


def test_stages_of_a_flows_own_are_built_of_the_public_names(run_case):
    def quantize(trial):
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        from etsuite.flows.xnnpack import int8_quantizer

        prepared = prepare_pt2e(float_module(trial), int8_quantizer())
        calibrate(trial, prepared)
        trial.quantized_module = convert_pt2e(prepared)

    def lower(trial):
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        lower_with(trial, (XnnpackPartitioner(),))

    def serialize(trial):
        trial.pte = trial.edge.to_executorch().buffer

    flow = TestFlow("own", backend="xnnpack", stages={"quantize": quantize, "lower": lower, "serialize": serialize})
    result = run_case(flow, linear)
    assert (result.verdict, result.quantized_ops, result.credited) == ("pass", 1, ["linear"])
    assert result.pte_bytes > 0


def test_a_flow_adapts_the_inputs_before_the_reference(run_case):
    def one_row(subject):
        return Subject(subject.module, [(x[:1] * 2,) for (x,) in subject.samples])

    result = run_case(TestFlow("own", backend="portable", adapt_inputs=one_row), linear)
    assert (result.verdict, result.shapes) == ("pass", [[[1, 4]]])
