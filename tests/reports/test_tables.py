import csv
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from etsuite.reports.render.attention import alarms, new_and_known
from etsuite.reports.render.documents import write_tables
from etsuite.reports.render.layout import Table
from etsuite.reports.render.tables import make_table
from etsuite.reports.render.terminal import terminal_summary
from etsuite.reports.results.changes import Change
from etsuite.reports.results.record import Culprit
from etsuite.reports.results.text import describe, printable


def test_known_failures_are_counted_apart_from_new_ones(result, store):
    run = store([result("a"), result("b", "mismatch"), result("c", "mismatch", expected=True), result("d", "lowered")])
    assert make_table(run, "verdicts").records() == [
        {
            "flow": "npu",
            "cases": 4,
            "pass": 1,
            "lowered": 1,
            "mismatch": 1,
            "mismatch (known)": 1,
            "evidence": "3 runtime",
        }
    ]


def test_an_operator_is_credited_only_where_the_backend_took_it_and_passed(result, store):
    run = store(
        [
            result("chain", about=["add", "sort"], credited=["add"]),
            result("add[a]", "mismatch"),
            result("conv[a]", evidence="reference"),
            result("gelu[a]", "lowered"),
            result("mul[a]"),
            result("pad[a]", "error"),
        ]
    )
    assert make_table(run, "operators").rows == [
        ["add", "1 pass, 1 fail"],
        ["conv", "1 pass (reference)"],
        ["gelu", "1 lowered"],
        ["mul", "1 pass"],
        ["pad", "1 fail"],
        ["sort", "1 fallback"],
    ]
    support = [word for _, word in make_table(run, "support").rows]
    assert support == ["partial: 1 of 2, 1 failing", "yes (reference)", "lowers", "yes", "fails: 1 of 1", "no"]


def test_shares_are_of_operators(result, store):
    run = store(
        [
            result("a", delegated_ops={"add": 3}, quantized_ops=1, float_ops=2),
            result("b", "fallback", cpu_ops={"sort": 1}, quantized_ops=0, float_ops=1),
        ]
    )
    (row,) = make_table(run, "delegation").records()
    assert (row["delegated %"], row["quantized %"], row["cases left in float"]) == (75, 25, 1)


def test_accuracy_lists_the_worst_first_with_its_metrics(result, store):
    run = store([result("a", bound_ratio=0.1), result("b", bound_ratio=0.9, metrics={"vela_cycles": 1234567})])
    write_tables(run)
    rows = list(csv.DictReader((run.folder / "accuracy.csv").read_text().splitlines()))
    assert [(row["case"], row["vela_cycles"]) for row in rows] == [("b", "1234567.0"), ("a", "")]


def test_the_summary_leads_with_new_causes(result, store):
    run = store(
        [
            result("a", "error", message="old trouble", expected=True),
            result("b", "error", message="new trouble", command="pytest -k b"),
            result("c", "fallback", changes=[Change("delegation_lost", "pass", "fallback")]),
            result("d", changes=[Change("fixed", "crash at run", "pass")]),
            result("e", suite_fault=True),
        ]
    )
    text = terminal_summary(run, 100)
    assert text.splitlines()[1].strip() == "1  The lower stage raises: new trouble (b)"
    landmarks = ["pytest -k b", "etsuite expect", "Lost delegation", "shortcuts", "verdicts", "Known failures", "Fixed"]
    assert sorted(landmarks, key=text.index) == landmarks
    assert ("old trouble" in text, "old trouble" in terminal_summary(run, 100, verbose=True)) == (False, True)


def test_a_green_run_is_short_and_leaves_the_tables_to_verbose(result, store):
    known = [result(f"old{n}[a]", "error", message=f"trouble {'x' * n}", expected=True) for n in range(30)]
    fixed = [Change("fixed", "error at lower", "pass")]
    rest = [result(f"op{n}[a]", snr_db=n, unchecked=[f"No size {n}."], changes=fixed) for n in range(50)]
    brief, whole = (terminal_summary(store(known + rest), 80, verbose) for verbose in (False, True))
    assert len(brief.splitlines()) < 15 and "50 pass, 30 known to fail" in brief
    assert ("op49" in brief, "op49" in whole) == (False, True)


def test_a_small_run_shows_the_figures_of_each_flow_in_one_table(result, store):
    metrics = dict.fromkeys(["npu_cycles", "npu_sram_bytes", "npu_flash_bytes", "top1_agreement"], 1234567.0)
    run = store([result("net", flow=f"a_long_name+macs={n}", snr_db=n, metrics=metrics) for n in (32, 64)])
    rows = [line.split() for line in terminal_summary(run, 80).splitlines()]
    assert ["a_long_name+macs=64", "64", *["1,234,567"] * 4] in rows


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.text("ab ", max_size=90), min_size=9, max_size=9), max_size=3), st.integers(1, 9))
def test_a_table_fits_the_terminal_and_loses_no_text(rows, columns):
    rows = [row[:columns] for row in rows]
    text = Table([f"column {n}" for n in range(columns)], rows).terminal(80)
    assert max(map(len, text.split("\n"))) <= 80 and "\n\n-" not in text
    assert text.count("b") == str(rows).count("b")


def test_a_flow_that_delegated_nothing_is_called_out_unless_by_design(result, store):
    run = store([result("a", "fallback"), result("a", flow="cpu", delegates=0)], non_delegating=["cpu"])
    assert [line.split()[:3] for line in alarms(run)] == [["npu", "DELEGATED", "NOTHING"]]


def test_a_flow_that_rewrites_operators_is_not_called_idle(result, store):
    assert alarms(store([result("a", delegates=0), result("b", "fallback")])) == []


def test_a_crash_is_described_with_the_last_of_its_log(result):
    log = "".join(f"line {number}\n" for number in range(99))
    lines = describe(result("a", "crash", stage="run", message="SIGSEGV", log=log, command="pytest x")).splitlines()
    assert lines[:3] == ["crash at run: a on npu", "  SIGSEGV", "  last output:"]
    assert lines[-2:] == ["    line 98", "  repeat: pytest x"]
    assert len(lines) < 20


def test_an_error_is_described_with_its_culprit_and_the_traceback_that_is_asked_for(result):
    culprit = Culprit("ConvertToClampPass", "npu/convert_to_clamp_pass.py", 25, False)
    error = result("a", "error", message="IndexError", culprit=culprit, traceback="all frames")
    head = "error at lower in ConvertToClampPass, convert_to_clamp_pass.py:25: a on npu"
    assert describe(error).splitlines() == [head, "  IndexError"]
    assert describe(error, traceback="one\x1b[2J\ntwo").splitlines()[2:] == [r"  one\x1b[2J", "  two"]


def test_what_a_verdict_does_not_cover_is_in_every_table(result, store, cli):
    run = store([result("add[a]", unchecked=["Only one size ran."]), result("add[b]")])
    write_tables(run)
    assert [row["of all, partly checked"] for row in make_table(run, "verdicts").records()] == [1]
    assert make_table(run, "operators").records() == [{"operator": "add", "npu": "2 pass; 1 partly checked"}]
    assert make_table(run, "support").rows == [["add", "yes; 1 partly checked"]]
    texts = [(run.folder / name).read_text() for name in ("summary.md", "accuracy.csv")]
    texts += [cli("report", run.folder, *options).stdout for options in ([], ["-v"], ["--json"], ["--format", "csv"])]
    assert all("Only one size ran." in text for text in [*texts, describe(run.results[0])])


def test_skips_and_faults_of_etsuite_do_not_count_against_the_backend(result, store):
    ours = {"suite_fault": True, "suite_error": "KeyError: 3", "at_fault": "etsuite", "expected": True}
    skipped = result("mul[a]", "unsupported", skipped=True, message="needs timm")
    run = store([result("add[a]"), result("add[b]", "error", **ours), skipped])
    assert make_table(run, "support").rows == [["add", "yes"], ["mul", "not checked here"]]
    assert "unsupported" not in make_table(run, "verdicts").header
    (cause,), known = new_and_known(run)
    assert (cause.fault, cause.title, known) == ("etsuite", "KeyError: 3 (add)", [])
    text = terminal_summary(run, 120) + describe(run.results[1])
    assert ("its own code raised KeyError: 3" in text, "needs timm" in text, "shortcuts" in text) == (True, True, False)


@pytest.fixture
def hostile_run(result, store, hostile):
    fields = {"flow": hostile, "message": hostile, "about": [hostile], "log": hostile, "metrics": {hostile: 1}}
    return store([result(hostile, "crash", stage=hostile, command=hostile, **fields)])


def test_hostile_text_cannot_steer_a_terminal(hostile_run):
    text = terminal_summary(hostile_run, 200) + describe(hostile_run.results[0])
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J\x00" in text


def test_hostile_text_stays_text_in_every_file(hostile_run, hostile, cli):
    folder = hostile_run.folder
    write_tables(hostile_run)
    for name in ("all.md", "all.csv"):
        cli("report", folder, "--out", folder / name)
    for file in folder.glob("*.csv"):
        cells = [cell for row in csv.reader(file.read_text().splitlines()) for cell in row]
        assert "'" + printable(hostile) in cells
        assert not any(cell.startswith("=") for cell in cells)
    for file in folder.glob("*.md"):
        page = MarkdownIt().enable("table").render(file.read_text())
        assert "a|b [x](y) *z*" in page
        assert not any(tag in page for tag in ("<script", "<img", "<a ", "<em"))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("ab1 |\\`*_[]()<>&!~#;:\n\x1b", max_size=12))
def test_any_text_is_one_plain_markdown_cell(text):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(Table(["a", "b"], [[text, "end"]]).markdown())
    *_, cell, end = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for child in cell} <= {"text"}
    assert ("".join(child.content for child in cell), end[0].content) == (printable(text).strip(), "end")


def test_markdown_is_shortened_to_fit_and_keeps_every_section(result, store, cli):
    old, new = (store([result(f"op{n}[a]", verdict) for n in range(400)]) for verdict in ("pass", "mismatch"))
    text = cli("report", new.folder, "--baseline", old.folder, "--format", "md", "--max-bytes", 5000).stdout
    assert len(text.encode()) <= 5000
    assert all(part in text for part in ("Newly failing: 400 cases", "more rows", "## Accuracy"))


@pytest.mark.parametrize(("fields", "code"), [({"expected": True}, 0), ({}, 1)])
def test_check_exits_1_on_anything_unexpected(result, store, cli, fields, code):
    done = cli("report", store([result("a", "error", **fields)]).folder, "--check", "--json")
    assert (done.exit_code, len(json.loads(done.stdout)["new_failures"])) == (code, code)


@pytest.mark.parametrize("suffix", ["html", "md", "csv", "json"])
def test_an_empty_run_has_a_report(store, cli, tmp_path, suffix):
    cli("report", store([]).folder, "--out", tmp_path / f"new/report.{suffix}")
    assert (tmp_path / f"new/report.{suffix}").read_text()


def test_reports_import_no_torch():
    modules = ", ".join(f"etsuite.reports.{name}" for name in ("render.page", "render.terminal", "baseline.expect"))
    code = f"import sys, etsuite.cli, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "device (board 7)"),
        (["--format", "md"], "1 device (board 7)"),
        (["--format", "csv"], ",board 7,"),
        (["--format", "csv", "--table", "accuracy"], ",board 7"),
    ],
)
def test_the_runner_is_named_wherever_the_evidence_is(result, store, cli, options, words):
    run = store([result("add[a]", evidence="device", runner="board 7")])
    assert words in cli("report", run.folder, *options).stdout.replace("\\", "")


def test_a_new_column_is_in_the_tables_and_in_the_text_of_a_failure(result, store, new_column):
    run = store([result("add[a]", "mismatch", pte_sha256="c0ffee"), result("add[b]")])
    for name in ("results", "accuracy"):
        assert [row["pte_sha256"] for row in make_table(run, name).records()] == ["c0ffee", None]
    assert "  program digest: c0ffee" in describe(run.results[0]).splitlines()
    assert "digest" not in describe(run.results[1])
