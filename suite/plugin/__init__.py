"""The pytest plugin. It loads into every pytest run, so without --flow it only declares its options."""

import contextlib
import functools
from collections.abc import Generator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest

from etsuite.plugin.options import add_options

if TYPE_CHECKING:
    from etsuite.flow.exits import Guard


class _Hooks:
    """The hook that a conftest.py can implement."""

    def pytest_etsuite_flows(self) -> Any:
        """Return a `TestFlow`, or a list of them, for --flow to choose from."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("etsuite", "testing ExecuTorch backends"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Prepare for the user's code, of which a conftest.py is the first to run."""
    option = early_config.known_args_namespace
    if option.et_flow is None:
        return (yield)
    from etsuite.flow.exits import guarding_exit

    if option.et_coverage or option.et_changed:
        from etsuite.reach.reads import watch_reads

        watch_reads()
    cleanups = contextlib.ExitStack()
    early_config.add_cleanup(cleanups.close)
    early_config.pluginmanager.register(_StatusKeeper(cleanups.enter_context(guarding_exit())))
    try:
        return (yield)
    except BaseException as error:
        cleanups.close()  # pytest runs no cleanup if a conftest.py fails
        if isinstance(error, SystemExit):  # pytest would exit with that code, which may be 0
            raise pytest.UsageError(f"a conftest.py failed to import: it called sys.exit({error.code!r})") from None
        raise


class _StatusKeeper:
    """Tells the guard of the exit status how the session has ended."""

    def __init__(self, guard: "Guard") -> None:
        self._guard = guard

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._guard.status = int(session.exitstatus)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.option.help:
        return
    if config.option.et_flow is not None:
        from etsuite.plugin.startup import start

        start(config)
        return
    for argument in map(str, config.invocation_params.args):
        if argument.partition("=")[0] in _own_flags():
            raise pytest.UsageError(f"{argument} needs --flow NAME. `etsuite flows` lists the flows.")


@functools.cache
def _own_flags() -> list[str]:
    """Return the flags of this plugin. A backend's plugin may add others, which need no --flow."""
    flags: list[str] = []
    add_options(SimpleNamespace(addoption=lambda flag, **details: flags.append(flag)))
    return flags
