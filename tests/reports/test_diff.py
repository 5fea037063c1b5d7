import json

import pytest

from etsuite.cli.stored import diff_stored
from etsuite.reports.render.diff import conclusion, headline

FOUR_TAKEN = {"delegated_ops": {"add": 4}}


@pytest.mark.parametrize(
    ("old", "new", "kind", "regressed"),
    [
        (("pass", {}), ("pass", {}), None, False),
        (("pass", {}), ("mismatch", {}), "newly_failing", True),
        (("pass", {}), ("mismatch", {"expected": True}), "newly_failing", True),
        (("mismatch", {}), ("pass", {}), "fixed", False),
        (("mismatch", {}), ("crash", {}), "failing_differently", True),
        (("error", {}), ("error", {"stage": "run"}), "failing_differently", True),
        (("error", {"message": "rank 5"}), ("error", {"message": "no memory"}), "failing_differently", True),
        (("error", {"message": "at 0x1f"}), ("error", {"message": "at 0x2e"}), None, False),
        (("mismatch", {"snr_db": 9}), ("mismatch", {"snr_db": 1}), "failing_worse", True),
        (("mismatch", {}), ("lowered", {}), "not_executed", True),
        (("error", {}), ("lowered", {}), "fixed", False),
        (("pass", {}), ("not_run", {}), "not_run", True),
        (("not_run", {}), ("pass", {}), "added", True),  # the old run is incomplete
        (("pass", {}), ("unsupported", {"skipped": True}), "not_checked", False),
        (("unsupported", {"skipped": True}), ("pass", {}), "added", False),
        (("pass", {}), ("pass", {"suite_fault": True}), "suite_fault", True),
        (("error", {"suite_fault": True}), ("pass", {}), "added", False),
        (("pass", {}), ("pass", {"credited": [], "credited_in_float": ["a"]}), None, False),
        (None, ("pass", {}), "added", False),
        (None, ("error", {}), "newly_failing", True),
        (None, ("error", {"marked": "xfail"}), "marked", False),
        (("pass", {}), None, "missing", False),
        (("pass", {}), ("fallback", {}), "delegation_lost", True),
        (("fallback", {}), ("pass", {}), "delegation_gained", False),
        (("pass", FOUR_TAKEN), ("pass", {"delegated_ops": {"add": 3}, "cpu_ops": {"add": 1}}), "delegation_lost", True),
        (("pass", FOUR_TAKEN), ("pass", {"delegated_ops": {"add": 3}}), None, False),
        (("pass", {"snr_db": 40}), ("pass", {"snr_db": 35}), "snr_down", True),
        (("pass", {"snr_db": 40}), ("pass", {"snr_db": 38}), None, False),
        (("pass", {"snr_db": 300}), ("pass", {"snr_db": 140}), None, False),
        (("pass", {"snr_db": 300}), ("pass", {"snr_db": 70}), "snr_down", True),
        (("pass", {"pte_bytes": 10_000}), ("pass", {"pte_bytes": 11_000}), "size_up", True),
        (("pass", {"pte_bytes": 1000}), ("pass", {"pte_bytes": 1128}), None, False),
        (("pass", {"metrics": {"vela_cycles": 100}}), ("pass", {"metrics": {"vela_cycles": 120}}), "cycles_up", True),
        (("pass", {"metrics": {"dsp_cycles": 100}}), ("pass", {"metrics": {"dsp_cycles": 120}}), "cycles_up", True),
        (("pass", {"metrics": {"top1": 50}}), ("pass", {"metrics": {"top1": 90}}), "score_moved", True),
    ],
)
def test_each_change_has_one_kind(result, store, old, new, kind, regressed):
    sides = ([result("a", side[0], **side[1])] if side else [] for side in (old, new))
    diff = diff_stored(*(store([*results, result("steady")]) for results in sides))
    assert [name for name, changes in diff.changes.items() if changes] == ([kind] if kind else [])
    assert diff.regressed is regressed


def test_another_seed_moves_snr_further_before_it_counts(result, store):
    assert not diff_stored(store([result("a", snr_db=40)]), store([result("a", snr_db=35)], seed=1)).regressed


def test_the_command_opens_with_the_setup_then_the_causes(result, store, cli):
    old = store([result("gelu[a]"), result("gelu[b]")], "1.5.1", host={"cpu": "x86"})
    new = store([result("gelu[a]", "imprecise"), result("gelu[b]", "imprecise")], seed=7, host={"cpu": "arm"})
    done = cli("diff", old.folder, new.folder)
    setup, causes, cases, conclusion = done.stdout.strip().split("\n\n")
    rows = [line.split() for line in setup.splitlines()[2:]]
    assert rows == [["executorch", "1.5.1", "1.6.0"], ["seed", "0", "7"], ["host", "cpu", "x86", "arm"]]
    assert causes.startswith("Causes: 2 cases, 1 cause")
    assert "gelu[b]" in cases
    assert (conclusion, done.exit_code) == ("Regressed. Newly failing: 2.", 1)


def test_a_fix_exits_0_and_prints_json(result, store, cli):
    done = cli("diff", store([result("a", "error")]).folder, store([result("a")]).folder, "--json")
    assert json.loads(done.stdout)["fixed"] == [{"case": "a", "flow": "npu", "old": "error at lower", "new": "pass"}]
    assert done.exit_code == 0


def test_a_case_known_to_be_flaky_neither_regresses_nor_is_fixed(result, store):
    known = {"expected": True, "baseline": "flaky"}
    old = store([result("a", "crash", **known), result("b", **known), result("c", "crash", **known)])
    new = store([result("a", "mismatch", **known), result("b", "crash", **known), result("c")])
    assert conclusion(diff_stored(old, new)) == "Nothing regressed."


def test_only_the_packages_that_matter_are_listed_unless_verbose(result, store, cli):
    old, new = (
        store(
            [result("a")],
            packages=dict.fromkeys(["executorch", "npu-sdk", "jinja2"], version),
            backend_tools=["npu-sdk"],
        )
        for version in ("1.5.1", "1.6.0")
    )
    brief, whole = (cli("diff", old.folder, new.folder, *flags).stdout for flags in ([], ["-v"]))
    assert ["npu-sdk", "1.5.1", "1.6.0"] in [line.split() for line in brief.splitlines()]
    assert ("jinja2" in brief, "1 other difference" in brief, "jinja2" in whole) == (False, True, True)


def test_the_headline_names_the_versions_of_a_new_compiler(result, store):
    old, new = (
        store(
            [result("softmax", verdict)],
            packages={"executorch": "1.6.0", "ethos-u-vela": version, "jinja2": version},
            backend_tools=["ethos-u-vela"],
        )
        for verdict, version in [("pass", "5.2.0"), ("mismatch", "5.1.0")]
    )
    assert headline(diff_stored(old, new)) == "1 newly failing, 1 cause, ethos-u-vela 5.2.0 to 5.1.0"
