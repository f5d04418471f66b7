"""The weights that training left as they were, which a step then keeps its compression noise off.

Two kinds are cheap to describe: whole rows, such as an embedding's, in each round; and single weights that no round
has changed yet, such as pruned ones, whose set only shrinks. docs/protocol.md has the bytes.
"""

import math
from collections.abc import Iterable
from compression import zstd
from typing import NamedTuple

import numpy as np

from fedsieve_common.arrays import Bools, Integers, Octets
from fedsieve_common.codecs.interface import Shapes
from fedsieve_common.errors import PayloadError

_RAW, _ZSTD = b"\0", b"\1"
_NO_BITS: Octets = np.zeros(0, np.uint8)


class Unchanged(NamedTuple):
    """Both are packed bits, the lowest first."""

    rows: Octets  # a bit for each row of each trained tensor; a vector is one row
    pristine: Octets  # a bit for each weight that has never changed; empty if there is none

    def __and__(self, other: Unchanged) -> Unchanged:
        both = self.pristine & other.pristine if self.pristine.size and other.pristine.size else _NO_BITS
        return Unchanged(self.rows & other.rows, both if both.any() else _NO_BITS)


class UnchangedWeights:
    """Finds and codes them, for a model of these shapes.

    Attributes:
        pristine: The weights that no round so far has changed. It is part of the replica.
    """

    def __init__(self, shapes: Shapes, is_tracked: bool) -> None:
        """A scheme that adds no noise has no need to track them."""
        sizes = np.array([math.prod(shape) for shape in shapes], np.int64)
        counts = np.array([shape[0] if len(shape) > 1 else 1 for shape in shapes], np.int64)
        self._size, self._row_count, self._is_tracked = int(sizes.sum()), int(counts.sum()), is_tracked
        self._widths: Integers = np.repeat(sizes // counts, counts)
        self.row_starts: Integers = np.cumsum(self._widths) - self._widths
        self.packed_size = -(-self._size // 8)
        self._row_bytes = -(-self._row_count // 8)
        self.limit = 1 + self._row_bytes + self.packed_size
        self.pristine = _NO_BITS
        self.start()

    def start(self) -> None:
        """Takes every weight to be pristine, as before round 1."""
        self.pristine = _packed(np.ones(self._size, np.bool_)) if self._is_tracked else _NO_BITS

    def find(self, changed: Bools) -> Unchanged:
        """From a mark on each weight that an update changed."""
        rows = ~np.logical_or.reduceat(changed, self.row_starts)
        return Unchanged(_packed(rows), self.pristine & ~_packed(changed) if self.pristine.size else _NO_BITS)

    def encode(self, unchanged: Unchanged | None) -> bytes:
        if unchanged is None or not (unchanged.rows.any() or unchanged.pristine.any()):
            return b""
        lost = self.pristine ^ unchanged.pristine if unchanged.pristine.size else self.pristine
        bits = (unchanged.rows.tobytes() + lost.tobytes()).rstrip(b"\0")
        return min(_RAW + bits, _ZSTD + zstd.compress(bits), key=len)

    def decode(self, payload: bytes) -> Unchanged | None:
        """Raises `PayloadError` on a bad payload."""
        if not payload:
            return None
        size, bits = self._row_bytes + self.pristine.size, payload[1:]
        if payload[:1] == _ZSTD:
            reader = zstd.ZstdDecompressor()
            try:
                bits = reader.decompress(bits, max_length=size + 1)
            except zstd.ZstdError:
                raise PayloadError("its unchanged weights are not valid Zstandard") from None
            if not reader.eof or reader.unused_data:
                raise PayloadError("its unchanged weights have the wrong length")
        if payload[:1] not in (_RAW, _ZSTD) or len(bits) > size:
            raise PayloadError("its unchanged weights have the wrong length")
        rows, lost = np.split(np.frombuffer(bits.ljust(size, b"\0"), np.uint8), [self._row_bytes])
        left = self.pristine & ~lost
        return Unchanged(rows, left if left.any() else _NO_BITS)

    def common(self, payloads: Iterable[bytes]) -> bytes:
        """What all of the updates left unchanged. That tells a site no more than their dense average would."""
        return self.encode(intersection(map(self.decode, payloads)))

    def marks(self, unchanged: Unchanged) -> Bools:
        """A mark on each weight that is unchanged."""
        marks = np.repeat(_unpacked(unchanged.rows, self._row_count), self._widths)
        if unchanged.pristine.size:
            marks |= _unpacked(unchanged.pristine, self._size)
        return marks

    def advance(self, unchanged: Unchanged | None) -> None:
        """Takes note of what a round's step left unchanged."""
        self.pristine = _NO_BITS if unchanged is None else unchanged.pristine


def intersection(parts: Iterable[Unchanged | None]) -> Unchanged | None:
    common = None
    for part in parts:
        if part is None:
            return None
        common = part if common is None else common & part
    return common


def _packed(bits: Bools) -> Octets:
    return np.packbits(bits, bitorder="little")


def _unpacked(packed: Octets, count: int) -> Bools:
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)
