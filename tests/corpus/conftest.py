import importlib

import pytest

from etsuite.cases.case import Case
from etsuite.cases.catalogue import built_in_modules, cases_in


@pytest.fixture(scope="session")
def families() -> dict[str, list[Case]]:
    """The operator cases, by the module that declares them."""
    names = [name for name in built_in_modules().values() if name.startswith("etsuite.operators.")]
    values = {name.rpartition(".")[2]: vars(importlib.import_module(name)).values() for name in names}
    return {family: [case for value in found for case in cases_in(value)] for family, found in values.items()}


@pytest.fixture(scope="session")
def corpus(families: dict[str, list[Case]]) -> dict[str, Case]:
    return {case.id: case for cases in families.values() for case in cases}
