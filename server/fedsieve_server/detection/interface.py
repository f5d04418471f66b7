"""What every detection rule provides to the round logic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_common.verdict import Verdict


class Reference(Protocol):
    """The coordinator's trusted samples, in groups. A step, like a gradient, is in the cohort's coordinates."""

    def losses(self, step: Floats) -> Doubles:
        """Each group's mean loss, were the model to take this step."""

    def gradients(self, step: Floats) -> Floats:
        """The gradient of each of those losses, a row a group."""


@dataclass(frozen=True)
class Cohort:
    """The valid updates of one round, a row a worker, in the order of their site indices."""

    updates: Floats  # workers × parts × coordinates; a worker's update is the mean of its parts
    weights: Doubles  # set by the operator, positive
    trusted: Bools
    names: Sequence[str]  # by which a worker is known from round to round
    reference: Reference | None = None


@dataclass(frozen=True)
class Screening:
    verdicts: Sequence[Verdict]
    aggregate: Floats
    coefficients: Doubles | None  # of each worker's update in `aggregate`; None if that is no weighted sum
    memo: bytes = b""  # all that later rounds may know of this one
    note: str = ""  # why the round was not screened, or its flags were not trusted
    remainder: Floats | None = None  # the part of `aggregate` that `coefficients` do not account for


class Rule(Protocol):
    """A rule keeps no state: the round logic stores its memos with each round and hands them back."""

    @property
    def memory(self) -> int:
        """How many past rounds' memos it reads."""

    def parts(self, workers: int) -> int:
        """2 if a cohort of this size should send halves, else 1."""

    def hears(self, workers: int) -> bool:
        """Whether it uses trusted samples in a cohort of this size."""

    def check(self, workers: int) -> None:
        """Raises `ConfigError` if the rule cannot work with cohorts of this size."""

    def screen(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        """Takes any number of workers from 1 up. `memos` are oldest first."""
