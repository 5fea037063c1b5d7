"""What passes between the process that records a run and those that execute it."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from etsuite.reports.baseline.accepted import Baseline
from etsuite.reports.results.record import Key, Result

if TYPE_CHECKING:
    from etsuite.reach.selection import Choice, Recording
    from etsuite.reach.store import Reached


def call_id(case_id: str, number: int) -> str:
    """The id of the result of a test's n-th call, from 1."""
    return case_id if number == 1 else f"{case_id}#{number}"


@dataclass
class Shared:
    """Read from disk once, by the recording process: a remote worker may not have those files."""

    baseline: Baseline
    folder: str = ""
    shard_durations: dict[Key, float] = field(default_factory=dict)  # only from --et-durations: alike on every machine
    durations: dict[Key, float] = field(default_factory=dict)
    finished: dict[Key, Result] = field(default_factory=dict)  # of the run that is being resumed
    selection: str = ""  # of the run that is being resumed
    recording: "Recording | None" = None  # of --et-changed
    started: float = field(default_factory=time.time)  # from which --et-minutes counts


@dataclass
class Plan:
    cases: dict[str, list[str]]
    selection: str
    packages: dict[str, str]
    deselected: list[str]
    narrowed_by: list[str]
    choice: "Choice | None" = None  # of --et-changed


@dataclass
class TestStarted:
    """Only a `test_runner` test sends this, since the plan cannot say how many results it gives."""

    key: Key


@dataclass
class TestEnded:
    key: Key


@dataclass
class Finished:
    result: Result
    shortcuts: list[str]
    warnings: list[str]
    reached: "Reached | None" = None  # of --et-coverage


@dataclass
class LeftOut:
    """A planned case that --et-minutes had no time for."""

    key: Key


@dataclass
class Refusal:
    """Wrong usage that shows only once the cases are collected."""

    message: str


Message = Plan | TestStarted | Finished | TestEnded | LeftOut | Refusal
