"""`explain` and `reduce` inside Vela, on graphs that Vela 5.2.0 really gets wrong."""

import dataclasses
import io
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from etsuite import Case, Subject
from etsuite.cases.catalogue import built_in_cases
from etsuite.explain.culprit.find import find_culprit
from etsuite.explain.explanation import render
from etsuite.flows.arm import tosa_graph
from etsuite.flows.arm.reference_model import run_reference_model
from etsuite.pipeline.job import Job
from etsuite.reduce.reduction import Reduction


class Model(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Identity()

    def forward(self, x):
        return self.function(self.layer(x))


@pytest.fixture(scope="module")
def explain(pool, registry):
    def run(model, shape=None, flow="arm_ethos_u55", **options):
        case = Case("model", lambda: Subject(model(), [(torch.randn(shape),)])) if shape else model
        job = Job(case, registry.select([flow])[0])
        result = pool.run_once(job)
        return result, find_culprit(pool, job, result, **options)

    return run


@pytest.fixture(scope="module")
def convolution(explain):
    dumped = {}
    result, explanation = explain(
        lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), (2, 4, 8, 8), write_file=dumped.__setitem__
    )
    return result, explanation, dumped


def differing(explanation):
    return {row.name: (row.asked, row.got) for row in explanation.miscompiled.settings if row.differs}


def test_a_convolutions_padding_is_shown_beside_the_registers_that_move_it(convolution):
    result, explanation, _ = convolution
    found = explanation.miscompiled
    assert (explanation.culprit.name, explanation.culprit.confirmed) == ("Vela", False)
    assert (found.operator, found.attributes["stride"], found.is_smallest) == ("CONV2D", [2, 2], True)
    assert "(convolution, at 0x" in found.operation
    assert differing(explanation) == {"pad": ("[1, 0, 1, 0]", "[0, 1, 0, 1]")}
    assert explanation.node.module == "" and explanation.node.op == "tosa.CONV2D.default"
    assert "IFM_PAD_TOP=0, IFM_PAD_BOTTOM=1" in render(result, explanation)


def test_the_report_holds_without_etsuite(convolution, tmp_path):
    """Its command compiles its file to its listing, and the reference model gives its expected values."""
    _, explanation, _ = convolution
    files = explanation.files
    assert [op.kind for op in tosa_graph.read(files["model.tosa"]).computing] == ["SLICE", "CONV2D", "RESCALE"]
    given, expected, actual = (np.load(io.BytesIO(files[f"{name}_0.npy"])) for name in ("input", "expected", "actual"))
    assert np.array_equal(run_reference_model(files["model.tosa"], [given])[0], expected)
    assert actual.shape == expected.shape and not np.array_equal(actual, expected)

    report = files["report.md"].decode()
    command = shlex.split(report.partition("```sh\n")[2].partition("\n")[0])
    (tmp_path / "model.tosa").write_bytes(files["model.tosa"])
    vela = Path(sys.executable).with_name(command[0])
    printed = subprocess.run([vela, *command[1:]], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    quoted = [line for line in report.splitlines() if "NPU_SET_IFM_PAD" in line or "NPU_OP_CONV" in line]
    assert len(quoted) == 5 and set(quoted) <= set(printed.splitlines())


def test_reduce_writes_the_report_beside_its_script(convolution, tmp_path):
    _, explanation, _ = convolution
    unused = dict.fromkeys(field.name for field in dataclasses.fields(Reduction))
    reduction = Reduction(**unused | {"explanation": explanation})
    assert reduction.write_compiler_report(tmp_path / "repro.py") == [tmp_path / "repro-vela"]
    written = sorted(path.name for path in (tmp_path / "repro-vela").iterdir())
    assert written == ["actual_0.npy", "expected_0.npy", "input_0.npy", "listing.txt", "model.tosa", "report.md"]


def test_a_dump_has_velas_input_command_and_listing(convolution):
    _, _, dumped = convolution
    assert len(tosa_graph.read(dumped["delegate0.tosa"]).computing) == 9
    assert b"--accelerator-config=ethos-u55-128" in dumped["delegate0.vela.sh"]
    assert dumped["delegate0.listing.txt"].count(b"NPU_OP_CONV") == 4  # two groups, in a batch of two


def test_a_pools_lost_padding_is_found(explain):
    _, explanation = explain(lambda: Model(lambda x: functional.max_pool2d(x, (2, 3), (3, 2), (0, 1))), (2, 4, 9, 11))
    assert explanation.miscompiled.operator == "MAX_POOL2D"
    assert differing(explanation) == {"pad": ("[0, 0, 1, 1]", "[0, 0, 0, 2]")}


def test_the_minimum_is_named_and_not_the_reshape_that_its_fault_needs(explain):
    _, explanation = explain(lambda: Model(lambda x: x.amin(1)), (4, 8))
    assert explanation.miscompiled.operator == "REDUCE_MIN" and "(subtract, " in explanation.miscompiled.operation
    assert differing(explanation) == {"broadcast": ("none", "[1, 1, 1] over [1, 1, 4]")}
    assert explanation.node.file == __file__


@pytest.mark.parametrize("flow", ["arm_ethos_u55", "arm_ethos_u85"])
def test_the_operator_whose_result_is_lost_is_confirmed(explain, flow):
    def model():
        return Model(lambda y: (y, functional.adaptive_avg_pool2d(y, 1)), nn.Conv2d(6, 8, 3))

    _, explanation = explain(model, (1, 6, 4, 6), flow)
    found = explanation.miscompiled
    assert (explanation.culprit.name, explanation.culprit.confirmed) == ("Vela", True)
    assert (found.operator, found.attributes, found.operation) == ("TRANSPOSE", {"perms": [0, 3, 1, 2]}, "")


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "operator"), [("compiled[sigmoid_before_conv1d]", "CONV2D"), ("compiled[grouped_conv3d]", "CONV3D")]
)
def test_a_broken_rule_and_a_sum_that_is_rescaled_apart_are_traced_to_their_convolution(explain, case, operator):
    _, explanation = explain(next(each for each in built_in_cases() if each.id == case))
    assert explanation.miscompiled.operator == operator and "(convolution, " in explanation.miscompiled.operation
