import json
import re
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version
from typer.testing import CliRunner

from etsuite.cli import app
from etsuite.reports.baseline.expectations_file import ExpectationsFile
from etsuite.reports.catalogue.faults import Catalogue, Fault, load_catalogue, read_faults
from etsuite.reports.catalogue.patterns import Node, Pattern
from etsuite.reports.render import faults_text
from etsuite.reports.render.attention import new_and_known
from etsuite.reports.results.record import FAILING, Culprit, ReportError

PROJECT = Path(__file__).parents[2]
OWN = """
[[fault]]
id = "npu-pad"
title = "Padding raises"
severity = "fails"
flows = ["npu"]
message = "no such mode"
pattern = "pad"

[[fault]]
id = "NPU-relu"
title = "The ReLU before a cat is dropped"
severity = "Wrong"
flows = ["np*"]
verdicts = ["mismatch"]
culprit = { name = "Fuse", file = "npu/fuse.py", line = 4, confirmed = true }
cases = ["chain[relu_*"]
pattern = "@layer > relu > cat"
"""


@pytest.fixture
def catalogue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etsuite-faults.toml").write_text(OWN, encoding="utf-8-sig", newline="\r\n")
    return load_catalogue()


def test_wrong_numbers_rank_first(catalogue):
    listed = json.loads(CliRunner().invoke(app, ["faults", "--json"]).stdout)
    assert [fault["id"] for fault in listed if fault["id"].startswith("npu-")] == ["npu-relu", "npu-pad"]


def test_a_message_alone_or_operators_alone_name_no_fault(catalogue, result):
    def fault(*args, blamed=(), **fields):
        return getattr(catalogue.recognise(result(*args, **fields), blamed), "id", None)

    assert [fault(case, "error", message="no such mode") for case in ("pad[a]", "add[a]")] == ["npu-pad", None]
    model = {"about": ["linear", "relu", "cat"]}
    blames = [], ["Fuse"], ["fold, in Fuse"], ["fold, in Other"]
    assert [fault("mine", "mismatch", blamed=names, **model) for names in blames] == [
        None,
        "npu-relu",
        "npu-relu",
        None,
    ]
    assert [fault("chain[relu_cat]", verdict) for verdict in ("mismatch", "crash", "pass")] == ["npu-relu", None, None]


def test_a_catalogued_failure_is_grouped_by_its_fault_and_still_fails_the_run(catalogue, result, store):
    places = [Culprit(name, "npu/pad.py", 1, False) for name in "AB"]
    failures = [result(f"pad[{p.name}]", "error", message="no such mode", culprit=p, fault="npu-pad") for p in places]
    run = store(list(map(catalogue.label, failures)))
    (cause,), known = new_and_known(run)
    assert (cause.sentence, known) == ("Padding raises (known as npu-pad).", [])


def test_a_users_entry_goes_before_a_built_in_one_that_lists_the_case(tmp_path, monkeypatch, result):
    failure = result("prelu[4x3]", "error", flow="xnnpack", stage="lower", message="a non-NHWC compatible node")
    monkeypatch.chdir(tmp_path)
    assert load_catalogue().recognise(failure).id == "xnnpack-prelu-rank"
    own = OWN.replace('["npu"]', '["xnnpack"]').replace("no such mode", "NHWC").replace('"pad"', '"prelu"')
    (tmp_path / "etsuite-faults.toml").write_text(own)
    assert load_catalogue().recognise(failure).id == "npu-pad"


def test_a_fault_with_a_trigger_claims_nothing_until_that_is_shown(result):
    fault = Fault(id="x", title="", severity="fails", flows=["*"], message="no", pattern="pad", triggers=["state"])
    failure = result("pad[a]", "error", message="no")
    found = [Catalogue([fault]).recognise(failure, takes=takes) for takes in (None, "dtype".__eq__, "state".__eq__)]
    assert found == [None, None, fault]


def test_an_error_that_other_code_raises_is_another_fault(result):
    fault = Fault(id="x", title="", severity="fails", flows=["*"], message="no", raised=["Fuse"], cases=["pad[a]"])
    failures = [
        result("pad[a]", "error", message="no", culprit=Culprit(name, "a.py", 1, False)) for name in ("Fuse", "B")
    ]
    assert list(map(Catalogue([fault]).recognise, failures)) == [fault, None]


def test_of_two_faults_with_one_message_only_a_shrunken_graph_picks_one(result):
    pad, relu = (
        Fault(id=op, title="", severity="fails", flows=["*"], message="no", pattern=op) for op in ("pad", "relu")
    )
    catalogue, failure = Catalogue([pad, relu]), result("mine", "error", message="no", about=["pad", "relu"])
    assert [catalogue.recognise(failure, graph=graph) for graph in (None, {"a": Node("relu", ())})] == [None, relu]


def test_labelling_a_stored_result_keeps_what_its_experiments_showed(catalogue, result):
    shown, refuted = result("mine", "mismatch", fault="npu-relu"), result("pad[a]", "error", message="no such mode")
    gone = result("mine", "mismatch", fault="npu-deleted", fault_title="Gone")
    titles = [catalogue.label(stored).fault_title for stored in (shown, refuted, gone)]
    assert titles == ["The ReLU before a cat is dropped", "", ""]


def test_where_an_error_is_raised_is_told_from_where_it_is_caused():
    text = faults_text.details(load_catalogue().get("xnnpack-slice-before-zero"))
    assert re.search(r"caused in: SliceCopyVisitor, .*\n  proved by this fix: .*\n  raised in: _run_flatc\n", text)


def test_each_proved_culprit_is_in_a_file_that_its_fix_edits():
    fixes = {fix["fault"]: fix for fix in tomllib.loads((PROJECT / "benchmarks/fixes.toml").read_text())["fix"]}
    proved = {fault.id: fault.culprit.file for fault in load_catalogue().ranked() if fault.fix}
    assert proved.keys() == fixes.keys()
    for fault, file in proved.items():
        assert file in [edit["file"] for edit in fixes[fixes[fault].get("same_as", fault)]["edits"]], fault


def test_an_operator_of_another_namespace_can_be_in_a_pattern():
    assert Pattern.parse("llama::custom_sdpa > _softmax").nodes == (("custom_sdpa",), ("softmax",))


def test_a_pattern_needs_its_operators_connected():
    graph = {"a": Node("conv2d", ()), "b": Node("relu", ("a",)), "c": Node("cat", ("a",))}
    found = [Pattern.parse(text).is_in(graph) for text in ("@layer > relu > cat", "@layer > tanh|relu, cat", "* > cat")]
    assert found == [False, True, True]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"fails"', '"bad"', r":5: 'bad' is no severity"),
        ('"no such mode"', '"("', ":7: not a regular expression"),
        ('"NPU-relu"', '"npu-pad"', ":11: the fault in .* has the id npu-pad too"),
        ('"pad"', '"@pads"', ":8: '@pads' is no operator"),
        ('"pad"', '"liner"', r":8: 'liner' is no operator. Did you mean linear\?"),
        ('pattern = "pad"', 'stages = ["lowering"]', ":8: 'lowering' is no stage"),
        ('pattern = "pad"', 'fix = "Pad first."', ":8: a fix proves a culprit"),
        ('pattern = "pad"', 'triggers = ["shared"]', ":8: 'shared' is no trigger"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    (path := tmp_path / "faults.toml").write_text(OWN.replace(old, new))
    with pytest.raises(ReportError, match=message):
        read_faults(path)


def test_a_kernel_is_named_without_a_file():
    kernel = Culprit("the CPU kernel of flip", "", 0, True)  # as `explain --json` gives it
    fault = Fault(id="flip", title="flip is wrong", severity="wrong", flows=["portable"], culprit=kernel)
    assert faults_text.details(fault).endswith("caused in: the CPU kernel of flip")
    assert "| the CPU kernel of flip ✓ |" in faults_text.page([fault])


def test_the_page_of_backend_faults_is_the_catalogue():
    page = PROJECT / "docs" / "backend-faults.md"
    assert page.read_text(encoding="utf-8") == faults_text.page(load_catalogue().ranked()), "etsuite faults --markdown"


def test_every_recorded_failure_names_a_fault_that_lists_it():
    faults = {fault.id: fault for fault in load_catalogue().ranked()}

    def is_listed(entry, case):
        fault = faults.get(entry.reason.partition(":")[0])
        return fault and fault.is_on(entry.flow) and fault.lists(case) and entry.reason.endswith(fault.title)

    failures = [
        (entry, case)
        for path in (PROJECT / "flows" / "expectations").glob("*.toml")
        for entry in ExpectationsFile(path).entries
        if entry.verdict in FAILING and entry.holds_for(Version("1.6.0"))
        for case in entry.cases
    ]
    assert failures
    assert [(entry.flow, case) for entry, case in failures if not is_listed(entry, case)] == []
