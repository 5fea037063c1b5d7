"""`find_culprit` on real backends: their own faults, and slips planted in a worker."""

import dataclasses
import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from etsuite import Case, Subject
from etsuite.cases.catalogue import built_in_cases
from etsuite.explain.culprit.find import find_culprit
from etsuite.explain.culprit.runs import Probe
from etsuite.explain.explanation import heading, render
from etsuite.pipeline.job import DEFAULT_STAGES, Job, Listener

BACKENDS = "executorch/backends/"
SLIPS = str(Path(__file__).parents[2] / "benchmarks" / "slips.py")


@pytest.fixture(scope="module")
def explain(pool, registry):
    cases = {case.id: case for case in built_in_cases()}

    def run(flow, case, slip=None, **changes):
        stages = (
            (("plant", lambda trial: runpy.run_path(SLIPS)["plant"](*slip)), *DEFAULT_STAGES)
            if slip
            else DEFAULT_STAGES
        )
        flow = dataclasses.replace(registry.select([flow])[0], **changes)
        job = Job(cases.get(case, case), flow, stages=stages)
        result = pool.run_once(job)
        return result, find_culprit(pool, job, result)

    return run


def named(explanation):
    return explanation.culprit.name, explanation.culprit.confirmed


def line_of(culprit):
    root = importlib.util.find_spec("executorch").submodule_search_locations[0].removesuffix("executorch")
    with open(root + culprit.file, encoding="utf-8") as file:
        return file.readlines()[culprit.line - 1]


def suspects(explanation):
    return [suspect.name for suspect in explanation.suspects]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def calling(function):
    return Case("calls", lambda: Subject(Calls(function), [(torch.rand(1, 3, 6, 6) * 4 - 1,)]))


def test_a_visitor_that_drops_an_argument_shares_the_blame_with_the_partitioner(explain):
    result, explanation = explain("xnnpack", "addmm[alpha=2.0]")
    assert named(explanation) == ("AddmmVisitor", False)
    assert suspects(explanation) == ["XnnpackPartitioner"]
    assert "def define_node" in line_of(explanation.culprit)
    head = [heading(result), *render(result, explanation).splitlines()[:2]]
    assert head[0] == "wrong numbers: addmm[alpha=2.0] on xnnpack"
    assert head[1].startswith(f"AddmmVisitor, {BACKENDS}xnnpack/operators/op_addmm.py:")
    assert head[2].startswith("Suspected: this code drops alpha=2.0.")


def test_the_rescale_that_ignores_a_fused_relu_is_named(explain):
    _, explanation = explain("arm_ethos_u55", "linear_then[relu_cat]")
    assert named(explanation) == ("RewriteConvPass", False)
    assert "rescale_node" in line_of(explanation.culprit)
    assert any(line.startswith("- ") and "aten.convolution" in line for line in explanation.nodes)
    assert any(line.startswith("+ ") and "tosa.RESCALE" in line for line in explanation.nodes)


def test_a_slip_in_what_a_pass_notes_on_a_node_is_found(explain):
    file = "backends/xnnpack/_passes/fuse_activation_pass.py"
    slip = file, "output_max = activation_node.args[2]", 'output_max = "+inf"'
    _, explanation = explain("xnnpack", "conv2d_then[hardtanh]", slip)
    assert explanation.culprit.name == "FuseActivationPass"
    assert "the graph is right before this pass, and after it gives the backend's wrong answer" in explanation.sentence


FORGETS_FUSION = "backends/xnnpack/operators/op_linear.py", "output_min_max=output_min_max", "output_min_max=None"


def test_a_fusion_is_not_blamed_for_the_visitor_that_forgets_it(explain):
    _, explanation = explain("xnnpack", "linear_then[relu]", FORGETS_FUSION)
    assert named(explanation) == ("LinearVisitor", False)
    assert explanation.node.op == "aten.linear.default" and "has fused aten.relu.default" in explanation.sentence


def test_without_a_dialect_the_fusion_and_its_visitor_are_both_suspects(explain):
    _, explanation = explain("xnnpack", "linear_then[relu]", FORGETS_FUSION, dialect=None)
    assert named(explanation) == ("FuseActivationPass", False)
    assert "XNN_FUSED_ACTIVATION" in explanation.sentence
    assert explanation.suspects[0].name == "LinearVisitor"


def test_a_visitor_is_found_from_the_backends_own_values(explain):
    slip = "backends/arm/operators/op_tosa_rescale.py", "output_zp=[output_zp],", "output_zp=[0],"
    _, explanation = explain("arm_tosa_int", "conv2d_then[relu]", slip)
    assert named(explanation) == ("RescaleVisitor", False)
    assert "first node to which the backend gives another value" in explanation.sentence


def test_a_quantizers_rewrite_is_named(explain):
    slip = "backends/arm/_passes/decompose_meandim_pass.py", "call_scalar(1 / N,", "call_scalar(1 / (N - 1),"
    result, explanation = explain("arm_tosa_int", "mean[dim=-1]", slip)
    assert (result.stage, *named(explanation)) == ("quantize", "DecomposeMeanDimPass", False)


def test_a_pass_that_calls_no_other_file_is_confirmed(explain):
    slip = "exir/passes/scalar_to_tensor_pass.py", "torch.tensor(value)", "torch.tensor(int(value))"
    assert named(explain("xnnpack", calling(lambda x: x * 2.5), slip)[1]) == ("ScalarToTensorPass", True)


def test_a_pass_is_not_confirmed_for_the_slip_of_its_helper(explain):
    slip = "backends/arm/_passes/quant_args.py", "args = (qx, self.scale, self.zp,", "args = (qx, self.scale, 0,"
    _, explanation = explain("arm_tosa_int", calling(torch.sigmoid), slip)
    assert named(explanation) == ("InsertTableOpsPass", False)
    assert "QuantArgs.dequantize_value" in suspects(explanation)[:2]


def test_a_float_that_the_emitter_writes_wrongly_is_not_blamed_on_the_kernel(explain):
    slip = "exir/emit/_emitter.py", "return EValue(Double(val))", "return EValue(Double(val / 2))"
    _, explanation = explain("portable", calling(lambda x: nn.functional.leaky_relu(x, 0.5)), slip)
    assert named(explanation) == ("_Emitter._constant_to_evalue", False)
    assert "Double(val)" in line_of(explanation.culprit)
    assert "negative_slope of aten.leaky_relu.out is 0.25, and not 0.5" in explanation.sentence


def test_a_field_that_the_schemas_class_loses_is_not_blamed_on_the_visitor(explain):
    file = "backends/xnnpack/serialization/xnnpack_graph_schema.py"
    slip = file, "    negative_slope: float\n", '    negative_slope: __import__("dataclasses").InitVar[float]\n'
    _, explanation = explain("xnnpack", calling(lambda x: nn.functional.leaky_relu(x, 0.3)), slip)
    assert named(explanation) == ("XNNLeakyReLU", True)
    assert explanation.blamed == ["XNNLeakyReLU", "LeakyReluVisitor"]


def test_a_tensor_that_shared_code_defines_wrongly_is_not_blamed_on_the_visitor(explain):
    slip = "backends/xnnpack/operators/node_visitor.py", "zero_point=cast(int, quant_params.zp),", "zero_point=0,"
    _, explanation = explain("xnnpack_static_int8", calling(lambda x: x * x), slip)
    assert named(explanation) == ("NodeVisitor.get_quant_params", False)


def test_a_rule_that_accepts_an_argument_which_the_visitor_has_no_place_for_is_named(explain):
    file = "backends/xnnpack/partition/config/generic_node_configs.py"
    slip = file, "if divisor_override != pooling_region:", "if divisor_override > pooling_region:"
    _, explanation = explain("xnnpack", calling(lambda x: nn.functional.avg_pool2d(x, 2, divisor_override=3)), slip)
    assert named(explanation) == ("AvgPoolingConfig.check_constraints", False)
    assert suspects(explanation)[0] == "AveragePooling2d"


def test_a_bias_with_the_wrong_scale_is_put_down_to_the_quantizer(explain):
    slip = "backends/arm/quantizer/quantization_config.py", "(act_scale * weight_scale).to", "(weight_scale).to"
    case = Case("conv", lambda: Subject(Calls(nn.Conv2d(3, 4, 3)), [(torch.randn(1, 3, 6, 6),)]))
    _, explanation = explain("arm_tosa_int", case, slip)
    assert named(explanation) == ("QuantizationConfig.get_bias_qspec", False)
    assert explanation.shows_in.name == "RewriteConvPass"


def test_a_blob_that_executorch_packs_wrongly_is_not_blamed_on_vela(explain):
    slip = "backends/arm/arm_vela.py", 'data[prefix + "_shape"]', 'data[prefix + "_shape"][:1]'
    _, explanation = explain("arm_ethos_u55", calling(lambda x: (x + x, x * x)), slip)
    assert named(explanation) == ("vela_compile", False) and "in its outputs" in explanation.sentence


def test_on_cortex_m_the_function_that_rewrites_the_operator_is_named_before_its_python_model(explain):
    slip = (
        "backends/cortex_m/passes/aten_to_cortex_m_pass.py",
        "kernel_sum * input_offset",
        "kernel_sum * -input_offset",
    )
    case = Case("linear", lambda: Subject(nn.Linear(6, 4), [(torch.rand(2, 6),)]))
    _, explanation = explain("cortex_m", case, slip)
    assert named(explanation) == ("_get_linear_replacement, in AtenToCortexMPass", False)
    assert suspects(explanation)[0] == "quantized_linear_impl"


def test_on_cortex_m_a_folded_operator_that_nothing_rewrites_is_put_down_to_the_fold(explain):
    _, explanation = explain("cortex_m", "gt[scalar]")
    assert named(explanation) == ("FoldAndAnnotateQParamsPass", False)
    assert explanation.node.op == "aten.gt.Scalar" and "reads no such notes" in explanation.sentence


def test_a_refusal_names_the_rule_that_accepted_the_node_and_the_pass_that_raised(explain):
    result, explanation = explain("xnnpack", "prelu[4x3]")
    assert (result.verdict, *named(explanation)) == ("error", "PreluConfig.check_constraints", False)
    assert explanation.shows_in.name == "ChannelsLastTaggedReshapePass"
    assert "raise AssertionError" in line_of(explanation.shows_in)
    assert (explanation.node.op, explanation.node.module) == ("aten.prelu.default", "layer0")


class TwoConds(nn.Module):
    def forward(self, x, flag):
        first = torch.cond(flag, lambda t: t + 1, lambda t: t + 2, (x,))
        second = torch.cond(flag, lambda t: t * 3, lambda t: t - 3, (x,))
        return first - second


def test_a_memory_plan_is_not_blamed_on_the_kernel_that_reads_it(explain):
    case = Case("two_conds", lambda: Subject(TwoConds(), [(torch.randn(3, 4), torch.tensor([True]))]))
    _, explanation = explain("portable", case)
    assert named(explanation) == ("apply_algo, in MemoryPlanningPass", False)
    owner, writer, reader = explanation.nodes[1::2]
    assert ("aten.add" in owner, "aten.mul" in writer, "aten.sub" in reader) == (True, True, True)


def test_the_line_that_gives_shared_state_to_a_delegate_is_named(explain):
    _, explanation = explain("xnnpack", "methods[state_only_read]")
    assert named(explanation) == ("ConfigerationBasedPartitioner.partition", False)
    assert "delegation_tag" in line_of(explanation.culprit)
    assert "gives the buffer keys to a delegate" in explanation.sentence


class StoresFlipped(nn.Module):
    """Both methods call their input `x`, and only the second shows what the first got wrong."""

    def __init__(self):
        super().__init__()
        self.register_buffer("held", torch.zeros(2, 3, 4, 5))

    def store(self, x):
        self.held.copy_(x.exp().flip(2).contiguous() + torch.full((5,), 2.0))
        return x.sum()

    def recall(self, x):
        return self.held * x


def test_a_kernel_that_spoils_the_state_is_found_in_the_method_that_writes_it(explain):
    def build():
        x = torch.randn(2, 3, 4, 5)
        samples = [(x.to(memory_format=torch.channels_last),), (x,)]
        return Subject(StoresFlipped(), samples, methods=["store", "recall"])

    result, explanation = explain("portable", Case("stores", build))
    assert result.message.endswith("in call 2 (recall)")
    assert named(explanation) == ("the CPU kernel of aten.flip.default", True)


class Flips(nn.Module):
    def forward(self, x):
        y = x.tanh().exp()
        y = y.flip(2)
        return y.sin().cos()


def test_a_cpu_kernel_is_found_in_the_middle_of_a_graph(explain):
    case = Case("flips", lambda: Subject(Flips(), [(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),)]))
    _, explanation = explain("portable", case)
    assert named(explanation) == ("the CPU kernel of aten.flip.default", True)
    assert (explanation.node.file, explanation.node.code) == (__file__, "y = y.flip(2)")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(4, 8, (3, 2), stride=(1, 2), groups=4),
            nn.Hardtanh(-0.5, 1.5),
            nn.ConvTranspose2d(8, 4, 2, stride=2),
            nn.MaxPool2d(3, 1, 1),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.AvgPool2d(2),
        )

    def forward(self, x):
        y = self.features(x).flatten(2)
        return (y @ y.transpose(1, 2)).tanh() - y[..., :4].sigmoid() * y[..., 4:8]


@pytest.mark.parametrize(
    ("flow", "moves_into_metadata"), [("xnnpack", "FuseActivationPass"), ("arm_tosa_int", "FoldAndAnnotateQParamsPass")]
)
def test_no_graph_of_a_passing_case_is_taken_for_wrong(pool, registry, flow, moves_into_metadata):
    """A graph that is misread could get a pass confirmed for another's fault."""
    probe = Probe(walk=True)

    def judge_every_graph(trial):
        from etsuite.explain.capture.differences import unexplained
        from etsuite.explain.capture.serializing import first_wrong_node, look_inside, wrong_constant

        walk = probe.session.walk()
        dialect = walk.subject.dialect
        trial.attach("graphs", [(state.step.code.name, walk.outcome(state).status) for state in walk.states])
        trial.attach("unexplained", [what for state in walk.states for what in unexplained(state.step.graph, dialect)])
        trial.attach("wrong node", str(first_wrong_node(walk, walk.states[-1])))
        trial.attach("inside", [check(walk, walk.states[-1]) for check in (look_inside, wrong_constant)])
        emitted = probe.session._watch.emitted
        trial.attach("read back", (emitted.first_difference(), emitted.is_faithful))

    job = Job(Case("network", lambda: Subject(Network(), [(torch.randn(1, 3, 6, 6),)])), registry.select([flow])[0])
    listener = Listener()
    watched = dataclasses.replace(job, stages=(*probe.stages(job), ("judge", judge_every_graph)))
    result = pool.run_once(watched, listener=listener)
    heard = listener.attachments
    assert (result.verdict, result.message) == ("pass", "")
    assert (heard["unexplained"], heard["wrong node"]) == ([], "None")
    assert (heard["inside"], heard["read back"]) == ([None, None], (None, True))
    assert (moves_into_metadata, "right") in heard["graphs"]
    assert {status for _, status in heard["graphs"]} == {"right"}
    explanation = find_culprit(pool, job, result)
    assert (explanation.culprit, explanation.suspects) == (None, [])
