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
def replaced(path: Path, text: str | None) -> Iterator[None]:
    """Replace, add or delete one file of the copy. Writing through its link would change the installed file."""
    installed = path.readlink() if os.path.lexists(path) else None
    _remove(path)
    try:
        if text is not None:
            path.write_text(text, encoding="utf-8")
        yield
    finally:
        _remove(path)
        if installed:
            path.symlink_to(installed)


def _remove(path: Path) -> None:
    """Delete a file and its bytecode, which Python would take for that of a text with the same size and time."""
    path.unlink(missing_ok=True)
    for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        bytecode.unlink()
