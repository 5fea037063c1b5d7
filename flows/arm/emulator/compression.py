"""Decompresses a stream of weights.

The stream is a row of slices, read from the lowest bit on. Each slice has a header, maybe a new palette, and chunks.
A weight is an index into the palette, or a direct value past its end. Indices are Golomb-Rice codes: a chunk holds
the quotients of up to twelve in unary, and the next chunk their remainders. A slice may alternate weights with runs
of zeros, whose lengths are coded likewise.

The U85 also has a fast decoder, whose stream is a header and then a field of one width for each weight.

Vela's own decoder is not used, since it ends the process on a damaged stream.
"""

from dataclasses import dataclass, field

import numpy as np

from etsuite.flows.arm.emulator.errors import IllegalProgram

_NO_RUNS, _END = 6, 7  # in the place of the runs' divisor
_UNCOMPRESSED = 7  # in the place of the weights' divisor
_CHUNK = 12  # unary positions in a chunk
_LEAD = 8  # how far the weights may get ahead of the runs
_MAX_INDEX = 511
_FAST_HEADER = 32  # bytes. The stream is a multiple of that too


class _Bits:
    def __init__(self, data: bytes) -> None:
        self.data, self.end, self.position = data, 8 * len(data), 0
        padded = np.frombuffer(data + bytes(4), np.uint8)
        self._windows: np.ndarray = np.ndarray((len(data) + 1,), "<u4", padded.data, 0, (1,))

    def take(self, count: int) -> int:
        start = self.position
        self.position += count
        if self.position > self.end:
            raise IllegalProgram("they end in the middle of a slice")
        return int.from_bytes(self.data[start >> 3 : (start >> 3) + 4], "little") >> (start & 7) & (1 << count) - 1

    def fields(self, starts: list[int], counts: list[int], width: int) -> np.ndarray:
        """Return the fields of several rows. Each row has a first bit, and a number of fields of this width."""
        repeats = np.array(counts)
        earlier = np.cumsum(repeats) - repeats
        positions = np.repeat(np.array(starts) - earlier * width, repeats) + np.arange(repeats.sum()) * width
        return self._windows[positions >> 3] >> (positions & 7) & (1 << width) - 1


@dataclass
class _Codes:
    """The Golomb-Rice codes of one slice, as its chunks are read: those of the weights, or those of the runs."""

    wanted: int
    remainder_bits: int
    found: int = 0  # quotients
    complete: int = 0  # codes whose remainder has been passed too
    unary: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def pass_remainders(self, bits: _Bits, found: int) -> None:
        """Note where the remainders of the first `found` codes lie, and step over them."""
        count = min(found, self.wanted) - self.complete
        self.starts.append(bits.position)
        self.counts.append(count)
        self.complete += count
        bits.position += count * self.remainder_bits

    def values(self, bits: _Bits, steps: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the codes. Each unary position adds its step to a quotient, and some positions end that quotient."""
        quotients = np.diff(np.cumsum(steps)[ends.ravel()][: self.wanted], prepend=0)
        return (quotients << self.remainder_bits) + bits.fields(self.starts, self.counts, self.remainder_bits)


def decompress(data: bytes, limit: int) -> np.ndarray:
    """Return the weights in a stream. It is refused as soon as it is seen to hold more than `limit`."""
    bits, slices = _Bits(data), [np.zeros(0, np.int16)]
    palette = None
    while bits.position < bits.end:
        run_bits = bits.take(3)
        if run_bits == _END:
            bits.position += -bits.position % 8
            palette = None
            continue
        count, weight_bits, truncated, has_palette = bits.take(15) + 1, bits.take(3), bits.take(1), bits.take(1)
        if has_palette:
            palette, plain_bits = _read_palette(bits)
        if palette is None or run_bits in (4, 5) or weight_bits == 6:
            raise IllegalProgram("a slice has an impossible header")
        is_plain = weight_bits == _UNCOMPRESSED
        weights = _Codes(count, plain_bits if is_plain else weight_bits)
        # Only a slice with a new palette can start with a run.
        runs = _Codes(0 if run_bits == _NO_RUNS else count + has_palette, run_bits)
        indices, lengths = _read_chunks(bits, weights, runs, is_plain, bool(truncated))
        if indices.max() > _MAX_INDEX:
            raise IllegalProgram("one of them has more than nine bits")
        limit -= count + int(lengths.sum())
        if limit < 0:
            raise IllegalProgram("there are more than it needs")
        slices.append(_with_zeros(palette[indices], lengths))
    return np.concatenate(slices)


def decompress_exactly(data: bytes, count: int) -> np.ndarray:
    """Return the weights in a stream, which must hold just so many."""
    values = decompress(data, count)
    if len(values) < count:
        raise IllegalProgram("there are fewer than it needs")
    return values


def unpack_fast(data: bytes, count: int) -> np.ndarray:
    """Return the weights in a stream for the fast decoder, which must hold just so many.

    Each is a byte with an offset, or an index of four or two bits into the header's palette.
    """
    header, fields = int.from_bytes(data[:_FAST_HEADER], "little"), np.frombuffer(data[_FAST_HEADER:], np.uint8)
    is_raw, has_small_palette = header & 1, header & 2
    if is_raw and has_small_palette:
        raise IllegalProgram("they have an impossible header")
    width = 8 if is_raw else 2 if has_small_palette else 4
    spare_bits = 8 * len(fields) - count * width
    if not 0 <= spare_bits < 8 * _FAST_HEADER:
        raise IllegalProgram(f"there are {'fewer' if spare_bits < 0 else 'more'} than it needs")
    if is_raw:
        offset = int.from_bytes(data[13:14], signed=True)
        return fields[:count].view(np.int8).astype(np.int16) - offset
    palette = _with_signs(np.array([header >> 112 + 9 * entry & 511 for entry in range(16)], np.int16))
    indices = fields[:, None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return palette[indices.ravel()[:count]]


def _with_signs(codes: np.ndarray) -> np.ndarray:
    """The lowest bit of a code is the sign."""
    return np.where(codes & 1, -(codes >> 1), codes >> 1)


def _read_palette(bits: _Bits) -> tuple[np.ndarray, int]:
    """Return the weight that each index stands for, and how many bits an uncompressed index has."""
    offset, size, entry_bits = bits.take(5), bits.take(5), bits.take(3) + 2
    entries = [bits.take(entry_bits) for _ in range(size + 1 if size else 0)]
    codes = np.array([*entries, *range(offset, offset + _MAX_INDEX + 1)], np.int16)
    return _with_signs(codes), size.bit_length() if size else entry_bits


def _read_chunks(
    bits: _Bits, weights: _Codes, runs: _Codes, is_plain: bool, truncated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a slice's weights, and the lengths of its runs."""
    width = 8 if is_plain and weights.remainder_bits > 5 else _CHUNK
    run_width = 8 if runs.remainder_bits == 3 else _CHUNK
    second_bits = []
    while weights.complete < weights.wanted or runs.complete < runs.wanted:
        earlier_weights, earlier_runs = weights.found, runs.found
        lead = earlier_weights - earlier_runs if runs.wanted else 0
        has_weights = earlier_weights < weights.wanted and lead < _LEAD
        has_runs = earlier_runs < runs.wanted and lead >= 0
        first = bits.take(_CHUNK) if has_weights and not is_plain else 0
        if has_runs:
            unary = bits.take(run_width)
            runs.unary.append(unary)
            runs.found += run_width - unary.bit_count()
        if has_weights:
            # A position that has its first bit set has a second. With both set, the quotient goes on past it.
            second = bits.take(first.bit_count())
            weights.unary.append(first)
            second_bits.append(second)
            weights.found += width if truncated else width - second.bit_count()
        weights.pass_remainders(bits, earlier_weights)
        if runs.wanted:
            runs.pass_remainders(bits, earlier_runs)
    bits.take(0)  # the last remainders must lie inside the stream

    firsts = _unpack(weights.unary, width)
    seconds = np.array(second_bits, np.int16)[:, None] >> (np.cumsum(firsts, 1, np.int16) - firsts) & firsts
    indices = weights.values(bits, firsts + seconds, (seconds == 0) | truncated)
    if not runs.wanted:
        return indices, np.zeros(0, np.int64)
    ones = _unpack(runs.unary, run_width)
    return indices, runs.values(bits, ones, ones == 0)


def _unpack(words: list[int], width: int) -> np.ndarray:
    return np.array(words, np.int16)[:, None] >> np.arange(width, dtype=np.int16) & 1


def _with_zeros(weights: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Put a run of zeros after each weight. If there is one more run than weights, it comes first."""
    if not len(lengths):
        return weights
    if len(lengths) == len(weights):
        lengths = np.concatenate([[0], lengths])
    values = np.zeros(len(weights) + lengths.sum(), np.int16)
    values[np.cumsum(lengths[:-1]) + np.arange(len(weights))] = weights
    return values
