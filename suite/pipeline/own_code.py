"""Marks etsuite's own work. Neither its exceptions nor its time are put down to a backend or a case."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from etsuite.flow.progress import Stop
from etsuite.pipeline.root_cause import root_cause

_TELL: ContextVar[Callable[[bool], None]] = ContextVar("tell", default=lambda in_own_work: None)


class SuiteError(Exception):
    """etsuite's own code raised the cause of this, and the case cannot go on."""


@contextlib.contextmanager
def telling_of_own_work(tell: Callable[[bool], None]) -> Iterator[None]:
    """Call `tell` with True when own work begins, and with False when it ends."""
    token = _TELL.set(tell)
    try:
        yield
    finally:
        _TELL.reset(token)


@contextlib.contextmanager
def own_time() -> Iterator[None]:
    """Around work that a user's own script would not do. It does not count against the case's time limit."""
    tell = _TELL.get()
    tell(True)
    try:
        with telling_of_own_work(lambda in_own_work: None):
            yield
    finally:
        tell(False)


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """Around code that no backend and no case has a part in."""
    try:
        with own_time():
            yield
    except (Stop, SuiteError):
        raise
    except Exception as error:
        raise SuiteError(root_cause(error)) from error
