"""`none`: the weighted mean, as in FedAvg."""

from collections.abc import Sequence

from fedsieve_common.verdict import Verdict
from fedsieve_server.detection.geometry import combine
from fedsieve_server.detection.interface import Cohort, Screening


def weighted_mean(cohort: Cohort, note: str = "") -> Screening:
    coefficients = cohort.weights / cohort.weights.sum()
    verdicts = [Verdict("kept")] * len(coefficients)
    return Screening(verdicts, combine(cohort.updates, coefficients), coefficients, note=note)


class Mean:
    memory = 0

    def parts(self, workers: int) -> int:
        return 1

    def hears(self, workers: int) -> bool:
        return False

    def check(self, workers: int) -> None:
        return

    def screen(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        return weighted_mean(cohort)
