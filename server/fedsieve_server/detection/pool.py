"""From the pool of null scores to a threshold."""

import math

import numpy as np

from fedsieve_common.arrays import Bools, Doubles


def discoveries(scores: Doubles, pool: Doubles, fdr: float) -> tuple[Bools, float | None]:
    """The scores above the lowest bar for which the estimated share of honest workers is at most `fdr`, and that bar.

    That is Benjamini-Hochberg on the p-values (1 + #{pool ≥ score}) / (1 + pool size). If no score passes, the bar is
    the one that a lone worker would have to pass. It is None if there is no pool to speak of.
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
