"""Finds what a test has patched in pytest's process, and a worker would run unpatched."""

import gc
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import cloudpickle
import pytest

_NOT_UNDER_TEST = sys.stdlib_module_names | {"pytest", "_pytest", "__main__"}


def unseen_by_workers(item: pytest.Item) -> list[str]:
    """The dotted names of what is patched now, with `monkeypatch` or `mock.patch`."""
    names = set()
    for target, attribute in _patched(item):
        for module, name in _homes(target):
            if module.partition(".")[0] not in _NOT_UNDER_TEST and not _sent_by_value(module):
                names.add(".".join(filter(None, (module, name, attribute))))
                break
    return sorted(names)


def _patched(item: pytest.Item) -> Iterator[tuple[Any, str]]:
    # A patch in a `with` block is registered nowhere. The search is quick, since it leaves out all that was frozen
    # after collection: of those objects, a decorator's patch and a started one may be active.
    patchers = gc.get_referrers(pytest.MonkeyPatch, mock._patch)
    patchers += getattr(getattr(item, "function", None), "patchings", ())
    patchers += mock._patch._active_patches  # type: ignore[attr-defined]
    for patcher in patchers:
        if type(patcher) is pytest.MonkeyPatch:
            yield from ((target, attribute) for target, attribute, _ in patcher._setattr)
            yield from ((mapping, "") for mapping, _, _ in patcher._setitem if type(mapping) is dict)
        elif type(patcher) is mock._patch and "target" in vars(patcher):
            yield patcher.target, patcher.attribute


def _homes(target: Any) -> Iterator[tuple[str, str]]:
    """The module that holds the target, and its name there. An object that no module holds travels with the case."""
    if isinstance(target, ModuleType):
        yield target.__name__, ""
    elif isinstance(target, type):
        yield target.__module__, target.__qualname__
    elif target is not sys.modules and type(target).__module__ != "os":  # many modules import those two by name
        for module_name, module in list(sys.modules.items()):
            if type(module) is ModuleType:
                yield from ((module_name, name) for name, value in vars(module).items() if value is target)


def _sent_by_value(module: str) -> bool:
    return module in cloudpickle.list_registry_pickle_by_value()
