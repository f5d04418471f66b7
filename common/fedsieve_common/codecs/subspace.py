"""The default scheme, `subspace`: the whole cohort and the broadcast share one random subspace, new each round."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.budget import bits_to_fill, byte_budget, most_that_fit
from fedsieve_common.codecs.interface import (
    Aggregate,
    Codec,
    Distortion,
    Downlink,
    Rate,
    RoundKey,
    Shapes,
    Uplink,
    UploadKey,
    model_size,
)
from fedsieve_common.codecs.quantizer import PLAIN_BITS, STEP_LIMIT, UPLOAD_LIMIT, Coder, ShortCoder, best_coder
from fedsieve_common.codecs.transforms import SMALLEST_BLOCK, Space, add_expansion, check_vector, padded
from fedsieve_common.config.schema import Compression
from fedsieve_common.errors import PayloadError
from fedsieve_common.seeds import derive_seed

# Fewer coordinates would save less than a round's framing costs, and screening needs about this many.
FEWEST_COORDINATES = 2048
_HIGHEST_RATIO = 8192
_FIRST_PLAN_BYTES = 5  # of the first release's plans, which run folders still hold
_MOST_DOUBLINGS = 32


def subspace_codec(settings: Compression, shapes: Shapes) -> Codec:
    formats = SubspaceFormats(settings, model_size(shapes))
    return Codec(SubspaceUplink(formats), SubspaceDownlink(formats), formats)


@dataclass(frozen=True)
class _Format:
    """The subspace's width, and the coders of a half update, a whole update and the broadcast."""

    width: int
    half: Coder
    whole: Coder
    step: Coder

    def upload(self, parts: int) -> Coder:
        return self.whole if parts == 1 else self.half


class SubspaceFormats(Rate):
    """The format of each plan. An empty plan is the ratio that is held, and one of a byte is a rung of `_ladder`."""

    def __init__(self, settings: Compression, size: int) -> None:
        self.size = size
        self._settings = settings
        self._budget = byte_budget(size, settings.held_ratio)
        self._formats = {b"": self._fit(self._budget)}
        if settings.adapts:
            self._formats |= {bytes([rung]): each for rung, each in enumerate(self._ladder())}
            highest = _HIGHEST_RATIO if settings.ratio == "auto" else settings.ratio
            rungs = list(self._formats)[1:]
            self.plans = [plan for plan in rungs if self.distortion(plan).ratio <= highest] or rungs[-1:]
            ratio = max(4 * size / self._budget, PLAIN_BITS / 8)
            self.first_plan = min(self.plans, key=lambda plan: abs(math.log(self.distortion(plan).ratio / ratio)))

    def of(self, plan: bytes) -> _Format:
        if plan in self._formats:
            return self._formats[plan]
        if len(plan) != _FIRST_PLAN_BYTES or plan[0] > _MOST_DOUBLINGS:
            raise PayloadError("the round's compression plan is malformed")
        return self._fit(self._budget * 2 ** plan[0])

    def space(self, key: RoundKey) -> Space:
        return Space(((self.of(key.plan).width, derive_seed(key.seed, "subspace")),))

    def describe(self, plan: bytes) -> str:
        level = self.of(plan)
        return (
            f"subspace: {level.width:,} coordinates for {self.size:,} parameters, "
            f"{level.whole.bits}-bit up, {level.step.bits}-bit down"
        )

    def distortion(self, plan: bytes) -> Distortion:
        level = self.of(plan)
        sent = level.whole.length(level.width) + level.step.length(level.width)
        return Distortion(8 * self.size / sent, level.width / self.size, level.whole.error, level.step.error)

    def _ladder(self) -> Iterator[_Format]:
        """Ever more coordinates at one bit, eight rungs to a doubling; then all of them, at ever more bits.

        Bytes buy coordinates before bits, since projecting adds the more noise.
        """
        widths = (eighths * FEWEST_COORDINATES // 8 << octave for octave in count() for eighths in range(8, 16))
        for width in takewhile(lambda width: width < self.size, widths):
            yield self._rung(width, 1, 1)
        for total in range(2, 17):
            if self.size * (total // 2) >= min(FEWEST_COORDINATES, 4 * self.size):
                yield self._rung(self.size, total // 2, total - total // 2)
        yield self._rung(self.size, PLAIN_BITS, PLAIN_BITS)

    def _rung(self, width: int, up: int, down: int) -> _Format:
        settings = self._settings
        upload, step = (
            ShortCoder(bits)
            if width < SMALLEST_BLOCK and 1 < bits < PLAIN_BITS
            else best_coder(bits, settings.quantizer)
            for bits in (settings.bits or up, (settings.broadcast_bits or down) if settings.broadcast else PLAIN_BITS)
        )
        return _Format(width, upload, upload, step)

    def _fit(self, budget: float) -> _Format:
        """The format of a held ratio: it fills `budget` in each direction, whether an update is whole or in halves."""
        settings = self._settings
        ceiling = padded(max(1, round(self.size * (settings.keep or 1))))
        half_bits = settings.bits or bits_to_fill(budget / 2, ceiling, least=1)
        twice = PLAIN_BITS if half_bits == PLAIN_BITS else min(2 * half_bits, 8)
        step_bits = (settings.broadcast_bits or twice) if settings.broadcast else PLAIN_BITS
        half, whole, step = (
            best_coder(bits, settings.quantizer) for bits in (half_bits, settings.bits or twice, step_bits)
        )
        if settings.keep is None:
            ceiling = most_that_fit(half.length, budget / 2, ceiling)
            if settings.broadcast:
                ceiling = most_that_fit(step.length, budget, ceiling)
        # Folding needs whole runs of 64, which float32 values do not come in by themselves.
        return _Format(min(max(64, ceiling // 64 * 64), self.size), half, whole, step)


@dataclass(frozen=True)
class SubspaceUplink(Uplink):
    """Projects an update onto the round's subspace, and quantizes the coordinates."""

    formats: SubspaceFormats

    def encode(self, update: Floats, key: UploadKey) -> bytes:
        coordinates = self.space(key.round).project(check_vector(update, self.formats.size))
        coder = self.formats.of(key.round.plan).upload(key.parts)
        return coder.encode(coordinates, key.derive("values"), UPLOAD_LIMIT)

    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        level = self.formats.of(key.round.plan)
        return level.upload(key.parts).decode(payload, level.width, key.derive("values"), UPLOAD_LIMIT)

    def size_limit(self, key: UploadKey) -> int:
        level = self.formats.of(key.round.plan)
        return level.upload(key.parts).length(level.width)

    def space(self, key: RoundKey) -> Space:
        return self.formats.space(key)


@dataclass(frozen=True)
class SubspaceDownlink(Downlink):
    """Quantizes the aggregate's coordinates, which each replica expands to the model's size."""

    formats: SubspaceFormats

    def encode(self, aggregate: Aggregate, key: RoundKey) -> bytes:
        coder = self.formats.of(key.plan).step
        return coder.encode(aggregate.coordinates, derive_seed(key.seed, "step"), STEP_LIMIT)

    def apply(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        level = self.formats.of(key.plan)
        step = level.step.decode(payload, level.width, derive_seed(key.seed, "step"), STEP_LIMIT)
        scaled = step if scale == 1 else np.float32(scale) * step
        add_expansion(scaled, derive_seed(key.seed, "subspace"), check_vector(target, self.formats.size))
