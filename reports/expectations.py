"""Read expectations files and earlier runs into a baseline, and hold results against it."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from packaging.version import InvalidVersion, Version

from . import globs
from .comparison import EXECUTION_STAGES as EXECUTION_STAGES
from .comparison import VerdictChange, agree, compare, lost_quantization, processor_explains, was_executed
from .record import FAILING, VERDICTS, ReportError, Result
from .signatures import fingerprint
from .store import INFO_FILE, RESULTS_FILE, load_run
from .text import first_line, some
from .toml_tables import BadKey, convert, header, parse_tables, read_utf8
from .verdicts import TAKEN

ENTRY_HEADER = header("expect")


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    """One `[[expect]]` table, as people write it."""

    flow: str
    verdict: str
    cases: list[str]
    stage: str | None = None
    reason: str = ""
    executorch: list[str] | None = None
    quantized_ops: Annotated[int, msgspec.Meta(ge=0)] | None = None
    float_ops: Annotated[int, msgspec.Meta(ge=0)] | None = None
    message: str = ""
    processor: str = ""
    issue: str | int = ""
    owner: str = ""


class Details(NamedTuple):
    """What an entry records beside the verdict and the stage."""

    quantized_ops: int | None = None
    float_ops: int | None = None
    message: str = ""
    processor: str = ""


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
    message: str = ""  # a part of the error's message or of its fingerprint; empty for any error
    processor: str = ""  # what the results had, on a flow whose numbers depend on it
    issue: str = ""
    owner: str = ""
    takes_globs: bool = False  # people may write them in a file. The ids of a run are only ids

    @property
    def outcome(self) -> tuple[str, str]:
        return outcome(self.verdict, self.stage)

    @property
    def quantization(self) -> tuple[int | None, int | None]:
        return self.quantized_ops, self.float_ops

    @property
    def details(self) -> Details:
        return Details(self.quantized_ops, self.float_ops, self.message, self.processor)

    @details.setter
    def details(self, details: Details) -> None:
        self.quantized_ops, self.float_ops, self.message, self.processor = details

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

    @property
    def needs_execution(self) -> bool:
        return self.verdict in FAILING and was_executed(self)

    def holds_for(self, version: Version | None) -> bool:
        return self.versions is None or version in self.versions

    def is_for(self, flow: str) -> bool:
        return globs.matches(self.flow.casefold(), flow.casefold())

    def expects(self, result: Result) -> bool:
        """Whether the result is what the entry lists. A flaky entry lists every failure."""
        same = agree(self, result) or (result.verdict in FAILING and compare(self, result) is VerdictChange.SAME)
        return same and self.has_message_of(result)

    def has_message_of(self, result: Result) -> bool:
        return self.message in result.message or self.message in fingerprint(result)

    foresees = expects  # its released name

    def is_silent_on(self, result: Result) -> bool:
        """A good night says nothing about a flaky case, and lowering says nothing about a failure to run."""
        undecided = compare(self, result) in (VerdictChange.SAME, VerdictChange.NOT_EXECUTED)
        return undecided and self.verdict in FAILING and result.verdict not in FAILING


@dataclass
class Baseline:
    entries: dict[tuple[str, str], Entry] = field(default_factory=dict)  # by flow and case
    notes: list[str] = field(default_factory=list)
    given_by_user: bool = False  # a flow's own expectations were recorded elsewhere, maybe with a runner that we lack
    fallback: "Baseline | None" = None  # for the cases that have no entry here
    with_globs: list[Entry] = field(default_factory=list)

    def apply(self, result: Result) -> Result:
        """A copy of the result that says what the baseline makes of it."""
        result = msgspec.structs.replace(
            result,
            expected=False,
            known="",
            issue="",
            owner="",
            baseline="",
            baseline_stage="",
            baseline_message="",
            lost_quantization=False,
            lost_execution=False,
        )
        entry = self._find(*result.key) or self._find_by_glob(result)
        if entry is None and self.fallback:
            return self.fallback.apply(result)
        if entry is None or result.suite_fault:
            return result
        result.lost_execution = self.given_by_user and compare(entry, result) is VerdictChange.NOT_EXECUTED
        if entry.is_silent_on(result) and not result.lost_execution:
            return result
        result.baseline, result.baseline_stage = entry.outcome
        result.expected = not result.skipped and entry.expects(result)
        if result.expected:
            result.known, result.issue, result.owner = entry.reason, entry.issue, entry.owner
        elif processor_explains(entry, result):
            result.expected = result.verdict in FAILING
            result.known = f"its numbers depend on the processor, and the baseline's had {entry.processor}"
            result.baseline, result.baseline_stage = "", ""  # so a pass is no fix
        elif agree(entry, result):
            result.baseline_message = entry.message
        result.lost_quantization = lost_quantization(entry, result)
        return result

    def check_plan(self, plan: Mapping[str, Sequence[str]]) -> list[str]:
        """A warning for each flow of the plan on which the user's baseline lists none of the planned cases."""
        if not self.given_by_user:
            return []  # a flow's own expectations know nothing of the user's tests, and need not
        warnings = []
        for flow, cases in plan.items():
            if cases and not any(self._lists(flow, case) for case in cases):
                if flow.casefold() in self._spellings or any(entry.is_for(flow) for entry in self.with_globs):
                    why = "it lists only other cases"
                elif names := {name for name, _ in self.entries} | {entry.flow for entry in self.with_globs}:
                    why = f"it is for {some(sorted(names))}"
                else:
                    why = "it is empty"
                warnings.append(f"The baseline MATCHES NOTHING on {flow}, so nothing there is compared with it: {why}")
        return warnings

    def _lists(self, flow: str, case: str) -> bool:
        return bool(self._find(flow, case)) or any(entry.covers(flow, case) for entry in self.with_globs)

    def _find(self, flow: str, case: str) -> Entry | None:
        """A flow with options has the shipped expectations of the flow that it was made from."""
        flows = [flow] if self.given_by_user else [flow, flow.partition("+")[0]]
        names = (name for own in flows for name in (own, *self._spellings.get(own.casefold(), ())))
        return next((self.entries[name, case] for name in names if (name, case) in self.entries), None)

    def _find_by_glob(self, result: Result) -> Entry | None:
        """A glob of failures also matches cases that never failed, so it says nothing about one that passes."""
        covering = [entry for entry in self.with_globs if entry.covers(*result.key)]
        telling = [entry for entry in covering if result.verdict in FAILING or entry.verdict not in FAILING]
        return next((entry for entry in telling if entry.expects(result)), telling[0] if telling else None)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """A flow's name matches in any letter case."""
        spellings = defaultdict(list)
        for flow in dict.fromkeys(flow for flow, _ in self.entries):
            spellings[flow.casefold()].append(flow)
        return dict(spellings)


def outcome(verdict: str, stage: str) -> tuple[str, str]:
    """A verdict as an entry lists it: with a stage only if it is a failure that has one."""
    return verdict, stage if verdict in FAILING and verdict != "flaky" else ""


def release(version: str) -> Version | None:
    """A version without its local suffix, such as +cpu. None if it is no version."""
    try:
        return Version(Version(version).public)
    except InvalidVersion:
        return None


def load_baseline(paths: Sequence[Path], executorch: str, *, given_by_user: bool = False) -> Baseline:
    """Each path is an expectations file, a folder of them, or a run's folder.

    Against a baseline that is `given_by_user`, a case that it executed fails the run if it is now only lowered.
    """
    baseline = Baseline(given_by_user=given_by_user)
    entries = [entry for path in paths for entry in _read_path(Path(path), baseline.notes)]
    check_conflicts(entries)
    by_flow = defaultdict(list)
    for entry in entries:
        by_flow[entry.flow.casefold()].append(entry)

    for own in by_flow.values():
        version = release(executorch)
        if not any(entry.holds_for(version) for entry in own):
            version = _nearest(version, {recorded for entry in own for recorded in entry.versions or ()})
            baseline.notes.append(
                f"{own[0].flow}: no expectations for executorch {executorch}; using those for {version}"
            )
        for entry in own:
            if entry.holds_for(version):
                baseline.entries.update({(entry.flow, case): entry for case in entry.ids})
                baseline.with_globs += [entry] if entry.globs else []
    return baseline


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
        "An entry has the texts flow, verdict, stage, reason, message, processor, issue and owner, the lists of texts "
        "executorch and cases, and the counts quantized_ops and float_ops."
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

    versions = None
    if table.executorch is not None:
        versions = frozenset(filter(None, map(release, table.executorch)))
        if not versions or not all(map(release, table.executorch)):
            raise BadKey("executorch", 'list exact versions, such as ["1.6.0"], or leave the key out to mean all.')
    details = table.quantized_ops, table.float_ops, table.message, table.processor, str(table.issue), table.owner
    return Entry(table.flow, verdict, table.stage or "", table.reason, versions, table.cases, where, *details, True)


def _read_path(path: Path, notes: list[str]) -> Iterator[Entry]:
    if not path.is_dir():
        yield from parse_entries(read_text(path), path)
    elif not (path / INFO_FILE).exists() and (files := sorted(path.glob("*.toml"))):
        for file in files:
            yield from parse_entries(read_text(file), file)
    else:
        run = load_run(path, lean=True)
        notes += run.warnings
        version = release(run.info.packages.get("executorch", ""))
        versions = frozenset([version]) if version else None
        where = str(path / RESULTS_FILE)
        for result in run.results:
            if result.conclusive:
                reason = result.known or first_line(result.message)
                verdict = "flaky" if result.baseline == "flaky" and result.expected else result.verdict
                entry = Entry(result.flow, verdict, result.stage, reason, versions, [result.case], where)
                message = fingerprint(result) if verdict == result.verdict else ""
                entry.details = Details(result.quantized_ops, result.float_ops, message, result.processor)
                entry.issue, entry.owner = result.issue, result.owner
                yield entry


def _nearest(running: Version | None, recorded: set[Version]) -> Version:
    if running is None:
        return max(recorded)

    def position(version: Version) -> int:
        return (version.major * 1000 + version.minor) * 1000 + version.micro

    return min(sorted(recorded), key=lambda version: abs(position(version) - position(running)))


def _in_words(entry: Entry) -> str:
    counts = f" with {entry.quantized_ops} quantized and {entry.float_ops or 0} in float" if entry.quantized_ops else ""
    return " at ".join(filter(None, entry.outcome)) + counts
