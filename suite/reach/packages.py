"""The versions of installed packages, which stand for their files unless one was edited in place."""

import base64
import csv
import hashlib
import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path

from etsuite.reach import files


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
