"""Plants one-line slips in ExecuTorch, and counts those for which `explain` names the edited file.

    python benchmarks/culprits.py [-v] [TEXT...]     only the slips whose place or file has one of these texts in it

A slip is planted in the worker, so each backend starts once. With -v, it prints every explanation.
It exits 1 if under 80% are named, if a confirmed culprit is wrong, or if a slip does not make its case fail.
"""

import contextlib
import dataclasses
import sys
from collections import Counter, defaultdict

from culprit_slips import SLIPS
from slips import plant

from etsuite.cases.catalogue import built_in_cases
from etsuite.explain.culprit.find import find_culprit
from etsuite.explain.explanation import SHOWN_SUSPECTS, heading, place, render
from etsuite.flow.registry import Registry
from etsuite.pipeline.job import DEFAULT_STAGES, Job
from etsuite.reports.results.record import FAILING
from etsuite.workers.pool import Pool, Settings

COLUMNS = ("slips", "named", "named or suspected", "confirmed", "confirmed wrongly", "unusable")


def try_slip(pool, job, slip, verbose):
    """Print what `explain` makes of one slip, and return the columns that it counts in."""
    without = pool.run_once(job)
    stages = (("plant", lambda trial: plant(slip.file, slip.right, slip.wrong)), *DEFAULT_STAGES)
    job = dataclasses.replace(job, stages=stages)
    result = pool.run_once(job)
    title = f"{slip.file} on {slip.flow}: {result.verdict} at {result.stage}"
    if without.verdict != "pass" or result.verdict not in FAILING or result.stage == "plant":
        print(f"UNUSABLE   {title}, and {without.verdict} without it. {without.message or result.message}", flush=True)
        return ["unusable"]

    explanation = find_culprit(pool, job, result)
    culprit, file = explanation.culprit, f"executorch/{slip.file}"
    named = bool(culprit and culprit.file == file)
    confirmed = bool(culprit and culprit.confirmed)
    suspected = any(suspect.file == file for suspect in explanation.suspects[:SHOWN_SUSPECTS])
    print(f"{'named' if named else 'SUSPECTED' if suspected else 'MISSED':10} {title}")
    if culprit:
        print(f"{'':10} {'confirmed' if confirmed else 'suspected'}: {place(culprit)}", flush=True)
    if verbose:
        print(heading(result), render(result, explanation), "", sep="\n", flush=True)
    counts = (True, named, named or suspected, confirmed, confirmed and not named, False)
    return [column for column, counted in zip(COLUMNS, counts, strict=True) if counted]


def main(arguments):
    wanted = [text for text in arguments if text != "-v"]
    registry, cases = Registry(), {case.id: case for case in built_in_cases()}
    chosen = [(where, slip) for where, slips in SLIPS.items() for slip in slips]
    chosen = [(where, slip) for where, slip in chosen if not wanted or any(t in f"{where} {slip.file}" for t in wanted)]
    flows = {slip.flow: registry.select([slip.flow])[0] for _, slip in chosen}
    counts = defaultdict(Counter)
    with contextlib.closing(Pool(list(flows.values()), Settings())) as pool:
        for where, slip in chosen:
            job = Job(cases[slip.case] if isinstance(slip.case, str) else slip.case, flows[slip.flow])
            counts[where].update(try_slip(pool, job, slip, "-v" in arguments))
    total = counts["all"] = sum(counts.values(), Counter())
    print(f"\n{'':12}", *COLUMNS, sep="  ")
    for where, row in counts.items():
        print(f"{where:12}", *(f"{row[column]:{len(column)}}" for column in COLUMNS), sep="  ")
    return int(total["named"] < 0.8 * total["slips"] or total["confirmed wrongly"] > 0 or total["unusable"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
