"""What the coordinator and a worker say to each other, apart from how it travels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedsieve_common.codecs.interface import RoundKey, UploadKey


@dataclass(frozen=True)
class Job:
    round: int
    key: RoundKey
    seed: int
    parts: int
    evaluate: bool = False
    trial_noise: float = 0.0  # if not 0, the variance of the noise whose cost the site is to measure
    is_retry: bool = False  # the round is played again, so the key's plan is not the one that the last step announced

    def upload_key(self, part: int) -> UploadKey:
        return UploadKey(self.key, self.seed, part, self.parts)


@dataclass(frozen=True)
class Update:
    round: int
    parts: Sequence[bytes]
    buffers: bytes = b""
    metrics: Mapping[str, float] = field(default_factory=dict)  # of the round's model, on the site's held-out data
    unchanged: bytes = b""  # which weights training left as they were; empty if there is none
    samples: int = 0  # the size that the site claims, if it was asked
    returned: Mapping[str, float] = field(default_factory=dict)  # by the task's `train`
    noise_cost: float | None = None  # of the job's `trial_noise`, as a share of the site's loss

    @property
    def size(self) -> int:
        return sum(map(len, self.parts)) + len(self.buffers) + len(self.unchanged)


@dataclass(frozen=True)
class Failure:
    """A worker's own word that it has no update to give."""

    cause: str
    fatal: bool


@dataclass(frozen=True)
class Step:
    round: int
    seed: int
    payload: bytes
    buffers: bytes
    next_plan: bytes
    digest: int = 0
    unchanged: bytes = b""  # as in an update: the weights that no accepted site changed
    plan: bytes = b""  # if the round was played again: in place of the one that the last step announced

    @property
    def size(self) -> int:
        return len(self.payload) + len(self.buffers) + len(self.unchanged)


@dataclass(frozen=True)
class ModelVersion:
    """Which model a replica or a snapshot holds."""

    round: int
    digest: int
    plan: bytes


type RefusalKind = Literal["malformed", "oversized", "late", "duplicate", "unsolicited", "failed"]
