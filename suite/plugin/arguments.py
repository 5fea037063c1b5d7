"""Sorts pytest's path arguments into the user's own, and those that name built-in cases."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from etsuite.cases.catalogue import built_in_modules

_OPINFO = "_opinfo.py"
OPINFO_PREFIX = "opinfo."  # of the ids of its cases


@dataclass(frozen=True)
class BuiltIn:
    label: str  # "operators/unary.py", wherever etsuite is installed
    path: Path
    module: str
    names: tuple[str, ...] | None  # what follows "::" in the node ids that were given; None for the whole file


def opinfo_modules() -> dict[Path, str]:
    """As `built_in_modules`, for the cases that only --et-opinfo adds."""
    return {
        path.with_name(_OPINFO): f"{module.rpartition('.')[0]}.{Path(_OPINFO).stem}"
        for path, module in built_in_modules().items()
        if path.with_name(_OPINFO).exists()
    }


def narrowing_arguments(config: pytest.Config) -> list[str]:
    """Those that keep files or tests from being collected at all. Ask before `take_built_in` has removed some."""
    found = [f"--ignore={path}" for path in config.getoption("ignore") or ()]
    found += [f"--ignore-glob={pattern}" for pattern in config.getoption("ignore_glob") or ()]
    found += [flag for flag, name in (("--lf", "lf"), ("--sw", "stepwise")) if config.getoption(name, False)]
    source = config.args_source
    if source == source.ARGS or (source == source.INVOCATION_DIR and not config.option.et_builtin):
        given = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
        test_paths = {(config.rootpath / path).resolve() for path in config.getini("testpaths")}
        whole = given == {config.invocation_params.dir.resolve()} if not config.inipath else config.rootpath in given
        if not whole and not (test_paths and test_paths <= given):
            found += config.args
    return found


def take_built_in(config: pytest.Config) -> list[BuiltIn]:
    """Removes from `config.args` what names built-in cases: pytest would import those files a second time."""
    checkout = getattr(config.option, "et_checkout", None)
    if not checkout and not config.option.et_builtin:
        return []
    modules = built_in_modules()
    if config.option.et_opinfo:
        modules |= opinfo_modules()
    labels = {f"{path.parent.name}/{path.name}": path for path in modules}
    given = config.args if config.args_source == pytest.Config.ArgsSource.ARGS else []

    own, chosen = [], list[tuple[str, str]]()
    for argument in given:
        file, _, name = argument.partition("::")
        path = (config.invocation_params.dir / file).resolve()
        if checkout and path.is_relative_to(checkout):
            file = path.relative_to(checkout).as_posix()
        elif path.exists():
            file = ""
        if matches := [label for label in labels if file.rstrip("/") in (label, label.partition("/")[0])]:
            chosen += [(label, name) for label in matches]
        else:
            own.append(argument)
    if not chosen and (config.option.et_builtin or not own):
        chosen = [(label, "") for label in labels]
    config.args = own

    found = []
    for label in dict.fromkeys(label for label, _ in chosen):
        names = tuple(name for other, name in chosen if other == label)
        found.append(BuiltIn(label, labels[label], modules[labels[label]], names if all(names) else None))
    return found
