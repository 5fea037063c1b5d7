"""In a checkout, `pytest --flow X` runs the built-in cases, and plain `pytest` runs tests/."""

from pathlib import Path

pytest_plugins = ["pytester"]


def pytest_configure(config):
    config.option.et_checkout = Path(__file__).parent
