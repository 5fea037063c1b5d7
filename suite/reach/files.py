"""The files that a verdict depends on.

A file's name runs from its top-level package on, as in "executorch/exir/memory.py", so that it is the same in every
checkout. A file outside any package is named from the working folder, as in "./my_flow.py".
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from etsuite.flow.definition import TestFlow
from etsuite.flow.registry import UsageError
from etsuite.reports.store.files import RESULTS_FILE

_SHARED_PASSES = "executorch.backends.transforms"
_ALWAYS_HASHED = ("executorch", "etsuite")  # people edit these in place, wherever they are installed
# Whatever a worker imports from these folders counts all the same, as a file outside the backend.
_SKIPPED_FOLDERS = {"__pycache__", "test", "tests", "third-party", "third_party", "etsuite-runs"}
_MARKS_OF_OUTPUT = {"pyvenv.cfg", "CMakeCache.txt", RESULTS_FILE}
_NEVER_READ = (".md", ".rst", ".pyc", ".pyi", ".orig", ".rej", ".bak", ".tmp", ".swp", "~", "#")
_NOT_CORE = {"backends", "examples", "include", "docs"}
_CORE_DATA = (".so", ".dylib", ".yaml", ".fbs", ".json")
_INTERPRETER = tuple(os.path.realpath(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "scripts"))
_COMPILE_SECONDS = 2.0

Stamp = tuple[int, int, int] | None


def backend_packages(flow: TestFlow) -> tuple[str, ...]:
    """The flow's `packages`, or else the package that its `backend` names, with ExecuTorch's shared passes."""
    for package in flow.packages:
        if not _places(tuple(package.split("."))):
            raise UsageError(f"packages= of the flow {flow.name} names {package}, which cannot be found")
    if flow.packages:
        return tuple(flow.packages)
    name = flow.backend.rpartition(":")[2]
    for package in (f"executorch.backends.{name}", name):
        if name.isidentifier() and _places(tuple(package.split("."))):
            return package, _SHARED_PASSES
    return ()


def backend_files(packages: Iterable[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for package in packages:
        parts = tuple(package.split("."))
        for place in _places(parts):
            own = _walk(place, "/".join(parts)) if place.is_dir() else [("/".join((*parts[:-1], place.name)), place)]
            found = dict(own) | found
    return found


def borrowed_sources(packages: Iterable[str]) -> dict[str, Path]:
    """Return the Python files that a package's first folder lacks, and that another copy of it provides."""
    borrowed: dict[str, Path] = {}
    for package in packages:
        parts = tuple(package.split("."))
        copies = [dict(_walk(place, "/".join(parts))) for place in _places(parts)]
        for copy in copies[1:]:
            borrowed |= {name: path for name, path in copy.items() if name.endswith(".py") and name not in copies[0]}
    return borrowed


def core_data_files() -> dict[str, Path]:
    """ExecuTorch's native libraries, tools and schemas, which no list of imported modules shows."""
    found: dict[str, Path] = {}
    for place in _places(("executorch",)):
        for name, path in _walk(place, "executorch", _NOT_CORE):
            if name.endswith(_CORE_DATA) or ".so." in name or "/bin/" in name:
                found.setdefault(name, path)
    return found


def _walk(
    folder: Path, name: str, skipped: Iterable[str] = (), above: Sequence[Path] = ()
) -> Iterator[tuple[str, Path]]:
    """It follows links, of which an editable ExecuTorch is made."""
    folder = folder.resolve()
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError:
        return
    if folder in above or (above and not _MARKS_OF_OUTPUT.isdisjoint(entries)):
        return
    for own in sorted(entries.keys() - {*skipped, *_SKIPPED_FOLDERS}):
        entry = entries[own]
        if own.startswith(".") or own.endswith(_NEVER_READ):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), f"{name}/{own}", above=(*above, folder))
        elif entry.is_file():
            yield f"{name}/{own}", Path(entry).resolve() if entry.is_symlink() else Path(entry)


def _places(parts: tuple[str, ...]) -> list[Path]:
    """A package's folders, or a module's file. Nothing is imported."""
    if len(parts) == 1:
        try:
            spec = importlib.util.find_spec(parts[0])
        except (ImportError, ValueError):
            return []
    else:
        parents = _places(parts[:-1])
        inside = [path for parent in parents for path in (parent / parts[-1], parent / f"{parts[-1]}.py")]
        found = [path.resolve() for path in inside if path.exists()]
        # As in an import, the first module or regular package hides every other copy.
        whole = [path for path in found if path.is_file() or (path / "__init__.py").exists()]
        if found:
            return whole[:1] or found
        # An editable install can map a subpackage to a folder elsewhere.
        specs = (finder.find_spec(".".join(parts), []) for finder in sys.meta_path if parents)
        spec = next(filter(None, specs), None)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).resolve() for place in places if place and os.path.exists(place)]


class Names:
    """Turns paths into names and back, as things stand now."""

    def __init__(self, working_folder: Path) -> None:
        self._folder = working_folder.resolve()
        self._places = functools.cache(_places)

    def locate(self, name: str) -> Path | None:
        *package, file = name.split("/")
        if package[:1] == ["."]:
            paths = [self._folder / name]
        elif package:
            paths = [place / file for place in self._places(tuple(package))]
        else:
            paths = self._places((file.partition(".")[0],))
        return next((path.resolve() for path in paths if path.is_file()), None)

    def place_for(self, name: str) -> Path:
        """Return where a file of a package would be, though it may be gone."""
        parts = name.split("/")
        for end in range(len(parts) - 1, 0, -1):
            for place in self._places(tuple(parts[:end])):
                return place.joinpath(*parts[end:])
        return self._folder / name

    def of_module(self, module: str, path: Path) -> str:
        package = module.split(".")
        name = "/".join([*(package if path.name.startswith("__init__.") else package[:-1]), path.name])
        if all(part.isidentifier() for part in package) and self.locate(name) == path:
            return name
        return self._outside(path)

    def of_data(self, path: Path, packages: Iterable[str]) -> str | None:
        """Name a file that is no module. None for one of another installed package, which its version stands for."""
        for package in (*packages, *_ALWAYS_HASHED):
            parts = tuple(package.split("."))
            for place in filter(path.is_relative_to, self._places(parts)):
                return "/".join((*parts, *path.relative_to(place).parts))
        return self._outside(path) if is_hashed("", path) else None

    def _outside(self, path: Path) -> str:
        return f"./{os.path.relpath(path, self._folder)}"


class Imports:
    """Tells which modules this process has imported since it last asked."""

    def __init__(self) -> None:
        self._seen = {"__main__", "__mp_main__"}

    def take(self, wanted: Callable[[str], bool] = bool) -> dict[str, Path]:
        found = {}
        for name in filter(wanted, sys.modules.keys() - self._seen):
            self._seen.add(name)
            # Asking a lazy module for an attribute would import more.
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                path = object.__getattribute__(sys.modules[name], "__dict__")["__file__"]
                if os.path.isabs(path) and os.path.isfile(path):
                    folder, file = os.path.split(path)
                    found[name] = Path(path).resolve() if os.path.islink(path) else Path(_real(folder), file)
        return found


_real = functools.cache(os.path.realpath)


def is_hashed(module: str, path: Path) -> bool:
    """False for Python's own modules and for other installed packages, which their versions stand for."""
    if module.partition(".")[0] in _ALWAYS_HASHED:
        return True
    return not (is_installed(path) or str(path).startswith(_INTERPRETER))


def is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


def read_source(path: Path) -> str | None:
    """As Python reads it: in its declared encoding, without a byte order mark, and with plain line endings."""
    try:
        return importlib.util.decode_source(path.read_bytes()) if path.suffix == ".py" else None
    except (OSError, SyntaxError, UnicodeError):
        return None


def digest(path: Path | None) -> str | None:
    """Return a file's digest, or None if there is no such file. A text has the same with either line ending."""
    if path is None:
        return None
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if b"\0" not in data:
        data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return hashlib.sha256(data).hexdigest()[:16]


def stamp(path: Path) -> Stamp:
    """Return something that changes whenever the file is saved, or None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def drop_doubtful_bytecode(paths: Iterable[Path]) -> None:
    """Python trusts a .pyc if its source has the same size and whole second, which two quick saves can share."""
    for path in paths:
        if path.suffix == ".py":
            with contextlib.suppress(OSError):
                compiled = importlib.util.cache_from_source(str(path))
                if os.stat(compiled).st_mtime < os.stat(path).st_ctime + _COMPILE_SECONDS:
                    os.unlink(compiled)
