"""The place from which the names of `etsuite.sketch.graph` were released."""

from etsuite.sketch.graph import *  # noqa: F403
