import subprocess
import sys

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

from etsuite.evaluator.core import Evaluator
from etsuite.evaluator.replay import Replay
from etsuite.reduce.source import Source
from etsuite.steps.running import run_graph

MUL, ADD = torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor


def in_cond(x):
    return torch.cond(x.sum() > 0, lambda y: y * 3, lambda y: -y, (x,))


def in_while_loop(x):
    return torch.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, y * 3), (torch.tensor(0), x))[1]


def in_map(x):
    return map_rows(lambda row: row * 3, x)


def in_scan(x):
    return scan(lambda total, row: (total * 3, total + row), torch.ones(1), x)[1]


def in_cond_in_map(x):
    return map_rows(in_cond, x)


def without_grad(x):
    with torch.no_grad():
        return x * 3


def add_for_mul(node, function, args, kwargs):
    return (ADD if function is MUL else function)(*args, **kwargs)


@pytest.mark.parametrize(
    ("function", "plain", "hooked"),
    [
        (in_cond, [3, 6], [4, 5]),
        (in_while_loop, [9, 18], [7, 8]),
        (in_map, [3, 6], [4, 5]),
        (in_scan, [2, 5], [2, 6]),
        (in_cond_in_map, [3, 6], [4, 5]),
        (without_grad, [3, 6], [4, 5]),
    ],
)
def test_hooks_apply_inside_branches_and_loops(module, function, plain, hooked):
    x = torch.tensor([[1.0], [2.0]])
    replay = Replay(torch.export.export(module(lambda m, x: function(x)), (x,)))

    def result(evaluator):
        return replay.run([[x]], evaluator)[0].values[0].flatten().tolist()

    def add_afterwards(node, inputs, result):
        return inputs[0] + 3 if node.target is MUL else result

    assert result(Evaluator()) == plain
    assert result(Evaluator(call=add_for_mul)) == hooked
    assert result(Evaluator(adjust=add_afterwards)) == hooked


def test_a_reader_sees_the_values_of_each_call(module):
    replay = Replay(torch.export.export(module(lambda m, x: x * 3 + 1), (torch.ones(1),)))
    [product] = replay.graph.find_nodes(op="call_function", target=MUL)
    runs = replay.run([[torch.ones(1)], [torch.zeros(1)]], readers={0: lambda values: float(values[product])})
    assert [run.readings for run in runs] == [{0: 3.0}, {0: 0.0}]


def test_a_script_gets_an_evaluator_that_needs_no_etsuite(module):
    source = Source(set())
    source.add_import("from etsuite.steps.running import run_graph")
    text = "\n\n".join(source.blocks)
    assert "etsuite" not in text
    script = {"torch": torch, "__name__": "__main__"}
    exec(text, script)
    program = torch.export.export(module(lambda m, x: in_cond(x)), (torch.ones(1),))
    assert script["run_graph"](program, [[torch.ones(1)]]) == run_graph(program, [[torch.ones(1)]]) == [[3]]


def test_steps_and_facts_can_be_imported_without_torch():
    code = "import sys, etsuite.steps.running, etsuite.operator_facts; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
