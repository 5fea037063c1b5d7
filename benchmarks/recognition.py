"""Counts how often a plain run names the catalogued fault of a model that the catalogue does not list.

    python benchmarks/recognition.py networks FOLDER     runs those of recognition.toml, unless FOLDER has the runs
    python benchmarks/recognition.py labels              checks their labels against the fixes of fixes.toml
    python benchmarks/recognition.py cases [TEXT...]     a recorded case of each fault, under another id

`networks` exits 1 if under 90% of the faults are named, and any of them if a name or a label is wrong.
"""

import contextlib
import dataclasses
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import fixes
import msgspec

from etsuite.flow.registry import Registry
from etsuite.pipeline.job import Job
from etsuite.recognise.recogniser import VARIABLE, Recogniser
from etsuite.reports.catalogue.faults import Fault, load_catalogue
from etsuite.reports.results.record import FAILING
from etsuite.reports.store.folder import load_run
from etsuite.workers import launching
from etsuite.workers.pool import Pool, Settings

# The first of these on which a fault is recorded is the one to try it on.
FLOWS = ["portable", "xnnpack", "xnnpack_static_int8_per_channel", "arm_tosa_fp", "arm_tosa_int", "arm_ethos_u55"]
NO_LIMIT = "100000"  # seconds. A run with so many failures would use up the default


class Networks(msgspec.Struct, forbid_unknown_fields=True):
    flow: str
    ids: str
    by_fix: dict[str, str] = {}  # by a network's number, the fault whose fix ends its failure
    by_reading: dict[str, str] = {}  # the same, from its graph and message. It is empty if no entry describes it


class _File(msgspec.Struct):
    networks: list[Networks]


def read_networks() -> list[Networks]:
    return msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_File).networks


def judgement(named: str, truth: str) -> str:
    if named:
        return "right" if named == truth else "WRONG"
    return "missed" if truth else "new, and left unnamed"


def count_networks(folder: str) -> bool:
    total: Counter[str] = Counter()
    for networks in read_networks():
        run = Path(folder, networks.flow)
        if not run.exists():
            command = ["etsuite", "run", "--flow", networks.flow, "--et-case", networks.ids, "--et-no-rerun"]
            subprocess.run([*command, "--et-report-dir", run], stdout=subprocess.DEVNULL, check=False)
        labels, results = networks.by_fix | networks.by_reading, load_run(run).results
        counts: Counter[str] = Counter()
        for result in (result for result in results if result.verdict in FAILING):
            truth = labels.get(result.case.removeprefix("graph[v1-").removesuffix("]"))
            word = "UNLABELLED" if truth is None else judgement(result.fault, truth)
            counts[word] += 1
            if word != "right":
                print(f"    {word}: {truth} {fixes.outcome(result)}")
        print(f"{networks.flow}: {len(results)} networks, {counts.total()} fail: {dict(counts)}", flush=True)
        total += counts
    known = total["right"] + total["missed"] + total["WRONG"]
    print(f"Named {total['right']} of {known}, and {total['WRONG']} wrongly")
    return total["right"] >= 0.9 * known > 0 and not total["WRONG"] and not total["UNLABELLED"]


def check_labels() -> bool:
    """Each network must fail without its fault's fix, and with it must pass or get to another failure."""
    from etsuite.graphs.generator import graph_case
    from etsuite.graphs.ids import GraphId
    from etsuite.reduce.search import same_failure

    flows, holds = Registry().flows, []
    with fixes.copy_of_backends() as copy:
        for networks in read_networks():
            flow = flows[networks.flow]
            cases = {number: graph_case(GraphId(int(number))) for number in networks.by_fix}
            before = dict(zip(cases, fixes.run_with(copy, [], flow, list(cases.values())), strict=True))
            for fault in dict.fromkeys(networks.by_fix.values()):
                numbers = [number for number in cases if networks.by_fix[number] == fault]
                after = fixes.run_with(copy, fixes.edits_of([fault]), flow, [cases[number] for number in numbers])
                for number, result in zip(numbers, after, strict=True):
                    holds.append(before[number].verdict in FAILING and not same_failure(before[number], result))
                    print(f"{'holds' if holds[-1] else 'DOES NOT HOLD'}: {fault}: {fixes.outcome(result)}", flush=True)
    print(f"{sum(holds)} of {len(holds)} labels hold")
    return all(holds)


def recorded_case(fault: Fault) -> tuple[str, str] | None:
    """Return a flow and a case that fails there of this fault: the first that the entry lists, if that does."""
    for flow in FLOWS:
        recorded = fixes.recorded_cases(fault.id, flow)
        if recorded:
            return flow, next((case for case in fault.cases if case in recorded), recorded[0])
    return None


def count_cases(*texts: str) -> bool:
    from etsuite.cases.catalogue import built_in_cases

    catalogue, flows, cases = load_catalogue(), Registry().flows, {case.id: case for case in built_in_cases()}
    faults = [fault for fault in catalogue.ranked() if not texts or any(text in fault.id for text in texts)]
    examples = {fault.id: found for fault in faults if fault.can_be_recognised and (found := recorded_case(fault))}
    counts: Counter[str] = Counter()
    seconds = []
    with contextlib.closing(Pool([flows[name] for name in FLOWS], Settings(rerun=False))) as pool:
        for fault_id, (flow, case) in sorted(examples.items(), key=lambda item: FLOWS.index(item[1][0])):
            job = Job(dataclasses.replace(cases[case], id="my_model"), flows[flow])
            result, started = pool.run_once(job), time.monotonic()
            Recogniser(catalogue, pool).name_fault(job, result)
            seconds.append(time.monotonic() - started)
            word = judgement(result.fault, fault_id) if result.verdict in FAILING else "passes on other inputs"
            counts[word] += 1
            named = f" as {result.fault}" if word == "WRONG" else ""
            print(f"{word}{named}: {fault_id}, from {case} on {flow}, in {seconds[-1]:.0f} s", flush=True)
    print(f"{dict(counts)}. The median took {statistics.median(seconds):.0f} s, and the longest {max(seconds):.0f} s")
    return not counts["WRONG"]


def main(mode: str = "", *arguments: str) -> int:
    modes = {"networks": count_networks, "labels": check_labels, "cases": count_cases}
    if mode not in modes:
        sys.exit(__doc__)
    os.environ.update(launching.environment({VARIABLE: NO_LIMIT}))
    return int(not modes[mode](*arguments))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
