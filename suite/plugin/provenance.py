"""The machine and the packages that a run took place on, and notes on the versions that are untested."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from etsuite import shortcuts
from etsuite.flow.definition import TestFlow
from etsuite.reports.baseline.entries import release
from etsuite.reports.results.record import RunInfo


def new_run(command: str, seed: int, flows: Sequence[TestFlow]) -> RunInfo:
    return RunInfo(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        seed=seed,
        command=command,
        host=host(),
        backend_tools=backend_tools(flows),
        non_delegating=[flow.name for flow in flows if not flow.is_delegated],
        expectations={flow.name: os.path.abspath(flow.expectations) for flow in flows if flow.expectations},
    )


def host() -> dict[str, str]:
    return {
        "name": platform.node(),
        "system": platform.platform(),
        "machine": platform.machine(),
        "cpu": _processor(),
        "cpus": str(os.cpu_count()),
    }


def _processor() -> str:
    """Name the processor, by which backends choose kernels. On Linux, `platform` gives only the architecture."""
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor()


def _providers() -> set[str]:
    return {entry.dist.name for entry in importlib.metadata.entry_points(group="etsuite.flows") if entry.dist}


def backend_tools(flows: Iterable[TestFlow]) -> list[str]:
    """The packages that provide flows, those of ExecuTorch's extras, and the flows' own tools."""
    needs = map(Requirement, importlib.metadata.requires("executorch") or ())
    names = _providers() | {need.name for need in needs if "extra" in str(need.marker)}
    return sorted({*map(canonicalize_name, names), *(name for flow in flows for name in flow.tools())})


def packages(flows: Iterable[TestFlow]) -> dict[str, str]:
    """ExecuTorch and whatever provides flows, with all that they can depend on, and the flows' own tools."""
    names = {"executorch", *_providers()}
    for name in list(names):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            names.update(Requirement(line).name for line in importlib.metadata.requires(name) or ())
    versions = {"python": platform.python_version()}
    for name in sorted(set(map(canonicalize_name, names))):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    for flow in flows:
        versions |= flow.tools()
    return versions


TESTED = {"executorch": ("1.5.1", "1.6.0"), "torch": ("2.14.1", "2.15.0"), "torchao": ("0.18.0",)}


def version_notes(stock: bool, quantized: bool) -> list[str]:
    """Return the lines of the run's header about versions that etsuite was not tested with."""
    installed = {name: importlib.metadata.version(name) for name in TESTED}
    untested = [name for name, version in installed.items() if str(release(version)) not in TESTED[name]]
    notes = [
        f"{name} {installed[name]} is untested; etsuite is tested with {' and '.join(TESTED[name])}"
        for name in untested
    ]
    # Asking imports torch, which takes seconds. On a tested version, only a worker asks, and the run's summary tells.
    if not stock and {"torch", "torchao"}.intersection(untested):
        with warnings.catch_warnings(action="ignore"):
            off = shortcuts.unrecognised(quantized)
        if off:
            notes.append(shortcuts.describe_off(off))
    return notes
