"""A case: a name, and a lazy way to build a module with its inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from etsuite.reports.results.requirements import parse_goal

if TYPE_CHECKING:
    import torch

    from etsuite.reports.results.record import Direction

Inputs = tuple[Any, ...]
# Called with the backend's and the float model's flat outputs, one list per sample.
Scorer = Callable[[list[list[Any]], list[list[Any]]], Mapping[str, float]]

ZERO_OUTPUT = "zero_output"  # the tag of a case whose right answer is all zeros by design
GENERATED = "generated"  # the tag of a case that nobody declared: a generated network or call
CAME_QUANTIZED = "came_quantized"  # the tag that a case gets if its module has dequantize nodes
STRETCH = "stretch"  # the tag of a case that is a few layers of a deep model
MOST_NAMES = 2  # of one operator, as conv2d and convolution. A case with more `ops` is about several


class Unavailable(Exception):
    """Raised by a case's `build` when this machine lacks a package or a download. The verdict is `unsupported`."""


@dataclass(frozen=True)
class Subject:
    """A built case.

    The samples run in order on one loaded program, so mutated buffers carry over. The first is the export example.
    Quantizers calibrate on `calibration`, or on the samples if it is empty. A sample may end with `Keywords`.

    `methods` names the method that each sample calls, for a program of several. `dynamic_shapes` is then by method.

    `float_model` is what a module that comes quantized was made from. It is called as the module is.
    """

    module: torch.nn.Module
    samples: Sequence[Inputs]
    _: KW_ONLY
    dynamic_shapes: Any = None
    calibration: Sequence[Inputs] = ()
    score: Scorer | None = None
    better: Mapping[str, Direction] = field(default_factory=dict)  # which way each of the score's figures improves
    methods: Sequence[str] = ()
    strict: bool = False  # for a module whose documented export is the strict one
    checks_ir: bool = False  # lower with ExecuTorch's default `EdgeCompileConfig`, unless the flow has its own
    float_model: torch.nn.Module | None = None
    require: Sequence[str] = ()  # of a right program: "accuracy>=0.95"

    def __post_init__(self) -> None:
        if isinstance(self.require, str):
            raise TypeError(f"require= takes a list, such as [{self.require!r}]")
        for requirement in self.require:
            parse_goal(requirement)
        for name, direction in self.better.items():
            if direction not in ("higher", "lower"):
                raise ValueError(f'better[{name!r}] is {direction!r}. It must be "higher" or "lower".')


@dataclass(frozen=True)
class Case:
    """`build` runs in a worker, with torch's global generator seeded from the run's seed and `id`."""

    id: str
    build: Callable[[], Subject]
    _: KW_ONLY
    ops: tuple[str, ...] = ()  # short names of the ATen operators that it is about, for --et-op and the tables
    tags: frozenset[str] = frozenset()
    smoke: bool = True
    timeout: float | None = None  # seconds, for a case that needs more than the flow's limit gives its size


class Cases:
    """Several cases under one name in a collected file. They are listed when pytest collects, not at import."""

    def __init__(self, source: Callable[[], Iterable[Case]]) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Case]:
        return iter(self._source())


def split_id(case_id: str) -> tuple[str, list[str]]:
    """Return the declared case that a generated call starts from, and its choices. Any other id has no choices."""
    start, *labels = case_id.removesuffix("]").split("+")
    if not labels or not case_id.endswith("]"):
        return case_id, []
    return f"{start}]", labels


def case_seed(seed: int, case_id: str) -> int:
    """The same on every flow, machine and run order."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{case_id}".encode()).digest()[:4], "little")
