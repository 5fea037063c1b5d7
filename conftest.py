"""In a checkout, `pytest --flow NAME` runs the built-in cases and plain `pytest` runs tests/."""

pytest_plugins = ["pytester"]
