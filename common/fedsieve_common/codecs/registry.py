"""The schemes by their names in the config."""

from functools import cache

import numpy as np

from fedsieve_common.codecs.dense import Dense
from fedsieve_common.codecs.interface import Codec, RoundKey, Shapes, UploadKey
from fedsieve_common.codecs.low_rank import LowRank
from fedsieve_common.codecs.mask import Mask
from fedsieve_common.codecs.sketch import Sketch
from fedsieve_common.codecs.subspace import Subspace
from fedsieve_common.config.compression import Compression

CODECS: dict[str, type[Codec]] = {
    "subspace": Subspace,
    "sketch": Sketch,
    "mask": Mask,
    "low-rank": LowRank,
    "none": Dense,
}


def make_codec(settings: Compression, shapes: Shapes) -> Codec:
    return CODECS[settings.scheme](settings, shapes)


@cache
def warm_up(settings: Compression) -> None:
    """Loads or compiles the scheme's kernels, by running one round on a toy model."""
    codec = make_codec(settings, [(128, 128)])
    update = np.ones(codec.size, np.float32)
    key = UploadKey(RoundKey(0), seed=0, part=0, parts=2)
    aggregate = codec.decode(codec.encode(update, key), key)
    codec.add_step(codec.encode_step(aggregate, None, key.round), key.round, update, 1.0)
