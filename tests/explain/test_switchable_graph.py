import torch
import torch.ao.quantization.fx._decomposed

from etsuite.explain.layers.graph import SwitchableGraph
from etsuite.oracle import qdq


class RoundsOutsideItsBranch(torch.nn.Module):
    def forward(self, flag, x):
        ops, options = torch.ops.quantized_decomposed, (1.0, 0, -128, 127, torch.int8)
        outside = -ops.dequantize_per_tensor(ops.quantize_per_tensor(x.abs(), *options), *options)
        return outside, torch.cond(flag, lambda y: -y.abs(), lambda y: y + 1, (x,))


def test_a_node_in_a_branch_does_not_get_the_rounding_of_its_namesake():
    sample = [torch.tensor(True), torch.tensor([1.25])]
    module = torch.export.export(RoundsOutsideItsBranch(), tuple(sample)).module(check_guards=False)
    original = {node.name for node in module.graph.nodes if not qdq.is_qdq(node)}
    switchable = SwitchableGraph(module, original, ())
    assert switchable.run([sample], frozenset()) == [[-1, -1.25]]
    assert switchable.run([sample], {"neg"}) == [[-1.25, -1.25]]
