"""What the rules have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fedsieve_common.config.detection import Detection
from fedsieve_server.detection.interface import Cohort, Screening
from fedsieve_server.detection.mean import weighted_mean

FEWEST_WORKERS = 3  # with fewer there is no majority to compare anyone with


class RobustRule(ABC):
    """Falls back on the mean, and says so, in a round that has too few workers."""

    halves = True

    def __init__(self, settings: Detection) -> None:
        self.settings = settings

    @property
    def memory(self) -> int:
        return 0

    def parts(self, workers: int) -> int:
        return 2 if self.halves and workers >= FEWEST_WORKERS else 1

    def hears(self, workers: int) -> bool:
        return False

    def check(self, workers: int) -> None:
        return

    def screen(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        workers, parts, _ = cohort.updates.shape
        if workers < FEWEST_WORKERS or parts < self.parts(workers):
            return weighted_mean(cohort, f"not screening: that takes at least {FEWEST_WORKERS} workers")
        return self.judge(cohort, memos)

    @abstractmethod
    def judge(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        """As `screen`, with enough workers."""

    def assumed_byzantine(self, workers: int) -> int:
        """The assumed share of this many workers, to the nearest whole number: at least 1, and a minority."""
        return min(max(1, int(self.settings.assumed_share * workers + 0.5)), (workers - 1) // 2)
