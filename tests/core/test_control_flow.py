import torch

from etsuite.cases.catalogue import built_in_cases
from etsuite.evaluator.replay import Replay, branch_of
from etsuite.oracle import qdq
from etsuite.pipeline.job import Job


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


def test_an_output_that_was_quantized_only_inside_a_branch_counts_as_quantized(module):
    import torch.ao.quantization.fx._decomposed

    ops, options = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
    replay = Replay(
        export_cond(module, lambda y: ops.dequantize_per_tensor(ops.quantize_per_tensor(y, *options), *options))
    )
    assert qdq.lineages(replay.graph)[replay.output_nodes[0]] == qdq.Lineage(8, 1)


def test_a_quantized_scan_is_judged_and_a_while_loop_has_no_kernel(pool, registry):
    cases = {case.id: case for case in built_in_cases()}
    scan = pool.run(Job(cases["loop[scan]"], registry.flows["xnnpack_static_int8_per_channel"]))
    assert (scan.verdict, scan.evidence) == ("fallback", "runtime")
    loop = pool.run(Job(cases["loop[while_linear]"], registry.flows["portable"]))
    assert (loop.verdict, loop.message) == ("unsupported", "no kernel for while_loop")
