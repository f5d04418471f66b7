"""The scheme `mask`: the worker trains only the coordinates that a seeded mask selects.

The vector is cut into as many strata as values are kept, and one value is drawn from each. Lengths of strata differ by
at most one, the longer ones first.
"""

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Codec, Shapes
from fedsieve_common.codecs.jit import FLOATS, REAL, SEED, const, helper, kernel, random_word
from fedsieve_common.codecs.per_worker import StructuredUplink, per_worker_codec
from fedsieve_common.config.schema import Compression


def mask_codec(settings: Compression, shapes: Shapes) -> Codec:
    return per_worker_codec(MaskUplink(settings, shapes), shapes)


class MaskUplink(StructuredUplink):
    def _restrict(self, change: Floats, count: int, seed: int, gain: float) -> Floats:
        kept = np.empty(count, np.float32)
        gather(change, seed, gain, kept)
        return kept

    def _add(self, values: Floats, seed: int, target: Floats) -> None:
        scatter(values, seed, target)


@helper
def _drawn(seed: int, stratum: int, length: int, longer: int) -> np.uint64:
    start = stratum * length + min(stratum, longer)
    fraction = random_word(seed, stratum) >> np.uint64(32)
    return np.uint64(start) + (fraction * np.uint64(length + (stratum < longer)) >> np.uint64(32))


@kernel(const(FLOATS), SEED, REAL, FLOATS)
def gather(vector: Floats, seed: int, gain: float, kept: Floats) -> None:
    """Takes the drawn values, each times its stratum's length to the power `gain`. 1 makes `scatter` unbiased."""
    length, longer = divmod(vector.size, kept.size)
    short, long = np.float32(length**gain), np.float32((length + 1) ** gain)
    for stratum in range(kept.size):
        kept[stratum] = vector[_drawn(seed, stratum, length, longer)] * (long if stratum < longer else short)


@kernel(const(FLOATS), SEED, FLOATS)
def scatter(kept: Floats, seed: int, vector: Floats) -> None:
    """Adds each value where it was drawn."""
    length, longer = divmod(vector.size, kept.size)
    for stratum in range(kept.size):
        vector[_drawn(seed, stratum, length, longer)] += kept[stratum]
