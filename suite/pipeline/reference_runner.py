"""The place from which `run_in_eager` was released. Runners need it, so it is defined beside them."""

from etsuite.flow.runners import run_in_eager

__all__ = ["run_in_eager"]
