"""No entry that ships with etsuite excuses another failure than its own, or a worse one."""

from pathlib import Path

import pytest

from etsuite.reports.baseline.entries import parse_entries, read_text

ROOT = Path(__file__).parents[2]
FILES = sorted(ROOT.glob("flows/expectations/*.toml"))


def what_it_lacks(entry, case):
    if entry.verdict in ("pass", "lowered", "fallback", "unsupported"):
        return ""
    if "*" in case or "*" in entry.flow:
        return "an id in the place of its glob"
    if entry.verdict == "timeout":
        return ""
    if entry.verdict == "flaky" and not entry.message:
        return "" if entry.earliest_stage else "earliest_stage"
    if not entry.message:
        return "message"
    figures = entry.figures.get(case)
    says_how_wrong = figures and (figures.snr_db, figures.bound_ratio, figures.unequal_elements) != (None, None, None)
    return "figures" if entry.message.startswith("wrong values") and not says_how_wrong else ""


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_known_failure_is_held_to_what_it_was(file):
    entries = parse_entries(read_text(file), file)
    assert entries
    lacking = [(entry.where, case, what_it_lacks(entry, case)) for entry in entries for case in entry.cases]
    assert [f"{where}: {case} needs {key}" for where, case, key in lacking if key] == []
