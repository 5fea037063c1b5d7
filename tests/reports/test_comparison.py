"""Every pair of verdicts means the same to a baseline, to diff, to expect and to history."""

import itertools

import pytest

from etsuite.cli.stored import diff_stored
from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.baseline.expect import record_expectations
from etsuite.reports.render.history import read_history
from etsuite.reports.results.changes import WORSE
from etsuite.reports.results.comparison import Outcome, agree, compare
from etsuite.reports.results.record import FAILING

# A row for each old outcome, and a letter for each new one, in the same order.
TABLE = {
    ("pass", "compare"): "= x L L N N N N N N",
    ("lowered", "serialize"): "= = L L N N N N N N",
    ("fallback", "compare"): "g g = L N N N N N N",
    ("unsupported", "serialize"): "g g g = N N N N N N",
    ("mismatch", "compare"): "f x f u = D D D D D",
    ("error", "lower"): "f f f u D = D D D D",
    ("error", "run"): "f x f u D D = D D D",
    ("timeout", "lower"): "f f f u D D D = = D",
    ("timeout", "run"): "f x f u D D D = = D",
    ("flaky", "lower"): "= = = u = = = = = =",
}
KINDS = {
    "=": "same", "x": "not_executed", "L": "delegation_lost", "N": "newly_failing", "D": "failing_differently",
    "g": "delegation_gained", "f": "fixed", "u": "now_unsupported",
}  # fmt: skip
PAIRS = {
    f"{' '.join(old)} -> {' '.join(new)}": (old, new, KINDS[letter])
    for old, letters in TABLE.items()
    for new, letter in zip(TABLE, letters.split(), strict=True)
}


def pairs(*kinds):
    return {case for case, (_, _, kind) in PAIRS.items() if kind in kinds}


@pytest.fixture
def runs(result, store):
    """Two runs, with a case for each pair."""
    return [
        store([result(case, pair[side][0], stage=pair[side][1]) for case, pair in PAIRS.items()]) for side in (0, 1)
    ]


def test_the_comparison_itself():
    assert {case: compare(Outcome(*old), Outcome(*new)) for case, (old, new, _) in PAIRS.items()} == {
        case: kind for case, (_, _, kind) in PAIRS.items()
    }


def test_two_runs_of_a_case_agree_only_on_the_same_outcome():
    agreeing = [(a, b) for a, b in itertools.permutations(TABLE, 2) if agree(Outcome(*a), Outcome(*b))]
    assert agreeing == list(itertools.permutations([("timeout", "lower"), ("timeout", "run")]))
    assert all(agree(Outcome(*outcome), Outcome(*outcome)) for outcome in TABLE)


def test_diff(runs):
    found = {change.result.case: kind for kind, changes in diff_stored(*runs).changes.items() for change in changes}
    assert found == {case: kind for case, (_, _, kind) in PAIRS.items() if kind != "same"}


@pytest.mark.parametrize("given_by_user", [True, False])
@pytest.mark.parametrize("as_file", [True, False])
def test_a_baseline(runs, tmp_path, as_file, given_by_user):
    old, new = runs
    record_expectations([old], tmp_path / "known.toml")
    baseline = load_baseline([tmp_path / "known.toml" if as_file else old.folder], "1.6.0", given_by_user=given_by_user)
    judged = list(map(baseline.apply, new.results))
    red = pairs(*WORSE) - (set() if given_by_user else pairs("not_executed"))
    if as_file and given_by_user:  # it must not go on listing a failure that is gone
        red |= {case for case in pairs("fixed", "now_unsupported") if not case.startswith("flaky")}
    assert {result.case for result in judged if result.fails_run} == red
    assert {result.case for result in judged if result.fixed} == pairs("fixed")
    assert {result.case for result in judged if result.has_change("delegation_lost")} == pairs("delegation_lost")


def test_expect(runs, tmp_path):
    def recorded(run):
        record_expectations([run], tmp_path / "known.toml")
        return {case: e.outcome for (_, case), e in load_baseline([tmp_path / "known.toml"], "1.6.0").entries.items()}

    before, after = map(recorded, runs)
    # A pass is more than lowering showed, and so is worth recording.
    kept = pairs("same", "not_executed") - {"lowered serialize -> pass compare"}
    assert {case for case in PAIRS if before[case] == after[case]} == kept


def test_history(runs):
    history = read_history([run.folder for run in runs])
    listed = {row[0] for row in [*history.failing.rows, *history.flaky.rows]}
    assert {case for case, (old, _, _) in PAIRS.items() if old[0] in FAILING} - listed == pairs("fixed")


@pytest.mark.parametrize(
    ("verdict", "fields", "red"),
    [
        ("unsupported", {"skipped": True}, False),
        ("pass", {"suite_fault": True}, True),
        ("mismatch", {"suite_fault": True}, True),
    ],
)
def test_a_skip_or_a_fault_of_etsuite_is_compared_with_nothing(result, store, tmp_path, verdict, fields, red):
    old = store([result("a"), result("b", "mismatch")])
    new = store([result(case, verdict, **fields) for case in "abc"])
    for judged in map(load_baseline([old.folder], "1.6.0").apply, new.results):
        assert (judged.fails_run, judged.fixed, judged.has_change("delegation_lost"), judged.expected) == (
            red,
            False,
            False,
            False,
        )
    assert not load_baseline([new.folder], "1.6.0").entries
    assert [row[:3] for row in read_history([old.folder, new.folder]).failing.rows] == [["b", "npu", "mismatch"]]
    record_expectations([old], tmp_path / "known.toml")
    assert not record_expectations([new], tmp_path / "known.toml", prune=True)[0].written
