import json

import pytest

VERDICTS = {".": "pass", "F": "mismatch", "~": "flaky", "l": "lowered", "n": "not_run"}


@pytest.fixture
def history(result, store, cli):
    """Takes a timeline per case, a letter a night. The runs are given to the command newest first."""

    def read(*options, sha=None, **timelines):
        runs = [
            store([result(case, VERDICTS[mark], pte_sha256=sha) for case, mark in zip(timelines, night, strict=True)])
            for night in zip(*timelines.values(), strict=True)
        ]
        return json.loads(cli("history", *(run.folder for run in reversed(runs)), "--json", *options).stdout)

    return read


def test_a_failure_is_dated_and_the_newest_comes_first(history):
    failing = history(always="FFFFF", again="F..FF", fixed=".FF..", skipped=".FnlF")["failing"]
    assert [(row["case"], row["failing since"], row["last good"], row["first failed"]) for row in failing] == [
        ("again", "run4", "run3", "run1"),
        ("skipped", "run2", "run1", "run2"),
        ("always", "run1", "", "run1"),
    ]
    assert failing[1]["timeline"] == ".F--F"


def test_a_break_and_its_fix_are_not_flaky(history):
    flaky = history(fixed=".FF..", restless=".F.F.", caught="..~..")["flaky"]
    assert {row["case"]: row["why"] for row in flaky} == {
        "restless": "changed 4 times",
        "caught": "differed within a run",
    }


def test_a_failure_that_comes_and_goes_with_the_same_program_is_flaky(history):
    assert [row["case"] for row in history(sha="abc", blip=".F.", broken=".FF")["flaky"]] == ["blip"]


def test_trends_count_each_night(history):
    trends = history("--case", "add", add1=".F", add2=".n", mul="FF")["trends"]
    assert [(row["date"], row["pass"], row["failing"], row["not run"]) for row in trends] == [
        ("2026-01-01", 2, 0, 0),
        ("2026-01-02", 0, 1, 1),
    ]
