"""The pytest plugin. It loads into every pytest run, so without --flow it only declares its options."""

import pytest

from etsuite.plugin import hooks
from etsuite.plugin.options import add_options


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("etsuite", "testing ExecuTorch backends"))


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    if config.option.et_flow is not None:
        from etsuite.plugin.startup import start

        start(config)
    elif stray := [arg for arg in map(str, config.invocation_params.args) if arg.startswith("--et-")]:
        raise pytest.UsageError(f"{stray[0]} needs --flow NAME. `etsuite flows` lists the flows.")
