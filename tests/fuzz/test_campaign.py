"""A whole hunt on the real kernels, with a slip planted in a pass."""

import dataclasses
import json

import pytest

from etsuite.fuzz.campaign import Campaign, Plan
from etsuite.fuzz.state import Cause, Settings, State, open_state
from etsuite.fuzz.triage import relabel
from etsuite.reports.catalogue.faults import Catalogue, Fault
from etsuite.reports.catalogue.patterns import Node
from etsuite.reports.results.record import Culprit, Result


def slipping():
    from executorch.exir.dialects._ops import ops
    from executorch.exir.pass_base import ExportPass

    class RewriteTanh(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            slip = ops.edge.aten.sigmoid.default if op == ops.edge.aten.tanh.default else op
            return super().call_operator(slip, args, kwargs, meta)

    return [RewriteTanh()]


@pytest.mark.slow
def test_a_slip_is_one_new_cause_until_the_catalogue_has_it(registry, tmp_path):
    flow = dataclasses.replace(registry.flows["portable"], passes=slipping, preload=None)
    settings = Settings(flow.name, 0, (), {})

    def hunt(catalogue, numbers=()):
        state = open_state(tmp_path, settings)
        state.unfinished = list(numbers)
        Campaign(flow, state, Plan(graphs=2, seconds=600), catalogue, tmp_path, lambda _: None).run()
        return json.loads((tmp_path / "findings.json").read_text())

    (finding,) = hunt(Catalogue(), [390, 2])  # two small graphs that have a tanh
    assert (finding["graphs"], finding["fault"], finding["problem"]) == (2, "", "")
    culprit = Culprit(**finding["culprit"])
    assert (culprit.name, culprit.confirmed, culprit.file.endswith("test_campaign.py")) == ("RewriteTanh", True, True)
    assert "aten.tanh.default" in (tmp_path / "cause-1.py").read_text()

    known = Fault(id="tanh", title="No tanh", severity="wrong", flows=["*"], culprit=culprit, pattern="tanh")
    assert [(one["fault"], one["graphs"]) for one in hunt(Catalogue([known]))] == [("tanh", 2)]
    with pytest.raises(Exception, match="--seed was 0 and is 1"):
        open_state(tmp_path, Settings(flow.name, 1, (), {}))


def test_causes_become_one_once_the_catalogue_knows_them_as_one_fault():
    def cause(number, operator):
        result = Result(case=f"graph[v1-{number}]", flow="f", verdict="error", stage="lower", message="no layout")
        return Cause(
            number=number, result=result, graphs=[{"a": Node(operator, ())}], cases=[result.case], is_minimal=True
        )

    state = State(settings=Settings("f", 0, (), {}), causes=[cause(1, "relu"), cause(2, "mul"), cause(3, "clamp")])
    fault = Fault(id="clamps", title="No clamps", severity="fails", flows=["f"], message="layout", pattern="@clamp")
    relabel(state, Catalogue([fault]))
    assert [(one.number, one.fault, len(one.cases)) for one in state.causes] == [(1, "clamps", 2), (2, "", 1)]
