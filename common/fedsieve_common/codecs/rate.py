"""When projecting onto a subspace costs accuracy, and how far to widen it.

Unfolding adds noise of variance (size / width - 1) × the step's mean square to every weight. In a layer of fan-in f,
noise of variance v disturbs the outputs by f × v of their own variance. SGD's steps shrink as it converges and keep
that small. Adam's do not, and then the noise swamps the weights.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Shapes
from fedsieve_common.errors import PayloadError

# Disturbance in one round. The rate is left alone up to the first; past that it rises until it meets the second.
TOLERATED, SOUGHT = 0.1, 0.05
MOST_DOUBLINGS = 32
_NEWEST = 0.25  # weight of a round in the running mean, which starts at 0 so that one large first step passes
_LEAST_AGREEMENT = 0.1  # share of the step's energy that the workers must have in common
_PLAN = struct.Struct("<Bf")


@dataclass(frozen=True)
class Plan:
    doublings: int = 0  # of the byte budget
    energy: float = 0.0  # squared length of recent steps

    def to_bytes(self) -> bytes:
        return _PLAN.pack(self.doublings, self.energy) if self.energy else b""

    @classmethod
    def from_bytes(cls, data: bytes) -> Plan:
        if not data:
            return cls()
        if len(data) != _PLAN.size or data[0] > MOST_DOUBLINGS or not 0 <= _PLAN.unpack(data)[1] < math.inf:
            raise PayloadError("the round's compression plan is malformed")
        return cls(*_PLAN.unpack(data))


def mean_fan_in(shapes: Shapes) -> float:
    """Over all parameters."""
    weighted = sum(math.prod(shape) * math.prod(shape[1:]) for shape in shapes)
    return weighted / max(1, sum(math.prod(shape) for shape in shapes))


def disturbance(energy: float, size: int, width: int, fan_in: float) -> float:
    return max(size / width - 1, 0) * energy / max(size, 1) * fan_in


def warning(disturbance: float) -> str:
    mend = "; WARNING: at this rate steps this large lose accuracy, so lower compression.ratio or training.lr"
    return mend if disturbance > TOLERATED else ""


def recent_energy(accepted: Sequence[Floats], gain: float, before: float, only_agreed: bool) -> float:
    """With `only_agreed`, a step on which the workers do not agree counts as zero: it holds nothing to protect."""
    if not (workers := len(accepted)):
        return before
    parts, width = accepted[0].shape
    total = np.zeros(width)
    own = 0.0
    for halves in accepted:
        update = halves.sum(axis=0)
        total += update
        own += float(np.einsum("i,i", update, update))
    squared = float(np.einsum("i,i", total, total))
    # Among unrelated updates the cross terms make up about sqrt(2 / width) of the square, by chance.
    agreed = workers == 1 or squared - own > squared * max(_LEAST_AGREEMENT, 4 * math.sqrt(2 / width))
    energy = squared * gain * gain / (workers * parts) ** 2 if agreed or not only_agreed else 0.0
    return min(before + _NEWEST * (energy - before), 1e38)
