"""A copy of the installed ExecuTorch, in which a benchmark can plant a slip."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def copy_of_executorch() -> Iterator[Path]:
    """A tree of links to the installed package's files."""
    installed = importlib.util.find_spec("executorch").submodule_search_locations[0]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(installed, Path(folder, "executorch"), copy_function=os.symlink)
        yield Path(folder)


@contextlib.contextmanager
def replaced(path: Path, text: str) -> Iterator[None]:
    """One file of that copy. Writing through its link would change the installed file."""
    installed = path.readlink()
    path.unlink()
    path.write_text(text, encoding="utf-8")
    try:
        yield
    finally:
        path.unlink()
        path.symlink_to(installed)
