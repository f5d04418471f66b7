"""The scheme `none`: float32 both ways, which is plain FedAvg."""

from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import (
    Aggregate,
    Codec,
    Downlink,
    FixedRate,
    RoundKey,
    Shapes,
    Uplink,
    UploadKey,
    model_size,
)
from fedsieve_common.codecs.quantizer import STEP_LIMIT, UPLOAD_LIMIT, Float32Coder
from fedsieve_common.codecs.transforms import Space, check_vector
from fedsieve_common.config.schema import Compression


def dense_codec(settings: Compression, shapes: Shapes) -> Codec:
    size = model_size(shapes)
    return Codec(DenseUplink(size), DenseDownlink(size), FixedRate("none: float32 both ways"))


@dataclass(frozen=True)
class DenseUplink(Uplink):
    """Uploads all `size` values as float32."""

    size: int

    def encode(self, update: Floats, key: UploadKey) -> bytes:
        return Float32Coder().encode(check_vector(update, self.size), 0, UPLOAD_LIMIT)

    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        return Float32Coder().decode(payload, self.size, 0, UPLOAD_LIMIT)

    def size_limit(self, key: UploadKey) -> int:
        return Float32Coder().length(self.size)

    def space(self, key: RoundKey) -> Space:
        return Space()


@dataclass(frozen=True)
class DenseDownlink(Downlink):
    """Broadcasts all `size` values as float32. It suits any uplink that decodes to the model's whole space."""

    size: int

    def encode(self, aggregate: Aggregate, key: RoundKey) -> bytes:
        return Float32Coder().encode(check_vector(aggregate.coordinates, self.size), 0, STEP_LIMIT)

    def apply(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        step = Float32Coder().decode(payload, self.size, 0, STEP_LIMIT)
        np.add(check_vector(target, self.size), step if scale == 1 else np.float32(scale) * step, out=target)
