"""What the gate lets through, whether the baseline is a run or a file that `etsuite expect` wrote."""

import json
import shlex
from unittest.mock import Mock

import pytest

from etsuite.reports.results.record import ReportError

SOME_TAKEN = {"delegated_ops": {"add": 2}, "cpu_ops": {"mul": 1}}
ALL_TAKEN = {"delegated_ops": {"add": 2, "mul": 1}}
HIGHER = {"better": {"accuracy": "higher"}}


def side(verdict="pass", **fields):
    return verdict, fields


def wrong(snr_db, **fields):
    return side("mismatch", snr_db=snr_db, **{"bound_ratio": 1e4} | fields)


def nan_in(elements, snr_db=150.0):
    return side("mismatch", snr_db=snr_db, unequal_elements=elements)


def scored(accuracy, **fields):
    return side(metrics={"accuracy": accuracy}, **fields)


@pytest.fixture
def found(cli):
    """Returns the exit code of `etsuite diff`, and the kinds of change that it lists."""

    def diff(*args):
        done = cli("diff", *args, "--json")
        listed = {kind for kind, rows in json.loads(done.stdout).items() if rows}
        return done.exit_code, listed - {"regressed", "setup", "causes"}

    return diff


@pytest.fixture
def recorded(cli, tmp_path):
    def record(*runs, flags=()):
        assert cli("expect", *(run.folder for run in runs), "--out", tmp_path / "known.toml", *flags).exit_code == 0
        return tmp_path / "known.toml"

    return record


@pytest.fixture(params=["run", "file"])
def as_baseline(request, recorded):
    return recorded if request.param == "file" else lambda run: run.folder


RED = {
    "far worse": (wrong(6.6), wrong(-300), "failing_worse"),
    "worse in float64": (wrong(150, bound_ratio=1e3), wrong(125, bound_ratio=2e4), "failing_worse"),
    "worse with no SNR": (wrong(None), wrong(None, bound_ratio=1e6), "failing_worse"),
    "now with NaN": (wrong(6.6), nan_in(60, snr_db=6.6), "failing_differently"),
    "more NaN": (nan_in(2), nan_in(100), "failing_worse"),
    "now of a wrong shape": (wrong(-300), side("mismatch", message="output 0 has shape [1]"), "failing_differently"),
    "another error": (side("error", message="no padding"), side("error", message="no memory"), "failing_differently"),
    "another crash": (side("crash", message="of SIGFPE"), side("crash", message="of SIGSEGV"), "failing_differently"),
    "SNR": (side(snr_db=42), side(snr_db=12), "snr_down"),
    "a score falls": (scored(0.99, **HIGHER), scored(0.0, **HIGHER), "score_worse"),
    "a score with no direction falls": (scored(0.99), scored(0.0), "score_moved"),
    "a score with no direction rises": (scored(0.5), scored(0.9), "score_moved"),
    "a score is NaN": (scored(0.99), scored(float("nan")), "figure_lost"),
    "SRAM": (side(metrics={"sram_bytes": 4000}), side(metrics={"sram_bytes": 12000}), "bytes_up"),
    "size alone": (side(pte_bytes=1500, **ALL_TAKEN), side(pte_bytes=1788, **ALL_TAKEN), "size_up"),
    "less delegated": (side(**ALL_TAKEN), side(**SOME_TAKEN), "delegation_lost"),
    "a weaker runner": (side(evidence="emulator"), side(evidence="reference"), "weaker_evidence"),
    "wrong on another processor": (side(processor="new"), wrong(3, processor="old"), "newly_failing"),
    "far worse on another processor": (wrong(9, processor="new"), wrong(-9, processor="old"), "failing_worse"),
    "a crash on another processor": (wrong(9, processor="new"), side("crash", processor="old"), "failing_differently"),
    "a weaker runner hides a failure": (wrong(3, evidence="emulator"), side(evidence="reference"), "weaker_evidence"),
}
GREEN = {
    "as wrong as it was": (wrong(6.6), wrong(5.9), set()),
    "other garbage": (wrong(-40), nan_in(7, snr_db=-300), set()),
    "a score rises": (scored(0.5, **HIGHER), scored(0.9, **HIGHER), {"figure_better"}),
    "fewer cycles": (side(metrics={"npu_cycles": 900}), side(metrics={"npu_cycles": 500}), {"figure_better"}),
    "size with a gain": (
        side(pte_bytes=1500, **SOME_TAKEN),
        side(pte_bytes=1788, **ALL_TAKEN),
        {"delegation_gained", "cost_of_gain"},
    ),
    "right on another processor": (wrong(3, processor="old"), side(processor="new"), {"other_processor"}),
    "SNR on another processor": (side(snr_db=40, processor="new"), side(snr_db=33, processor="old"), set()),
    "a stronger runner": (side(evidence="reference"), side(evidence="emulator", metrics={"jobs": 3}), set()),
}


@pytest.mark.parametrize(("old", "new", "kind"), RED.values(), ids=RED)
def test_what_got_worse_is_red(result, store, found, as_baseline, old, new, kind):
    before, after = (store([result("a", verdict, **fields)]) for verdict, fields in (old, new))
    assert found(as_baseline(before), after.folder) == (1, {kind})


@pytest.mark.parametrize(("old", "new", "kinds"), GREEN.values(), ids=GREEN)
def test_what_did_not_get_worse_is_green(result, store, found, as_baseline, old, new, kinds):
    before, after = (store([result("a", verdict, **fields)]) for verdict, fields in (old, new))
    assert found(as_baseline(before), after.folder) == (0, kinds)


def test_a_file_without_figures_still_holds_a_failure_to_its_own(result, store, found, recorded):
    def night(good, bad):
        return store([result("good", snr_db=good), result("bad", "mismatch", snr_db=bad)])

    file = recorded(night(42, 6.6), flags=["--no-figures"])
    assert found(file, night(12, 6.6).folder) == (0, set())
    assert found(file, night(42, -300).folder) == (1, {"failing_worse"})


def test_a_loose_entry_excuses_all_that_it_says_until_expect_tightens_it(result, store, found, recorded, tmp_path):
    entry = '[[expect]]\nflow = "npu"\nverdict = "{}"\nstage = "{}"\nreason = "mine"\ncases = ["{}"]\n'
    file = tmp_path / "known.toml"
    file.write_text(entry.format("mismatch", "compare", "a") + entry.format("error", "lower", "b"))
    monday = store([result("a", "mismatch", snr_db=6.6), result("b", "error", message="no padding")])
    tuesday = store([result("a", "mismatch", snr_db=-300), result("b", "error", message="no memory")])
    assert found(file, tuesday.folder) == (0, set())
    assert found(recorded(monday), tuesday.folder) == (1, {"failing_worse", "failing_differently"})
    assert file.read_text().count('reason = "mine"') == 2


def test_numbers_that_differ_between_like_runs_are_recorded_as_garbage(result, store, found, recorded):
    first, second, third = (store([result("a", "mismatch", snr_db=snr_db)]) for snr_db in (8, -1, -250))
    assert found(recorded(first, second), third.folder) == (0, set())


def test_a_failure_is_held_to_the_worst_of_its_seeds(result, store, found, recorded):
    def night(seed, snr_db):
        return store([result("a", "mismatch", snr_db=snr_db)], seed=seed)

    file = recorded(night(0, 14), night(1, 2))
    nights = [night(0, 14), night(1, 2), night(2, -6), night(1, -6), night(2, -9)]
    assert [found(file, run.folder)[0] for run in nights] == [0, 0, 0, 1, 1]


def test_a_case_that_fails_with_some_seeds_may_pass_but_not_fail_worse(result, store, found, recorded):
    def night(seed, verdict="pass", **fields):
        return store([result("a", verdict, **fields)], seed=seed)

    file = recorded(night(0, snr_db=30), night(1, "imprecise", snr_db=25))
    crash = night(0, "crash", stage="run")
    nights = [night(0, snr_db=30), night(2, "mismatch", snr_db=21), night(0, "mismatch", snr_db=3), crash]
    assert [found(file, run.folder)[0] for run in nights] == [0, 0, 1, 1]
    before = file.read_text()
    assert recorded(nights[0]).read_text() == before
    assert found(recorded(crash), crash.folder) == (0, set())
    assert found(file, night(0, "error").folder) == (1, {"failing_differently"})


def test_a_fix_is_red_until_the_printed_command_updates_the_file(result, store, cli, found, recorded):
    broken, fixed = store([result("a", "error")]), store([result("a")])
    file = recorded(broken)
    assert found(broken.folder, fixed.folder) == (0, {"fixed"})
    assert found(file, fixed.folder) == (1, {"fixed", "outdated"})
    (command,) = (line for line in cli("diff", file, fixed.folder).stdout.splitlines() if "etsuite expect" in line)
    assert cli(*shlex.split(command)[1:]).exit_code == 0
    assert found(file, fixed.folder) == (0, set())
    assert found(file, broken.folder) == (1, {"newly_failing"})


def test_the_command_for_a_fix_says_if_it_would_accept_a_regression_too(result, store, cli, recorded):
    file = recorded(store([result("a", "error"), result("b")]))
    only_fixed, mixed = (store([result("a"), result("b", verdict)]).folder for verdict in ("pass", "crash"))
    assert ["also accept" in cli("diff", file, run).stdout for run in (only_fixed, mixed)] == [False, True]


def test_a_pass_on_one_processor_does_not_erase_the_failure_on_another(result, store, cli, found, recorded, tmp_path):
    old, new = store([result("a", "mismatch", processor="old")]), store([result("a", processor="new")])
    recorded(old)
    assert cli("accept", new.folder, "--baseline", old.folder, "--out", tmp_path / "next").exit_code == 0
    assert [found(baseline, old.folder) for baseline in (recorded(new), tmp_path / "next")] == [(0, set())] * 2
    assert "flaky" not in recorded(old, new).read_text()
    # Nor does the failure excuse one on the kind that passed.
    assert found(tmp_path / "known.toml", store([result("a", "mismatch", processor="new")]).folder)[0] == 1
    # A night on the old kind is held to the flow's own expectations, where the last was on the new kind.
    own = store(old.results, expectations={"npu": str(tmp_path / "known.toml")})
    assert [found(new.folder, run.folder)[0] for run in (own, old)] == [0, 1]


def test_a_missing_flow_is_red_unless_the_others_are_named(result, store, found, as_baseline):
    old, new = as_baseline(store([result("a"), result("a", flow="dsp")])), store([result("a")]).folder
    assert found(old, new) == (1, {"gaps", "missing"})
    assert found(old, new, "--flow", "NPU") == (0, set())
    assert found(old, store([result("a"), result("a", "unsupported", flow="dsp", skipped=True)]).folder)[0] == 1


@pytest.mark.parametrize("name", ["xnnpack_static_int8_per_channel", "xnnpack_static_int8"])
def test_one_flow_in_two_runs_is_an_ordinary_diff(result, store, found, name):
    flow = "xnnpack_static_int8_per_channel"
    old = store([result("mine", flow=flow), result("mine")])
    new = store([result("mine", "mismatch", flow=flow)])
    assert found(f"{old.folder}:{name}", f"{new.folder}:{flow}") == (1, {"newly_failing"})


@pytest.mark.parametrize(
    "nights",
    [
        [{"snr_db": snr_db} for snr_db in (42, 40, 38)],
        [{"snr_db": snr_db} for snr_db in (40, 42, 40, 38)],
        [{"pte_bytes": size} for size in (100_000, 104_000, 108_160)],
    ],
)
@pytest.mark.parametrize("kept_in", ["runs", "file"])
def test_small_slips_add_up(result, store, cli, recorded, tmp_path, nights, kept_in):
    first, *later = (store([result("a", **figures)]) for figures in nights)
    baseline, codes = recorded(first) if kept_in == "file" else first.folder, []
    for number, night in enumerate(later):
        codes.append(cli("diff", baseline, night.folder).exit_code)
        if kept_in == "file":
            recorded(night)
        else:
            cli("accept", night.folder, "--baseline", baseline, "--out", tmp_path / f"accepted{number}")
            baseline = tmp_path / f"accepted{number}"
    assert codes == [0] * (len(later) - 1) + [1]


def test_thresholds_come_from_pyproject(result, store, found, tmp_path, monkeypatch):
    old = store([result("a", snr_db=42, metrics={"latency": 10})]).folder
    new = store([result("a", snr_db=40, metrics={"latency": 12})]).folder
    monkeypatch.chdir(old)
    assert found(old, new) == (1, {"score_moved"})
    settings = "\ufeff[tool.etsuite.thresholds]\r\n\r\nsnr_db = 1\r\nmetric_percent = { latency = 50 }\r\n"
    (tmp_path / "pyproject.toml").write_bytes(settings.encode())
    assert found(old, new) == (1, {"snr_down"})


@pytest.mark.parametrize("line", ["snr = 1", "snr_db = -1", "snr_db = nan", "snr_db = inf", "snr_db ="])
def test_a_threshold_that_would_hold_nothing_is_refused(result, store, cli, tmp_path, monkeypatch, line):
    (tmp_path / "pyproject.toml").write_text(f"[tool.etsuite.thresholds]\n{line}\n")
    monkeypatch.chdir(tmp_path)
    run = store([result("a")]).folder
    with pytest.raises(ReportError, match=r"pyproject\.toml: "):
        cli("diff", run, run)


def test_expect_names_the_cause_where_memory_would_run_out(result, store, cli, tmp_path, monkeypatch):
    run = store([result("a")]).folder
    (tmp_path / "endless.toml").symlink_to("/dev/zero")
    with pytest.raises(ReportError, match="is a device"):
        cli("expect", run, "--out", tmp_path / "endless.toml")
    monkeypatch.setattr("etsuite.reports.baseline.expect.record_expectations", Mock(side_effect=MemoryError))
    with pytest.raises(ReportError, match="too little memory"):
        cli("expect", run, "--out", tmp_path / "known.toml")
