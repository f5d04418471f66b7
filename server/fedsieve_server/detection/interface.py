"""What an aggregation rule takes and returns, its base class, and plain FedAvg."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_common.config.schema import Detection
from fedsieve_common.registry import DETECTORS
from fedsieve_server.detection.geometry import combine

FEWEST_WORKERS = 3  # with fewer there is no majority to compare anyone with

type Outcome = Literal["kept", "clipped", "differs", "flagged"]


@dataclass(frozen=True)
class Verdict:
    """What screening concluded about one worker in one round. Numbers are finite, or None if the rule has none.

    Attributes:
        outcome: `kept`, `differs` (named, and kept), `clipped` (counted for less) or `flagged` (dropped).
        score: The rule's score of the worker.
        threshold: The score above which a worker is flagged.
        deviation: Its distance from the cohort's centre, in units of a worker's sampling noise.
        reason: Why, in words for the people who run its site.
        weight: The share that counted: of its weight, or if it is far out, of its deviation.
        credit: How surely it lowers the loss on the trusted samples, once it has been heard.
    """

    outcome: Outcome
    score: float | None = None
    threshold: float | None = None
    deviation: float | None = None
    reason: str = ""
    weight: float = 1.0
    credit: float | None = None


class Reference(Protocol):
    """The coordinator's trusted samples, in groups. A step, like a gradient, is in the cohort's coordinates."""

    def losses(self, step: Floats) -> Doubles:
        """Each group's mean loss, were the model to take this step."""

    def gradients(self, step: Floats) -> Floats:
        """The gradient of each of those losses, a row a group."""


@dataclass(frozen=True)
class Cohort:
    """The valid updates of one round, a row a worker, in the order of their site indices.

    Attributes:
        updates: Workers × parts × coordinates. A worker's update is the mean of its parts.
        weights: Each worker's weight, which the operator sets. They are positive.
        trusted: Whether the operator has listed each worker as trusted.
        names: The names by which workers are known from round to round.
        reference: The coordinator's trusted samples, if the rule `hears` and there are any.
    """

    updates: Floats
    weights: Doubles
    trusted: Bools
    names: Sequence[str]
    reference: Reference | None = None


@dataclass(frozen=True)
class Screening:
    """The result of an aggregation rule for one round.

    Attributes:
        verdicts: One for each worker.
        aggregate: The combined update, in the cohort's coordinates.
        coefficients: Of each worker's update in `aggregate`, or None if that is no weighted sum.
        memo: All that later rounds may know of this one.
        note: Why the round was not screened, or its flags were not acted upon.
        remainder: Any part of `aggregate` that `coefficients` do not account for.
    """

    verdicts: Sequence[Verdict]
    aggregate: Floats
    coefficients: Doubles | None
    memo: bytes = b""
    note: str = ""
    remainder: Floats | None = None


class AggregationRule(ABC):
    """The base of every detector. A subclass implements `aggregate`.

    A rule keeps no state: the coordinator stores its memos with each round, so they survive a crash.

    Attributes:
        settings: The config's `[detection]` table.
        halves: Whether workers send an update from each half of their samples, in place of one.
        by_coordinate: Whether it compares the workers in each coordinate alone, as a median does.
    """

    halves = True
    by_coordinate = False

    def __init__(self, settings: Detection) -> None:
        self.settings = settings

    @abstractmethod
    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        """Judges and combines the updates of three workers or more. `memos` are oldest first."""

    def screen(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        """`aggregate` for any cohort: with too few workers it takes their mean, and says so."""
        workers, parts, _ = cohort.updates.shape
        if workers < FEWEST_WORKERS or (parts < self.parts(workers) and not self.screens_whole(memos)):
            return weighted_mean(cohort, f"not screening: that takes at least {FEWEST_WORKERS} workers")
        return self.aggregate(cohort, memos)

    @property
    def memory(self) -> int:
        """How many past rounds' memos it reads."""
        return 0

    def parts(self, workers: int) -> int:
        """2 if a cohort of this size sends halves, else 1."""
        return 2 if self.halves and workers >= FEWEST_WORKERS else 1

    def splits(self, names: Sequence[str], memos: Sequence[bytes]) -> bool:
        """Whether this round needs its `parts`. If not, these workers train on whole batches, and send one update."""
        return True

    def screens_whole(self, memos: Sequence[bytes]) -> bool:
        """Whether a rule that uses `halves` remembers enough to do without them."""
        return False

    def hears(self, workers: int) -> bool:
        """Whether it uses trusted samples in a cohort of this size."""
        return False

    def bounds_buffers(self, workers: int) -> bool:
        """Whether changes to the buffers are clipped in a cohort of this size."""
        return workers >= FEWEST_WORKERS

    def check_cohort_size(self, workers: int) -> None:
        """Raises `ConfigError` if it cannot work with this many workers in a round."""
        return

    def assumed_byzantine(self, workers: int) -> int:
        """`detection.assumed_share` of this many workers, to the nearest whole number: at least 1, and a minority."""
        return min(max(1, int(self.settings.assumed_share * workers + 0.5)), (workers - 1) // 2)


class FedAvg(AggregationRule):
    """The rule `none`: the weighted mean of any number of workers."""

    halves = False

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        return weighted_mean(cohort)

    screen = aggregate

    def bounds_buffers(self, workers: int) -> bool:
        return False


def weighted_mean(cohort: Cohort, note: str = "") -> Screening:
    coefficients = cohort.weights / cohort.weights.sum()
    verdicts = [Verdict("kept")] * len(coefficients)
    return Screening(verdicts, combine(cohort.updates, coefficients), coefficients, note=note)


def make_rule(settings: Detection) -> AggregationRule:
    rule: AggregationRule = DETECTORS[settings.method](settings)
    return rule
