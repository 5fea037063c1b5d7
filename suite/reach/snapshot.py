"""A flow's backend and settings as they are now: what a run records, and what a later run compares."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from etsuite.flow.definition import TestFlow
from etsuite.reach import files


@dataclass
class Snapshot:
    settings: dict[str, str]
    sources: dict[str, str]  # the text of the backend's Python files
    data: dict[str, str]  # the digests of its other files, and of ExecuTorch's libraries and schemas
    paths: dict[str, Path]  # of both
    stamps: dict[str, files.Stamp]
    borrowed: dict[str, Path]  # the sources that only a second copy of a package has, such as the installed one


def take_snapshot(flow: TestFlow, options: Mapping[str, str]) -> Snapshot:
    """`options` are those of the run that can change a verdict. Take it before a worker imports the backend."""
    packages = files.backend_packages(flow)
    settings = {
        **options,
        **flow.tools(),
        "python": platform.python_version(),
        "the flow's packages": ", ".join(packages),
        "the flow's runner": f"{type(flow.runner).__name__} ({flow.runner.evidence})",
        "what the flow lacks": ", ".join(need.what for need in flow.missing()),
    }
    backend = files.backend_files(packages)
    files.drop_doubtful_bytecode(backend.values())
    paths = files.core_data_files() | backend
    stamps = {name: files.stamp(path) for name, path in paths.items()}
    snapshot = Snapshot(settings, {}, {}, paths, stamps, files.borrowed_sources(packages))
    for name, path in paths.items():
        if name in backend and (text := files.read_source(path)) is not None:
            snapshot.sources[name] = text
        else:
            snapshot.data[name] = files.digest(path) or ""
    return snapshot
