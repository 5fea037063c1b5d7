"""Reads the images and text that a user supplies in place of the built-in ones."""

from __future__ import annotations

import codecs
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from etsuite.models._packages import require

if TYPE_CHECKING:
    from PIL.Image import Image

CALIBRATION = "ETSUITE_CALIBRATION_DATA"
EVALUATION = "ETSUITE_EVALUATION_DATA"

_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_TEXT_SUFFIXES = (".txt",)


def own_images(variable: str) -> list[Path]:
    """The image files in the folder that `variable` names; none if it is unset or the folder has only text."""
    return _files(variable, _IMAGE_SUFFIXES)


def own_texts(variable: str) -> list[str]:
    """The lines of text in the folder that `variable` names; none if it is unset or the folder has only images."""
    files = _files(variable, _TEXT_SUFFIXES)
    texts = [line.strip() for file in files for line in _read_text(file).split("\n") if line.strip()]
    if files and not texts:
        raise ValueError(f"{variable}: the .txt files in {os.environ[variable]} are blank")
    return texts


def read_image(file: Path) -> Image:
    """Upright, in 8-bit RGB."""
    try:
        with require("PIL.Image").open(file) as stored:
            image = require("PIL.ImageOps").exif_transpose(stored)
    except OSError as error:
        raise ValueError(f"cannot read {file} as an image: {error}") from error
    if image.mode.startswith("I;16"):  # convert() would clip it to white
        image = image.convert("I").point(lambda value: value / 257)
    return image.convert("RGB")


def _read_text(file: Path) -> str:
    try:
        utf16 = file.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return file.read_text(encoding="utf-16" if utf16 else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {file} as UTF-8 text: {error}") from error


def _files(variable: str, suffixes: Collection[str]) -> list[Path]:
    if not os.environ.get(variable):
        return []
    folder = Path(os.environ[variable]).expanduser()
    if not folder.is_dir():
        raise ValueError(f"{variable}: {folder} is not a folder")
    usable = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _IMAGE_SUFFIXES + _TEXT_SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not usable:
        raise ValueError(f"{variable}: {folder} holds no images ({' '.join(_IMAGE_SUFFIXES)}) and no .txt files")
    return [path for path in usable if path.suffix.lower() in suffixes]
