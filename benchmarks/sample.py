"""Prints pytest arguments for a seeded sample of the full tier, for measurements that cannot afford all of it.

    python benchmarks/sample.py FLOW SHARE > sample.txt
    etsuite run --flow FLOW @sample.txt

It holds the smoke tier, the cases of fusions.py, and that share of the others. It leaves out those that the flow's
expectations list as `fallback` or `unsupported`, since they never come to the backend's passes.
"""

import importlib.metadata
import random
import sys

from etsuite.cases.catalogue import built_in_cases
from etsuite.flow.registry import Registry
from etsuite.reports.expectations import load_baseline


def main(name: str, share: str) -> None:
    (flow,) = Registry().select([name])
    known = load_baseline([flow.expectations], importlib.metadata.version("executorch")).entries
    for case in built_in_cases():
        entry = known.get((flow.name, case.id))
        drawn = random.Random(case.id).random() < float(share) or case.id.startswith(("fused", "quantized_after"))
        untaken = entry and entry.verdict in ("fallback", "unsupported")
        if case.smoke or (drawn and not untaken and "model" not in case.tags):
            print(f"--et-case={case.id}")


if __name__ == "__main__":
    main(*sys.argv[1:])
