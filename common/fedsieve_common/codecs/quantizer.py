"""From float32 values to bit-packed bytes and back: the quantizers, and their kernels."""

import sys
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedsieve_common.arrays import Doubles, Floats, Octets
from fedsieve_common.codecs.interface import Bytes
from fedsieve_common.codecs.jit import (
    DOUBLES,
    ENTRIES,
    FLOATS,
    INT,
    OCTETS,
    WORDS,
    Entries,
    Words,
    const,
    helper,
    kernel,
)
from fedsieve_common.codecs.levels import (
    CELLS,
    PRODUCT_UNIT,
    REACH,
    SUBSETS,
    TRELLIS_CURVES,
    levels,
    scalar_table,
    trellis_tables,
)
from fedsieve_common.codecs.simd import LANES, least, load, pick, splat, store, total, widen
from fedsieve_common.codecs.transforms import LARGEST_BLOCK, aligned, block_count, block_size, padded, rotate
from fedsieve_common.errors import PayloadError

PLAIN_BITS = 32
# The largest magnitude in an upload. Sums of squares of such values stay finite in float32 over any model.
UPLOAD_LIMIT = 1e12
# The same for a broadcast. It is higher because decoding uploads and encoding them again can enlarge a value.
STEP_LIMIT = 1e30
NOT_FINITE = "the update is not finite (NaN, infinity or overflow)"
_CHUNK = 32 * LARGEST_BLOCK  # all stages work on this much at a time, so that it stays in the cache
LOW_BITS = np.uint64(0x0101010101010101)
_GATHER = np.uint64(0x0102040810204080)  # multiplying by it brings the low bit of each byte into the top byte
_SPREAD = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view("<u8")
_MEMORY = 5  # of the trellis's convolutional code, in bits
_STATES = 1 << _MEMORY
_HALF = _STATES // 2
_HIGH_TAPS, _LOW_TAPS = 0o45, 0o10
# The subset of levels, by the last six input bits, the newest lowest.
_SUBSET = np.array(
    [(bits & _HIGH_TAPS).bit_count() % 2 * 2 + (bits & _LOW_TAPS).bit_count() % 2 for bits in range(2 * _STATES)],
    np.uint8,
)


class Coder(Protocol):
    """Turns a vector into bytes of a length that is known beforehand. A scheme chooses the vector."""

    @property
    def bits(self) -> int: ...

    @property
    def error(self) -> float:
        """About what share of the values' squared length its rounding adds."""

    def length(self, size: int) -> int:
        """The number of bytes for `size` values."""

    def encode(self, values: Floats, seed: int, limit: float) -> bytes:
        """The payload of `values`. Raises `PayloadError` rather than return what `decode` would refuse."""

    def decode(self, payload: Bytes, size: int, seed: int, limit: float) -> Floats:
        """The values of a payload. Raises `PayloadError` if its length is wrong, or a float in it exceeds `limit`."""


class Float32Coder:
    """Sends values as they are."""

    bits = PLAIN_BITS
    error = 0.0

    def length(self, size: int) -> int:
        return 4 * size

    def encode(self, values: Floats, seed: int, limit: float) -> bytes:
        check_sendable(values, limit)
        return values.tobytes()

    def decode(self, payload: Bytes, size: int, seed: int, limit: float) -> Floats:
        check_length(payload, self.length(size))
        values = np.frombuffer(payload, np.float32)
        check_magnitude(values, limit)
        return values


def check_sendable(values: Floats, limit: float = sys.float_info.max) -> None:
    """Raises `PayloadError` on values beyond `limit`, so that a worker learns that it has diverged."""
    if not _within(values, limit):
        finite = _within(values, sys.float_info.max)
        raise PayloadError(f"the update has values larger than {limit:.0e}" if finite else NOT_FINITE)


def check_length(payload: Bytes, expected: int) -> None:
    if len(payload) != expected:
        raise PayloadError(f"the payload has {len(payload):,} bytes where {expected:,} are expected")


def check_magnitude(values: Floats, limit: float) -> None:
    if not _within(values, limit):
        raise PayloadError(f"the payload holds a value that is not finite or is larger than {limit:.0e}")


def _within(values: Floats, limit: float) -> bool:
    return -limit <= float(values.min(initial=0)) and float(values.max(initial=0)) <= limit


@dataclass(frozen=True)
class Quantizer:
    """Rotates values, and rounds them to levels that suit a Gaussian.

    The payload is a float32 scale for each block, which makes the result unbiased, and then the packed codes.
    """

    bits: int
    trellis: bool

    @property
    def _uses_trellis(self) -> bool:
        # At 8 bits a level's index would not fit a byte, and the scalar error is 0.00004 already.
        return self.trellis and self.bits <= len(TRELLIS_CURVES)

    @property
    def error(self) -> float:
        return (1.3 if self._uses_trellis else 2.0) / (4.0**self.bits - 1)  # a fit to docs/compression.md's table

    def length(self, size: int) -> int:
        return 4 * block_count(padded(size)) + padded(size) * self.bits // 8

    def encode(self, values: Floats, seed: int, limit: float) -> bytes:
        size = padded(values.size)
        payload = np.empty(self.length(size), np.uint8)
        scales, packed = _split(payload, size)
        deviations, overlaps = np.empty((2, scales.size))
        scratch, code_scratch = aligned(min(size, _CHUNK)), np.empty(min(size, _CHUNK), np.uint8)
        for start in range(0, size, _CHUNK):
            rotated, codes, source = scratch[: size - start], code_scratch[: size - start], values[start:][:_CHUNK]
            blocks = _blocks(start, rotated.size)
            rotated[: source.size] = source
            rotated[source.size :] = 0
            rotate(rotated, seed, start, False)
            if not root_mean_squares(rotated, deviations[blocks]):
                raise PayloadError(NOT_FINITE)
            if self._uses_trellis:
                viterbi_search(rotated, deviations[blocks], *trellis_tables(self.bits), codes, overlaps[blocks])
            elif self.bits <= 2:
                nearest_of_few(rotated, deviations[blocks], levels(self.bits, False), codes, overlaps[blocks])
            else:
                nearest(rotated, deviations[blocks], scalar_table(self.bits), codes, overlaps[blocks])
            pack(codes.view(np.uint64), self.bits, packed[start * self.bits // 8 :])
        # An overlap is above 0.6, unless its block is all zeros or next to it.
        scales[:] = np.minimum(deviations / np.maximum(overlaps, 0.1), np.finfo(np.float32).max)
        check_sendable(scales, limit)
        return payload.tobytes()

    def decode(self, payload: Bytes, size: int, seed: int, limit: float) -> Floats:
        check_length(payload, self.length(size))
        values = aligned(padded(size))
        scales, packed = _split(np.frombuffer(payload, np.uint8), values.size)
        check_magnitude(scales, limit)
        code_scratch = np.empty(min(values.size, _CHUNK) // 8, np.uint64)
        choices = levels(self.bits, self._uses_trellis)
        for start in range(0, values.size, _CHUNK):
            chunk = values[start : start + _CHUNK]
            codes = code_scratch[: chunk.size // 8]
            unpack(packed[start * self.bits // 8 :], self.bits, codes)
            if self._uses_trellis:
                convolutional_encode(codes)
            look_up(codes.view(np.uint8), choices, scales[_blocks(start, chunk.size)], chunk)
            rotate(chunk, seed, start, True)
        return values[:size]


@dataclass(frozen=True)
class ShortCoder:
    """Rounds at random to evenly spaced levels, for vectors too short to fill a block of the rotation.

    The payload is the top half of a float32 that bounds the values, and then `bits` bits for each: at least 2.
    """

    bits: int

    @property
    def _levels(self) -> int:
        """On each side of zero."""
        return (1 << self.bits - 1) - 1

    @property
    def error(self) -> float:
        return 1.5 / self._levels**2  # a sixth of the squared spacing, with the bound at 3 deviations

    def length(self, size: int) -> int:
        return 2 + -(-size * self.bits // 8)

    def encode(self, values: Floats, seed: int, limit: float) -> bytes:
        check_sendable(values, limit / 2)
        head = (-(-int(np.abs(values).max().view(np.uint32)) >> 16)).to_bytes(2, "little")
        scaled = values.astype(np.float64) / (float(self._bound(head)[0]) or 1) * self._levels
        codes = np.floor(scaled + self._levels + np.random.default_rng(seed).random(values.size)).astype(np.uint8)
        planes = np.unpackbits(codes[:, None], axis=1, count=self.bits, bitorder="little")
        return head + np.packbits(planes, bitorder="little").tobytes()

    def decode(self, payload: Bytes, size: int, seed: int, limit: float) -> Floats:
        check_length(payload, self.length(size))
        check_magnitude(bound := self._bound(payload[:2]), limit)
        planes = np.unpackbits(np.frombuffer(payload[2:], np.uint8), count=size * self.bits, bitorder="little")
        codes = np.packbits(planes.reshape(size, self.bits), axis=1, bitorder="little")[:, 0]
        values: Floats = (codes.astype(np.float32) - self._levels) * (bound / np.float32(self._levels))
        return values

    @staticmethod
    def _bound(head: Bytes) -> Floats:
        return np.frombuffer(b"\0\0" + head, "<f4")


def best_coder(bits: int, quantizer: str) -> Coder:
    return Float32Coder() if bits == PLAIN_BITS else Quantizer(bits, trellis=quantizer == "trellis")


def _blocks(start: int, size: int) -> slice:
    return slice(start // LARGEST_BLOCK, block_count(start + size))


def _split(payload: Octets, size: int) -> tuple[Floats, Octets]:
    header = 4 * block_count(size)
    return payload[:header].view(np.float32), payload[header:]


@kernel(const(FLOATS), DOUBLES)
def root_mean_squares(values: Floats, roots: Doubles) -> bool:
    """Finds each block's root mean square, in float64 so that no square overflows. Returns whether all are finite."""
    start = 0
    finite = True
    for block in range(roots.size):
        size = block_size(values.size - start)
        even = odd = widen(splat(0.0))
        for at in range(start, start + size, 2 * LANES):
            a, b = widen(load(values, at)), widen(load(values, at + LANES))
            even, odd = even + a * a, odd + b * b
        roots[block] = np.sqrt(total(even + odd) / size)
        finite &= roots[block] < np.inf
        start += size
    return finite


@helper
def cell_factor(deviation: float) -> np.float32:
    return np.float32(min(CELLS / (2 * REACH) / deviation, 1e38))


@helper
def cell_of(value: np.float32, factor: np.float32) -> np.int16:
    # No value is beyond 64 deviations of its block, so the conversion cannot overflow.
    return min(max(np.int16(value * factor + np.float32(CELLS / 2)), np.int16(0)), np.int16(CELLS - 1))


@kernel(const(FLOATS), const(DOUBLES), const(ENTRIES), OCTETS, DOUBLES)
def nearest(values: Floats, deviations: Doubles, table: Entries, codes: Octets, overlaps: Doubles) -> None:
    """Finds each value's nearest level, in units of its block's deviation, by a table.

    It also finds each block's overlap: the mean of value times level.
    """
    cells = np.empty(LARGEST_BLOCK, np.uint16)
    start = 0
    for block in range(deviations.size):
        size = block_size(values.size - start)
        factor = cell_factor(deviations[block])
        for i in range(size):
            cells[i] = cell_of(values[np.uint64(start + i)], factor)
        overlap = 0
        for i in range(size):
            entry = table[cells[i]]
            codes[np.uint64(start + i)] = entry
            overlap += entry
        overlaps[block] = overlap / (PRODUCT_UNIT * size)
        start += size


@helper
def _as_lanes(levels: Floats) -> Any:
    """The first eight levels, padded with zeros."""
    few = np.empty(LANES, np.float32)
    for i in range(LANES):
        few[i] = levels[i] if i < levels.size else 0
    return load(few, 0)


@kernel(const(FLOATS), const(DOUBLES), const(FLOATS), OCTETS, DOUBLES)
def nearest_of_few(values: Floats, deviations: Doubles, levels: Floats, codes: Octets, overlaps: Doubles) -> None:
    """`nearest` for two or four levels, where comparing takes a third of the time of looking up."""
    choices, words = (
        _as_lanes(levels) * splat(1 / (2 * LARGEST_BLOCK)),
        codes.view(np.uint64),
    )  # the sum cannot overflow
    start = 0
    for block in range(deviations.size):
        size = block_size(values.size - start)
        outer = deviations[block] * (levels[-2] + levels[-1]) / 2
        overlap = splat(0.0)
        for at in range(start, start + size, LANES):
            eight = load(values, at)
            word = _SPREAD[least(eight, splat(0.0))[1]]
            if levels.size == 4:
                word += _SPREAD[least(eight, splat(-outer))[1]] + _SPREAD[least(eight, splat(outer))[1]]
            words[np.uint64(at) // np.uint64(LANES)] = word
            overlap = overlap + eight * pick(choices, codes, at)
        overlaps[block] = total(widen(overlap)) * 2 * LARGEST_BLOCK / (size * max(deviations[block], 1e-300))
        start += size


@kernel(const(OCTETS), const(FLOATS), const(FLOATS), FLOATS)
def look_up(codes: Octets, levels: Floats, scales: Floats, values: Floats) -> None:
    """Sets each value to its code's level times its block's scale."""
    few = _as_lanes(levels)
    start = 0
    for scale in scales:
        size = block_size(values.size - start)
        if levels.size <= LANES:
            choices = few * splat(scale)
            for at in range(start, start + size, LANES):
                store(values, at, pick(choices, codes, at))
        else:
            for i in range(size):
                values[np.uint64(start + i)] = levels[codes[np.uint64(start + i)]] * scale
        start += size


@kernel(const(WORDS), INT, OCTETS)
def pack(codes: Words, bits: int, packed: Octets) -> None:
    """Packs each eight codes, a byte each in one word, into `bits` bytes: their lowest bits first, and so on up."""
    for plane in range(bits):
        for group in range(codes.size):
            spread = (codes[group] >> np.uint64(plane)) & LOW_BITS
            packed[np.uint64(group * bits + plane)] = (spread * _GATHER) >> np.uint64(56)


@kernel(const(OCTETS), INT, WORDS)
def unpack(packed: Octets, bits: int, codes: Words) -> None:
    for group in range(codes.size):
        codes[group] = _SPREAD[packed[np.uint64(group * bits)]]
    for plane in range(1, bits):
        for group in range(codes.size):
            codes[group] |= _SPREAD[packed[np.uint64(group * bits + plane)]] << np.uint64(plane)


@kernel(const(FLOATS), const(DOUBLES), const(FLOATS), const(ENTRIES), OCTETS, DOUBLES)
def viterbi_search(
    values: Floats, deviations: Doubles, errors: Floats, table: Entries, codes: Octets, overlaps: Doubles
) -> None:
    """Trellis-coded quantization (Marcellin and Fischer, 1990): `nearest`, along the path of least squared error.

    There are twice as many levels as codes, dealt in turn to four subsets. A code's lowest bit feeds Ungerboeck's
    32-state convolutional encoder, which names the subset; its other bits pick the level within it. A block holds eight
    interleaved sequences, so that the search fills a vector register. `errors` and `table` go by cell, then subset.
    """
    cells = np.empty(LARGEST_BLOCK, np.uint16)
    turns = np.empty(LARGEST_BLOCK // LANES * _STATES, np.uint8)
    branches = np.empty(LARGEST_BLOCK * SUBSETS, np.float32)
    costs = np.empty(2 * _STATES * LANES, np.float32)
    states = np.empty(LANES, np.int64)
    start = 0
    for block in range(deviations.size):
        size = block_size(values.size - start)
        factor = cell_factor(deviations[block])
        for i in range(size):
            cells[i] = SUBSETS * cell_of(values[np.uint64(start + i)], factor)
        for step in range(size // LANES):
            for lane in range(LANES):
                cell = np.uint64(cells[np.uint64(step * LANES + lane)])
                for subset in range(SUBSETS):
                    branches[np.uint64((step * SUBSETS + subset) * LANES + lane)] = errors[cell + np.uint64(subset)]
        for i in range(_STATES * LANES):
            costs[i] = 0 if i < LANES else 1e30
        for step in range(size // LANES):
            old, new = (step & 1) * _STATES * LANES, (~step & 1) * _STATES * LANES
            for state in range(_HALF):
                # The oldest and the newest bit each change only the subset's high bit.
                subset = _SUBSET[2 * state]
                straight = load(branches, (step * SUBSETS + subset) * LANES)
                crossed = load(branches, (step * SUBSETS + (subset ^ 2)) * LANES)
                low, high = load(costs, old + state * LANES), load(costs, old + (state + _HALF) * LANES)
                even, turns[np.uint64(step * _STATES + 2 * state)] = least(low + straight, high + crossed)
                odd, turns[np.uint64(step * _STATES + 2 * state + 1)] = least(low + crossed, high + straight)
                store(costs, new + 2 * state * LANES, even)
                store(costs, new + (2 * state + 1) * LANES, odd)
        for lane in range(LANES):
            best = lane
            for i in range(lane, _STATES * LANES, LANES):
                if costs[i] < costs[best]:
                    best = i
            states[lane] = best // LANES
        overlap = 0
        for step in range(size // LANES - 1, -1, -1):
            for lane in range(LANES):
                state, at = states[lane], step * LANES + lane
                bits = state | (turns[np.uint64(step * _STATES + state)] >> lane & 1) << _MEMORY
                entry = table[np.uint64(cells[np.uint64(at)] + _SUBSET[np.uint64(bits)])]
                codes[np.uint64(start + at)] = entry | state & 1
                overlap += entry
                states[lane] = bits >> 1
        overlaps[block] = overlap / (PRODUCT_UNIT * size)
        start += size


@kernel(WORDS)
def convolutional_encode(codes: Words) -> None:
    """Turns trellis codes into the indices of their levels, in place and eight to a word."""
    start = 0
    while start < codes.size:
        steps = block_size((codes.size - start) * LANES) // LANES
        one = two = three = four = five = np.uint64(0)
        for step in range(start, start + steps):
            code = codes[np.uint64(step)]
            bit = code & LOW_BITS
            codes[np.uint64(step)] = ((code ^ two ^ five) << np.uint64(1)) | three
            one, two, three, four, five = bit, one, two, three, four
        start += steps
