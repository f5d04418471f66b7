"""The default scheme, `subspace`: the whole cohort and the broadcast share one random subspace, new each round."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.budget import bits_to_fill, byte_budget, most_that_fit
from fedsieve_common.codecs.interface import (
    Aggregate,
    Codec,
    Downlink,
    Rate,
    RoundKey,
    Shapes,
    Uplink,
    UploadKey,
    model_size,
)
from fedsieve_common.codecs.quantizer import PLAIN_BITS, STEP_LIMIT, UPLOAD_LIMIT, Coder, best_coder
from fedsieve_common.codecs.transforms import Space, add_expansion, check_vector, padded
from fedsieve_common.config.schema import Compression
from fedsieve_common.errors import PayloadError
from fedsieve_common.seeds import derive_seed

# Bounds on one round's disturbance. The rate is left alone up to the first; past that it rises to meet the second.
_TOLERATED, _SOUGHT = 0.1, 0.05
_MOST_DOUBLINGS = 32
_MOST_SCREENED = 1 << 27  # the floats that a widened subspace may make the coordinator hold: 512 MiB
_SMOOTHING = 0.25  # a round's weight in the running mean, which starts at 0 so that one large first step passes
_LEAST_AGREEMENT = 0.1  # the share of a step's energy that the workers must have in common
_PLAN = struct.Struct("<Bf")


def subspace_codec(settings: Compression, shapes: Shapes) -> Codec:
    formats = SubspaceFormats(settings, model_size(shapes))
    levels = [(level.width, formats.describe(level)) for level in formats.levels]
    return Codec(SubspaceUplink(formats), SubspaceDownlink(formats), AdaptiveRate(levels, shapes, only_agreed=True))


@dataclass(frozen=True)
class _Plan:
    """The state of the adaptive rate, which travels with each broadcast."""

    doublings: int = 0  # how often the byte budget is doubled
    energy: float = 0.0  # the squared length of recent steps

    def to_bytes(self) -> bytes:
        return _PLAN.pack(self.doublings, self.energy) if self.energy else b""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if not data:
            return cls()
        if len(data) != _PLAN.size or data[0] > _MOST_DOUBLINGS or not 0 <= _PLAN.unpack(data)[1] < math.inf:
            raise PayloadError("the round's compression plan is malformed")
        return cls(*_PLAN.unpack(data))


@dataclass(frozen=True)
class _Format:
    """The subspace's width, and the coders of a half update, a whole update and the broadcast."""

    width: int
    half: Coder
    whole: Coder
    step: Coder

    def upload(self, parts: int) -> Coder:
        return self.whole if parts == 1 else self.half


class SubspaceFormats:
    """The format at the configured ratio and, if the rate adapts, at each doubling of the bytes."""

    def __init__(self, settings: Compression, size: int) -> None:
        self.size = size
        self._settings = settings
        budget = byte_budget(size, settings.ratio)
        self.levels = [self._fit(budget)]
        while settings.adapts and self.levels[-1].width < 0.9 * size:
            self.levels.append(self._fit(budget * 2 ** len(self.levels)))

    def in_round(self, key: RoundKey) -> _Format:
        return self.levels[min(_Plan.from_bytes(key.plan).doublings, len(self.levels) - 1)]

    def space(self, key: RoundKey) -> Space:
        return Space(((self.in_round(key).width, derive_seed(key.seed, "subspace")),))

    def describe(self, level: _Format) -> str:
        text = (
            f"subspace: {level.width:,} coordinates for {self.size:,} parameters, "
            f"{level.half.bits}-bit halves up, {level.step.bits}-bit steps down"
        )
        if level is not self.levels[0]:
            text += f"; widened {level.width / self.levels[0].width:.0f}× because the steps are large"
        return text

    def _fit(self, budget: float) -> _Format:
        """The format that fills `budget`. Bytes buy coordinates before bits, since projecting adds the more noise."""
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
        coder = self.formats.in_round(key.round).upload(key.parts)
        return coder.encode(coordinates, key.derive("values"), UPLOAD_LIMIT)

    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        level = self.formats.in_round(key.round)
        return level.upload(key.parts).decode(payload, level.width, key.derive("values"), UPLOAD_LIMIT)

    def size_limit(self, key: UploadKey) -> int:
        level = self.formats.in_round(key.round)
        return level.upload(key.parts).length(level.width)

    def space(self, key: RoundKey) -> Space:
        return self.formats.space(key)


@dataclass(frozen=True)
class SubspaceDownlink(Downlink):
    """Quantizes the aggregate's coordinates, which each replica expands to the model's size."""

    formats: SubspaceFormats

    def encode(self, aggregate: Aggregate, key: RoundKey) -> bytes:
        coder = self.formats.in_round(key).step
        return coder.encode(aggregate.coordinates, derive_seed(key.seed, "step"), STEP_LIMIT)

    def apply(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        level = self.formats.in_round(key)
        step = level.step.decode(payload, level.width, derive_seed(key.seed, "step"), STEP_LIMIT)
        scaled = step if scale == 1 else np.float32(scale) * step
        add_expansion(scaled, derive_seed(key.seed, "subspace"), check_vector(target, self.formats.size))


class AdaptiveRate(Rate):
    """Widens the broadcast's subspace while its noise disturbs the model, and warns where it cannot.

    Expansion adds noise of variance (size / width - 1) × the step's mean square to every weight. In a layer of fan-in
    f, noise of variance v disturbs the outputs by f × v of their own variance. SGD's steps shrink as it converges and
    keep that small. Adam's do not, and then the noise swamps the weights.
    """

    def __init__(self, levels: Sequence[tuple[int, str]], shapes: Shapes, only_agreed: bool) -> None:
        """Takes a width and a description for each doubling of the bytes.

        With `only_agreed`, a step on which the workers do not agree counts as zero, since it holds nothing to protect.
        """
        self._widths, self._descriptions = zip(*levels, strict=True)
        self._size = model_size(shapes)
        self._mean_fan_in = sum(math.prod(shape) * math.prod(shape[1:]) for shape in shapes) / max(1, self._size)
        self._only_agreed = only_agreed

    def next_plan(self, accepted: Sequence[Floats], key: RoundKey, gain: float) -> bytes:
        energy = _Plan.from_bytes(key.plan).energy
        if len(accepted):
            energy = min(energy + _SMOOTHING * (self._step_energy(accepted, gain) - energy), 1e38)
        rows, doublings = sum(map(len, accepted)), 0
        for width, wider in pairwise(self._widths):
            allowed = _SOUGHT if doublings else _TOLERATED
            if self._disturbance(energy, width) <= allowed or rows * wider > _MOST_SCREENED:
                break
            doublings += 1
        return _Plan(doublings, energy).to_bytes()

    def describe(self, key: RoundKey) -> str:
        return str(self._descriptions[self._level(key)])

    def warning(self, key: RoundKey) -> str:
        if self._disturbance(_Plan.from_bytes(key.plan).energy, self._widths[self._level(key)]) <= _TOLERATED:
            return ""
        return "at this rate steps this large lose accuracy, so lower compression.ratio or training.lr"

    def _level(self, key: RoundKey) -> int:
        return min(_Plan.from_bytes(key.plan).doublings, len(self._widths) - 1)

    def _disturbance(self, energy: float, width: int) -> float:
        return max(self._size / width - 1, 0) * energy / max(self._size, 1) * self._mean_fan_in

    def _step_energy(self, accepted: Sequence[Floats], gain: float) -> float:
        """The squared length of the mean update, as the server optimizer will magnify it."""
        workers, (parts, width) = len(accepted), accepted[0].shape
        total, own = np.zeros(width), 0.0
        for halves in accepted:
            update = halves.sum(axis=0)
            total += update
            own += float(np.einsum("i,i", update, update))
        squared = float(np.einsum("i,i", total, total))
        # Among unrelated updates the cross terms make up about sqrt(2 / width) of the square, by chance.
        agreed = workers == 1 or squared - own > squared * max(_LEAST_AGREEMENT, 4 * math.sqrt(2 / width))
        return squared * gain * gain / (workers * parts) ** 2 if agreed or not self._only_agreed else 0.0
