"""The HTML report, in a real browser that is offline."""

import shutil

import pytest

from etsuite.reports.record import Culprit
from etsuite.reports.text import printable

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
    expect(page.locator("dl")).to_contain_text("Pad, npu/pad.py:7")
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
