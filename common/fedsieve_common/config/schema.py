"""The settings of a run: a class for each table of the config file."""

import math
import operator
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from fedsieve_common.registry import ATTACKS, CODECS, DETECTORS
from fedsieve_common.wire.address import Address

MAX_WORKERS = 100_000
MAX_ROUNDS = 10_000_000
TASK_OBJECT = "<Task object>"  # stands for `task` when it is passed from Python
USUAL_RATIO = 256  # where "auto" starts, and what it means to a scheme that cannot be steered
FEWEST_SAMPLES = 32  # the fewest trusted samples that a hearing can use

Bits = Literal[1, 2, 3, 4, 5, 6, 7, 8, 32]
Params = dict[str, JsonValue]
HostAndPort = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]


class Section(BaseModel):
    """The base of every table: it is immutable, and refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in (
            int,
            float,
            int | None,
            float | None,
        ):
            raise ValueError("should be a number")
        return value


class Training(Section):
    """The `[training]` table: what a worker does in a round."""

    steps: int = Field(default=20, ge=1, le=10_000_000)
    epochs: int | None = Field(default=None, ge=1, le=1_000_000)  # in place of steps
    batch_size: int = Field(default=32, ge=1, le=10_000_000)
    lr: float = Field(default=0.05, gt=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    keep_optimizer: bool = True
    proximal: float = Field(default=0.0, ge=0)  # FedProx's mu

    @property
    def is_plain_sgd(self) -> bool:
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay)

    def lr_factor(self, round_number: int, rounds: int) -> float:
        """The schedule's factor on the learning rate."""
        progress = (round_number - 1) / rounds
        return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
            self.schedule
        ]


def _auto_or_ratio(value: object) -> float | str:
    if (text := str(value).strip().lower()) == "auto":
        return text
    with suppress(ValueError):
        if 1 <= float(text) <= 1e9:
            return float(text)
    raise ValueError('should be "auto", or a number from 1 to 1,000,000,000')


class Compression(Section):
    """The `[compression]` table."""

    scheme: Annotated[str, AfterValidator(CODECS.checked)] = "subspace"
    ratio: Annotated[float | Literal["auto"], BeforeValidator(_auto_or_ratio)] = "auto"
    adaptive: bool | None = None
    # What is not set by hand is chosen to meet `ratio`.
    keep: float | None = Field(default=None, gt=0, le=1)
    bits: Bits | None = None
    rank: int | None = Field(default=None, ge=1, le=1_000_000_000)
    rotate: bool = True
    quantizer: Literal["trellis", "scalar"] = "trellis"
    broadcast: bool = True
    broadcast_bits: Bits | None = None

    @property
    def held_ratio(self) -> float:
        """The ratio wherever it is not steered."""
        return USUAL_RATIO if self.ratio == "auto" else self.ratio

    @property
    def adapts(self) -> bool:
        """Whether the rate is steered. A ratio that is set is held, or with `adaptive` is the highest allowed."""
        if self.adaptive is None:
            return self.ratio == "auto" and self.keep is None and self.scheme == "subspace"
        return self.adaptive

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.scheme == "none":
            return self
        conflicts = {
            'rank needs scheme = "low-rank"': self.rank is not None and self.scheme != "low-rank",
            "set rank or keep, not both": self.rank is not None and self.keep is not None,
            'rotate = false needs scheme = "sketch"': not self.rotate and self.scheme != "sketch",
            'adaptive = true needs scheme = "subspace"': self.adaptive and self.scheme != "subspace",
            "adaptive = true chooses keep itself; remove one of them": self.adaptive and self.keep is not None,
            "broadcast_bits needs broadcast = true": self.broadcast_bits is not None and not self.broadcast,
        }
        for mend, found in conflicts.items():
            if found:
                raise ValueError(mend)
        return self


class Server(Section):
    """The `[server]` table: the optimizer that every replica runs on the decoded broadcast."""

    optimizer: Literal["sgd", "momentum", "adam"] = "sgd"
    lr: float | None = Field(default=None, gt=0)  # 1, or 0.01 for Adam, whose steps do not scale with the update
    momentum: float = Field(default=0.9, ge=0, lt=1)  # also Adam's first decay rate
    beta2: float = Field(default=0.99, ge=0, lt=1)
    epsilon: float = Field(default=1e-3, ge=1e-12)


class Detection(Section):
    """The `[detection]` table."""

    method: Annotated[str, AfterValidator(DETECTORS.checked)] = "bymi-pooled"
    fdr: float = Field(default=0.1, ge=0.001, lt=1)
    tolerance: float = Field(default=1.0, ge=0, le=1e9)
    trusted: tuple[str, ...] = ()
    reference_samples: int = Field(default=256, ge=0, le=1_000_000)  # the most that a hearing uses
    assumed_share: float = Field(default=0.2, gt=0, lt=0.5)  # of Byzantine workers; the default method needs none

    @field_validator("reference_samples")
    @classmethod
    def _enough_or_none(cls, count: int) -> int:
        if 0 < count < FEWEST_SAMPLES:
            raise ValueError(f"a hearing needs {FEWEST_SAMPLES} samples; raise it, or set 0 for no hearings")
        return count


class Attack(Section):
    """The `[attack]` table, which only `run` and `simulate` read."""

    kind: Annotated[str, AfterValidator(ATTACKS.checked)]
    workers: int = Field(default=1, ge=0)
    strength: float | None = Field(default=None, gt=0, le=1e9)
    disguise: bool = False

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        # Only then is the attack's code loaded, and torch with it.
        if self.disguise or self.strength is not None:
            ATTACKS[self.kind].check_options(self)
        return self


class Data(Section):
    """The `[data]` table."""

    split: str = "iid"
    path: Path | None = None

    @field_validator("split")
    @classmethod
    def _known_split(cls, split: str) -> str:
        split = split.replace(" ", "").lower()
        if not re.fullmatch(r"iid|dirichlet:(?=[0.]*[1-9])\d*\.?\d+|classes:[1-9]\d*", split):
            raise ValueError('should be "iid", "dirichlet:B" with B above 0, or "classes:N" with N at least 1')
        return split


class Network(Section):
    """The `[network]` table."""

    listen: HostAndPort = "[::]:7433"
    advertise: HostAndPort | None = None
    metrics: Annotated[str, AfterValidator(lambda text: text if text == "off" else str(Address.parse(text)))] = (
        "127.0.0.1:9433"
    )
    message_rate: float = Field(default=10, gt=0)
    keepalive: float = Field(default=30, ge=1, le=86_400)


class WorkerSettings(Section):
    """The settings that the coordinator sends to every worker."""

    format: Literal[2] = 2  # the protocol's version
    rounds: int
    workers: int
    seed: int
    split: str
    training: Training
    compression: Compression
    server: Server
    # These are left out while they are not in use, which saves bytes.
    params: Params = Field(default_factory=dict, exclude_if=operator.not_)
    sends_size: bool = Field(default=False, exclude_if=operator.not_)

    @field_serializer("training", "compression", "server")
    def _as_given(self, table: Section) -> dict[str, Any]:
        """Only what the config sets, so that a worker can tell a choice from a default."""
        return table.model_dump(exclude_unset=True)


class Config(Section):
    """A whole config file."""

    task: str = Field(min_length=1)
    rounds: int = Field(ge=1, le=MAX_ROUNDS)
    workers: int = Field(ge=1, le=MAX_WORKERS)
    seed: int = Field(default=0, ge=0, lt=2**63)
    per_round: int | None = Field(default=None, ge=1)
    quorum: int | None = Field(default=None, ge=1)
    deadline: float | None = Field(default=None, gt=0)
    join_wait: float | None = Field(default=None, ge=0)
    evaluate_every: int = Field(default=1, ge=1)
    device: str = "cpu"
    start_from: Path | None = None
    weighting: Literal["equal", "samples"] = "equal"
    weights: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    params: Params = Field(default_factory=dict)
    data: Data = Data()
    training: Training = Training()
    compression: Compression = Compression()
    server: Server = Server()
    detection: Detection = Detection()
    network: Network = Network()
    attack: Attack | None = None

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        if self.cohort_size > self.workers:
            raise ValueError(f"per_round = {self.per_round} exceeds workers = {self.workers}; lower per_round")
        if self.quorum_size > self.cohort_size:
            raise ValueError(f"quorum = {self.quorum} exceeds the {self.cohort_size} workers of a round; lower quorum")
        if self.attack and self.attack.workers > self.workers:
            raise ValueError(f"attack.workers = {self.attack.workers} exceeds workers = {self.workers}; lower it")
        return self

    @property
    def cohort_size(self) -> int:
        return self.per_round or self.workers

    @property
    def quorum_size(self) -> int:
        return self.quorum or (self.cohort_size + 1) // 2

    def for_workers(self) -> WorkerSettings:
        return WorkerSettings(
            rounds=self.rounds,
            workers=self.workers,
            seed=self.seed,
            split=self.data.split,
            training=self.training,
            compression=self.compression,
            server=self.server,
            params=self.params,
            sends_size=self.weighting == "samples",
        )
