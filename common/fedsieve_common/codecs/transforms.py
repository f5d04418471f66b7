"""The two seeded linear maps: the projection onto a random subspace, and the random rotation before quantizing."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.jit import FLOATS, INT, SEED, const, helper, kernel, random_word
from fedsieve_common.codecs.simd import LANES, butterflies, flip, load, splat, store
from fedsieve_common.errors import PayloadError

RUN = 64  # values that share a word of signs and stay together; the folded length is a multiple of it
LARGEST_BLOCK = 4096  # stays in the first-level cache
SMALLEST_BLOCK = 256  # shorter rotations are too far from uniform to keep rounding unbiased
_PASSES = 2
# Rational points of the circle need no trigonometry, whose last bit differs between machines.
_HALF_TANGENTS = np.arange(5, 13) / 21
_COSINES = ((1 - _HALF_TANGENTS**2) / (1 + _HALF_TANGENTS**2)).astype(np.float32)
_SINES = (2 * _HALF_TANGENTS / (1 + _HALF_TANGENTS**2)).astype(np.float32)


def check_vector(vector: Floats, size: int) -> Floats:
    """Returns `vector` if it holds `size` float32 values. Kernels check no bounds, so their callers do this."""
    if vector.shape != (size,) or vector.dtype != np.float32:
        raise ValueError(f"expected {size:,} float32 values, not {vector.dtype} of shape {vector.shape}")
    return vector


@dataclass(frozen=True)
class Space:
    """A subspace of the model's weights: what is left after each of `projections`, a width and a seed, in turn.

    With no projections it is the model's whole space.
    """

    projections: tuple[tuple[int, int], ...] = ()

    def project(self, vector: Floats) -> Floats:
        """The coordinates in this space of a vector of the model's size."""
        for width, seed in self.projections:
            vector = project(vector, width, seed)
        return vector

    def project_keeping_length(self, vector: Floats) -> Floats:
        """`project`, scaled to the vector's own length. That changes little, unless it hides from this space."""
        seen = self.project(vector)
        length, seen_length = (math.sqrt(np.einsum("i,i", each, each, dtype=np.float64)) for each in (vector, seen))
        if length > 1e3 * seen_length:
            raise PayloadError("the update lies outside the space that is screened")
        return seen * np.float32(length / seen_length) if length else seen

    def add_expansion(self, coordinates: Floats, target: Floats, scale: float) -> None:
        """Adds to `target`, which has the model's size, `scale` times the vector that `coordinates` stand for."""
        vector = np.float32(scale) * coordinates
        lengths = [target.size, *(width for width, _ in self.projections)]
        for length, (_, seed) in reversed(list(zip(lengths, self.projections, strict=False))):
            expanded = np.zeros(length, np.float32)
            add_expansion(vector, seed, expanded)
            vector = expanded
        target += vector


def project(vector: Floats, width: int, seed: int) -> Floats:
    """The coordinates of `vector` in a seeded subspace. `width` is a multiple of 64, or else the vector's size."""
    folded = np.zeros(_whole_runs(width), np.float32)
    fold(vector, seed, folded, False)
    return folded[:width]


def add_expansion(coordinates: Floats, seed: int, target: Floats) -> None:
    """Adds an unbiased estimate of the vector that was projected."""
    spare = _whole_runs(coordinates.size) - coordinates.size
    fold(np.pad(coordinates, (0, spare)) if spare else coordinates, seed, target, True)


def _whole_runs(width: int) -> int:
    return max(1, -(-width // RUN)) * RUN


@helper
def _shift(seed: int, row: int, width: int) -> int:
    return 0 if row == 0 else RUN * int((random_word(seed, -row) >> np.uint64(1)) % np.uint64(width // RUN))


@helper
def _sign(signs: np.uint64, bit: int) -> np.float32:
    return np.float32(-1.0 if (signs >> np.uint64(bit)) & np.uint64(1) else 1.0)


@kernel(const(FLOATS), SEED, FLOATS, INT)
def fold(source: Floats, seed: int, target: Floats, inverse: bool) -> None:
    """Adds to `target` the projection of `source`, or with `inverse` its expansion, which is the transpose.

    The vector is cut into rows, which get random signs and cyclic shifts and are summed. That is what remains of signs,
    a Walsh-Hadamard transform and subsampling once the discarded outputs are not computed.
    """
    size, width = (target.size, source.size) if inverse else (source.size, target.size)
    for start in range(0, size, width):
        column = np.int64(_shift(seed, start // width, width))
        for at in range(start, min(start + width, size), RUN):
            signs = random_word(seed, at // RUN)
            of, to = (column, at) if inverse else (at, column)
            if at + RUN <= size:
                for byte in range(RUN // LANES):
                    signed = flip(load(source, of + LANES * byte), signs, byte)
                    store(target, to + LANES * byte, load(target, to + LANES * byte) + signed)
            else:
                for bit in range(size - at):
                    target[to + bit] += _sign(signs, bit) * source[of + bit]
            column = column + RUN if column + RUN < width else np.int64(0)


def padded(size: int) -> int:
    """`size` rounded up to whole blocks."""
    return -(-size // SMALLEST_BLOCK) * SMALLEST_BLOCK


def aligned(size: int) -> Floats:
    """An empty vector that starts a cache line. NumPy's own may not, which slows a rotation by a fifth."""
    room = np.empty(size + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:size]


def block_count(size: int) -> int:
    """The number of blocks in a padded size."""
    return size // LARGEST_BLOCK + (size % LARGEST_BLOCK).bit_count()


@helper
def block_size(remaining: int) -> int:
    """The size of the next block: as many of 4,096 values as fit, then falling powers of two down to 256."""
    size = LARGEST_BLOCK
    while size > remaining:
        size //= 2
    return size


@helper
def _short_strides(values: Floats, start: int, size: int, seed: int, counter: int, inverse: bool) -> None:
    """Applies the signs, the strides from 1 to 8, and the whole transform's scale."""
    scale = splat(np.sqrt(2 / size))
    cosine, sine = load(_COSINES, 0) * scale, load(_SINES, 0) * scale
    for run in range(size // 64):
        signs = random_word(seed, counter + _PASSES * run)
        if inverse:
            for pair in range(4):
                at = start + 64 * run + 2 * LANES * pair
                a, b = load(values, at), load(values, at + LANES)
                store(values, at, flip(butterflies(cosine * a + sine * b), signs, 2 * pair))
                store(values, at + LANES, flip(butterflies(sine * a - cosine * b), signs, 2 * pair + 1))
        else:
            for pair in range(4):
                at = start + 64 * run + 2 * LANES * pair
                a = butterflies(flip(load(values, at), signs, 2 * pair))
                b = butterflies(flip(load(values, at + LANES), signs, 2 * pair + 1))
                store(values, at, cosine * a + sine * b)
                store(values, at + LANES, sine * a - cosine * b)


@helper
def _four(a: Any, b: Any, c: Any, d: Any) -> Any:
    a, b, c, d = a + b, a - b, c + d, c - d
    return a + c, b + d, a - c, b - d


@helper
def _load_four(values: Floats, at: int, stride: int) -> Any:
    return _four(
        load(values, at), load(values, at + stride), load(values, at + 2 * stride), load(values, at + 3 * stride)
    )


@helper
def _store_four(values: Floats, at: int, stride: int, four: Any) -> None:
    for i in range(4):
        store(values, at + i * stride, four[i])


@helper
def _sweep(values: Floats, at: int, stride: int) -> None:
    a, b = _load_four(values, at, stride), _load_four(values, at + 4 * stride, stride)
    c, d = _load_four(values, at + 8 * stride, stride), _load_four(values, at + 12 * stride, stride)
    for i in range(4):
        _store_four(values, at + i * stride, 4 * stride, _four(a[i], b[i], c[i], d[i]))


@helper
def _long_strides(values: Floats, start: int, size: int) -> None:
    """Applies the strides from 16 up, four to a sweep where the block is long enough."""
    for group in range(start, start + size, 256):
        for at in (group, group + LANES):
            _sweep(values, at, 16)
    if size == LARGEST_BLOCK:
        for at in range(start, start + 256, LANES):
            _sweep(values, at, 256)
        return
    stride = 256
    while stride < size:
        for index in range(0, size // 2, LANES):
            at = start + 2 * index - (index & (stride - 1))
            a, b = load(values, at), load(values, at + stride)
            store(values, at, a + b)
            store(values, at + stride, a - b)
        stride *= 2


@kernel(FLOATS, SEED, INT, INT)
def rotate(values: Floats, seed: int, offset: int, inverse: bool) -> None:
    """Rotates each block in place. `values` is the part of its vector that starts at `offset`.

    The rotation is two passes of random signs and a Walsh-Hadamard transform. After one plain pass a spike is flat, and
    after two its values lie on a coarse lattice; rounding either is biased. So the stage of stride 8 turns each pair by
    one of eight unrelated angles instead of 45°.
    """
    start = 0
    while start < values.size:
        size = block_size(values.size - start)
        for turn in range(2 * _PASSES):
            step = 2 * _PASSES - 1 - turn if inverse else turn
            if step % 2:
                _long_strides(values, start, size)
            else:
                _short_strides(values, start, size, seed, _PASSES * ((offset + start) // 64) + step // 2, inverse)
        start += size
