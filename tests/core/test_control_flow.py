import torch
import torch.ao.quantization.fx._decomposed

from etsuite.cases.catalogue import built_in_cases
from etsuite.evaluator.nodes import branch_of
from etsuite.evaluator.replay import Replay
from etsuite.oracle import qdq
from etsuite.oracle.judge import Oracle
from etsuite.oracle.quantized_reference import QuantizedReference
from etsuite.oracle.reference import Reference
from etsuite.pipeline.job import Job
from etsuite.pipeline.operators import core_run

QUANTIZED = torch.ops.quantized_decomposed


def export_cond(module, first):
    model = module(lambda m, flag, x: torch.cond(flag, first, lambda y: -y, (x,)))
    return torch.export.export(model, (torch.tensor(True), torch.ones(3)))


def test_a_replay_does_not_follow_later_edits_of_a_branch(module):
    program = export_cond(module, lambda y: y + y)
    replay = Replay(program)
    branch = next(filter(None, map(branch_of, program.graph.nodes)))
    [node] = branch.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    node.target = torch.ops.aten.sub.Tensor
    branch.recompile()
    [outputs] = replay.run([[torch.tensor(True), torch.ones(3)]])
    assert outputs.values[0].tolist() == [2, 2, 2]


def rounded(x, scale=0.1):
    options = (scale, 0, -128, 127, torch.int8)
    return QUANTIZED.dequantize_per_tensor(QUANTIZED.quantize_per_tensor(x, *options), *options)


def test_an_output_that_was_quantized_only_inside_a_branch_counts_as_quantized(module):
    replay = Replay(export_cond(module, lambda y: rounded(y)))
    assert qdq.lineages(replay.graph)[replay.output_nodes[0]] == qdq.Lineage(8, 1)


def test_the_noise_of_a_model_that_came_quantized_includes_its_branches(module):
    program = export_cond(module, lambda y: rounded(y, scale=0.5))
    samples = [[torch.tensor(True), torch.tensor([0.2, 0.7, 1.3])]]
    quantized = QuantizedReference(Replay(program), samples, came_quantized=True)
    graph = quantized.runs[0].values[0]
    assert graph.tolist() == [0, 0.5, 1.5]
    oracle = Oracle(Reference(program, samples, [[graph]]), "float32", quantized)
    # The noise is 0.2, so a backend that skips this rounding is within it.
    assert oracle.judge([[samples[0][1]]]).finding.verdict == "pass"
    assert oracle.judge([[graph + 2]]).finding.verdict == "mismatch"
    assert torch.equal(quantized.unrounded[0].values[0], samples[0][1])


def test_the_core_operators_of_a_case_include_those_of_the_branch_that_it_takes(module):
    program = export_cond(module, lambda y: torch.square(y))
    assert core_run(Reference(program, [[torch.tensor(True), torch.ones(3)]], [])).ops == {"aten.pow.Tensor_Scalar"}


def test_a_quantized_scan_is_judged_and_a_while_loop_has_no_kernel(pool, registry):
    cases = {case.id: case for case in built_in_cases()}
    scan = pool.run(Job(cases["loop[scan]"], registry.flows["xnnpack_static_int8_per_channel"]))
    assert (scan.verdict, scan.evidence) == ("fallback", "runtime")
    loop = pool.run(Job(cases["loop[while_linear]"], registry.flows["portable"]))
    assert (loop.verdict, loop.message) == ("unsupported", "no kernel for while_loop")
