"""Passes and backends that etsuite has never heard of, on flows with no dialect."""

import dataclasses
import importlib
import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from etsuite import Case, Subject
from etsuite.explain.culprit.find import find_culprit
from etsuite.pipeline.job import DEFAULT_STAGES, Job

SOURCE = Path(__file__).read_text(encoding="utf-8").splitlines()


class Model(nn.Module):
    def forward(self, x, y):
        product = (x @ y).sigmoid()
        difference = product - y
        return (difference * x).relu()


@pytest.fixture(scope="module")
def explain(pool, registry):
    def run(flow="portable", prepare=None, **changes):
        flow = dataclasses.replace(registry.select([flow])[0] if isinstance(flow, str) else flow, **changes)
        case = Case("model", lambda: Subject(Model(), [(torch.randn(4, 4), torch.randn(4, 4))]))
        job = Job(case, flow, stages=(("prepare", prepare), *DEFAULT_STAGES) if prepare else DEFAULT_STAGES)
        result = pool.run_once(job)
        return result.verdict, find_culprit(pool, job, result)

    return run


def is_sub(target):
    return "aten.sub" in getattr(target, "__name__", "")


def passes_around(on_sub):
    """A pass that calls `on_sub` with the operands of a subtraction, between two that do no harm."""

    def make():
        from executorch.exir.dialects._ops import ops
        from executorch.exir.pass_base import ExportPass

        class RewriteRelu(ExportPass):
            def call_operator(self, op, args, kwargs, meta):
                if op == ops.edge.aten.relu.default:
                    return super().call_operator(ops.edge.aten.clamp.default, (*args, 0), {}, meta)
                return super().call_operator(op, args, kwargs, meta)

        class RewriteSub(ExportPass):
            def call_operator(self, op, args, kwargs, meta):
                return super().call_operator(op, on_sub(args) if is_sub(op) else args, kwargs, meta)  # the slip

        class SwapMul(ExportPass):
            def call_operator(self, op, args, kwargs, meta):
                return super().call_operator(op, args[::-1] if op == ops.edge.aten.mul.Tensor else args, kwargs, meta)

        return [RewriteRelu(), RewriteSub(), SwapMul()]

    return make


def test_a_pass_is_confirmed_with_its_line_and_the_nodes_that_it_changed(explain):
    verdict, explanation = explain(passes=passes_around(lambda args: args[::-1]))
    culprit = explanation.culprit
    assert (verdict, culprit.name, culprit.confirmed) == ("mismatch", "RewriteSub", True)
    assert culprit.file.endswith("test_third_party.py")
    assert SOURCE[culprit.line - 1].endswith("# the slip")
    assert explanation.nodes == [
        "- aten_sub_tensor: float32[4, 4] = aten.sub.Tensor(aten_sigmoid_default, y)",
        "+ aten_sub_tensor: float32[4, 4] = aten.sub.Tensor(y, aten_sigmoid_default)",
    ]


def swap_operands(module):
    for node in module.graph.nodes:
        if is_sub(node.target):
            node.args = node.args[::-1]


def test_a_plain_function_is_a_pass_too(explain):
    culprit = explain(passes=lambda: [swap_operands])[1].culprit
    assert (culprit.name, culprit.confirmed) == ("swap_operands", True)


@pytest.mark.parametrize(
    ("fault", "expected"), [(lambda args: args[2], "error"), (lambda _: os.kill(os.getpid(), signal.SIGSEGV), "crash")]
)
def test_an_error_or_a_crash_names_the_pass_the_node_and_the_users_line(explain, fault, expected):
    verdict, explanation = explain(passes=passes_around(fault))
    assert (verdict, explanation.culprit.name, explanation.culprit.confirmed) == (expected, "RewriteSub", False)
    assert (explanation.node.op, explanation.node.file) == ("aten.sub.Tensor", __file__)
    assert SOURCE[explanation.node.line - 1].strip() == explanation.node.code == "difference = product - y"


@pytest.fixture
def tinyvm(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "tinyvm" / "src")
    return importlib.import_module("tinyvm.flow").FLOWS[0]


def test_a_backend_with_no_visitors_is_suspected_at_the_node_that_it_gets_wrong(explain, tinyvm):
    def wrong_opcode(trial):
        opcodes = importlib.import_module("tinyvm.machine").OPCODES
        opcodes["aten.sub.Tensor"] = opcodes["aten.add.Tensor"]

    _, explanation = explain(tinyvm, wrong_opcode)
    culprit = explanation.culprit
    assert (culprit.name, culprit.file, culprit.confirmed) == ("TinyVmBackend.preprocess", "tinyvm/backend.py", False)
    assert explanation.node.code == "difference = product - y"


def test_a_function_that_a_backend_calls_on_its_graph_is_a_pass(explain, tinyvm):
    def add_rewrite(trial):
        backend = importlib.import_module("tinyvm.backend").TinyVmBackend
        stock = backend.preprocess

        def preprocess(program, specs):
            swap_operands(program.graph_module)
            return stock(program, specs)

        backend.preprocess = staticmethod(preprocess)

    culprit = explain(tinyvm, add_rewrite)[1].culprit
    assert (culprit.name, culprit.confirmed) == ("swap_operands", True)
