"""`find_culprit` on real backends: their own faults, and slips planted in a worker."""

import dataclasses
import importlib
import inspect
import types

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


@pytest.fixture(scope="module")
def explain(pool, registry):
    cases = {case.id: case for case in built_in_cases()}

    def run(flow, case, slip=None, **changes):
        stages = (("plant", lambda trial: plant(*slip)), *DEFAULT_STAGES) if slip else DEFAULT_STAGES
        flow = dataclasses.replace(registry.select([flow])[0], **changes)
        job = Job(cases.get(case, case), flow, stages=stages)
        result = pool.run_once(job)
        return result, find_culprit(pool, job, result)

    return run


def plant(file, right, wrong):
    """Edits the methods of a backend's file in this worker alone."""
    module = importlib.import_module((BACKENDS + file).removesuffix(".py").replace("/", "."))
    source = inspect.getsource(module)
    assert source.count(right) == 1
    # A decorator that registers a class may not return it.
    bases = [value for value in vars(module).values() if inspect.isclass(value)]
    classes = {c.__name__: c for base in bases for c in type.__subclasses__(base) if c.__module__ == module.__name__}
    codes = [compile(source.replace(right, wrong), module.__file__, "exec")]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        owner, _, name = code.co_qualname.partition(".")
        if inspect.isfunction(method := getattr(classes.get(owner), name, None)):
            method.__code__ = code


def named(explanation):
    return explanation.culprit.name, explanation.culprit.confirmed


def line_of(culprit):
    root = importlib.util.find_spec("executorch").submodule_search_locations[0].removesuffix("executorch")
    with open(root + culprit.file, encoding="utf-8") as file:
        return file.readlines()[culprit.line - 1]


def test_a_visitor_that_drops_an_argument_is_confirmed(explain):
    result, explanation = explain("xnnpack", "addmm[alpha=2.0]")
    assert named(explanation) == ("AddmmVisitor", True)
    assert "def define_node" in line_of(explanation.culprit)
    head = [heading(result), *render(result, explanation).splitlines()[:2]]
    assert head[0] == "wrong numbers: addmm[alpha=2.0] on xnnpack"
    assert head[1].startswith(f"AddmmVisitor, {BACKENDS}xnnpack/operators/op_addmm.py:")
    assert head[2].startswith("Confirmed: this code drops alpha=2.0.")


def test_the_rescale_that_ignores_a_fused_relu_is_confirmed(explain):
    _, explanation = explain("arm_ethos_u55", "linear_then[relu_cat]")
    assert named(explanation) == ("RewriteConvPass", True)
    assert "rescale_node" in line_of(explanation.culprit)
    assert any(line.startswith("- ") and "aten.convolution" in line for line in explanation.nodes)
    assert any(line.startswith("+ ") and "tosa.RESCALE" in line for line in explanation.nodes)


def test_a_slip_in_what_a_pass_notes_on_a_node_is_confirmed(explain):
    slip = "xnnpack/_passes/fuse_activation_pass.py", "output_max = activation_node.args[2]", 'output_max = "+inf"'
    assert named(explain("xnnpack", "conv2d_then[hardtanh]", slip)[1]) == ("FuseActivationPass", True)


FORGETS_FUSION = "xnnpack/operators/op_linear.py", "output_min_max=output_min_max", "output_min_max=None"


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
    slip = "arm/operators/op_tosa_rescale.py", "output_zp=[output_zp],", "output_zp=[0],"
    _, explanation = explain("arm_tosa_int", "conv2d_then[relu]", slip)
    assert named(explanation) == ("RescaleVisitor", False)
    assert "first node to which the backend gives another value" in explanation.sentence


def test_a_quantizers_rewrite_is_confirmed(explain):
    slip = "arm/_passes/decompose_meandim_pass.py", "call_scalar(1 / N,", "call_scalar(1 / (N - 1),"
    result, explanation = explain("arm_tosa_int", "mean[dim=-1]", slip)
    assert (result.stage, *named(explanation)) == ("quantize", "DecomposeMeanDimPass", True)


def test_an_error_names_the_pass_and_its_node(explain):
    result, explanation = explain("xnnpack", "prelu[4x3]")
    assert (result.verdict, *named(explanation)) == ("error", "ChannelsLastTaggedReshapePass", False)
    assert "raise AssertionError" in line_of(explanation.culprit)
    assert (explanation.node.op, explanation.node.module) == ("aten.prelu.default", "layer0")


class TwoConds(nn.Module):
    def forward(self, x, flag):
        first = torch.cond(flag, lambda t: t + 1, lambda t: t + 2, (x,))
        second = torch.cond(flag, lambda t: t * 3, lambda t: t - 3, (x,))
        return first - second


def test_a_memory_plan_is_not_blamed_on_the_kernel_that_reads_it(explain):
    case = Case("two_conds", lambda: Subject(TwoConds(), [(torch.randn(3, 4), torch.tensor([True]))]))
    _, explanation = explain("portable", case)
    assert named(explanation) == ("MemoryPlanningPass", True)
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
    probe = Probe()

    def judge_every_graph(trial):
        from etsuite.explain.capture.differences import unexplained
        from etsuite.explain.capture.serializing import first_wrong_node

        walk = probe.session.walk()
        dialect = walk.subject.dialect
        trial.attach("graphs", [(state.step.code.name, walk.outcome(state).status) for state in walk.states])
        trial.attach("unexplained", [what for state in walk.states for what in unexplained(state.step.graph, dialect)])
        trial.attach("wrong node", str(first_wrong_node(walk, walk.states[-1])))

    job = Job(Case("network", lambda: Subject(Network(), [(torch.randn(1, 3, 6, 6),)])), registry.select([flow])[0])
    listener = Listener()
    watched = dataclasses.replace(job, stages=(*probe.stages(job), ("judge", judge_every_graph)))
    result = pool.run_once(watched, listener=listener)
    heard = listener.attachments
    assert (result.verdict, result.message) == ("pass", "")
    assert (heard["unexplained"], heard["wrong node"]) == ([], "None")
    assert (moves_into_metadata, "right") in heard["graphs"]
    assert {status for _, status in heard["graphs"]} == {"right"}
    explanation = find_culprit(pool, job, result)
    assert (explanation.culprit, explanation.suspects) == (None, [])
