"""The robust rules of the literature: Krum, Multi-Krum, FABA, three robust means, and RMDP."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_common.errors import ConfigError
from fedsieve_server.detection.clipping import Flags, drop_and_clip
from fedsieve_server.detection.geometry import (
    combine,
    geometric_shares,
    inner_products,
    lowest,
    median,
    middle_means,
    recentre,
    squares,
    whole_updates,
)
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening, Verdict

# Running totals are summed afresh once they have fallen this far, or a wild worker would leave only rounding in them.
_CANCELLATION = 1e4
_CONCENTRATION_STEPS = 3
_REFINING_LEVEL = 0.005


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
    by_coordinate = True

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


class RmdpBh(AggregationRule):
    """Normal p-values for a robust diagonal Mahalanobis distance, with Benjamini-Hochberg."""

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        rows = whole_updates(cohort.updates)
        noise = cohort.updates[:, 0] - cohort.updates[:, 1]
        noise *= 0.5
        workers, normal = len(rows), NormalDist()
        distances = recentre(rows)[1]
        for _ in range(_CONCENTRATION_STEPS):
            core = lowest(distances, workers // 2 + 1)
            distances, scales = _standardised(rows, noise, core)
        core |= _z_scores(distances, scales, noise[core]) < normal.inv_cdf(1 - _REFINING_LEVEL)
        scores = _z_scores(*_standardised(rows, noise, core), noise[core])
        bars = np.array([normal.inv_cdf(1 - self.settings.fdr * rank / workers) for rank in range(1, workers + 1)])
        passed = np.flatnonzero(np.sort(scores)[::-1] >= bars)
        threshold = float(bars[passed[-1] if len(passed) else 0])
        flag_reasons = ["too far from the centre for normal noise" if score >= threshold else "" for score in scores]
        return drop_and_clip(cohort, Flags(scores, threshold, flag_reasons, distances=None))


def _standardised(rows: Floats, noise: Floats, core: Bools) -> tuple[Doubles, Floats]:
    """Squared distances from the core's mean, and the factor by which each coordinate was scaled for them."""
    deviations = np.sqrt(sum(np.square(noise[row]) for row in np.flatnonzero(core)) / np.float32(core.sum()))
    deviations[deviations == 0] = deviations.max() or 1
    centre = (core / core.sum()).astype(np.float32) @ rows
    with np.errstate(over="ignore"):
        scales = 1 / deviations
        # Row by row, so that no temporary is as large as the cohort.
        return np.concatenate([squares(((row - centre) * scales)[None]) for row in rows]), scales


def _z_scores(distances: Doubles, scales: Floats, noise: Floats) -> Doubles:
    """(d² − p) / √(2 tr R²), with d² scaled to the median p. The core's `noise`, which is spoilt, gives R."""
    noise *= scales
    size = len(scales)
    trace = max(float(np.mean(inner_products(noise, noise)[np.triu_indices(len(noise), 1)] ** 2)), size)
    return np.asarray((distances / (median(distances) or 1) - 1) * size / np.sqrt(2 * trace), np.float64)
