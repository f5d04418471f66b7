"""What screening concluded about one worker in one round."""

from dataclasses import dataclass
from typing import Literal

type Outcome = Literal["kept", "clipped", "differs", "flagged"]


@dataclass(frozen=True)
class Verdict:
    """Numbers are finite, or None where the rule has none to give."""

    outcome: Outcome
    score: float | None = None
    threshold: float | None = None
    deviation: float | None = None  # distance from the cohort's centre, in units of a worker's sampling noise
    reason: str = ""
    weight: float = 1.0  # how much of it counted: of its weight, or if it is far out, of its deviation
    credit: float | None = None  # how surely it lowers the loss on the trusted samples, if it has been heard
