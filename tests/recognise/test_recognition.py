"""A user's own model that fails of a catalogued fault is told so. One that fails of a new fault never is."""

import contextlib
import dataclasses
import importlib.metadata
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from etsuite.cases.case import Case
from etsuite.cases.given import given_subject
from etsuite.flow.registry import UsageError
from etsuite.flows._common import executorch_path
from etsuite.pipeline.job import Job
from etsuite.recognise.recogniser import VARIABLE, Recogniser
from etsuite.reports.catalogue.faults import load_catalogue
from etsuite.reports.results.record import Result
from etsuite.workers.pool import Pool, Settings

pytestmark = pytest.mark.skipif(importlib.metadata.version("executorch") != "1.6.0", reason="faults of 1.6.0")


class Model(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.Sequential(*layers)

    def forward(self, x):
        return self.function(self.layers(x))


def job_of(flow, model, *shape):
    return Job(Case("my_model", lambda: given_subject(model, (torch.randn(shape),))), flow)


def named(pool, job):
    """Runs a model, and returns its result once the recogniser has seen it."""
    result = pool.run_once(job)
    outcome = result.verdict, result.stage, result.message
    Recogniser(load_catalogue(), pool).name_fault(job, result)
    assert (result.verdict, result.stage, result.message) == outcome
    return result


def softmax_after_a_convolution():
    return Model(lambda y: y.softmax(-1), nn.Conv2d(3, 5, 3))


@pytest.mark.parametrize(
    ("flow", "model", "shape", "fault"),
    [
        ("arm_ethos_u55", Model(lambda x: x.var()), (4, 8), "arm-scalar-result-shape"),
        ("arm_ethos_u85", Model(lambda x: x[:, [-1], :]), (2, 4, 8), "arm-negative-index"),
        ("xnnpack", softmax_after_a_convolution(), (1, 3, 8, 6), "xnnpack-softmax-nhwc"),
    ],
    ids=["variance", "last_row", "softmax"],
)
def test_a_model_that_no_entry_lists_gets_its_fault_and_the_workaround(pool, registry, flow, model, shape, fault):
    result = named(pool, job_of(registry.flows[flow], model, *shape))
    assert (result.fault, result.workaround) == (fault, load_catalogue().get(fault).workaround)
    assert result.workaround


@pytest.mark.long
def test_an_operator_that_only_stands_by_does_not_give_its_fault(pool, registry):
    layer = nn.Conv1d(4, 4, 1)  # the second call raises the error that a prelu of another rank does too
    model = Model(lambda y: F.prelu(y[None], torch.full((1,), 0.2)), layer, layer)
    assert named(pool, job_of(registry.flows["xnnpack"], model, 2, 4, 5)).fault == "xnnpack-shared-conv1d"


@pytest.fixture(scope="module")
def slipped(registry):
    """Workers whose XNNPACK has two new faults: linear drops its bias, and a fused hardtanh its upper bound."""
    slips = {
        "operators/op_linear.py": ("bias_id=bias_id", "bias_id=XNN_INVALID_VALUE_ID"),
        "_passes/fuse_activation_pass.py": ("output_max = activation_node.args[2]", 'output_max = "+inf"'),
    }
    texts = {}
    for file, (right, wrong) in slips.items():
        path = executorch_path(f"backends/xnnpack/{file}")
        texts[f"executorch/backends/xnnpack/{file}"] = path, path.read_text().replace(right, wrong)
    with contextlib.closing(Pool([registry.flows["xnnpack"]], Settings(rerun=False, old_text=texts))) as pool:
        yield pool


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        Model(lambda y: y, nn.Linear(6, 4, bias=False), nn.Hardtanh(-0.1, 0.1), nn.ReLU()),
        Model(lambda y: y, nn.Conv2d(3, 5, 3), nn.Softmax(-1), nn.Linear(4, 4)),
    ],
    ids=["same_pass_and_operators", "beside_the_known_fault"],
)
def test_a_known_fault_does_not_claim_a_new_one(slipped, registry, model):
    result = named(slipped, job_of(registry.flows["xnnpack"], model, 1, 3, 8, 6))
    assert (result.verdict, result.fault) == ("mismatch", "")


@pytest.mark.slow
@pytest.mark.long
def test_a_new_fault_elsewhere_in_the_backend_does_not_hide_a_known_one(slipped, registry):
    job = job_of(registry.flows["xnnpack"], softmax_after_a_convolution(), 1, 3, 8, 6)
    assert named(slipped, job).fault == "xnnpack-softmax-nhwc"


def test_experiments_that_hang_are_ended_and_use_up_the_budget(pool, registry, monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    recogniser, started = Recogniser(load_catalogue(), pool), []
    job = Job(Case("my_model", lambda: time.sleep(10**6)), registry.flows["xnnpack"])
    result = Result(case="my_model", flow="xnnpack", verdict="mismatch", stage="compare", about=["softmax"])
    for _ in range(2):
        assert recogniser.name_fault(job, result, lambda: started.append(True)) is None
    assert (started, result.verdict) == ([True], "mismatch")


@pytest.mark.parametrize(
    ("fields", "stages"),
    [({"expected": True}, 8), ({"verdict": "flaky"}, 8), ({"about": ["tanh"], "verdict": "crash"}, 8), ({}, 7)],
    ids=["expected", "flaky", "no_candidate", "other_stages"],
)
def test_some_failures_cost_no_experiment(registry, fields, stages):
    job = job_of(registry.flows["xnnpack"], None)
    failure = {"verdict": "mismatch", "stage": "compare", "about": ["softmax"]} | fields
    result = Result(case="my_model", flow="xnnpack", **failure)
    recogniser = Recogniser(load_catalogue(), Pool([], Settings()))
    assert recogniser.name_fault(dataclasses.replace(job, stages=job.stages[:stages]), result, pytest.fail) is None


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_budget_that_is_no_time_is_refused(monkeypatch, text):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(UsageError, match=f"{VARIABLE}={text}: give a number of seconds"):
        Recogniser(load_catalogue(), None)
