import dataclasses
import logging
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from etsuite import Case, Subject, TestFlow
from etsuite.explain.cpu import jobs as cpu
from etsuite.pipeline.job import Job, Listener

EXAMPLE = Path(__file__).parents[2] / "examples" / "tinyvm" / "src"


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.tail = nn.Sequential(nn.MaxPool2d(2, stride=3), nn.Softmax(dim=1))

    def forward(self, x):
        y = self.tail(self.conv(x))
        return y.erf(), y.argmax(1)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="module")
def explain(pool, registry):
    def run(flow, make, **changes):
        flow = registry.select([flow])[0] if isinstance(flow, str) else flow
        case = Case("model", lambda: Subject(make(), [(torch.randn(1, 3, 10, 10),)]))
        job, listener = Job(case, dataclasses.replace(flow, **changes)), Listener()
        result = pool.run_once(cpu.with_reasons(job), listener=listener)
        left = cpu.left_on_cpu(listener.attachments)
        assert Counter(entry.op for entry in left) == result.cpu_ops
        return job, result, {entry.op.split(".")[1]: entry for entry in left}

    return run


@pytest.mark.parametrize("flow", ["xnnpack", "xnnpack_static_int8"])
def test_xnnpack_gives_its_reasons_by_module_and_makes_the_same_program(explain, pool, flow):
    job, result, left = explain(flow, Awkward)
    assert (result.verdict, result.pte_sha256) == ("pass", pool.run_once(job).pte_sha256)
    softmax, pooling, erf = left["_softmax"], left["max_pool2d_with_indices"], left["erf"]
    assert (softmax.module, softmax.stated) == ("tail.1", True) and "dim must be the last dim" in softmax.reason
    # It has no rule for what the pooling is decomposed into, but that is not why the pooling stayed.
    assert pooling.module == "tail.0" and "stride ([3, 3]) must be less than or equal" in pooling.reason
    assert (erf.module, erf.stated, erf.reason) == ("", False, "XnnpackPartitioner has no rule for this operator.")


def test_arm_gives_its_reason_even_where_the_flow_stops_for_it(explain):
    _, result, left = explain("arm_tosa_int", lambda: Function(lambda x: (x + x).sort()[0]), portable_fallback=False)
    assert result.verdict == "unsupported"
    assert left["sort"].stated and "Not included in BaseTOSASupportList" in left["sort"].reason


def test_a_branch_that_the_partitioner_never_looked_at_is_not_called_unsupported(explain):
    _, _, left = explain("xnnpack", lambda: Function(lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,))))
    assert "checked nothing in the branch" in left["neg"].reason


def test_a_silent_partitioner_is_shown_by_the_line_that_said_no(explain, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from tinyvm.flow import FLOWS

    flow = dataclasses.replace(FLOWS[0], backend="xnnpack")  # to share a worker
    _, result, left = explain(flow, lambda: Function(lambda x: torch.add(x, x, alpha=2)))
    lines = (EXAMPLE / "tinyvm" / "partitioner.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "return known" in text)
    assert (result.verdict, left["add"].stated) == ("fallback", False)
    assert left["add"].reason == f"TinyVmPartitioner gave no reason. Its check said no at tinyvm/partitioner.py:{line}."


def talkative_partitioners():
    from executorch.exir.backend.partitioner import Partitioner, PartitionResult
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    def is_supported(_, node):
        if "sin" in node.name:
            logging.getLogger("vendor").debug("no table for %s", "sine")
        elif "cos" in node.name:
            print("cosine is too slow")
        return "tanh" in node.name

    class Talkative(Partitioner):
        def partition(self, program):
            CapabilityBasedPartitioner(program.graph_module, create_op_support(is_supported)).propose_partitions()
            return PartitionResult(program, {})

    class Mute(Partitioner):
        def partition(self, program):
            return PartitionResult(program, {})

    return [Talkative(), Mute()]


def test_what_each_of_several_partitioners_logs_or_prints_is_its_reason(explain):
    flow = TestFlow("talkative", backend="xnnpack", partitioner=talkative_partitioners)
    _, _, left = explain(flow, lambda: Function(lambda x: x.sin().cos().tanh()))
    mute = " Mute did not take this operator, and gave no reason."
    assert left["sin"].reason == "Talkative: no table for sine." + mute
    assert left["cos"].reason == "Talkative: cosine is too slow." + mute
    assert left["tanh"].reason.startswith("Talkative accepted this operator, but left it out")


def test_a_flow_with_no_partitioner_blames_none(explain):
    _, _, left = explain("xnnpack", nn.Tanh, partitioner=None)
    assert left["tanh"].reason == "No partitioner was seen to run."


def test_the_text_gives_each_reason_once():
    def entry(op, module, reason):
        return cpu.LeftOnCpu(op=op, module=module, reason=reason, node="", stated=True)

    modules = ["stem.0", "block.0.fc2", "block.1.fc2", "block.10.fc2", "head"]
    left = [entry("erf", "", "Rare."), *(entry("gelu", module, "Common.") for module in modules)]
    assert cpu.render(left).splitlines() == [
        "Left on the CPU: 6 operators.",
        "  Common.",
        "    gelu x5 in stem.0, block.*.fc2 and 1 more",
        "  Rare.",
        "    erf in (model)",
    ]
    assert cpu.render([]) == ""
