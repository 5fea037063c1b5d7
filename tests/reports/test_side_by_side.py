"""`etsuite diff RUN:FLOW RUN:FLOW`."""

import json

import pytest

from etsuite.reports.results.record import ReportError

SMALL, LARGE = "npu+macs=64", "recipe:npu"


@pytest.fixture
def run(result, store):
    def both(case, small, large):
        return [result(case, flow=SMALL, **small), result(case, flow=LARGE, **large)]

    def figures(snr, cycles, size):
        return {"snr_db": snr, "metrics": {"npu_cycles": cycles, "top1": 0.5}, "pte_bytes": size}

    return store(
        [
            *both("conv[a]", figures(40, 4000, 100), figures(40, 1000, 100)),
            *both("add[a]", figures(30, 200, 50), figures(50, 100, 60)),
            *both("sort[a]", {"verdict": "fallback"}, {}),
            *both("pad[a]", {"verdict": "error", "credited": []}, {}),
            result("mul[a]", flow=SMALL),
        ]
    ).folder


def test_it_gives_what_each_takes_and_what_it_costs(cli, run):
    done = cli("diff", f"{run}:{SMALL.upper()}", f"{run}:{LARGE}", "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["cases"], found["flows"]) == (0, 4, [SMALL, LARGE])
    rows = {
        name: [list(row.values()) for row in found[name]] for name in ("verdicts", "operators", "totals", "figures")
    }
    assert sorted(rows["verdicts"]) == [["pad[a]", "error at lower", "pass"], ["sort[a]", "fallback", "pass"]]
    assert rows["operators"] == [["sort", LARGE, 1, "sort[a]"]]
    assert ["npu_cycles", 2, 4200, 1100, pytest.approx(1100 / 4200)] in rows["totals"]
    assert [row[:2] for row in rows["figures"]] == [
        ["add[a]", "SNR dB"], ["conv[a]", "npu_cycles"], ["add[a]", "npu_cycles"], ["add[a]", "program_bytes"],
    ]  # fmt: skip
    assert "Left out 1 case that only one" in cli("diff", f"{run}:{SMALL}", f"{run}:{LARGE}").stdout


def test_flows_with_no_case_in_common_do_not_pass_for_alike(cli, run, result, store):
    done = cli("diff", f"{run}:{SMALL}", f"{store([result('other[a]')]).folder}:npu")
    assert done.exit_code == 1 and "NO CASE IN COMMON" in done.stdout


def test_a_wrong_flow_is_refused_with_those_that_the_run_has(cli, run):
    with pytest.raises(ReportError, match=r"has no flow npu\. It has .*recipe:npu"):
        cli("diff", f"{run}:npu", f"{run}:{LARGE}")
    assert "for both runs" in cli("diff", f"{run}:{SMALL}", run).output
