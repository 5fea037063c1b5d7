"""A flow's backend, settings and packages as they are now: what a run records, and what a later run compares.

The version of an installed package stands for its files, unless one of them was edited in place.
"""

import base64
import csv
import hashlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator, Mapping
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

    @property
    def traced(self) -> dict[Path, str]:
        """The files whose lines are traced, with their names."""
        return {self.paths[name]: name for name in self.sources}


def take_snapshot(flow: TestFlow, options: Mapping[str, str]) -> Snapshot:
    """Look at a flow's backend, before a worker imports it. `options` are the run's that can change a verdict."""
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
        text = files.read_source(path) if name in backend else None
        if text is not None:
            snapshot.sources[name] = text
        else:
            snapshot.data[name] = files.digest(path) or ""
    return snapshot


def version_of(package: str) -> str:
    """Return a package's version, with a digest of the files that differ from its wheel's. "" if it is absent."""
    try:
        distribution = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return ""
    edited = "".join(_edited_files(distribution))
    if not edited:
        return distribution.version
    return f"{distribution.version} with edits {hashlib.sha256(edited.encode()).hexdigest()[:8]}"


def _edited_files(distribution: importlib.metadata.Distribution) -> Iterator[str]:
    """Yield the name and digest of each file that is not as it was installed. Only those saved since then are read."""
    folder = Path(str(distribution.locate_file("")))
    rows = [row for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if len(row) == 3]
    installed = next((files.stamp(folder / name) for name, _, _ in rows if name.endswith(".dist-info/RECORD")), None)
    if not installed:
        return
    for name, recorded, _ in rows:
        if not recorded.startswith("sha256=") or name.startswith("..") or name.endswith((".h", ".pyc", ".pyi")):
            continue
        try:
            if os.stat(os.path.join(folder, name)).st_mtime_ns <= installed[0]:
                continue
            digest = hashlib.sha256((folder / name).read_bytes()).digest()
        except OSError:  # an image may leave out files that nothing uses
            continue
        found = "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
        if found != recorded:
            yield f"{name} {found}"
