"""The place from which the names of `etsuite.sketch.render` were released."""

from etsuite.sketch.render import *  # noqa: F403
