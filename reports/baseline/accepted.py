"""Load a baseline, from expectations files or from an earlier run, and apply it to results.

A `Baseline` finds the entry for a result, asks the gate what has changed, and writes the answer into the result.
"""

import shlex
import site
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import msgspec
from packaging.version import Version

from etsuite.reports.baseline.entries import Entry, check_conflicts, outcome, parse_entries, read_text, release
from etsuite.reports.baseline.figures import Thresholds, figures_of, load_thresholds, settle
from etsuite.reports.baseline.gate import Accepted, earliest_stage, judge
from etsuite.reports.results.changes import FAILURES
from etsuite.reports.results.comparison import agree, processor_explains
from etsuite.reports.results.record import FAILING, Key, Result, RunInfo
from etsuite.reports.results.signatures import fingerprint
from etsuite.reports.results.text import first_line, some
from etsuite.reports.store.files import INFO_FILE
from etsuite.reports.store.folder import Run, load_run, why_partial


@dataclass
class Baseline:
    entries: dict[Key, Entry] = field(default_factory=dict)
    by_processor: dict[tuple[str, str, str], Entry] = field(default_factory=dict)  # a case may have one for each kind
    notes: list[str] = field(default_factory=list)
    given_by_user: bool = False  # a flow's own expectations were recorded elsewhere, maybe with a runner that we lack
    fallback: "Baseline | None" = None  # for the cases that have no entry here
    with_globs: list[Entry] = field(default_factory=list)
    kept_by_user: set[str] = field(default_factory=set)  # the files that must not list a failure that is fixed
    borrowed: set[str] = field(default_factory=set)  # the flows whose entries are for another version of executorch

    is_run: bool = False
    run_info: RunInfo | None = None  # of the stored run that it was made of
    partial: list[str] = field(default_factory=list)  # why that run does not stand for its selection of cases
    shard: tuple[int, int] | None = None

    # Of the run that is held against it.
    seed: int = 0
    folder: str = "RUN"
    thresholds: Thresholds = field(default_factory=Thresholds)

    def apply(self, result: Result) -> Result:
        """Return a copy of the result that says what the gate makes of it."""
        entry, old = self._accepted(result)
        figures = figures_of(result, self.seed)
        changes = judge(old, result, figures, self.thresholds)
        kinds = {change.kind for change in changes}
        result = msgspec.structs.replace(
            result,
            changes=changes,
            expected=result.verdict in FAILING and kinds.isdisjoint(FAILURES),
            known="",
            issue="",
            owner="",
            baseline="",
            baseline_stage="",
            baseline_message="",
            lost_quantization="quantization_lost" in kinds,
            lost_execution=not kinds.isdisjoint(("not_executed", "weaker_evidence")),
            update_command="",
            best=None,
        )
        if "marked" in kinds:
            result.known = result.marked
        if entry is None or old is None or result.suite_fault:
            return result
        if "other_processor" in kinds:
            result.known = f"its numbers depend on the processor, and it is known to fail with {entry.processor}"
            return result
        if entry.is_silent_on(result) and not result.lost_execution:
            if entry.verdict == "flaky" and entry.file:  # for when this run is the baseline
                result.baseline, result.expected = "flaky", True
            return result

        result.baseline, result.baseline_stage = entry.outcome
        if "outdated" in kinds:
            result.update_command = shlex.join(["etsuite", "expect", self.folder, "--out", entry.file])
        if "failing_differently" in kinds and agree(entry, result):
            result.baseline_message = entry.message
        if result.conclusive and kinds.isdisjoint([*FAILURES, "marked"]) and (result.expected or agree(entry, result)):
            result.expected = True
            result.known, result.issue, result.owner = entry.reason, entry.issue, entry.owner
            if old.figures:
                best = settle(old.best or old.figures, figures, result.better, self.thresholds)
                result.best = None if best == figures else best
        return result

    def gaps(self, run: Run, flows: Collection[str]) -> list[str]:
        """Say why the run, on these flows, cannot show that nothing is worse than in this baseline."""
        gaps = [f"The old run {reason}." for reason in self.partial]
        if self.shard and self.shard != run.info.shard:
            gaps.append("The old run is only shard {}/{}: etsuite merge joins it with the others.".format(*self.shard))
        checked = [result for result in run.results if result.conclusive]
        if gaps or not checked or not self.given_by_user or run.info.is_one_of_several:
            return gaps

        present = {result.flow.casefold() for result in checked}
        if self.is_run and not any(self.lists(*result.key) for result in checked):
            return ["The run and its baseline have NO CASE IN COMMON that both checked on the same flow."]
        # A file may list only the failures, and so none of the cases that were selected.
        if self.flows and not any(map(self._has_flow, present)):
            return [f"The run and its baseline have NO FLOW IN COMMON: the baseline is for {some(self.flows)}."]
        absent = [flow for flow in flows if flow.casefold() in self._spellings and flow.casefold() not in present]
        if absent:
            return [f"The new run CHECKED NO CASE on {some(absent)}. To leave a flow out, name the others with --flow."]
        return []

    def check_plan(self, plan: Mapping[str, Sequence[str]]) -> list[str]:
        """A warning for each flow of the plan on which the user's baseline lists none of the planned cases."""
        if not self.given_by_user:
            return []  # a flow's own expectations know nothing of the user's tests, and need not
        warnings = []
        for flow, cases in plan.items():
            if cases and not any(self.lists(flow, case) for case in cases):
                if self._has_flow(flow):
                    why = "it lists only other cases"
                elif self.flows:
                    why = f"it is for {some(self.flows)}"
                else:
                    why = "it is empty"
                warnings.append(f"The baseline MATCHES NOTHING on {flow}, so nothing there is compared with it: {why}")
        return warnings

    def verdict_of(self, flow: str, case: str) -> str:
        """Return the verdict that this baseline or its fallback lists for a case by name, or nothing."""
        entry = self._find(flow, case)
        if entry:
            return entry.verdict
        return self.fallback.verdict_of(flow, case) if self.fallback else ""

    def lists(self, flow: str, case: str) -> bool:
        return bool(self._find(flow, case)) or any(entry.covers(flow, case) for entry in self.with_globs)

    @cached_property
    def flows(self) -> list[str]:
        return sorted({flow for flow, _ in self.entries} | {entry.flow for entry in self.with_globs})

    def _has_flow(self, flow: str) -> bool:
        return flow.casefold() in self._spellings or any(entry.is_for(flow) for entry in self.with_globs)

    def _accepted(self, result: Result) -> tuple[Entry, Accepted] | tuple[None, None]:
        """Find the entry for a result, here or in the fallback, and what it holds of that case."""
        named = self._find(*result.key)
        if named:
            named = self.by_processor.get((named.flow, result.case, result.processor), named)
        entry = named or self._find_by_glob(result)
        if self.fallback and (entry is None or self.is_run):
            other, accepted = self.fallback._accepted(result)
            if other and accepted and (entry is None or _knows_more(accepted, entry, result)):
                return other, accepted
        if entry is None:
            return None, None
        return entry, Accepted(
            entry.verdict,
            entry.stage,
            *entry.details,
            figures=entry.figures_for(result.case),
            best=entry.best,
            borrowed=entry.flow.casefold() in self.borrowed or not entry.is_for(result.flow),
            may_lack_runner=not self.given_by_user,
            must_be_current=entry.file in self.kept_by_user and entry.is_for(result.flow),
        )

    def _find(self, flow: str, case: str) -> Entry | None:
        """A flow with options has the shipped expectations of the flow that it was made from."""
        if (flow, case) in self.entries:
            return self.entries[flow, case]
        flows = [flow] if self.given_by_user else [flow, flow.partition("+")[0]]
        names = (name for own in flows for name in self._spellings.get(own.casefold(), ()))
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


def _knows_more(accepted: Accepted, entry: Entry, result: Result) -> bool:
    """Whether a flow's own expectations say what the one run behind `entry` cannot show.

    They know what changes from run to run, and what a case does on another kind of processor.
    """
    if accepted.verdict == "flaky" or (accepted.is_garbage and agree(accepted, entry)):
        return True
    differs_here = accepted.processor == result.processor and not agree(accepted, entry)
    return differs_here and processor_explains(entry, result)


def holds_a_run(path: Path) -> bool:
    """Tell a run's folder from an expectations file or a folder of them."""
    return path.is_dir() and ((path / INFO_FILE).exists() or not any(path.glob("*.toml")))


def load_baseline(paths: Sequence[Path], executorch: str, *, given_by_user: bool = False) -> Baseline:
    """Read one run's folder, or any number of expectations files and folders of them.

    Against a baseline that is `given_by_user`, a case that it executed fails the run if it is now only lowered. So
    does a case that one of its files lists as failing, and that no longer fails.
    """
    if len(paths) == 1 and holds_a_run(Path(paths[0])):
        return baseline_of_run(load_run(Path(paths[0]), lean=True), given_by_user=given_by_user)
    files = [file for path in map(Path, paths) for file in sorted(path.glob("*.toml")) or [path]]
    entries = [entry for file in files for entry in parse_entries(read_text(file), file)]
    check_conflicts(entries)
    baseline = Baseline(given_by_user=given_by_user)
    if given_by_user:
        baseline.kept_by_user = set(map(str, files))
    by_flow = defaultdict(list)
    for entry in entries:
        by_flow[entry.flow.casefold()].append(entry)

    for flow, own in by_flow.items():
        version = release(executorch)
        if not any(entry.holds_for(version) for entry in own):
            version = _nearest(version, {recorded for entry in own for recorded in entry.versions or ()})
            baseline.notes.append(
                f"{own[0].flow}: no expectations for executorch {executorch}; using those for {version}"
            )
            if not given_by_user:
                baseline.borrowed.add(flow)
        for entry in own:
            if entry.holds_for(version):
                baseline.entries.update({(entry.flow, case): entry for case in entry.ids})
                if entry.processor:
                    baseline.by_processor.update({(entry.flow, case, entry.processor): entry for case in entry.ids})
                if entry.globs:
                    baseline.with_globs.append(entry)
    return baseline


def baseline_of_run(run: Run, *, given_by_user: bool = True) -> Baseline:
    """Take each result that says something about the backend as accepted."""
    baseline = baseline_of_results(run.results, run.info.seed)
    baseline.notes, baseline.given_by_user = list(run.warnings), given_by_user
    baseline.run_info, baseline.partial = run.info, why_partial(run, shard_is_whole=True)
    if run.info.is_one_of_several:
        baseline.shard = run.info.shard
    return baseline


def baseline_of_results(results: Iterable[Result], seed: int) -> Baseline:
    entries = {result.key: _as_entry(result, seed) for result in results if result.conclusive}
    return Baseline(entries, given_by_user=True, is_run=True, seed=seed)


def _as_entry(result: Result, seed: int) -> Entry:
    reason = result.known or first_line(result.message)
    # Any one night of a case that is listed as flaky stands for all of its verdicts.
    flaky = result.verdict == "flaky" or (result.baseline == "flaky" and result.expected)
    verdict, stage = outcome("flaky" if flaky else result.verdict, result.stage)
    entry = Entry(result.flow, verdict, stage, reason, None, [result.case], issue=result.issue, owner=result.owner)
    if flaky:
        if result.verdict in FAILING:
            entry.earliest_stage = earliest_stage(result.stage)
        return entry
    entry.quantized_ops, entry.float_ops = result.quantized_ops, result.float_ops
    entry.message, entry.processor, entry.evidence = fingerprint(result), result.processor, result.evidence
    entry.figures, entry.best = {result.case: figures_of(result, seed)}, result.best
    return entry


def _nearest(running: Version | None, recorded: set[Version]) -> Version:
    if running is None:
        return max(recorded)

    def position(version: Version) -> int:
        return (version.major * 1000 + version.minor) * 1000 + version.micro

    return min(sorted(recorded), key=lambda version: abs(position(version) - position(running)))


def choose_baseline(given: Baseline | None, expectations: Iterable[Path], executorch: str) -> Baseline:
    """Return the baseline that the user gave, with the flows' own expectations for the cases that it lacks."""
    paths = list(dict.fromkeys(expectations))
    own = load_baseline(paths, executorch)
    files = {entry.file for entry in [*own.entries.values(), *own.with_globs]}
    own.kept_by_user = {file for file in files if file and not _is_installed(Path(file))}
    baseline = given or own
    if given:
        baseline.fallback = own
    baseline.thresholds = load_thresholds(Path.cwd())
    return baseline


def _is_installed(path: Path) -> bool:
    """Whether the file came with etsuite or another package, so that the user is not the one to update it."""
    folders = [sysconfig.get_path("purelib"), *site.getsitepackages(), site.getusersitepackages()]
    if built_in := find_spec("etsuite.flows"):
        folders += built_in.submodule_search_locations or []
    return any(path.resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
