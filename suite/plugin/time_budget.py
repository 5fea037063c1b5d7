"""--et-minutes, in a process that runs cases."""

import time
from collections.abc import Callable

import pytest

from etsuite.plugin.execution import SLOT
from etsuite.plugin.messages import LeftOut, Message


class TimeBudget:
    """Starts no case after the time is over. One that is running goes on to its end."""

    def __init__(self, seconds: float, send: Callable[[Message], None]) -> None:
        self._ends = time.monotonic() + seconds
        self._send = send

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if SLOT not in item.stash or time.monotonic() < self._ends:
            return None
        self._send(LeftOut(item.stash[SLOT].key))
        return True
