"""The robust rules of the literature: Krum, Multi-Krum and FABA drop a fixed number; the means name nobody."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsieve_common.arrays import Bools, Doubles
from fedsieve_common.errors import ConfigError
from fedsieve_server.detection.clipping import Flags, drop_and_clip
from fedsieve_server.detection.geometry import (
    combine,
    geometric_shares,
    inner_products,
    lowest,
    middle_means,
    recentre,
    whole_updates,
)
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening, Verdict

# Running totals are summed afresh once they have fallen this far, or a wild worker would leave only rounding in them.
_CANCELLATION = 1e4


class _Selection(AggregationRule):
    """A rule that drops f workers each round, attack or no attack."""

    halves = False

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        rows = whole_updates(cohort.updates)
        recentre(rows)
        products = inner_products(rows, rows)
        lengths = products.diagonal()
        count = self.assumed_byzantine(len(rows))
        scores, dropped = self.select((lengths[:, None] + lengths - 2 * products).clip(min=0), count)
        flag_reasons = [
            f"among the {count} that {self.settings.method} always drops" if flag else "" for flag in dropped
        ]
        return drop_and_clip(cohort, Flags(scores, float(scores[dropped].min()), flag_reasons, distances=None))

    @abstractmethod
    def select(self, distances: Doubles, count: int) -> tuple[Doubles, Bools]:
        """Each worker's score and the `count` to drop, from the squared distances between all pairs."""


class MultiKrum(_Selection):
    """Scores a worker by its squared distances to its m − f − 2 nearest neighbours, and averages the m − f best."""

    def check_cohort_size(self, workers: int) -> None:
        count = max(self.assumed_byzantine(workers), 1)
        if workers < 2 * count + 3:
            raise ConfigError(
                f'detection.method = "{self.settings.method}" needs 2f + 3 workers to withstand f, and a round '
                f'has {workers} for f = {count}; lower detection.assumed_share, add workers or use "bymi-pooled"'
            )

    def select(self, distances: Doubles, count: int) -> tuple[Doubles, Bools]:
        neighbours = max(1, len(distances) - count - 2)
        scores = np.sort(distances, axis=1)[:, : neighbours + 1].sum(axis=1)
        return scores, lowest(-scores, count)


class Krum(MultiKrum):
    """Takes the one best update by the same score, along with those of trusted workers."""

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        verdicts = super().aggregate(cohort, memos).verdicts
        scores = [np.inf if verdict.outcome == "flagged" else verdict.score for verdict in verdicts]
        chosen = lowest(np.array(scores), 1) | cohort.trusted
        coefficients = cohort.weights * chosen / cohort.weights[chosen].sum()
        verdicts = [verdict if used else _unused(verdict) for verdict, used in zip(verdicts, chosen, strict=True)]
        return Screening(verdicts, combine(cohort.updates, coefficients), coefficients)


def _unused(verdict: Verdict) -> Verdict:
    return verdict if verdict.outcome == "flagged" else replace(verdict, outcome="clipped", reason="not Krum's choice")


class Faba(_Selection):
    """Drops the worker farthest from the mean of those left, f times over."""

    def select(self, distances: Doubles, count: int) -> tuple[Doubles, Bools]:
        scores, left = np.zeros(len(distances)), np.ones(len(distances), bool)
        totals, summed = distances.sum(axis=1), np.inf
        for turn in range(count + 1):
            if summed > _CANCELLATION * totals[left].max():
                totals = distances @ left
                summed = totals[left].max()
            # The squared distance to the mean is the mean squared distance, less the variance.
            means = totals[left] / left.sum()
            scores[left] = means - means.mean() / 2
            if turn < count:
                farthest = np.flatnonzero(left)[means.argmax()]
                left[farthest] = False
                totals -= distances[farthest]
        return scores, ~left


class TrimmedMean(AggregationRule):
    """In each coordinate, the mean without the f highest and the f lowest values."""

    halves = False

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        rows = whole_updates(cohort.updates)
        aggregate = middle_means(rows, self.assumed_byzantine(len(rows)))
        return Screening([Verdict("kept")] * len(rows), aggregate, coefficients=None)


class Median(TrimmedMean):
    def assumed_byzantine(self, workers: int) -> int:
        return (workers - 1) // 2


class GeometricMedian(AggregationRule):
    halves = False

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        shares = geometric_shares(whole_updates(cohort.updates))
        return Screening([Verdict("kept")] * len(shares), combine(cohort.updates, shares), shares)
