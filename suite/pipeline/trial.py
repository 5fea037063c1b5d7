"""The place from which `Trial` and `Stop` were released. Flows need them too, so they are defined beside `TestFlow`."""

from etsuite.flow.trial import Stop, Trial

__all__ = ["Stop", "Trial"]
