"""The three roles of a compression scheme: the uplink, the downlink and the rate.

An update is a flat float32 vector: the change in the trainable tensors, one after another in C order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.config.schema import Compression
from fedsieve_common.registry import CODECS
from fedsieve_common.seeds import derive_seed

# `report` and `status` read messages, and should not wait for Numba to load.
if TYPE_CHECKING:
    from fedsieve_common.codecs.transforms import Space

type Bytes = bytes | memoryview
type Shapes = Sequence[tuple[int, ...]]
# (change, target): adds to `target` the part of `change` that lies in a worker's space, lengthened.
type Restriction = Callable[[Floats, Floats], None]


@dataclass(frozen=True)
class RoundKey:
    """The seed and the compression plan that the whole cohort shares in one round."""

    seed: int
    plan: bytes = b""


@dataclass(frozen=True)
class UploadKey:
    """Identifies one part of one worker's update: a half when the round is screened, else the whole."""

    round: RoundKey
    seed: int  # the worker's, the same for each of its parts
    part: int
    parts: int

    def derive(self, purpose: str) -> int:
        """A seed that is this part's own, and the same at the worker and at the coordinator."""
        return derive_seed(self.seed, purpose, self.part)


@dataclass(frozen=True)
class WeightedUpload:
    """The payload of an accepted part, and its coefficient in the round's aggregate."""

    payload: bytes
    key: UploadKey
    coefficient: float


@dataclass(frozen=True)
class Aggregate:
    """What the aggregation rule made of a round's uploads.

    Attributes:
        coordinates: The aggregate, in the uplink's `space`.
        uploads: The payloads of which it is the weighted sum, to be read once; or None if it is no weighted sum.
        remainder: Any part of `coordinates` that `uploads` do not account for.
    """

    coordinates: Floats
    uploads: Iterable[WeightedUpload] | None = None
    remainder: Floats | None = None


class Uplink(ABC):
    """How an update travels from a worker to the coordinator.

    Attributes:
        is_sparse: Whether each worker fills other coordinates, and leaves the rest zero.
    """

    is_sparse = False

    @abstractmethod
    def encode(self, update: Floats, key: UploadKey) -> bytes:
        """The payload of `update`, which is left as it is. Raises `PayloadError` if it is not finite."""

    @abstractmethod
    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        """The finite coordinates, in `space`, that get screened. Raises `PayloadError` on a bad payload."""

    @abstractmethod
    def size_limit(self, key: UploadKey) -> int:
        """The most bytes that `encode` can return. The coordinator refuses a larger upload unread."""

    @abstractmethod
    def space(self, key: RoundKey) -> Space:
        """The space of `decode`'s coordinates, which is common to the round."""


class Downlink(ABC):
    """How a round's aggregate travels from the coordinator to every replica."""

    @abstractmethod
    def encode(self, aggregate: Aggregate, key: RoundKey) -> bytes:
        """The payload of the broadcast."""

    @abstractmethod
    def apply(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        """Adds `scale` times the decoded broadcast to `target`, with the same bits on every CPU."""


@dataclass(frozen=True)
class Distortion:
    """The noise that a plan adds to a step.

    Attributes:
        ratio: Of float32's bytes to the plan's, for a whole update and its broadcast.
        share: The coordinates that are sent, as a share of the model's weights.
        upload_error: The squared error of rounding an upload's coordinates, over their own square.
        step_error: The same for the broadcast.
    """

    ratio: float
    share: float
    upload_error: float
    step_error: float


class Rate(ABC):
    """The sizes that a scheme can send at. Each is named by a plan, which is part of a round's key.

    Attributes:
        plans: Those that the coordinator steers among, from the fewest bytes to the most. Empty if the rate is held.
        first_plan: That of round 1, and of every round if the rate is held.
    """

    plans: Sequence[bytes] = ()
    first_plan = b""

    @abstractmethod
    def describe(self, plan: bytes) -> str:
        """One line on what a plan sends."""

    @abstractmethod
    def distortion(self, plan: bytes) -> Distortion | None:
        """None if the scheme adds no noise, or cannot say how much. No cost is then measured."""


@dataclass(frozen=True)
class FixedRate(Rate):
    """The rate of a scheme that sends as much in every round, with this `Distortion` if it is known."""

    description: str
    noise: Distortion | None = None

    def describe(self, plan: bytes) -> str:
        return self.description

    def distortion(self, plan: bytes) -> Distortion | None:
        return self.noise


@dataclass(frozen=True)
class Codec:
    """A compression scheme, set up for one model.

    Attributes:
        uplink: From an update to its payload, and from that to the coordinates that get screened.
        downlink: From the aggregate to the broadcast, and from that to the weights.
        rate: The plans that a round may have.
        restriction: For a scheme whose workers train inside a subspace, `restriction(key)` confines a step to it.
    """

    uplink: Uplink
    downlink: Downlink
    rate: Rate
    restriction: Callable[[UploadKey], Restriction] | None = None


def model_size(shapes: Shapes) -> int:
    """The number of values in an update to tensors of these shapes."""
    return sum(map(math.prod, shapes))


def make_codec(settings: Compression, shapes: Shapes) -> Codec:
    codec: Codec = CODECS[settings.scheme](settings, shapes)
    return codec


@cache
def warm_up(settings: Compression) -> None:
    """Loads or compiles the scheme's kernels, by running one round on a toy model."""
    codec, update = make_codec(settings, [(128, 128)]), np.ones(128 * 128, np.float32)
    key = UploadKey(RoundKey(0, codec.rate.first_plan), seed=0, part=0, parts=2)
    aggregate = Aggregate(codec.uplink.decode(codec.uplink.encode(update, key), key))
    codec.downlink.apply(codec.downlink.encode(aggregate, key.round), key.round, update, 1.0)
