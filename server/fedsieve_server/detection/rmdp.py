"""`rmdp-bh`: normal p-values for a robust diagonal Mahalanobis distance, with Benjamini-Hochberg."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_server.detection.clipping import Flags, drop_and_clip
from fedsieve_server.detection.geometry import inner_products, lowest, median, recentre, squares, whole_updates
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening

_CONCENTRATION_STEPS = 3
_REFINING_LEVEL = 0.005


class RmdpBh(AggregationRule):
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
