"""`none`: float32 both ways, which is plain FedAvg."""

from collections.abc import Sequence

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.coder import Plain
from fedsieve_common.codecs.interface import Codec, RoundKey, Share, UploadKey
from fedsieve_common.codecs.limits import STEP_LIMIT, UPLOAD_LIMIT
from fedsieve_common.codecs.projection import Space


class Dense(Codec):
    def screened_space(self, key: RoundKey) -> Space:
        return Space()

    def upload_limit(self, key: UploadKey) -> int:
        return Plain().length(self.size)

    def encode(self, update: Floats, key: UploadKey) -> bytes:
        return Plain().encode(self._checked(update), 0, UPLOAD_LIMIT)

    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        return Plain().decode(payload, self.size, 0, UPLOAD_LIMIT)

    def encode_step(
        self, aggregate: Floats, shares: Sequence[Share] | None, key: RoundKey, remainder: Floats | None = None
    ) -> bytes:
        return Plain().encode(self._checked(aggregate), 0, STEP_LIMIT)

    def add_step(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        step = Plain().decode(payload, self.size, 0, STEP_LIMIT)
        np.add(self._checked(target), step if scale == 1 else np.float32(scale) * step, out=target)

    def describe(self, key: RoundKey) -> str:
        return "none: float32 both ways"
