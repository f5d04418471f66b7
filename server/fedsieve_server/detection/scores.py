"""The score of `bymi-pooled`, in standard deviations, and its threshold at a false discovery rate."""

import math
from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Integers
from fedsieve_server.detection.geometry import Deviations, median


@dataclass(frozen=True)
class Allowances:
    """What is taken off each measure before it is scored. They can only lower a score."""

    distance: Doubles | float = 0.0
    shared: Doubles | float = 0.0  # workers × landmarks
    lag: Doubles | float = 0.0


@dataclass(frozen=True)
class Scores:
    """Three ways in which a worker can stand out."""

    alone: Doubles  # its distance from the others
    bloc: Doubles  # what its deviation has in common with another worker's
    lag: Doubles  # how far it pulls against the others' mean

    @property
    def highest(self) -> Doubles:
        return np.maximum(np.maximum(self.alone, self.bloc), self.lag)

    @property
    def kind(self) -> Integers:
        """Which of the three is the highest."""
        return np.argmax([self.alone, self.bloc, self.lag], axis=0)


def score(points: Deviations, mirror: Deviations, allowed: Allowances | None = None) -> Scores:
    """Scores each worker. With the means as `points` and the differences as `mirror`, it gives the test's scores.

    The other way round it gives the null. For workers that draw from one distribution the two are exchangeable, so both
    calls give the same distribution.
    """
    allowed = allowed or Allowances()
    # Where sites differ, the smaller scale and the smaller spread are those of the sampling noise.
    unit = min(points.typical, mirror.typical)
    beyond = np.maximum(points.distance - allowed.distance, np.minimum(points.distance, unit))
    # A small site is noisy, and its inner products vary more.
    own_noise = np.sqrt(np.clip(mirror.distance / mirror.typical, 1, mirror.plausible_ratio))
    return Scores(
        alone=np.log(beyond / unit) / min(points.spread, mirror.spread),
        bloc=_bloc_scores(points, mirror, allowed.shared) / own_noise,
        lag=(points.lag - allowed.lag) / points.lag_spread / own_noise,
    )


def _bloc_scores(points: Deviations, mirror: Deviations, allowed: Doubles | float) -> Doubles:
    # Two sites that train lie a noise apart, or at least show noise between their halves. A pair that does neither is
    # forged, and is measured against sampling noise alone.
    genuine = np.minimum(np.maximum(points.gap, mirror.distance[:, None]) / mirror.typical, 1)
    by_noise = mirror.cosine * np.sqrt(mirror.typical * points.landmark_distance)
    spread = np.minimum(points.shared_spread, np.maximum(genuine * points.shared_spread, by_noise))
    # Every worker has some partner by chance, and in a federation of groups every worker has a close one.
    usual = max(median((points.shared / points.shared_spread).max(axis=1)[points.core]), 0)
    # A worker answers for no more than the bias that its own halves show. Otherwise copying it would frame it.
    bias = points.distance - np.minimum(mirror.distance, mirror.typical) * min(
        points.plausible_ratio, mirror.plausible_ratio
    )
    shared = np.minimum(points.shared - usual * spread, bias[:, None])
    return np.asarray(((shared - genuine * allowed) / spread).max(axis=1), np.float64)


def benjamini_hochberg(scores: Doubles, pool: Doubles, fdr: float) -> tuple[Bools, float | None]:
    """Marks the scores that pass Benjamini-Hochberg at `fdr`, and returns the threshold too.

    The p-values are (1 + #{pool ≥ score}) / (1 + pool size). If no score passes, the threshold is the one that a lone
    worker would have to pass. It is None if the pool has fewer than two draws.
    """
    if not len(scores) or len(pool) < 2:
        return np.zeros(len(scores), bool), None
    bars = null_quantiles(pool, fdr * np.arange(1, len(scores) + 1) / len(scores))
    passed = np.flatnonzero(np.sort(scores)[::-1] > bars)
    bar = float(bars[passed[-1] if len(passed) else 0])
    return scores > bar, bar


def null_quantiles(pool: Doubles, chances: Doubles) -> Doubles:
    """For each chance, the score that a new draw from the pool's distribution exceeds no more often than that.

    A chance below 1 / (1 + pool size) lies beyond every draw. There the tail is taken to be exponential, with the
    scale that the top √size gaps show and with that estimate's uncertainty, so that round 1 can name a gross attacker.
    """
    ordered = np.sort(pool)[::-1]
    # The small term keeps a product such as 0.1 × 30 / 3 from rounding to just under a whole number.
    ranks = chances * (1 + len(pool)) + 1e-9
    gaps = min(math.ceil(math.sqrt(len(pool))), len(pool) - 1)
    scale = np.arange(2, gaps + 2) @ -np.diff(ordered[: gaps + 1])
    beyond = scale * (np.minimum(ranks, 1) ** (-1 / gaps) - 1)
    return np.asarray(ordered[np.clip(ranks.astype(np.int64) - 1, 0, len(pool) - 1)] + beyond, np.float64)
