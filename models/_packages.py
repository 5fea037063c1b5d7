"""Packages that only the model cases need."""

from importlib import import_module
from types import ModuleType

from etsuite.cases.case import Unavailable


def require(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise Unavailable(f'{error.name} is not installed: run `pip install ".[models]"` in the checkout') from error
