"""Real photographs and English sentences that are already installed. Calibration and evaluation share none."""

import re
from importlib.resources import files
from pathlib import Path

from etsuite.models._own_data import CALIBRATION, EVALUATION
from etsuite.models._packages import require

_PHOTOGRAPHS = {
    CALIBRATION: {
        "skimage.data": ["astronaut.png", "brick.png", "camera.png", "hubble_deep_field.jpg", "motorcycle_left.png"],
        "sklearn.datasets.images": ["china.jpg"],
    },
    EVALUATION: {
        "skimage.data": ["chelsea.png", "clock_motion.png", "coffee.png", "coins.png", "rocket.jpg"],
        "sklearn.datasets.images": ["flower.jpg"],
    },
}
_SENTENCES_PER_SET = 8
# From 8 to 25 plain words, which leaves out code, grammar rules and tables.
_SENTENCE = re.compile(r"(?<=\. )[A-Z][a-z]+(?:,? [A-Za-z]+){7,24}\.(?= )")


def photographs(purpose: str) -> list[Path]:
    return [
        Path(str(files(require(package)) / name)) for package, names in _PHOTOGRAPHS[purpose].items() for name in names
    ]


def sentences(purpose: str) -> list[str]:
    """Spread evenly over the language reference that Python's `help()` shows."""
    from pydoc_data.topics import topics

    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(_SENTENCE.findall(prose)))
    half = found[0::2] if purpose == CALIBRATION else found[1::2]
    return half[:: len(half) // _SENTENCES_PER_SET][:_SENTENCES_PER_SET]
