"""Cases made of torch's OpInfo samples, a corpus that this project did not write. `--et-opinfo` adds them.

They are listed from a table, since importing torch's database takes seconds and freezes `torch.backends`.
"""

import functools
import re
from collections.abc import Iterator

from etsuite.cases.case import Case, Cases, Subject
from etsuite.operators._opinfo_table import ONE_SAMPLE, TWO_SAMPLES


def _build(name: str, rank: int) -> Subject:
    from etsuite.operators._opinfo_samples import subject

    return subject(name, rank)


def _operator(name: str) -> str:
    """`pad` for `nn.functional.pad.reflect`, and `linalg_cross` for `linalg.cross`, as ATen names them."""
    name = re.sub(r"^(linalg|special|fft|masked)\.", r"\1_", re.sub(r"^(nn\.functional|torch\.ops\.aten)\.", "", name))
    return name.partition(".")[0].strip("_")


def _listed() -> Iterator[Case]:
    counts = dict.fromkeys(ONE_SAMPLE.split(), 1) | dict.fromkeys(TWO_SAMPLES.split(), 2)
    for name, count in sorted(counts.items()):
        for rank in range(count):
            build = functools.partial(_build, name, rank)
            yield Case(f"opinfo.{name}[{rank}]", build, ops=(_operator(name),), tags=frozenset({"opinfo"}), smoke=False)


CASES = Cases(_listed)
