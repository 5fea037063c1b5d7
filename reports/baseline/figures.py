"""The figures of a result: how far each may move, how far it has moved, and which is held from then on.

`[tool.etsuite.thresholds]` in pyproject.toml sets the thresholds.
"""

import math
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from etsuite.reports.results.record import TAKEN, WRONG_NUMBERS, Direction, Figures, ReportError, Result
from etsuite.reports.results.text import count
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


SNR, RATIO, UNEQUAL, SIZE = "snr_db", "bound_ratio", "unequal_elements", "pte_bytes"
ERRORS = (SNR, RATIO, UNEQUAL)  # the figures that say how wrong the numbers are. Each moves by dB
WORST_DB = -300.0
_CEILING_DB = 120.0  # float32 rounding: above it, one last bit moves the figure by tens of dB
_GARBAGE_DB = -20.0  # an error of ten times the signal
_METRIC = "metrics."  # starts the name of a metric, which may itself be called snr_db
_KIND_OF_COST = {"cycles": "cycles_up", "bytes": "bytes_up"}  # by the last word of a metric's name


class Move(NamedTuple):
    """A figure that has moved further than its threshold."""

    name: str
    kind: str
    old: float
    new: float | None

    @property
    def is_cost(self) -> bool:
        return _is_cost(self.name)

    @property
    def in_words(self) -> tuple[str, str]:
        return _in_words(self.name, self.old), _in_words(self.name, self.new)


def figures_of(result: Result, seed: int) -> Figures:
    """Return a result's figures, rounded as a file holds them. `seed` is that of its run."""
    figures = Figures(pte_bytes=result.pte_bytes, seeds=(seed if result.seed is None else result.seed,))
    if result.snr_db is not None and math.isfinite(result.snr_db):
        figures.snr_db = round(result.snr_db, 1)
    if result.verdict in WRONG_NUMBERS and result.bound_ratio and math.isfinite(result.bound_ratio):
        figures.bound_ratio = float(f"{result.bound_ratio:.3g}")
    figures.unequal_elements = result.unequal_elements
    figures.metrics = {name: _rounded(value) for name, value in result.metrics.items() if math.isfinite(value)}
    if result.verdict in TAKEN and result.delegates and (result.delegated_ops or result.cpu_ops):
        figures.delegated_ops, figures.cpu_ops = sum(result.delegated_ops.values()), sum(result.cpu_ops.values())
        figures.not_taken = tuple(sorted(set(result.about).difference(result.taken)))
    return figures


def is_garbage(snr_db: float | None) -> bool:
    """Whether a failure's numbers are too wrong to get worse. Stray memory gives such numbers, and others each time."""
    return snr_db is not None and snr_db <= _GARBAGE_DB


def moves(
    old: Figures, new: Figures, better: Mapping[str, Direction], thresholds: Thresholds, *, alike: bool = True
) -> Iterator[Move]:
    """Yield each of the old figures that has moved or gone. Without `alike`, the margins are those of another seed."""
    now = _by_name(new)
    for name, was in _binding(old).items():
        value = now.get(name)
        if value is None:
            yield Move(name, "figure_lost", was, None)
            continue
        if value == was:
            continue
        improved = _gain(name, was, value, better) > 0
        # What several seeds gave is the worst of them, so one of those seeds alone may well do better.
        same_inputs = set(new.seeds) == set(old.seeds) if improved else set(new.seeds) <= set(old.seeds)
        if _distance(name, was, value) > _margin(name, was, thresholds, alike and same_inputs):
            yield Move(name, "figure_better" if improved else _kind_of_loss(name, better), was, value)


def settle(old: Figures, new: Figures, better: Mapping[str, Direction], thresholds: Thresholds) -> Figures:
    """Return the figures to hold later results to, once `new` is accepted.

    A figure that slipped by less than its threshold keeps its old value, so that many small slips add up.
    """
    if is_garbage(old.snr_db):
        return msgspec.structs.replace(new, snr_db=old.snr_db, bound_ratio=None, unequal_elements=None, seeds=old.seeds)
    moved = {move.name for move in moves(old, new, better, thresholds)}
    same_seeds = set(old.seeds) == set(new.seeds)
    if moved and not same_seeds:
        return new
    held = _by_name(new)
    for name, was in _binding(old).items():
        # The best of many seeds would be a bar that few of them meet.
        if name not in moved and not (same_seeds and _gain(name, was, held[name], better) > 0):
            held[name] = was
    metrics = {name: held[_METRIC + name] for name in new.metrics}
    fields = {name: held.get(name) for name in (*ERRORS, SIZE)}
    return msgspec.structs.replace(new, **fields, metrics=metrics, seeds=old.seeds)


def how_wrong(figures: Figures) -> Figures:
    """Return only those of a failure's figures that say how wrong its numbers are."""
    ratio = _binding(figures).get(RATIO)
    return Figures(
        snr_db=figures.snr_db, bound_ratio=ratio, unequal_elements=figures.unequal_elements, seeds=figures.seeds
    )


def _binding(figures: Figures) -> dict[str, float]:
    """Return the figures that a later result is held to. One element's error counts only where the SNR cannot tell."""
    named = _by_name(figures)
    if figures.snr_db is not None and figures.snr_db < _CEILING_DB:
        named.pop(RATIO, None)
    return named


def _by_name(figures: Figures) -> dict[str, float]:
    named = {_METRIC + name: value for name, value in figures.metrics.items()}
    for name in (*ERRORS, SIZE):
        if getattr(figures, name) is not None:
            named[name] = getattr(figures, name)
    return named


def _unit(name: str) -> str:
    return name.removeprefix(_METRIC).rpartition("_")[2].lower()


def _is_cost(name: str) -> bool:
    return _unit(name) in _KIND_OF_COST


def _direction(name: str, better: Mapping[str, Direction]) -> Direction | None:
    if name == SNR:
        return "higher"
    if name in (RATIO, UNEQUAL, SIZE):
        return "lower"
    if name.removeprefix(_METRIC) in better:
        return better[name.removeprefix(_METRIC)]
    return "lower" if _is_cost(name) else None


def _distance(name: str, old: float, new: float) -> float:
    if name == SNR:
        return abs(min(new, _CEILING_DB) - min(old, _CEILING_DB))
    if name == RATIO:
        return abs(20 * (math.log10(new) - math.log10(old)))
    if name == UNEQUAL:
        return abs(10 * math.log10(new / old))  # the power of an error grows with the count of its elements
    return abs(new - old)


def _gain(name: str, old: float, new: float, better: Mapping[str, Direction]) -> float:
    """How much better the figure is. One with no direction can only get worse."""
    improved = _direction(name, better) == ("higher" if new > old else "lower")
    distance = _distance(name, old, new)
    return distance if improved else -distance


def _margin(name: str, old: float, thresholds: Thresholds, same_inputs: bool) -> float:
    if name in ERRORS:
        return thresholds.snr_db if same_inputs else thresholds.snr_db_across_seeds
    if name == SIZE:
        return max(old * thresholds.cost_percent / 100, thresholds.padding_bytes)
    usual = thresholds.cost_percent if _is_cost(name) else thresholds.score_percent
    percent = thresholds.metric_percent.get(name.removeprefix(_METRIC), usual)
    if same_inputs:
        return abs(old) * percent / 100
    # Other weights compress to another size.
    padding = thresholds.padding_bytes if _unit(name) == "bytes" else 0.0
    return max(abs(old) * max(percent, thresholds.percent_across_seeds) / 100, padding)


def _kind_of_loss(name: str, better: Mapping[str, Direction]) -> str:
    if name in ERRORS:
        return "snr_down"
    if name == SIZE:
        return "size_up"
    direction = _direction(name, better)
    if direction == "lower" and _is_cost(name):
        return _KIND_OF_COST[_unit(name)]
    return "score_worse" if direction else "score_moved"


def _rounded(value: float) -> float:
    return float(value) if value == int(value) else float(f"{value:.6g}")


def _in_words(name: str, value: float | None) -> str:
    label = name.removeprefix(_METRIC)
    if value is None:
        return f"no {label}"
    if name == SNR:
        return f"{value:.1f} dB"
    if name == RATIO:
        return f"an error of {value:.3g} bounds"
    if name == UNEQUAL:
        return count(int(value), "unequal element")
    if name == SIZE:
        return f"{value:,.0f} bytes"
    return f"{value:,.12g} {label}"
