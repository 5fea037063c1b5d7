"""Chooses what a run is held against. A run, `etsuite diff` and `etsuite accept` all choose here."""

import site
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from .baseline import Baseline, load_baseline
from .thresholds import load_thresholds


def choose_baseline(given: Baseline | None, expectations: Iterable[Path], executorch: str) -> Baseline:
    """Return the baseline that the user gave, with the flows' own expectations for the cases that it lacks."""
    paths = list(dict.fromkeys(expectations))
    own = load_baseline(paths, executorch)
    files = {entry.file for entry in [*own.entries.values(), *own.with_globs]}
    own.kept_by_user = {file for file in files if file and not _is_installed(Path(file))}
    baseline = given or own
    if given:
        baseline.fallback = own
    baseline.thresholds = load_thresholds(Path.cwd())
    return baseline


def _is_installed(path: Path) -> bool:
    """Whether the file came with etsuite or another package, so that the user is not the one to update it."""
    folders = [sysconfig.get_path("purelib"), *site.getsitepackages(), site.getusersitepackages()]
    if built_in := find_spec("etsuite.flows"):
        folders += built_in.submodule_search_locations or []
    return any(path.resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
