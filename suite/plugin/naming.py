"""The id of a `test_runner` test. It follows from the files on disk, never from what else is collected."""

import functools
import os
import re
from collections import defaultdict
from pathlib import Path

import pytest

from etsuite.flow.definition import TestFlow

_PROJECT_FILES = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
_NOT_SOURCES = ("build", "dist", "node_modules", "site-packages", "__pycache__", "etsuite-runs")


def case_id(item: pytest.Function, flow: TestFlow) -> str:
    """`test_add.py::test_add[2]`. The file has its folders too if another of that name has such a test."""
    name = item.nodeid.partition("::")[2].removesuffix(f"{flow.name}]")
    name = f"{name[:-1]}]" if name.endswith("-") else name[:-1]
    return f"{_file_label(item.path, item.originalname, item.config.invocation_params.dir)}::{name}"


@functools.cache
def _file_label(file: Path, function: str, working_folder: Path) -> str:
    root = _project_folder(file, working_folder)
    relative = file.relative_to(root)
    # Of two files at different depths, it is enough that the deeper one has its folders. That keeps the search small.
    for other in _files_by_name(root, len(relative.parts))[file.name]:
        if other != file and _mentions(other, function):
            return relative.as_posix()
    return file.name


def _mentions(file: Path, word: str) -> bool:
    return os.access(file, os.R_OK) and word in re.findall(r"\w+", file.read_text(errors="replace"))


def _project_folder(file: Path, working_folder: Path) -> Path:
    """Not pytest's rootdir, which moves with the arguments."""
    for folder in file.parents:
        if any(os.path.exists(folder / name) for name in _PROJECT_FILES):
            return folder
    return working_folder if file.is_relative_to(working_folder) else file.parent


@functools.cache
def _files_by_name(root: Path, depth: int) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for folder, subfolders, names in os.walk(root):
        for name in names:
            if name.endswith(".py"):
                found[name].append(Path(folder, name))
        go_deeper = len(Path(folder).relative_to(root).parts) + 1 < depth and "pyvenv.cfg" not in names
        subfolders[:] = [name for name in subfolders if go_deeper and name[0] != "." and name not in _NOT_SOURCES]
    return found
