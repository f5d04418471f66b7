"""The score of `bymi-pooled`: by how many standard deviations a worker stands out of the cohort."""

from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Doubles, Integers
from fedsieve_server.detection.cloud import Deviations
from fedsieve_server.detection.geometry import median


@dataclass(frozen=True)
class Allowances:
    """What is taken off each measure before it is scored. They can only lower a score."""

    distance: Doubles | float = 0.0
    shared: Doubles | float = 0.0  # workers × witnesses
    lag: Doubles | float = 0.0


@dataclass(frozen=True)
class Scores:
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
    """With the halves' means as `points` and their differences as `mirror`, the scores. The other way round, the null.

    For workers that draw from one distribution the two are exchangeable, so both calls give the same distribution.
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
    by_noise = mirror.cosine * np.sqrt(mirror.typical * points.witness_distance)
    spread = np.minimum(points.shared_spread, np.maximum(genuine * points.shared_spread, by_noise))
    # Every worker has some partner by chance, and in a federation of groups every worker has a close one.
    usual = max(median((points.shared / points.shared_spread).max(axis=1)[points.core]), 0)
    # A worker answers for no more than the bias that its own halves show. Otherwise copying it would frame it.
    bias = points.distance - np.minimum(mirror.distance, mirror.typical) * min(
        points.plausible_ratio, mirror.plausible_ratio
    )
    shared = np.minimum(points.shared - usual * spread, bias[:, None])
    return np.asarray(((shared - genuine * allowed) / spread).max(axis=1), np.float64)
