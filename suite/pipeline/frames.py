"""Says whose code a file is, and gives it a path that is the same on every machine."""

import sys
import sysconfig
from enum import Enum, auto
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class Owner(Enum):
    PYTHON = auto()  # the standard library, and generated code that has no file
    TORCH = auto()
    SHARED = auto()  # other code that every backend calls. An error that is raised in there is seldom its fault
    EXECUTORCH = auto()  # the rest of ExecuTorch, with its backends, and torchao
    SUITE = auto()
    BUILT_IN_CASE = auto()
    USER = auto()  # a model, a test, or a backend in a package of its own


# By how a file's `package_path` starts. The first row that fits decides.
_OWNERS = {
    Owner.TORCH: ("torch/",),
    Owner.SHARED: (
        *("numpy/", "sympy/", "_pytest/", "pytest/", "pluggy/", "xdist/", "execnet/"),
        *("executorch/exir/pass_base.py", "executorch/exir/pass_manager.py", "executorch/exir/dialects/"),
    ),
    Owner.EXECUTORCH: ("executorch/", "torchao/"),
    Owner.BUILT_IN_CASE: ("etsuite/operators/", "etsuite/models/"),
    Owner.SUITE: ("etsuite/",),
}


@cache
def owner_of(file: str) -> Owner:
    path = Path(file)
    if file.startswith("<"):
        return Owner.PYTHON
    if path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts:
        return Owner.PYTHON
    for owner, starts in _OWNERS.items():
        if package_path(file).startswith(starts):
            return owner
    return Owner.USER


@cache
def package_path(file: str) -> str:
    """Return a file's path from its top-level package on."""
    path = Path(file)
    for name, folder in _etsuite_folders().items():
        if path.is_relative_to(folder):
            return f"{name}/{path.relative_to(folder)}"

    searched = [Path(entry).absolute() for entry in sys.path if entry]
    roots = [root for root in searched if path.is_relative_to(root)]
    if roots:
        nearest = max(roots, key=lambda root: len(root.parts))
        return path.relative_to(nearest).as_posix()

    if "executorch" in path.parts:  # an editable install, which is on no path
        depth = path.parts[::-1].index("executorch")
    else:
        depth = 0
        while (path.parents[depth] / "__init__.py").is_file():
            depth += 1
    return "/".join(path.parts[-1 - depth :])


@cache
def _etsuite_folders() -> dict[str, Path]:
    """Return the folder of each part of etsuite. In a checkout they lie side by side."""
    folders = {}
    for name in ("etsuite.flows", "etsuite.models", "etsuite.operators", "etsuite.reports", "etsuite"):
        spec = find_spec(name)
        if spec and spec.origin:
            folders[name.replace(".", "/")] = Path(spec.origin).parent
    return folders
