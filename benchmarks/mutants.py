"""Plants one slip at a time on lines that recorded runs reach, and counts who catches it.

    python benchmarks/mutants.py RUN... [--count N] [--seed N] [--peer RUN] [--cold N]

Each RUN is of one flow, made with --et-coverage. docs/measurements.md gives the figures.

The run for --peer says which of ExecuTorch's own operator tests reach a line. They import the backend, so load their
package first, or their lines are not recorded:

    SUITE=executorch.backends.test.suite
    pytest -p $SUITE.flow -p $SUITE.operators --noconftest TESTS --flow xnnpack --et-coverage --et-report-dir PEER_RUN
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import itertools
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cloudpickle
import slips
from slips import Mutant

from etsuite import shortcuts
from etsuite.cases.catalogue import built_in_cases
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.reach import files
from etsuite.reach.changes import find_changes
from etsuite.reach.selection import Recording, choose
from etsuite.reach.snapshot import take_snapshot
from etsuite.reach.store import load_parts
from etsuite.reach.summary import Reaches, combine
from etsuite.reports.baseline.accepted import load_baseline
from etsuite.reports.store.folder import load_run
from etsuite.workers.pool import Pool, Settings

LOWERING = ("/_passes/", "/operators/")
PATIENCE = 20  # cases in a row whose programs do not change
MOST_CASES = 60  # for one mutant and one selection
MOST_PEER_TESTS = 40


@dataclasses.dataclass
class Outcome:
    mutant: Mutant
    selected: float  # the share of the recorded cases
    changes_a_program: bool = False
    by_changed: str = ""  # the first case that went red
    by_smoke: str = ""


class Recorded:
    """A run with coverage, and workers for its flow."""

    def __init__(self, folder: Path, cases: dict) -> None:
        self.folder, self.cases = folder.resolve(), cases
        self.results = {result.case: result for result in load_run(folder).results}
        (self.flow,) = Registry().select([result.flow for result in self.results.values()])
        self.recording = Recording.load(folder, [self.flow.name])
        self.reaches = combine(self.recording.parts)
        self.baseline = load_baseline([folder], importlib.metadata.version("executorch"), given_by_user=True)
        self.snapshot = take_snapshot(self.flow, {"--et-seed": "0", "--et-stock": "False"})
        self.pool = Pool([self.flow], Settings(rerun=False, timeout=60))

    def mutants(self, seed: int) -> Iterator[Mutant]:
        """The rules take turns, so that the commonest does not crowd out the others."""
        by_rule = defaultdict(list)
        for file, text in sorted(self.reaches.sources.items()):
            if f"/{self.flow.backend}/" in file and any(part in file for part in LOWERING):
                for mutant in slips.mutants_of(file, text, self.reaches.lines[file]):
                    by_rule[mutant.rule].append(mutant)
        for mutants in by_rule.values():
            random.Random(seed).shuffle(mutants)
        return itertools.chain.from_iterable(zip(*(by_rule[rule] for rule in sorted(by_rule)), strict=False))

    def text_of(self, mutant: Mutant) -> str:
        return mutant.applied_to(self.reaches.sources[mutant.file])

    def selection(self, mutant: Mutant) -> tuple[list[str], set[str]]:
        """What --et-changed chooses, in its order, and those of them that come to the line."""
        now = dataclasses.replace(self.snapshot, sources=self.snapshot.sources | {mutant.file: self.text_of(mutant)})
        recording = self.recording
        changes = find_changes(recording.parts, now, files.Names(Path.cwd()), {})
        candidates = {(self.flow.name, case): file for part in recording.parts for case, file in part.files.items()}
        chosen = choose(recording, {self.flow.name: changes}, candidates).cases
        return [case for _, case in chosen], set().union(*changes.reaching.values())

    def try_out(self, mutant: Mutant) -> Outcome:
        chosen, reaching = self.selection(mutant)
        outcome, red = Outcome(mutant, len(chosen) / len(self.results)), {}
        plant = "plant", partial(_plant, mutant.file, self.text_of(mutant))

        def first_red(names: list[str]) -> str:
            unchanged = 0
            for name in names[:MOST_CASES]:
                if name not in red:
                    job = Job(self.cases[name], self.flow, stages=(plant, *DEFAULT_STAGES))
                    result = self.baseline.apply(self.pool.run_once(job))
                    if result.stage == "plant":
                        sys.exit(f"{mutant} could not be planted: {result.message}")
                    red[name] = result.fails_run
                    changed = red[name] or result.pte_sha256 != self.results[name].pte_sha256
                    outcome.changes_a_program |= changed
                    unchanged = 0 if changed else unchanged + 1
                if red[name]:
                    return name
                if unchanged == PATIENCE and not outcome.changes_a_program:
                    break
            return ""

        # What crashed in the recording is always selected, and says nothing about this line.
        steady = [name for name in chosen if name in reaching]
        smoke = [name for name in steady if self.cases[name].smoke]
        outcome.by_smoke = first_red(sorted(smoke, key=lambda name: not name.startswith(("dense", "fused"))))
        # The selection holds every smoke case that comes to the line.
        outcome.by_changed = outcome.by_smoke or first_red([name for name in steady if name not in red])
        return outcome

    def seconds_to_red(self, mutant: Mutant, copy: Path) -> float | None:
        """With the real command, on an edited copy of ExecuTorch."""
        command = [Path(sysconfig.get_path("scripts"), "etsuite"), "run", "--flow", self.flow.name, "-x", "-q"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(copy), os.environ.get("PYTHONPATH", "")])}
        with slips.replaced(copy / mutant.file, self.text_of(mutant)):
            started = time.monotonic()
            ended = subprocess.run([*command, f"--et-changed={self.folder}"], cwd=copy, env=env, capture_output=True)
        return time.monotonic() - started if ended.returncode == 1 else None


def _plant(file: str, text: str, trial: object) -> None:
    slips.plant_in_memory(file, text)


def peer_catches(recorded: Recorded, mutant: Mutant, traced: Reaches) -> bool:
    """Whether one of the peer's tests that reach the line fails under the peer's own runner, and passes unedited."""
    import executorch.backends.test.suite.conftest as peer

    by_lines = traced.cases[mutant.file].items()
    names = sorted({name for lines, keys in by_lines if lines >> mutant.statement & 1 for _, name in keys})
    names = random.Random(0).sample(names, min(len(names), MOST_PEER_TESTS))
    folder, flow = Path(peer.__file__).with_name("operators"), recorded.flow.name
    plant = partial(slips.plant_in_memory, mutant.file, recorded.text_of(mutant))
    failed = _failing_in_peer(folder, flow, names, plant)
    unedited = _failing_in_peer(folder, flow, failed, lambda: None)
    print(f"{Path(mutant.file).name}:{mutant.line}: {len(failed)} of {len(names)} fail, {len(unedited)} unedited too")
    return unedited != failed


def _failing_in_peer(folder: Path, flow: str, names: list[str], prepare) -> list[str]:
    """In a fork, so that the peer starts only once. A test that kills it has failed."""
    import pytest

    class Notes:
        def pytest_collection_modifyitems(self, items):
            items[:] = [item for item in items if self.name(item) in names]

        def pytest_runtest_setup(self, item):
            print("+", self.name(item), file=notes, flush=True)

        def pytest_runtest_makereport(self, item, call):
            if call.when == "call" and (not call.excinfo or call.excinfo.errisinstance(pytest.skip.Exception)):
                print("-", self.name(item), file=notes, flush=True)

        def name(self, item):
            parts = [part for part in item.callspec.id.split("-") if part != flow]
            return f"{item.path.name}::{item.originalname}" + (f"[{'-'.join(parts)}]" if parts else "")

    if not names:
        return []
    with tempfile.TemporaryFile("w+") as notes:
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(1, 2)
            prepare()
            paths = sorted({str(folder / name.partition("::")[0]) for name in names})
            options = ["-p", "no:etsuite", "-p", "no:cacheprovider", "-m", f"flow_{flow}", "--maxfail=3"]
            os._exit(pytest.main([*options, *paths], plugins=[Notes()]))
        os.waitpid(child, 0)
        notes.seek(0)
        lines = notes.read().splitlines()
    if not lines:
        sys.exit(f"the peer ran none of {names[:3]}")
    return sorted({line[2:] for line in lines if line[0] == "+"} - {line[2:] for line in lines if line[0] == "-"})


def main(options: argparse.Namespace) -> None:
    cloudpickle.register_pickle_by_value(slips)
    cases = {case.id: case for case in built_in_cases()}
    for folder in options.runs:
        recorded, outcomes = Recorded(folder, cases), []
        with contextlib.closing(recorded.pool):
            for mutant in recorded.mutants(options.seed):
                outcomes.append(outcome := recorded.try_out(mutant))
                found = f"smoke: {outcome.by_smoke or 'MISSED'}, changed: {outcome.by_changed or 'MISSED'}"
                found = found if outcome.changes_a_program else "no change"
                line = recorded.text_of(mutant).split("\n")[mutant.line - 1].strip()
                print(f"{Path(mutant.file).name}:{mutant.line} {mutant.rule}: {line}")
                print(f"    {outcome.selected:.1%} selected; {found}", flush=True)
                if sum(outcome.changes_a_program for outcome in outcomes) == options.count:
                    break
        counted = [outcome for outcome in outcomes if outcome.changes_a_program]
        print(f"\n{recorded.flow.name}: {len(counted)} of {len(outcomes)} mutants change a program")
        print(f"--et-changed catches {sum(bool(outcome.by_changed) for outcome in counted)}")
        print(f"the smoke tier catches {sum(bool(outcome.by_smoke) for outcome in counted)}")
        print(f"the median selection is {statistics.median(outcome.selected for outcome in outcomes):.1%}", flush=True)
        if options.cold:
            with slips.copy_of_executorch() as copy:
                caught = [outcome.mutant for outcome in counted if outcome.by_changed][: options.cold]
                seconds = [recorded.seconds_to_red(mutant, copy) for mutant in caught]
            print("seconds until the command ends red:", [second and round(second) for second in seconds], flush=True)
        if options.peer and load_parts(options.peer)[0].header.flow == recorded.flow.name:
            traced = combine(load_parts(options.peer))
            shortcuts.install(quantized=False)  # which change no program, and save most of the peer's time
            caught = [peer_catches(recorded, outcome.mutant, traced) for outcome in counted[: options.peer_count]]
            print(f"the peer's operator tests catch {sum(caught)} of the first {len(caught)}: {caught}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=30, help="of mutants that change a program, for each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", type=Path, help="a run of the peer's operator tests, made with --et-coverage")
    parser.add_argument("--peer-count", type=int, default=15, help="of the mutants that the peer is tried on")
    parser.add_argument("--cold", type=int, default=0, help="time the real command on this many")
    main(parser.parse_args())
