"""Real photographs and English sentences that are already installed, and sounds. Calibration shares none with tests."""

import math
import re
from importlib.resources import files
from pathlib import Path

import torch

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
SAMPLE_RATE = 16_000
_PITCHES = {CALIBRATION: [95.0, 140.0, 230.0], EVALUATION: [110.0, 165.0, 210.0]}  # Hz
_VOWELS = [(730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410)]  # formants, Hz
_FORMANT_WIDTH = 90.0  # Hz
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


def voices(purpose: str) -> list[torch.Tensor]:
    """Return three clips of a synthetic voice that sings vowels. No installed package has recorded speech."""
    return [torch.cat([_vowel(pitch, formants) for formants in _VOWELS]) for pitch in _PITCHES[purpose]]


def _vowel(pitch: float, formants: tuple[int, ...]) -> torch.Tensor:
    """Return a second of the harmonics of a pitch, each as loud as it is near to a formant."""
    seconds = torch.arange(SAMPLE_RATE) / SAMPLE_RATE
    harmonics = pitch * torch.arange(1, 31)[:, None]
    distances = (harmonics - torch.tensor(formants)) / _FORMANT_WIDTH
    loudness = (1 / (1 + distances.square())).sum(dim=1, keepdim=True)
    sound = (loudness * torch.sin(2 * math.pi * harmonics * seconds)).sum(dim=0)
    return 0.1 * sound * torch.sin(math.pi * seconds)
