"""The folder of `explain --dump`. It lists its own files, so that a second run replaces those and no others."""

import re
from pathlib import Path

from etsuite.flow.registry import UsageError
from etsuite.reports.store.files import writing

_INDEX = ".etsuite-dump"


class Dump:
    def __init__(self, folder: Path) -> None:
        """Checks the folder at once. An earlier dump is removed only when the first new file comes."""
        self.folder, self.written = folder, list[str]()
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"--dump {folder}: that is a file. Name a folder.")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            index, present = folder / _INDEX, {path.name for path in folder.iterdir()}
            listed = index.read_text(encoding="utf-8", errors="replace").splitlines() if index.is_file() else []
        self._earlier = present.intersection(listed)
        if others := sorted(present - self._earlier - {_INDEX}):
            raise UsageError(f"--dump {folder}: it holds {others[0]}, which explain did not write. Name a new folder.")

    def write(self, name: str, data: bytes) -> None:
        self.written.append(name := re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII))
        with writing(self.folder):
            while self._earlier:
                (self.folder / self._earlier.pop()).unlink(missing_ok=True)
            (self.folder / _INDEX).write_text("".join(f"{known}\n" for known in self.written), encoding="utf-8")
            (self.folder / name).write_bytes(data)
