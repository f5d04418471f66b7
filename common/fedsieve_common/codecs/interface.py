"""What every compression scheme provides to the round logic and to a worker."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.config.compression import Compression
from fedsieve_common.seeds import derive_seed

# `report` and `status` read messages, and should not wait for Numba to load.
if TYPE_CHECKING:
    from fedsieve_common.codecs.projection import Space

type Bytes = bytes | memoryview
type Shapes = Sequence[tuple[int, ...]]
# (change, target): adds to `target` the part of `change` that lies in a worker's space, lengthened.
type Restriction = Callable[[Floats, Floats], None]


@dataclass(frozen=True)
class RoundKey:
    """What the whole cohort shares in one round."""

    seed: int
    plan: bytes = b""


@dataclass(frozen=True)
class UploadKey:
    """One part of one worker's update: a half when the round is screened, else the whole."""

    round: RoundKey
    seed: int  # the worker's, the same for each of its parts
    part: int
    parts: int

    def derive(self, purpose: str) -> int:
        """A seed of this part's own."""
        return derive_seed(self.seed, purpose, self.part)


@dataclass(frozen=True)
class Share:
    """An accepted upload and its coefficient in the round's aggregate."""

    payload: bytes
    key: UploadKey
    coefficient: float


class Codec(ABC):
    """Updates are flat float32 vectors: the trainable tensors, one after another in C order."""

    def __init__(self, settings: Compression, shapes: Shapes) -> None:
        self.settings = settings
        self.size = sum(math.prod(shape) for shape in shapes)

    @abstractmethod
    def upload_limit(self, key: UploadKey) -> int:
        """The most bytes that `encode` can return."""

    @abstractmethod
    def encode(self, update: Floats, key: UploadKey) -> bytes:
        """Leaves `update` as it is. Raises `PayloadError` if it is not finite."""

    @abstractmethod
    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        """The finite coordinates that get screened, in a space common to the round. Raises `PayloadError`."""

    @abstractmethod
    def encode_step(
        self, aggregate: Floats, shares: Sequence[Share] | None, key: RoundKey, remainder: Floats | None = None
    ) -> bytes:
        """The broadcast. `aggregate` is in `decode`'s space; `shares` is None unless it is their weighted sum.

        `remainder` is any part of `aggregate` that the shares do not account for.
        """

    @abstractmethod
    def add_step(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        """Adds `scale` times the decoded broadcast to `target`, with the same bits on every CPU."""

    @abstractmethod
    def describe(self, key: RoundKey) -> str:
        """One line on the settings in force. It holds the word WARNING if they are costing accuracy."""

    @abstractmethod
    def screened_space(self, key: RoundKey) -> Space:
        """The space of `decode`'s coordinates."""

    def restriction(self, key: UploadKey) -> Restriction | None:
        """The space inside which this part must be trained, if the scheme has one."""
        return None

    def next_plan(self, accepted: Sequence[Floats], key: RoundKey, gain: float = 1.0) -> bytes:
        """The next round's `plan`, from this round's accepted coordinates (for each worker, parts × coordinates).

        `gain` is how many times over the server optimizer will come to apply a step.
        """
        return key.plan

    def _checked(self, vector: Floats) -> Floats:
        if vector.shape != (self.size,) or vector.dtype != np.float32:
            raise ValueError(f"expected {self.size:,} float32 values, not {vector.dtype} of shape {vector.shape}")
        return vector
