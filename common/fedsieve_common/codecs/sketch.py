"""The scheme `sketch`: the worker trains freely, then rotates, subsamples and quantizes. Each can be left out."""

from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Floats, Octets
from fedsieve_common.codecs.interface import Bytes, Codec, Shapes, UploadKey
from fedsieve_common.codecs.jit import FLOATS, INT, OCTETS, SEED, const, kernel, random_word
from fedsieve_common.codecs.mask import gather, scatter
from fedsieve_common.codecs.per_worker import PerWorkerUplink, per_worker_codec
from fedsieve_common.codecs.quantizer import (
    PLAIN_BITS,
    Coder,
    Float32Coder,
    check_length,
    check_magnitude,
    check_sendable,
    pack,
    unpack,
)
from fedsieve_common.codecs.transforms import aligned, padded, rotate
from fedsieve_common.config.schema import Compression

SPAN = 4096  # the values that share a minimum and a maximum


def sketch_codec(settings: Compression, shapes: Shapes) -> Codec:
    return per_worker_codec(SketchUplink(settings, shapes), shapes)


class SketchUplink(PerWorkerUplink):
    usual_bits = 2  # the paper's

    def __init__(self, settings: Compression, shapes: Shapes) -> None:
        # A sketch of the whole model spends most of its bytes on directions that a compressed broadcast drops, and
        # the two noises multiply. A `keep` set by hand is a share of the model, and gets the paper's sketch as it is.
        super().__init__(settings, shapes, project_first=settings.broadcast and settings.keep is None)

    @property
    def _available(self) -> int:
        return padded(self.length) if self.settings.rotate else self.length

    def _coder(self, bits: int) -> Coder:
        return Float32Coder() if bits == PLAIN_BITS else MinMax(bits)

    def _select(self, update: Floats, count: int, key: UploadKey) -> Floats:
        if self.settings.rotate:
            rotated = aligned(self._available)
            rotated[: self.length] = update
            rotated[self.length :] = 0
            rotate(rotated, key.derive("rotation"), 0, False)
            update = rotated
        if count == update.size:
            return update
        kept = np.empty(count, np.float32)
        gather(update, key.derive("mask"), 1.0, kept)
        return kept

    def _scatter(self, values: Floats, key: UploadKey) -> Floats:
        if values.size == self._available:
            update = np.require(values, requirements="W")
        else:
            update = np.zeros(self._available, np.float32)
            scatter(values, key.derive("mask"), update)
        if self.settings.rotate:
            rotate(update, key.derive("rotation"), 0, True)
        return update[: self.length]


@dataclass(frozen=True)
class MinMax:
    """The probabilistic quantizer of Konečný et al.: 2^bits even levels from the minimum to the maximum.

    The payload is a float32 minimum and maximum for each span, then the packed codes.
    """

    bits: int

    @property
    def error(self) -> float:
        return 9 / (2.0**self.bits - 1) ** 2  # a sixth of the squared spacing, over a span of 7.3 deviations

    def length(self, size: int) -> int:
        return _header(size) + _groups(size) * self.bits

    def encode(self, values: Floats, seed: int, limit: float) -> bytes:
        starts = np.arange(0, values.size, SPAN)
        ranges = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)], axis=1).ravel()
        check_sendable(ranges, limit)
        codes = np.zeros(_groups(values.size), np.uint64)
        round_at_random(values, ranges, 2**self.bits - 1, seed, codes.view(np.uint8))
        packed = np.empty(codes.size * self.bits, np.uint8)
        pack(codes, self.bits, packed)
        return b"".join((ranges.data, packed.data))

    def decode(self, payload: Bytes, size: int, seed: int, limit: float) -> Floats:
        check_length(payload, self.length(size))
        ranges = np.frombuffer(payload, np.float32, _header(size) // 4)
        check_magnitude(ranges, limit)
        codes, values = np.empty(_groups(size), np.uint64), np.empty(size, np.float32)
        unpack(np.frombuffer(payload, np.uint8, offset=ranges.nbytes), self.bits, codes)
        dequantize(codes.view(np.uint8), ranges, 2**self.bits - 1, values)
        return values


def _header(size: int) -> int:
    return 8 * -(-size // SPAN)


def _groups(size: int) -> int:
    return -(-size // 8)


@kernel(const(FLOATS), const(FLOATS), INT, SEED, OCTETS)
def round_at_random(values: Floats, ranges: Floats, top: int, seed: int, codes: Octets) -> None:
    """Rounds without bias. `ranges` holds each span's minimum and maximum in turn; `top` is the highest code."""
    words = np.empty(SPAN // 4, np.uint64)
    draws = words.view(np.uint16)
    for span in range(ranges.size // 2):
        start, low = span * SPAN, np.float64(ranges[2 * span])
        factor = top / (ranges[2 * span + 1] - low) if ranges[2 * span + 1] > low else 0.0
        for i in range(words.size):
            words[i] = random_word(seed, span * words.size + i)
        for i in range(min(SPAN, values.size - start)):
            at = np.uint64(start + i)
            codes[at] = np.int32((values[at] - low) * factor + (draws[i] + 0.5) / 65536)


@kernel(const(OCTETS), const(FLOATS), INT, FLOATS)
def dequantize(codes: Octets, ranges: Floats, top: int, values: Floats) -> None:
    for span in range(ranges.size // 2):
        start, low = span * SPAN, ranges[2 * span]
        step = (ranges[2 * span + 1] - low) / np.float32(top)
        for i in range(min(SPAN, values.size - start)):
            at = np.uint64(start + i)
            values[at] = low + np.float32(codes[at]) * step
