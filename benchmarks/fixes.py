"""Proves the catalogue's culprits: a small fix at that place, in a copy of the backend, cures the fault's cases.

    python benchmarks/fixes.py cases [NAME...]     each fix alone, on the cases that are recorded as its fault's
    python benchmarks/fixes.py smoke [NAME...]     the smoke tier of each flow, with all the fixes of that flow at once

A NAME picks the fixes of a fault or of a flow. It exits 1 if a case is not cured, or if a smoke case breaks.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from packaging.version import Version
from slips import copy_of_executorch, replaced

from etsuite.cases.case import Case
from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import Job
from etsuite.reports.baseline.expectations_file import ExpectationsFile
from etsuite.reports.results.record import FAILING, Result
from etsuite.reports.results.text import count, first_line, verdict_at
from etsuite.reports.store.folder import load_run
from etsuite.workers import launching
from etsuite.workers.pool import Pool, Settings

EXPECTATIONS = Path(__file__).parents[1] / "flows" / "expectations"
VERSION = Version("1.6.0")


class Edit(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    file: str
    find: str
    before: str = ""
    instead: str = ""
    after: str = ""


class Fix(msgspec.Struct, forbid_unknown_fields=True):
    fault: str
    flow: str
    edits: list[Edit] = []
    same_as: str = ""  # another fault, whose edits cure this one too
    needs: list[str] = []
    left: dict[str, str] = {}  # by case, the fault that it seems to go on to


class _File(msgspec.Struct):
    fix: list[Fix]


FIXES = {
    fix.fault: fix for fix in msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_File).fix
}


def edits_of(faults: Sequence[str]) -> list[Edit]:
    """Return the edits of these faults' fixes and of those that they need, each once."""
    fixes = [FIXES[name] for fault in faults for name in (*FIXES[fault].needs, FIXES[fault].same_as or fault)]
    return list(dict.fromkeys(edit for fix in fixes for edit in fix.edits))


@contextlib.contextmanager
def copy_of_backends() -> Iterator[Path]:
    """Make a tree of links to ExecuTorch and torchao, from which this process's workers then import."""
    torchao = importlib.util.find_spec("torchao").submodule_search_locations[0]
    with copy_of_executorch() as copy:
        shutil.copytree(torchao, copy / "torchao", copy_function=os.symlink)
        sys.path.insert(0, str(copy))
        yield copy


@contextlib.contextmanager
def applied(copy: Path, edits: Sequence[Edit]) -> Iterator[None]:
    texts: dict[str, str] = {}
    for edit in edits:
        text = texts.get(edit.file) or (copy / edit.file).read_text()
        if text.count(edit.find) != 1:
            sys.exit(f"{edit.file} holds {edit.find!r} {text.count(edit.find)} times. The fixes are for {VERSION}.")
        texts[edit.file] = text.replace(edit.find, edit.before + (edit.instead or edit.find) + edit.after)
    with contextlib.ExitStack() as stack:
        for file, text in texts.items():
            stack.enter_context(replaced(copy / file, text))
        yield


def run_with(copy: Path, edits: Sequence[Edit], flow: TestFlow, cases: Sequence[Case]) -> list[Result]:
    """Run cases on the edited backend, in a fork of this process, which has imported torch and no backend."""
    import torch._dynamo  # noqa: F401  # export needs it, and it is half of the time that a start takes

    if "executorch.exir" in sys.modules or "torchao" in sys.modules:
        sys.exit("The backend was imported before it was edited.")
    with applied(copy, edits):
        launching.fork_spare(launching.Kind(flow.env(), False, bool(flow.quantize)))
        with contextlib.closing(Pool([flow], Settings(rerun=False))) as pool:
            return [pool.run_once(Job(case, flow)) for case in cases]


def recorded_cases(fault: str, flow: str) -> list[str]:
    """Return the cases that the flow's expectations record as failing of this fault."""
    entries = [entry for entry in ExpectationsFile(EXPECTATIONS / f"{flow}.toml").entries if entry.holds_for(VERSION)]
    return sorted(case for entry in entries if entry.reason.startswith(f"{fault}:") for case in entry.cases)


def outcome(result: Result) -> str:
    return f"{result.case}: {verdict_at(result.verdict, result.stage)}: {first_line(result.message)[:160]}"


def cures_its_cases(copy: Path, fix: Fix, flow: TestFlow, cases: Sequence[Case]) -> bool:
    results = run_with(copy, edits_of([fix.fault]), flow, cases)
    failing = [result for result in results if result.verdict in FAILING]
    on_cpu = sum(result.verdict == "fallback" for result in results)
    cured = len(results) - len(failing)
    is_proved = cured > 0 and {result.case for result in failing} == set(fix.left)
    if fix.needs:  # those must not be all that it takes
        is_proved &= all(result.verdict in FAILING for result in run_with(copy, edits_of(fix.needs), flow, cases))
    counts = f"{cured} of {count(len(results), 'case')} cured" + (f", {on_cpu} on the CPU" if on_cpu else "")
    print(f"{'proved' if is_proved else 'NOT PROVED'}: {fix.fault} on {fix.flow}: {counts}", flush=True)
    for result in failing:
        print(f"    {outcome(result)}", flush=True)
    return is_proved


def try_on_cases(copy: Path, fixes: Sequence[Fix]) -> bool:
    from etsuite.cases.catalogue import built_in_cases

    flows, cases = Registry().flows, {case.id: case for case in built_in_cases()}
    proved = []
    for fix in fixes:
        own = [cases[case] for case in recorded_cases(fix.fault, fix.flow)]
        proved.append(cures_its_cases(copy, fix, flows[fix.flow], own))
    print(f"{sum(proved)} of {count(len(fixes), 'culprit')} proved")
    return all(proved)


def run_command_with(copy: Path, flow: str, faults: Sequence[str], *options: str) -> list[Result]:
    with applied(copy, edits_of(faults)), tempfile.TemporaryDirectory() as folder:
        command = ["etsuite", "run", "--flow", flow, "--et-no-rerun", "--et-report-dir", "run", *options]
        path = os.pathsep.join(filter(None, [str(copy), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "ETSUITE_RECOGNISE_SECONDS": "0"}
        subprocess.run(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, check=False)
        return load_run(Path(folder, "run")).results


def cured_in(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.baseline in FAILING and result.verdict not in FAILING]


def breaks_no_smoke_case(copy: Path, flow: str, faults: Sequence[str]) -> bool:
    results = run_command_with(copy, flow, faults)
    broken = [result for result in results if result.verdict in FAILING and result.baseline not in FAILING]
    lost = [result for result in results if result.losses and result.verdict not in FAILING and not result.fixed]
    cured = cured_in(results)
    print(f"{flow} with {len(faults)} fixes: {len(results)} smoke cases, {len(cured)} cured, {len(broken)} broken")
    for result in broken:
        print(f"    BROKEN {outcome(result)}")
    for result in lost:
        print(f"    {result.case} is still right, but: {', '.join(result.losses)}")
    if not cured:  # some case must be, or the fixes may not have been imported
        cured = cured_in(run_command_with(copy, flow, faults, "--et-case", recorded_cases(faults[0], flow)[0]))
    return not broken and bool(cured)


def try_on_smoke(copy: Path, fixes: Sequence[Fix]) -> bool:
    by_flow: dict[str, list[str]] = {}
    for fix in fixes:
        by_flow.setdefault(fix.flow, []).append(fix.fault)
    passed = [breaks_no_smoke_case(copy, flow, faults) for flow, faults in by_flow.items()]
    return all(passed)


def main(mode: str = "", *names: str) -> int:
    modes = {"cases": try_on_cases, "smoke": try_on_smoke}
    fixes = [fix for fix in FIXES.values() if not names or fix.fault in names or fix.flow in names]
    if mode not in modes or not fixes:
        sys.exit(__doc__)
    os.environ.update(launching.environment({}))  # before torch is imported
    with copy_of_backends() as copy:
        return int(not modes[mode](copy, fixes))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
