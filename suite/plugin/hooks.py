"""The hook that a conftest.py can implement."""

from typing import Any


def pytest_etsuite_flows() -> Any:
    """Return a `TestFlow`, or a list of them, for --flow to choose from."""
