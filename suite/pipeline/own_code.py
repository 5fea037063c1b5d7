"""Tells an exception of etsuite's own from one of a backend or a case."""

import contextlib
from collections.abc import Iterator

from etsuite.flow.progress import Stop
from etsuite.pipeline.root_cause import root_cause


class SuiteError(Exception):
    """etsuite's own code raised the cause of this, and the case cannot go on."""


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """Around code that no backend and no case has a part in."""
    try:
        yield
    except (Stop, SuiteError):
        raise
    except Exception as error:
        raise SuiteError(root_cause(error)) from error
