"""Makes a zygote import the backend as a run recorded it. Only the files that differ are served from that record."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

# By a file's name, such as "executorch/exir/memory.py": where it is or was, and its recorded text.
OldText = Mapping[str, tuple[Path, str]]


def import_old_text(files: OldText) -> None:
    sys.meta_path.insert(0, _Finder(files))


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs the recorded text under the file's own path, so that the data files beside it are still found."""

    text = ""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


class _Finder:
    def __init__(self, files: OldText) -> None:
        self._modules = {
            name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): files[name] for name in files
        }

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self._modules:
            return None
        file, text = self._modules[name]
        loader = _Loader(name, str(file))
        loader.text = text
        return importlib.util.spec_from_file_location(name, file, loader=loader)
