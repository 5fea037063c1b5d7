"""A vendor's pass, recorded once in two shards. Each test then edits a checkout of its own, at another path."""

import json
import os
import shutil
from pathlib import Path

import coverage
import pytest
import torch

from etsuite import TestFlow
from etsuite.reach import files
from etsuite.reach.changes import find_changes
from etsuite.reach.selection import Recording, choose
from etsuite.reach.snapshot import take_snapshot, version_of
from etsuite.reach.store import Header, Part
from etsuite.reports.results.record import ReportError, Result, RunInfo
from etsuite.reports.store.folder import Run, load_info

PASSES = """\
import functools
import os

from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass

def lowest():
    return 0.0

FLOOR = lowest()

@functools.cache
def minus_one():
    return -1.0

class RewritePass(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if op == ops.edge.aten.neg.default:
            op, args = ops.edge.aten.mul.Scalar, (args[0], minus_one())
        elif op == ops.edge.aten.relu.default:
            op, args = ops.edge.aten.clamp.default, (args[0], FLOOR)
        elif op == ops.edge.aten.abs.default:
            os._exit(3)
        elif op == ops.edge.aten.tanh.default:
            raise NotImplementedError("tanh")
        return super().call_operator(op, args, kwargs, meta)
"""
FLOW = """\
from etsuite import pass_flow
from etsuite.flows._common import warm_up

def make_pass():
    from vendor.passes import RewritePass
    return RewritePass()

TIMEOUT = float(open("timeout.txt").read())
FLOW = pass_flow("vendor", make_pass, backend="vendor", preload=warm_up, timeout=TIMEOUT)
"""
CASES = """\
import torch
from etsuite import Case, Cases, Subject

class Call(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
    def forward(self, x):
        return getattr(torch, self.name)(x)

def case(id):
    def build():
        return Subject(Call(id[2:]), [(torch.randn(4) * torch.load("data/gain.pt"),)])
    return Case(id, build, smoke=id != "c_neg")

cases = Cases(lambda: map(case, ["a_neg", "b_relu", "c_neg", "d_abs", "e_sigmoid"]))
"""
ALL = {"a_neg", "b_relu", "c_neg", "d_abs", "e_sigmoid"}
RUN = ["test_cases.py", "--flow", "flow.py:FLOW", "--et-no-rerun"]


def finish(process):
    return process.communicate(timeout=900)[0], process.returncode


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, etsuite):
    folder = tmp_path_factory.mktemp("nightly")
    (folder / "vendor").mkdir()
    texts = {"passes.py": PASSES, "__init__.py": "", "unused.py": "X = 1\n", "kernels.so": "\0"}
    for name, text in texts.items():
        (folder / "vendor" / name).write_text(text)
    (folder / "data").mkdir()
    torch.save(2.0, folder / "data/gain.pt")
    (folder / "timeout.txt").write_text("120")
    (folder / "flow.py").write_text(FLOW)
    (folder / "test_cases.py").write_text(CASES)
    for shard, more, code in (("1", [], 0), ("2", ["-n", "1"], 1)):
        flags = ["--et-coverage", "--et-tier=full", f"--et-shard={shard}/2", f"--et-report-dir={shard}", *more]
        output, status = finish(etsuite(folder, *RUN, *flags, program="pytest"))
        assert status == code, output
    assert finish(etsuite(folder, "merge", "1", "2", "--out", "run"))[1] == 0
    return folder


class Checkout:
    def __init__(self, path):
        self.path = path

    def edit(self, old, new, file="vendor/passes.py"):
        text = (self.path / file).read_text()
        assert text.count(old) == 1
        (self.path / file).write_text(text.replace(old, new))

    def choose(self, cases=ALL, seed="0"):
        """The ids in order, and all that is said."""
        recording = Recording.load(self.path / "run", ["vendor"])
        now = take_snapshot(TestFlow("vendor", backend="vendor"), {"--et-seed": seed, "--et-stock": "False"})
        changes = find_changes(recording.parts, now, files.Names(self.path), {})
        digest = files.digest(self.path / "test_cases.py")
        choice = choose(recording, {"vendor": changes}, {("vendor", case): digest for case in sorted(cases)})
        self.choice = choice
        return [case for _, case in choice.cases], "\n".join([*choice.lines, *choice.warnings])


@pytest.fixture
def checkout(recorded, tmp_path, monkeypatch):
    shutil.copytree(recorded, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.syspath_prepend(tmp_path)
    return Checkout(tmp_path)


def test_a_case_that_crashed_is_always_selected(checkout):
    cases, said = checkout.choose()
    assert cases == ["d_abs"]
    assert "1 case: crashed" in said


def test_an_edit_selects_the_cases_that_reach_it(checkout):
    checkout.edit("import os\n", "import os\n\n# Moves all lines down.\n")
    checkout.edit("(args[0], FLOOR)", "(args[0], FLOOR + 1)")
    cases, said = checkout.choose()
    assert cases == ["b_relu", "d_abs"]
    assert "vendor/passes.py:23 is reached by 1 case: b_relu" in said


def test_a_cached_result_counts_for_each_case_that_uses_it(checkout):
    checkout.edit("return -1.0", "return -2.0")
    assert set(checkout.choose()[0]) == {"a_neg", "c_neg", "d_abs"}


@pytest.mark.parametrize(
    ("old", "new", "file", "reason"),
    [
        ("return 0.0", "return 1.0", "vendor/passes.py", "vendor/passes.py:8 runs at import or in the warm-up"),
        ("\0", "\0\0", "vendor/kernels.so", "vendor/kernels.so has changed"),
        ("RewritePass()", "RewritePass(1)", "flow.py", "flow.py has changed"),
        ("120", "121", "timeout.txt", "./timeout.txt has changed"),
        ("randn(4)", "randn(5)", "test_cases.py", "5 cases: in a test file that has changed"),
    ],
)
def test_a_change_that_cannot_be_narrowed_selects_everything(checkout, old, new, file, reason):
    checkout.edit(old, new, file)
    cases, said = checkout.choose()
    assert set(cases) == ALL
    assert reason in said


def test_a_line_of_the_warm_up_selects_only_the_cases_that_run_it_too(checkout):
    checkout.edit("ops.edge.aten.tanh.default", "ops.edge.aten.tanh.out")
    cases, said = checkout.choose()
    assert (cases, "every case" in said) == (["d_abs", "e_sigmoid"], False)


def test_an_import_selects_a_few_cases_to_show_that_it_works(checkout):
    checkout.edit("import os\n", "import os\nimport math\n")
    cases, said = checkout.choose()
    assert cases == ["a_neg", "b_relu", "c_neg", "d_abs"] and "3 cases: to show that the backend still imports" in said
    assert "NO RECORDED CASE" not in said


def test_new_and_deleted_files(checkout):
    (checkout.path / "vendor/unused.py").unlink()
    assert checkout.choose()[0] == ["d_abs"]
    (checkout.path / "vendor/passes.py").rename(checkout.path / "vendor/renamed.py")
    cases, said = checkout.choose()
    assert set(cases) == ALL
    assert "vendor/renamed.py is new" in said
    assert "vendor/passes.py (deleted) runs at import" in said


def test_a_data_file_that_a_worker_read_selects_everything(checkout):
    torch.save(3.0, checkout.path / "data/gain.pt")
    cases, said = checkout.choose()
    assert set(cases) == ALL
    assert "./data/gain.pt has changed" in said


@pytest.mark.parametrize(("is_regular", "seen"), [(True, "passes.py (deleted)"), (False, "passes.py is deleted")])
def test_a_deleted_file_is_seen_although_an_installed_copy_has_it(tmp_path, monkeypatch, is_regular, seen):
    for copy in ("installed", "checkout"):
        (tmp_path / copy / "space/backend").mkdir(parents=True)
        for name in ["passes.py", "__init__.py"][: 1 + is_regular]:
            (tmp_path / copy / "space/backend" / name).write_text("X = 1\n")
        monkeypatch.syspath_prepend(tmp_path / copy)
    flow = TestFlow("f", backend="f", packages=["space.backend"])
    then = take_snapshot(flow, {})
    part = Part(Header("f", then.settings, then.data), then.sources, [("space/backend/passes.py", 2)], {"case": [0]})
    (tmp_path / "checkout/space/backend/passes.py").unlink()
    changes = find_changes([part], take_snapshot(flow, {}), files.Names(tmp_path), {})
    choice = choose(Recording("run", [part], {("f", "case"): 1.0}), {"f": changes}, {("f", "case"): ""})
    assert seen in " ".join([*choice.lines, *choice.warnings])
    # Where Python falls back on the other copy, a case would pass, and show nothing.
    run = Run(tmp_path, RunInfo(), [Result(case=case, flow=flow, verdict="pass") for flow, case in choice.cases])
    assert (len(choice.cases), len(choice.checks.unchecked(run))) == (int(is_regular), int(not is_regular))


def test_an_edit_that_only_failing_cases_reach_is_unchecked(checkout):
    checkout.edit("(args[0], FLOOR)", "(args[0], 1.0)")
    checkout.choose()
    for verdict, unchecked in (("pass", []), ("mismatch", ["the edit at vendor/passes.py:21"])):
        run = Run(checkout.path / "new", load_info(checkout.path / "run"), [])
        run.results.append(Result(case="b_relu", flow="vendor", verdict=verdict))
        assert checkout.choice.checks.unchecked(run) == unchecked


def test_a_package_that_was_edited_in_place_has_another_version(tmp_path, monkeypatch):
    (tmp_path / "tool-1.dist-info").mkdir()
    (tmp_path / "tool-1.dist-info/METADATA").write_text("Name: tool\nVersion: 1\n")
    empty = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"
    (tmp_path / "tool-1.dist-info/RECORD").write_text(f"tool.py,{empty},0\ntool-1.dist-info/RECORD,,\n")
    os.utime(tmp_path / "tool-1.dist-info/RECORD", (1, 1))
    monkeypatch.syspath_prepend(tmp_path)
    versions = []
    for text in ("", "X = 1", "X = 2"):
        (tmp_path / "tool.py").write_text(text)
        versions.append(version_of("tool"))
    assert (versions[0], len(set(versions))) == ("1", 3)


def test_another_seed_or_package_version_selects_everything(checkout):
    assert "every case: --et-seed was 0 and is 1" in checkout.choose(seed="1")[1]
    (checkout.path / "numpy-9.dist-info").mkdir()
    (checkout.path / "numpy-9.dist-info/METADATA").write_text("Name: numpy\nVersion: 9\n")
    cases, said = checkout.choose()
    assert set(cases) == ALL
    assert "every case: numpy was" in said


def test_comments_and_line_endings_are_no_change(checkout):
    checkout.edit("return -1.0", "return -1.0  # negates")
    for name in ("vendor/passes.py", "flow.py", "test_cases.py"):
        path = checkout.path / name
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    cases, said = checkout.choose()
    assert cases == ["d_abs"]
    assert "vendor/passes.py has changed only in comments or layout" in said


def test_cases_that_the_run_lacks_are_selected(checkout):
    results = checkout.path / "run/results.jsonl"
    results.write_text("".join(line for line in results.read_text().splitlines(True) if '"case":"b_relu"' not in line))
    cases, said = checkout.choose(ALL | {"f_new"})
    assert set(cases) == {"b_relu", "d_abs", "f_new"}
    assert "1 case: not in that run" in said
    assert "1 case: not run to the end" in said


def test_a_record_that_was_cut_off_loses_no_case(checkout):
    for part in (checkout.path / "run/coverage").glob("*.jsonl.gz"):
        part.write_bytes(part.read_bytes()[:-20])
    assert set(checkout.choose()[0]) == {"d_abs", "e_sigmoid"}


def test_a_concerned_case_that_the_command_leaves_out_is_warned_of(checkout):
    checkout.edit("(args[0], FLOOR)", "(args[0], 1.0)")
    cases, said = checkout.choose({"a_neg"})
    assert not cases
    assert "that this command does not collect: b_relu" in said


def test_a_run_without_lines_is_refused():
    with pytest.raises(ReportError, match="make it with --et-coverage"):
        Recording.load(Path(__file__).parents[1] / "reports/formats/1/run", ["portable"])


def test_the_selection_runs_in_any_tier_and_is_held_against_the_run(checkout, etsuite):
    checkout.edit("return -1.0", "return -2.0")
    output, status = finish(etsuite(checkout.path, *RUN, "--et-changed=run", "--et-report-dir=new", program="pytest"))
    results = map(json.loads, (checkout.path / "new/results.jsonl").read_text().splitlines())
    found = {result["case"]: (result["baseline"], result["verdict"], result["expected"]) for result in results}
    broken = ("pass", "mismatch", False)
    assert found == {"a_neg": broken, "c_neg": broken, "d_abs": ("crash", "crash", True)}
    assert status == 1
    assert "3 of 5 cases on vendor" in output


def test_an_edit_is_unchecked_until_a_case_runs_it_whatever_else_runs(checkout, etsuite):
    branch = "            if args[0].data.numel() > 4:\n                FLOOR.hex()\n"
    checkout.edit("(args[0], FLOOR)\n", f"(args[0], FLOOR)\n{branch}")
    checkout.edit('raise NotImplementedError("tanh")', 'raise NotImplementedError("no tanh")')
    command = [*RUN, "--et-changed=run", "-k", "b_relu"]
    output, status = finish(etsuite(checkout.path, *command, program="pytest"))
    assert "NO RECORDED CASE REACHES the edit at vendor/passes.py:27" in output
    assert "1 passed" in output
    assert "NOT CHECKED: the edit at vendor/passes.py:27, the edit at vendor/passes.py:23." in output
    assert status == 5

    checkout.edit('"no tanh"', '"tanh"')
    checkout.edit("randn(4)", "randn(5)", "test_cases.py")
    output, status = finish(etsuite(checkout.path, *command, program="pytest"))
    assert status == 0, output


def test_a_new_file_that_nothing_imports_is_unchecked(checkout):
    (checkout.path / "vendor/new.py").write_text("def lower(node):\n    return node\n")
    checkout.choose()
    assert checkout.choice.checks.unchecked(None) == ["the edit at vendor/new.py:1"]


def test_coverage_shows_each_pass_and_writes_coverages_own_data(checkout, etsuite):
    output, status = finish(etsuite(checkout.path, "coverage", "run", "--json"))
    assert status == 0
    warning, _, text = output.partition("\n")
    assert "lacks the lines of 1 case: d_abs" in warning
    (row,) = (row for row in json.loads(text)["classes"] if row["name"] == "RewritePass")
    assert (row["kind"], row["statements"], row["cases"], row["unreached"]) == ("pass", 9, 4, [23, 25])
    data = coverage.Coverage(data_file=checkout.path / "etsuite.coverage", config_file=False)
    data.load()
    assert data.analysis2(str(checkout.path / "vendor/passes.py"))[3] == [23, 25]
