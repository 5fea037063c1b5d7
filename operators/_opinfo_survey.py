"""`python -m etsuite.operators._opinfo_survey` rewrites the table of OpInfo cases for the installed torch."""

import itertools
import pkgutil
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import torch
from executorch.runtime import Runtime

from etsuite.cases.case import Subject
from etsuite.operators._opinfo_samples import database, subjects
from etsuite.oracle.reference import Reference
from etsuite.pipeline.operators import core_run

_BUDGET = 450  # cases
_TABLE = '''"""The OpInfo operators that make cases, on torch {version}. `_opinfo_survey` writes this file."""

ONE_SAMPLE = """
{one}
"""
TWO_SAMPLES = """
{two}
"""
'''


def _is_within_reach(op: str) -> bool:
    """Core ATen, a composite of other operators, or something that the runtime has a kernel for."""
    overload, name = pkgutil.resolve_name(f"torch:ops.{op}"), op.split(".")[1]
    kernels = {kernel.partition("::")[2].partition(".")[0] for kernel in Runtime.get().operator_registry.operator_names}
    composite = overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return torch.Tag.core in overload.tags or composite or not kernels.isdisjoint({name, f"{name}_copy"})


def _lowers(subject: Subject) -> bool:
    program = torch.export.export(subject.module, subject.samples[0])
    return all(map(_is_within_reach, core_run(Reference(program, subject.samples, [])).ops))


def _wrapped(names: Iterable[str]) -> str:
    return textwrap.fill(" ".join(sorted(names)), 120, break_on_hyphens=False)


def main() -> None:
    arguments = {}  # of each operator's second sample
    names = []
    for name in database():
        picked = list(itertools.takewhile(_lowers, itertools.islice(subjects(name), 2)))
        names += [name] if picked else []
        if len(picked) == 2:
            arguments[name] = cast(int, picked[1].module.arguments)
    # A second sample tells most where there are many arguments to vary.
    twice = sorted(arguments, key=lambda name: (-arguments[name], name))[: max(0, _BUDGET - len(names))]
    version = torch.__version__.partition("+")[0]
    table = _TABLE.format(version=version, one=_wrapped({*names} - {*twice}), two=_wrapped(twice))
    Path(__file__).with_name("_opinfo_table.py").write_text(table)
    print(f"{len(names)} of {len(database())} operators, {len(names) + len(twice)} cases")


if __name__ == "__main__":
    main()
