"""The pytest plugin behind --et-corstone. It loads into every pytest run, so it only declares the flag."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "run ExecuTorch's own Arm tests on etsuite's Ethos-U emulator, in the place of the Corstone simulators"
    parser.getgroup("etsuite").addoption("--et-corstone", action="store_true", help=text)


@pytest.hookimpl(trylast=True)  # after Arm's conftest.py, and before any test module is imported
def pytest_configure(config: pytest.Config) -> None:
    if config.option.et_corstone and not config.option.help:
        from etsuite.flows.arm.in_arm_tests import StandIn

        config.pluginmanager.register(StandIn(), "etsuite-corstone")
