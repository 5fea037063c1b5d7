"""The HTML report, in a real browser that is offline."""

import os
import re
import shutil
import subprocess

import pytest

from etsuite.reports.catalogue.faults import SEVERITIES, load_catalogue
from etsuite.reports.results.record import Culprit
from etsuite.reports.results.text import printable
from etsuite.reports.store.folder import load_run
from etsuite.workers.loading import search_path

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect = sync_api.expect


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_report(browser, cli):
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page = context.new_page()
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))

    def open_(run, *options):
        cli("report", run.folder, "--out", run.folder / "report.html", *options)
        page.goto((run.folder / "report.html").as_uri())
        return page

    yield open_
    context.close()
    assert trouble == []


@pytest.fixture
def night(result, store):
    return store(
        [
            result("add[a]", snr_db=140, delegated_ops={"add": 3}),
            result("add[b]", "mismatch", snr_db=3, message="7 elements differ", command="pytest -k 'add[b]'"),
            result("add[a]", flow="model", evidence="reference"),
            result("mul[a]", "lowered"),
            result("sort[a]", "fallback", cpu_ops={"sort": 1}),
            result("chain[a]", about=["topk"], credited=[]),
            result("pad[a]", "error", message="no such mode", expected=True, known="reflect is missing"),
        ]
    )


def listed(page):
    return page.locator("#cases td.text")


def test_the_overview_leads_with_causes_and_plots_each_flow(open_report, night):
    page = open_report(night)
    expect(page.locator("h2:visible").first).to_have_text("1 new failure from 1 cause. 1 known failure from 1 cause.")
    expect(page.locator("#flows tbody tr").last).to_contain_text("75% of 4")
    expect(page.locator(".histogram i")).to_have_count(2)


def test_weaker_evidence_is_told_from_a_run_by_its_text(open_report, night):
    cells = open_report(night).locator("#matrix tbody tr").evaluate_all("rows => rows.map(row => row.innerText)")
    assert sorted(cell.split() for cell in cells) == [
        ["add", "ref", "1", "✗", "1✓", "1"],
        ["mul", "low", "1"],
        ["pad", "✗", "known", "1"],
        ["sort", "cpu", "1"],
        ["topk", "cpu", "1"],
    ]


def test_the_runner_is_named_for_the_flow_and_for_the_case(open_report, result, store):
    page = open_report(store([result("add[a]", evidence="device", runner="<b>board 7")]))
    expect(page.locator("#flows tbody tr")).to_contain_text("device (<b>board 7)")
    page.locator("#flows tbody a").first.click()
    expect(page.locator("#cases dd").first).to_have_text("<b>board 7")


def test_a_cell_opens_into_cases_and_a_case_into_its_command(open_report, night):
    page = open_report(night)
    page.locator("#matrix .mark.new").click()
    expect(listed(page)).to_have_text(["add[b]", "add[a]"])
    page.get_by_role("link", name="add[b]").click()
    expect(page.locator("dl")).to_contain_text("7 elements differ")
    page.get_by_role("button", name="Copy command").click()
    expect(page.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "pytest -k 'add[b]'"


def test_a_link_keeps_the_filters_and_back_undoes_one(open_report, night):
    page = open_report(night)
    page.get_by_role("link", name="Cases").click()
    page.get_by_label("Search").press_sequentially("SUCH mode")
    expect(listed(page)).to_have_text(["pad[a]"])
    page.get_by_label("Flow").select_option("model")
    expect(listed(page)).to_have_count(0)
    page.go_back()
    expect(listed(page)).to_have_text(["pad[a]"])
    page.reload()
    expect(listed(page)).to_have_text(["pad[a]"])
    expect(page.get_by_label("Search")).to_have_value("SUCH mode")


def test_a_long_list_comes_a_page_at_a_time(open_report, result, store):
    page = open_report(store([result(f"add[{n}]", snr_db=200 - n) for n in range(101)]))
    page.get_by_role("link", name="Cases").click()
    page.get_by_role("link", name="SNR dB").click()
    page.get_by_role("link", name="Next").click()
    expect(listed(page)).to_have_text(["add[0]"])


def test_the_diff_against_a_baseline_is_a_view(open_report, night, result, store):
    page = open_report(night, "--baseline", store([result("add[b]"), result("gone[a]")], "1.5.1").folder)
    page.get_by_role("link", name="Against the baseline").click()
    expect(page.locator("#setup")).to_contain_text("1.5.1")
    expect(page.locator("#missing td.text")).to_have_text(["gone[a]"])
    page.locator("#newly_failing").get_by_role("link", name="add[b]").click()
    expect(page.locator("dl")).to_contain_text("7 elements differ")


def test_what_was_left_in_float_or_not_checked_is_marked_and_can_be_filtered(open_report, result, store):
    run = [
        result("add[a]", quantized_ops=1, unchecked=["Only one size ran."]),
        result("abs[a]", quantized_ops=0),
        result("chain[a]", about=["sin"], credited=[], credited_in_float=["sin"], quantized_ops=1),
        result("mul[a]", "unsupported", skipped=True),
        result("pad[a]", "error", culprit=Culprit("Pad", "npu/pad.py", 7, False), traceback="Traceback\n  in <pad>"),
    ]
    page = open_report(store(run))
    cells = page.locator("#matrix tbody tr").evaluate_all("rows => rows.map(row => row.innerText)")
    assert sorted(" ".join(cell.split()) for cell in cells) == [
        "abs float 1", "add ✓ 1(1 partly checked)", "mul skip 1", "pad ✗ 1", "sin float 1",
    ]  # fmt: skip
    page.get_by_role("link", name="1 case only partly checked").click()
    expect(page.locator("dl")).to_contain_text("Only one size ran.")
    page.get_by_label("Status").select_option("")
    for verdict, cases in [("pass", ["add[a]", "chain[a]"]), ("pass (in float)", ["abs[a]"]), ("error", ["pad[a]"])]:
        page.get_by_label("Verdict").select_option(verdict)
        expect(listed(page)).to_have_text(cases)
    expect(page.locator("dl")).to_contain_text("Pad, npu/pad.py:7 (unconfirmed")
    expect(page.locator("dl")).to_contain_text("in <pad>")


def test_hostile_text_stays_text_in_every_view(open_report, result, store, hostile):
    text = f"<!--<script> {hostile}"
    fields = dict.fromkeys(["flow", "message", "stage", "log", "command", "worst", "traceback", "suite_error"], text)
    fields |= {"culprit": Culprit(text, text, 1, False), "unchecked": [text]}
    run = store([result(text, "crash", about=[text], tags=[text], **fields)], text, command=text, host={text: text})
    page = open_report(run, "--baseline", store([]).folder)
    for view in ("Overview", "Cases", "Against the baseline", "Run"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.locator("nav [aria-current]")).to_have_text(view)
        assert printable(text) in page.locator("main").inner_text()
        assert page.evaluate("[window.hacked ?? 0, document.images.length, document.scripts.length]") == [0, 0, 2]


def test_a_baseline_decides_what_is_new_on_the_first_screen(open_report, result, store):
    stale = {"expected": True, "baseline": "mismatch", "baseline_stage": "compare"}
    run = store(
        [result("add[a]", "mismatch", **stale), result("add[b]", "mismatch", **stale), result("pad[a]", "error")],
        "1.5.1",
    )
    old = store([result("add[a]"), result("add[b]"), result("pad[a]", "error")])
    page = open_report(run, "--baseline", old.folder)
    expect(page.locator("#headline")).to_have_text("2 newly failing, 1 cause, executorch 1.6.0 to 1.5.1")
    expect(page.locator("h2:visible").first).to_have_text("2 new failures from 1 cause. 1 known failure from 1 cause.")
    page.get_by_role("link", name="Against the baseline").click()
    page.locator("#causes td.text a").click()
    expect(listed(page)).to_have_text(["add[a]", "add[b]"])
    expect(page.locator(".chip")).to_contain_text("Cause: The backend gives wrong numbers for add")
    page.get_by_role("link", name="add[a]").click()
    expect(page.locator("dt:text-is('Baseline') + dd")).to_have_text("pass")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#shown")).to_have_text("3 results")


def test_under_an_operator_filter_a_case_that_left_it_on_the_cpu_is_not_green(open_report, night):
    page = open_report(night)
    page.get_by_label("Operator").select_option("topk")
    expect(page.locator("#flows td .mark")).to_have_text(["cpu 1"])
    page.get_by_role("link", name="Cases").click()
    expect(page.locator("#cases .mark.pass")).to_have_count(0)
    expect(page.locator("#cases")).to_contain_text("topk ran on the CPU")


def test_figures_sort_both_ways_and_tags_can_be_excluded(open_report, result, store):
    run = [result(f"add[{n}]", metrics={"npu_cycles": n} if n else {}, tags=[f"tag{n}"]) for n in (2, 0, 3, 1)]
    page = open_report(store(run))
    page.get_by_role("link", name="Cases").click()
    for order in ("3210", "1230"):
        page.get_by_role("link", name="npu cycles").click()
        expect(listed(page)).to_have_text([f"add[{n}]" for n in order])
    expect(page.get_by_role("link", name="npu cycles")).to_be_focused()
    for tag in ("tag1", "tag3"):
        page.get_by_label("Exclude").select_option(tag)
    expect(listed(page)).to_have_text(["add[2]", "add[0]"])
    page.get_by_role("link", name="Without tag1").click()
    expect(listed(page)).to_have_count(3)


@pytest.mark.parametrize("words", ["reflect is missing", "error lower", "lower stage raises"])
def test_search_finds_what_the_page_shows(open_report, night, words):
    page = open_report(night)
    page.get_by_role("link", name="Cases").click()
    page.get_by_label("Search").fill(words)
    expect(listed(page)).to_have_text(["pad[a]"])


def test_a_link_scrolls_to_its_case_and_back_keeps_the_place(open_report, result, store):
    page = open_report(store([result(f"add[{n:03}]") for n in range(200)]))
    page.goto(f"{page.url}#view=cases&open=npu+add[180]")
    case = page.get_by_role("link", name="add[180]")
    expect(case).to_be_in_viewport()
    case.press("Enter")
    expect(page.locator("dl")).to_have_count(0)
    expect(case).to_be_focused()
    place = page.evaluate("scrollY")
    page.get_by_role("link", name="Overview").evaluate("link => link.click()")
    page.go_back()
    expect(case).to_be_in_viewport()
    assert page.evaluate("scrollY") == place > 0


def test_causes_and_messages_fit_a_phone(open_report, result, store):
    page = open_report(store([result("pad[a]", "error", message="a_long_word" * 12, flow="a_flow_with_a_long_name")]))
    page.set_viewport_size({"width": 390, "height": 800})
    for name in ("#causes", "#cases"):
        assert page.locator(name).evaluate("part => part.scrollWidth <= part.clientWidth && part.clientWidth <= 390")
        page.locator(f"{name} td.text a").click()


def test_a_command_copied_from_a_real_run_repeats_its_failure(open_report, tmp_path):
    def shell(command):
        environment = {**os.environ, "PATH": search_path()}
        subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, check=True)

    shell("etsuite run --flow xnnpack --et-case 'addmm[alpha=2.0]' --et-seed 7 --et-report-dir first")
    first = load_run(tmp_path / "first")
    page = open_report(first)
    page.locator("#matrix .mark").first.click()
    page.get_by_role("link", name="addmm[alpha=2.0]").click()
    page.locator("dl").get_by_role("button").first.click()
    shell(page.evaluate("navigator.clipboard.readText()") + " --et-report-dir again")
    [before], [after] = first.results, load_run(tmp_path / "again").results
    assert (after.case, after.verdict, after.worst) == ("addmm[alpha=2.0]", "mismatch", before.worst)


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    """The second of two real runs, held against the first. It has a requirement that no program meets."""
    folder = tmp_path_factory.mktemp("nights")
    cases = [
        "hardsigmoid[2x3x4x5]",
        "addmm[alpha=2.0]",
        "remainder[int32]",
        "batch_norm[6x3]",
        "transposed_input[linear]",
    ]
    first = ["--flow", "xnnpack", "--et-report-dir", "monday"]
    second = ["--flow", "xnnpack,arm_tosa_fp", "--et-report-dir", "tuesday", "--et-baseline", "monday"]
    for options, status in [(first, 0), ([*second, "--et-require", "pte_bytes<=1"], 1)]:
        command = ["etsuite", "run", "--et-no-rerun", *options, *(f"--et-case={case}" for case in cases)]
        done = subprocess.run(command, cwd=folder, env={**os.environ, "PATH": search_path()}, capture_output=True)
        assert done.returncode == status, done.stdout
    return load_run(folder / "tuesday")


@pytest.fixture
def own_page(browser, real_run):
    page = browser.new_context(offline=True).new_page()
    page.goto((real_run.folder / "report.html").as_uri())
    yield page
    page.context.close()


@pytest.mark.slow
class TestThePageThatARunWrites:
    @staticmethod
    def open_case(page, flow, case):
        page.goto(f"{page.url}#view=cases&open={flow}+{case}")

    def test_it_shows_what_changed_since_the_baseline(self, own_page):
        own_page.get_by_role("link", name="Against the baseline").click()
        own_page.locator("#newly_failing tr", has_text="xnnpack").get_by_role("link", name="hardsigmoid").click()
        expect(own_page.locator("dt:text-is('Requirements missed') + dd")).to_have_text("pte_bytes<=1")
        expect(own_page.locator("dt:text-is('Against the baseline') + dd")).to_contain_text("pass → unmet")

    def test_known_faults_come_by_severity_with_a_culprit_and_a_workaround(self, own_page):
        known = own_page.locator("#causes tbody tr:has(.mark.known)")
        texts = known.all_inner_texts()
        ranks = [rank for text in texts for rank, words in enumerate(SEVERITIES.values()) if words.lower() in text]
        assert len(ranks) == len(texts)
        assert ranks == sorted(ranks) != sorted(ranks, reverse=True)
        expect(known.filter(has_text="xnnpack-addmm-alpha")).to_contain_text(re.compile("Caused in: .*Workaround: "))

    def test_an_operator_that_was_taken_in_part_is_not_said_to_run_on_the_cpu(self, own_page, real_run):
        own_page.goto(
            real_run.folder.with_name("monday").joinpath("report.html").as_uri() + "#view=cases&op=hardsigmoid"
        )
        expect(own_page.locator("#cases")).to_contain_text("hardsigmoid was taken in part")
        expect(own_page.locator("#cases")).not_to_contain_text("ran on the CPU")

    def test_a_long_traceback_keeps_its_root_error(self, own_page):
        self.open_case(own_page, "arm_tosa_fp", "batch_norm[6x3]")
        traceback = own_page.locator("dt:text-is('Traceback') + dd")
        expect(traceback).to_contain_text(re.compile("lines between.*RuntimeError: Expected 4-dimensional", re.DOTALL))

    def test_a_filter_does_not_deny_the_new_failures_that_it_hides(self, own_page):
        own_page.get_by_label("Verdict").select_option("mismatch")
        expect(own_page.locator("#causes h2")).to_contain_text(re.compile(r"^The filters show 0 of \d+ new failures"))

    def test_it_counts_causes_as_the_summary_does(self, own_page, real_run):
        cases, causes = re.search(
            r"Known failures: (\d+) cases, (\d+)", (real_run.folder / "summary.md").read_text()
        ).groups()
        expect(own_page.locator("#causes h2")).to_contain_text(f"{cases} known failures from {causes} causes")

    def test_a_place_that_raised_is_called_unconfirmed(self, own_page):
        self.open_case(own_page, "xnnpack", "transposed_input[linear]")
        expect(own_page.locator("dt:text-is('Raised in') + dd")).to_contain_text(re.compile(r"runtime/.*\(unconfirmed"))

    def test_back_returns_to_the_view_before_a_search(self, own_page):
        own_page.get_by_role("link", name="Cases", exact=True).click()
        own_page.get_by_label("Search").press_sequentially("addmm")
        expect(listed(own_page)).to_have_count(2)
        own_page.go_back()
        expect(listed(own_page)).to_have_count(10)

    @pytest.mark.parametrize("view", ["", "cases", "diff"])
    def test_on_a_phone_each_cell_shows_with_its_heading(self, own_page, view):
        own_page.set_viewport_size({"width": 390, "height": 800})
        own_page.goto(f"{own_page.url}#view={view}")
        cells = own_page.locator("#view section:not(#matrix) td:not(.text):not(:empty):not(:has(button))")
        facts = cells.evaluate_all(
            "cells => cells.map(c => [getComputedStyle(c, '::before').content, c.getBoundingClientRect().right])"
        )
        assert facts
        assert all(re.search(r'"\w', heading) and 0 < right <= 390 for heading, right in facts)

    @pytest.mark.parametrize("view", ["", "cases&flow=xnnpack&without=smoke", "cases&flow=xnnpack", "diff"])
    def test_no_link_loses_the_keyboard_focus(self, own_page, view):
        own_page.goto(f"{own_page.url}#view={view}")
        links = own_page.locator("a:visible")
        for at in range(links.count()):
            links.nth(at).press("Enter")
            assert own_page.evaluate("document.activeElement !== document.body"), own_page.url
            own_page.go_back()


def test_a_fault_of_vela_is_shown_as_any_other(open_report, result, store):
    vela = Culprit("Vela", "ethosu/vela/vela.py", 915, False)
    fields = {"flow": "arm_ethos_u55", "culprit": vela, "message": "Vela's program differs from its TOSA graph"}
    page = open_report(store([load_catalogue().label(result("dense[max_pool2d]", "mismatch", **fields))]))
    facts = "vela-batch-padding.*Severity: silent.*Probably caused in: Vela.*Workaround: Use a batch of one"
    expect(page.locator("#causes")).to_contain_text(re.compile(facts))


def test_it_shows_a_changed_metric_the_failing_layer_and_what_got_better(open_report, result, store):
    def scored(case, accuracy):
        return result(case, metrics={"accuracy": accuracy}, better={"accuracy": "higher"})

    old = store([scored("up[a]", 0.5), scored("down[a]", 0.9), result("deep[a]"), result("pad[a]", "error")])
    deep = result("deep[a]", "mismatch", layer="block2 (conv2d)")
    page = open_report(
        store([scored("up[a]", 0.9), scored("down[a]", 0.5), deep, result("pad[a]")]), "--baseline", old.folder
    )
    expect(page.locator("#causes")).to_contain_text(re.compile("1 case fixed since.*1 case better than the baseline"))
    page.get_by_role("link", name="Against the baseline").click()
    expect(page.locator("#score_worse")).to_contain_text(re.compile(r"down\[a\].*0\.9 accuracy.*0\.5 accuracy"))
    expect(page.locator("#figure_better")).to_contain_text("up[a]")
    page.locator("#newly_failing").get_by_role("link", name="deep[a]").click()
    expect(page.locator("dt:text-is('Layer') + dd")).to_have_text("block2 (conv2d)")


def test_a_fault_with_two_verdicts_is_one_cause(open_report, result, store):
    known = {"expected": True, "fault": "npu-pad", "fault_title": "Padding is wrong"}
    page = open_report(store([result("pad[a]", "error", **known), result("pad[b]", "mismatch", **known)]))
    expect(page.locator("#causes h2")).to_contain_text("2 known failures from 1 cause")
    expect(page.locator("#causes tbody tr")).to_have_count(1)


def test_a_new_column_is_searched_and_is_in_the_details(result, store, open_report, new_column):
    page = open_report(store([result("add[a]", pte_sha256="c0ffee", owner="ada"), result("add[b]")]))
    page.goto(page.url.partition("#")[0] + "#view=cases&q=c0ffee")
    expect(page.locator("#cases h2")).to_have_text("1 case")
    expect(page.locator("dt:text('Program digest') + dd")).to_have_text("c0ffee")
    expect(page.locator("dt:text('Owner') + dd")).to_have_text("ada")
