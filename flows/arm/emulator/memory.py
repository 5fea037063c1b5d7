"""The NPU's memory: numbered regions, and the ways in which data is laid out in them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

WEIGHTS, SCRATCH, FAST_SCRATCH, STATE = 0, 1, 2, 5
TABLES = 8  # the on-chip memory that holds lookup tables. A stream can name only regions 0 to 7
TABLES_SIZE = 2048
# The U85 can leave a result on the chip for the next operation. Each place for that is modelled as a region.
ACCUMULATORS = 9
CHAIN_BUFFERS = (10, 11, 12)
BRICK = 16  # channels that lie together in the NHCWB16 format
_REGION_NAMES = {
    WEIGHTS: "the weights",
    SCRATCH: "the scratch memory",
    FAST_SCRATCH: "the fast scratch memory",
    STATE: "the state",
    TABLES: "the on-chip tables",
    ACCUMULATORS: "the accumulators",
    **{region: f"chaining buffer {number}" for number, region in enumerate(CHAIN_BUFFERS)},
}

Shape = tuple[int, int, int]  # rows, columns and channels
Box = tuple[range, range, range]


def region_name(region: int) -> str:
    return _REGION_NAMES.get(region, f"region {region}")


class View:
    """Elements that lie at even steps in a region. They take up bytes between `low` and `high`, which is excluded."""

    def __init__(self, region: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> None:
        self.region, self.address, self.shape, self.strides, self.dtype = region, address, shape, strides, dtype
        self.element_size = int(dtype[1:])
        self.low, self.high = address, address + self.element_size
        for size, stride in zip(shape, strides, strict=True):
            self.low += min(0, (size - 1) * stride)
            self.high += max(0, (size - 1) * stride)

    def __str__(self) -> str:
        return f"bytes {self.low:,} to {self.high - 1:,} of {region_name(self.region)}"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.element_size

    def array(self, buffer: np.ndarray, start: int = 0) -> np.ndarray:
        """Return the elements in a buffer that holds the region from the address `start` on."""
        return np.ndarray(self.shape, self.dtype, buffer.data, self.address - start, self.strides)

    def overlaps(self, other: "View") -> bool:
        if self.region != other.region or self.high <= other.low or other.high <= self.low:
            return False
        start = min(self.low, other.low)
        marks = np.zeros(max(self.high, other.high) - start, np.uint8)
        self.array(marks, start)[...] = ~np.zeros((), self.dtype)
        return bool(other.array(marks, start).any())


def span(region: int, address: int, length: int, dtype: str = "u1") -> View:
    """Return the view of `length` elements in a row."""
    return View(region, address, (length,), (int(dtype[1:]),), dtype)


@dataclass(frozen=True)
class Tile:
    """A rectangle of a feature map, which has an address of its own. Tiles let a rolling buffer wrap around."""

    rows: range
    columns: range
    address: int


@dataclass(frozen=True)
class FeatureMap:
    """A tensor of rows, columns and channels."""

    region: int
    shape: Shape
    dtype: str  # as numpy spells it: "i1"
    zero_point: int
    tiles: tuple[Tile, ...]
    row_stride: int
    column_stride: int
    brick_stride: int | None  # None for the NHWC format, where the channels of a pixel lie together

    @property
    def bits(self) -> int:
        return 8 * int(self.dtype[1:])

    @cached_property
    def parts(self) -> list[tuple[tuple[slice, ...], View]]:
        """The pieces of the whole tensor, each with its place in it."""
        rows, columns, channels = map(range, self.shape)
        return list(self._parts((rows, columns, channels)))

    @cached_property
    def views(self) -> list[View]:
        return [view for _, view in self.parts]

    def views_of(self, box: Box) -> list[View]:
        return [view for _, view in self._parts(box)]

    def _parts(self, box: Box) -> Iterator[tuple[tuple[slice, ...], View]]:
        size = self.bits // 8
        for tile in self.tiles:
            rows, columns = common(box[0], tile.rows), common(box[1], tile.columns)
            if not (rows and columns):
                continue
            address = tile.address + (rows.start - tile.rows.start) * self.row_stride
            address += (columns.start - tile.columns.start) * self.column_stride
            strides = (self.row_stride, self.column_stride, self.brick_stride or 0, size)
            for channels, offset, bricks in self._channel_runs(box[2]):
                place = tuple(slice(part.start, part.stop) for part in (rows, columns, channels))
                shape = (len(rows), len(columns), bricks, len(channels) // bricks)
                yield place, View(self.region, address + offset, shape, strides, self.dtype)

    def _channel_runs(self, channels: range) -> Iterator[tuple[range, int, int]]:
        """Split the channels into runs that lie evenly. Yield each with its offset and its number of bricks."""
        size = self.bits // 8
        if self.brick_stride is None:
            yield channels, channels.start * size, 1
            return
        whole_start = min(channels.start + -channels.start % BRICK, channels.stop)
        whole_stop = max(channels.stop - channels.stop % BRICK, whole_start)
        for start, stop in itertools.pairwise((channels.start, whole_start, whole_stop, channels.stop)):
            if start < stop:
                offset = start // BRICK * self.brick_stride + start % BRICK * size
                yield range(start, stop), offset, max(1, (stop - start) // BRICK)


def packed(region: int, shape: Shape, dtype: str, zero_point: int = 0) -> FeatureMap:
    """Return a feature map that lies without gaps at the start of a region."""
    column_stride = shape[2] * int(dtype[1:])
    tile = Tile(range(shape[0]), range(shape[1]), 0)
    return FeatureMap(region, shape, dtype, zero_point, (tile,), shape[1] * column_stride, column_stride, None)


def common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class Memory:
    """The regions during one call. It knows which bytes nothing has written."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self._data = {region: np.zeros(size, np.uint8) for region, size in sizes.items()}
        self._written = {region: np.zeros(size, np.uint8) for region, size in sizes.items()}  # 0xFF where it is
        self.garbage: int | np.random.Generator = 0  # what a read finds in those bytes: this value, or random ones
        self.unwritten_read: View | None = None  # the last read that met such a byte

    def is_written(self, view: View) -> bool:
        return not (~view.array(self._written[view.region])).any()

    def read(self, view: View) -> np.ndarray:
        values = view.array(self._data[view.region])
        if self.is_written(view):
            return values
        self.unwritten_read = view
        if isinstance(self.garbage, int):
            garbage = np.full(view.size, self.garbage, np.uint8)
        else:
            garbage = self.garbage.integers(0, 256, view.size, np.uint8)
        written = view.array(self._written[view.region])
        return values & written | garbage.view(view.dtype).reshape(view.shape) & ~written

    def write(self, view: View, values: np.ndarray) -> None:
        view.array(self._data[view.region])[...] = values.reshape(view.shape)
        view.array(self._written[view.region])[...] = ~np.zeros((), view.dtype)

    def copy(self, source: View, target: View, taken: Any = ..., put: Any = ...) -> None:
        """Copy bytes. Those that nothing wrote stay so, since a DMA often moves padding along with the data.

        `taken` and `put` are indices into the two views, for a copy of some of their rows.
        """
        for buffers in (self._data, self._written):
            destination = target.array(buffers[target.region])
            destination[put] = source.array(buffers[source.region])[taken].reshape(destination[put].shape)

    def forget(self, view: View) -> None:
        view.array(self._written[view.region])[...] = 0

    def load(self, feature_map: FeatureMap) -> np.ndarray:
        """Return the values of a feature map, less its zero point."""
        values = np.empty(feature_map.shape, np.int64)
        for place, view in feature_map.parts:
            values[place] = self.read(view).reshape(*view.shape[:2], -1)
        values -= feature_map.zero_point
        return values

    def store(self, feature_map: FeatureMap, values: np.ndarray) -> None:
        for place, view in feature_map.parts:
            self.write(view, values[place])
