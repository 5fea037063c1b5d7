"""Lists the cases on which runs disagree: in verdict, or for runs of one seed in the program's bytes too.

python benchmarks/agreement.py RUN RUN...
"""

import sys
from pathlib import Path

from etsuite.reports.store.folder import load_run


def main(folders: list[str]) -> int:
    runs = [load_run(Path(folder)) for folder in folders]
    one_seed = len({run.info.seed for run in runs}) == 1
    outcomes = [{r.key: (r.verdict, r.pte_sha256 if one_seed else None) for r in run.results} for run in runs]
    keys = sorted(set().union(*outcomes))
    differing = [key for key in keys if len({found.get(key) for found in outcomes}) > 1]
    for key in differing:
        print(*key, *(found.get(key) for found in outcomes))
    print(f"{len(differing)} of {len(keys)} differ in {'verdict or bytes' if one_seed else 'verdict'}")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[2:] else __doc__)
