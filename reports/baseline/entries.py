"""The entries of an expectations file, and how they are read."""

import difflib
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from packaging.version import InvalidVersion, Version

from etsuite.reports.results import globs
from etsuite.reports.results.comparison import VerdictChange, agree, compare
from etsuite.reports.results.record import FAILING, STAGES, TAKEN, VERDICTS, Evidence, Figures, ReportError, Result
from etsuite.reports.results.signatures import has_message
from etsuite.reports.results.text import verdict_at
from etsuite.reports.store.toml_tables import BadKey, convert, header, parse_tables, read_utf8

ENTRY_HEADER = header("expect")


class _Case(Figures, kw_only=True):
    """A case with its figures, in the place of a plain id."""

    id: str


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    """One `[[expect]]` table, as people write it."""

    flow: str
    verdict: str
    cases: list[str | _Case]
    stage: str | None = None
    reason: str = ""
    executorch: list[str] | None = None
    quantized_ops: Annotated[int, msgspec.Meta(ge=0)] | None = None
    float_ops: Annotated[int, msgspec.Meta(ge=0)] | None = None
    message: str = ""
    processor: str = ""
    evidence: Evidence | None = None
    earliest_stage: str = ""
    issue: str | int = ""
    owner: str = ""


class Details(NamedTuple):
    """What an entry records beside the verdict and the stage."""

    quantized_ops: int | None = None
    float_ops: int | None = None
    message: str = ""
    processor: str = ""
    evidence: str = ""
    earliest_stage: str = ""


@dataclass(eq=False)
class Entry:
    """What is expected of some cases of one flow, for one cause."""

    flow: str
    verdict: str
    stage: str
    reason: str
    versions: frozenset[Version] | None  # None: every version
    cases: list[str]
    where: str = ""  # file and line
    quantized_ops: int | None = None  # None: the entry says nothing about quantization
    float_ops: int | None = None
    message: str = ""  # a part of the failure's message or of its fingerprint; empty for any
    processor: str = ""  # what the results had, on a flow whose numbers depend on it
    issue: str = ""
    owner: str = ""
    evidence: str = ""  # what gave the numbers
    earliest_stage: str = ""  # at which a flaky case may fail
    figures: Mapping[str, Figures] = field(default_factory=dict)  # by case. It is replaced, never changed in place
    best: Figures | None = None  # of a run's result
    takes_globs: bool = False  # people may write them in a file. The ids of a run are only ids

    @property
    def outcome(self) -> tuple[str, str]:
        return outcome(self.verdict, self.stage)

    @property
    def quantization(self) -> tuple[int | None, int | None]:
        return self.quantized_ops, self.float_ops

    @property
    def details(self) -> Details:
        return Details(
            self.quantized_ops, self.float_ops, self.message, self.processor, self.evidence, self.earliest_stage
        )

    @details.setter
    def details(self, details: Details) -> None:
        vars(self).update(details._asdict())

    @property
    def file(self) -> str:
        return self.where.rpartition(":")[0]

    def figures_for(self, case: str) -> Figures | None:
        if case in self.figures or not self.figures:
            return self.figures.get(case)
        return next((self.figures.get(glob) for glob in self.globs if globs.matches(glob, case)), None)

    @property
    def ids(self) -> list[str]:
        """The cases that it names one by one, on one flow."""
        return [case for case in self.cases if not self._is_glob(case)]

    @property
    def globs(self) -> list[str]:
        return list(filter(self._is_glob, self.cases))

    def _is_glob(self, case: str) -> bool:
        return self.takes_globs and (globs.is_glob(case) or globs.is_glob(self.flow))

    def covers(self, flow: str, case: str) -> bool:
        """Whether one of its globs matches. An entry that names the case itself comes first."""
        return self.is_for(flow) and any(globs.matches(glob, case) for glob in self.globs)

    def holds_for(self, version: Version | None) -> bool:
        return self.versions is None or version in self.versions

    def holds_on(self, processor: str) -> bool:
        return not (self.processor and processor) or self.processor == processor

    def is_for(self, flow: str) -> bool:
        return globs.matches(self.flow.casefold(), flow.casefold())

    def expects(self, result: Result) -> bool:
        """Whether the result is what the entry lists. A flaky entry lists every failure."""
        same = agree(self, result) or (result.verdict in FAILING and compare(self, result) is VerdictChange.SAME)
        return same and has_message(result, self.message)

    def is_silent_on(self, result: Result) -> bool:
        """A good night says nothing about a flaky case, and lowering says nothing about a failure to run."""
        undecided = compare(self, result) in (VerdictChange.SAME, VerdictChange.NOT_EXECUTED)
        return undecided and self.verdict in FAILING and result.verdict not in FAILING


def outcome(verdict: str, stage: str) -> tuple[str, str]:
    """A verdict as an entry lists it: with a stage only if it is a failure that has one."""
    return verdict, stage if verdict in FAILING and verdict != "flaky" else ""


def release(version: str) -> Version | None:
    """A version without its local suffix, such as +cpu. None if it is no version."""
    try:
        return Version(Version(version).public)
    except InvalidVersion:
        return None


def read_text(path: Path) -> str:
    return read_utf8(path, "an expectations file or a run's folder")


def parse_entries(text: str, path: Path) -> list[Entry]:
    return parse_tables(text, path, "expect", _entry)


def check_conflicts(entries: list[Entry]) -> None:
    listed: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        for case in entry.ids:
            earlier = listed[entry.flow.casefold(), case]
            for other in earlier:
                if not other.holds_on(entry.processor):
                    continue
                overlap = entry.versions is None or other.versions is None or entry.versions & other.versions
                counted = entry.quantized_ops is not None and other.quantized_ops is not None
                if overlap and (not agree(other, entry) or (counted and other.quantization != entry.quantization)):
                    raise ReportError(
                        f"{entry.where}: {case} on {entry.flow} is {_in_words(entry)} here, and {_in_words(other)} "
                        f"in {other.where}, for the same executorch version. Remove it from one of them."
                    )
            earlier.append(entry)


def _entry(raw: dict[str, Any], where: str) -> Entry:
    keys = (
        "An entry has the texts flow, verdict, stage, reason, message, processor, evidence, earliest_stage, issue and "
        "owner, the lists executorch and cases, and the counts quantized_ops and float_ops. A case is an id, or a "
        f"table of its id and any of {', '.join(Figures.__struct_fields__)}."
    )
    table = convert(raw, _Table, keys)
    verdict = table.verdict.lower()
    allowed = [name for name in VERDICTS if name != "not_run"]
    if verdict not in allowed:
        choices = difflib.get_close_matches(verdict, allowed, n=1) or allowed
        raise BadKey("verdict", f"{table.verdict!r} is no verdict to expect. Use {' or '.join(choices)}.")
    if verdict in FAILING and verdict != "flaky" and table.stage is None:
        raise BadKey("verdict", f'an expected {verdict} needs its stage. Add one, such as stage = "compare".')
    if table.quantized_ops is None and table.float_ops is not None:
        raise BadKey("float_ops", "float_ops needs quantized_ops beside it. Add that, or remove this.")
    if table.quantized_ops is not None and verdict not in TAKEN:
        raise BadKey("quantized_ops", f"quantized_ops is for pass and lowered, not for {verdict}. Remove it.")

    if table.message and verdict not in FAILING:
        raise BadKey("message", f"message is for failures, not for {verdict}. Remove it.")
    if table.earliest_stage and (verdict != "flaky" or table.earliest_stage not in STAGES):
        raise BadKey("earliest_stage", f"earliest_stage is for a flaky entry, and is one of {', '.join(STAGES)}.")

    versions = None
    if table.executorch is not None:
        versions = frozenset(filter(None, map(release, table.executorch)))
        if not versions or not all(map(release, table.executorch)):
            raise BadKey("executorch", 'list exact versions, such as ["1.6.0"], or leave the key out to mean all.')
    cases = [case if isinstance(case, str) else case.id for case in table.cases]
    entry = Entry(table.flow, verdict, table.stage or "", table.reason, versions, cases, where, takes_globs=True)
    entry.details = Details(
        table.quantized_ops, table.float_ops, table.message, table.processor, table.evidence or "", table.earliest_stage
    )
    entry.issue, entry.owner = str(table.issue), table.owner
    entry.figures = {case.id: _figures(case) for case in table.cases if isinstance(case, _Case)}
    return entry


def _figures(case: _Case) -> Figures:
    # A comparison with NaN is never true, so such a figure would hold nothing.
    numbers = [case.snr_db or 0.0, case.bound_ratio or 0.0, *case.metrics.values()]
    if not all(map(math.isfinite, numbers)):
        raise BadKey("cases", f"{case.id} has a figure that is not a finite number. Correct it, or remove it.")
    return Figures(**{name: getattr(case, name) for name in Figures.__struct_fields__})


def _in_words(entry: Entry) -> str:
    counts = f" with {entry.quantized_ops} quantized and {entry.float_ops or 0} in float" if entry.quantized_ops else ""
    return verdict_at(*entry.outcome) + counts
