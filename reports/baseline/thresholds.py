"""How far a figure may move before it counts, as `[tool.etsuite.thresholds]` in pyproject.toml sets it."""

import tomllib
from pathlib import Path
from typing import Annotated

import msgspec

from etsuite.reports.results.record import ReportError
from etsuite.reports.store.toml_tables import read_utf8

_Margin = Annotated[float, msgspec.Meta(ge=0, lt=1e300)]


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With the same seed the inputs are the same, and only the order of sums moves a figure. Another draws others."""

    snr_db: _Margin = 3.0
    snr_db_across_seeds: _Margin = 10.0
    cost_percent: _Margin = 5.0  # the program's size, and metrics of cycles and bytes
    padding_bytes: _Margin = 256.0  # the program's size must also move by more than this
    score_percent: _Margin = 1.0  # any other metric
    percent_across_seeds: _Margin = 10.0  # the least for any metric
    metric_percent: dict[str, _Margin] = {}  # for single metrics, by name


def load_thresholds(folder: Path) -> Thresholds:
    """Read the nearest pyproject.toml that sets thresholds, in the folder or above it."""
    folder = folder.absolute()
    for path in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        if not path.is_file():
            continue
        text = read_utf8(path, "a file that can be read")
        if "etsuite" not in text:
            continue
        try:
            settings = msgspec.convert(tomllib.loads(text), _Project).tool.etsuite
        except tomllib.TOMLDecodeError as error:
            raise ReportError(f"{path}: not valid TOML: {error}. Fix that line.") from None
        except msgspec.ValidationError as error:
            keys = ", ".join(Thresholds.__struct_fields__)
            raise ReportError(f"{path}: {error}. [tool.etsuite.thresholds] has the keys {keys}.") from None
        if settings:
            return settings.thresholds
    return Thresholds()


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    thresholds: Thresholds = Thresholds()


class _Tools(msgspec.Struct, frozen=True):
    etsuite: _Settings | None = None


class _Project(msgspec.Struct):
    tool: _Tools = _Tools()
