"""Undoes real commits in a copy of ExecuTorch, and times the check of a pull request on each.

    python benchmarks/undone_commits.py CHECKOUT BASES GROUP [HASH...]

CHECKOUT is a git checkout of ExecuTorch. BASES is a folder for the smoke-tier records, which are made if it lacks them.
GROUP is one of the lists in real_commits/. A check ends at its first failing case, so the time is the time to that.
It exits 1 if under 90% of the fixes fail, or if a harmless commit does.
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
from real_commits.undo import load, undone
from slips import copy_of_executorch

from etsuite.reports.results.record import Result

ETSUITE = [Path(sys.executable).with_name("etsuite"), "run", "-q", "--tb=line", "-n", "2", "-p", "no:cacheprovider"]


class Outcome(NamedTuple):
    failure: Result | None
    seconds: float
    cases: int  # that ran
    status: int
    log: str


def base_for(flow, bases):
    if not (bases / flow).exists():
        subprocess.run([*ETSUITE, "--flow", flow, "--et-coverage", "--et-report-dir", bases / flow], check=True)
    return bases / flow


def check(flow, base, copy):
    """Run the check until a case fails it, or to its end."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        command = [*ETSUITE, "--flow", flow, "--et-changed", base, "--et-minutes", "5", "--et-report-dir", "run"]
        path = os.pathsep.join(filter(None, [str(copy), os.environ.get("PYTHONPATH")]))
        started, failure = time.monotonic(), None
        process = subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, stdout=log, stderr=log)
        has_ended = False
        while not failure and not has_ended:
            time.sleep(0.5)
            has_ended = process.poll() is not None
            results = stored_results(Path(folder, "run/results.jsonl"))
            failure = next((result for result in results if result.fails_run and result.conclusive), None)
        seconds = time.monotonic() - started
        process.send_signal(signal.SIGTERM)
        return Outcome(failure, seconds, len(results), process.wait(), Path(folder, "log").read_text())


def stored_results(path):
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [msgspec.json.decode(line, type=Result) for line in lines]


def main(checkout, bases, group, *hashes):
    outcomes = []
    with copy_of_executorch() as copy:
        for commit in load(group):
            if hashes and not commit.hash.startswith(hashes):
                continue
            base = base_for(commit.flow, Path(bases).absolute())
            with undone(commit, checkout, copy):
                outcome = check(commit.flow, base, copy)
            outcomes.append(outcome)
            failure = outcome.failure
            ending = (
                f"{failure.case} is {failure.verdict} {failure.losses or ''}" if failure else f"exit {outcome.status}"
            )
            print(f"{commit.hash} on {commit.flow}: {ending} after {outcome.seconds:.0f} s and {outcome.cases} cases")
            print(*re.findall(r"(?m)^etsuite:  .*", outcome.log), sep="\n", flush=True)
    caught = sum(outcome.failure is not None for outcome in outcomes)
    median = statistics.median(outcome.seconds for outcome in outcomes)
    print(f"{group}: {caught} of {len(outcomes)} give a failing case. The median check takes {median:.0f} s.")
    return int(caught > 0 if group == "harmless" else caught < 0.9 * len(outcomes))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[3:] else __doc__)
