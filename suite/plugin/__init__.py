"""The pytest plugin. It loads into every pytest run, so without --flow it only declares its options."""

import functools
from collections.abc import Generator
from types import SimpleNamespace

import pytest

from etsuite.plugin import hooks
from etsuite.plugin.options import add_options


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("etsuite", "testing ExecuTorch backends"))


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    try:
        return (yield)
    except SystemExit as error:  # pytest would exit with that code, which may be 0
        if early_config.known_args_namespace.et_flow is None:
            raise
        raise pytest.UsageError(f"a conftest.py failed to import: it called sys.exit({error.code!r})") from None


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    if config.option.et_flow is not None:
        from etsuite.plugin.startup import start

        start(config)
    elif stray := [arg for arg in map(str, config.invocation_params.args) if arg.partition("=")[0] in _own_flags()]:
        raise pytest.UsageError(f"{stray[0]} needs --flow NAME. `etsuite flows` lists the flows.")


@functools.cache
def _own_flags() -> list[str]:
    """Return the flags of this plugin. A backend's plugin may add others, which need no --flow."""
    flags: list[str] = []
    add_options(SimpleNamespace(addoption=lambda flag, **details: flags.append(flag)))
    return flags
