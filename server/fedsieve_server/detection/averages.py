"""Baselines that name nobody, and only bound what a minority can do. They count every worker alike."""

from collections.abc import Sequence

from fedsieve_common.verdict import Verdict
from fedsieve_server.detection.base import RobustRule
from fedsieve_server.detection.geometry import combine, geometric_shares, middle_means, whole_updates
from fedsieve_server.detection.interface import Cohort, Screening


class TrimmedMean(RobustRule):
    """In each coordinate, the mean without the f highest and the f lowest values."""

    halves = False

    def judge(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        rows = whole_updates(cohort.updates)
        aggregate = middle_means(rows, self.assumed_byzantine(len(rows)))
        return Screening([Verdict("kept")] * len(rows), aggregate, coefficients=None)


class Median(TrimmedMean):
    def assumed_byzantine(self, workers: int) -> int:
        return (workers - 1) // 2


class GeometricMedian(RobustRule):
    halves = False

    def judge(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        shares = geometric_shares(whole_updates(cohort.updates))
        return Screening([Verdict("kept")] * len(shares), combine(cohort.updates, shares), shares)
