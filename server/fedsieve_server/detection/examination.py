"""The first question of `bymi-pooled`: who differs from the cohort?"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats, Integers
from fedsieve_common.config.detection import Detection
from fedsieve_server.detection.cloud import Cloud, Deviations
from fedsieve_server.detection.constants import APART, FAR, NEWEST, PLAUSIBLE, UNEVEN
from fedsieve_server.detection.evidence import Evidence
from fedsieve_server.detection.geometry import lowest, median, median_deviation
from fedsieve_server.detection.memos import Past, Records, Scales
from fedsieve_server.detection.pool import discoveries
from fedsieve_server.detection.scores import score

WITNESSES = 128  # each worker is compared with at most this many others
_MOST_PASSES = 4
_MOST_LAG = 2 * PLAUSIBLE  # that one round adds to a running mean


def examine(updates: Floats, names: Sequence[str], settings: Detection, past: Past) -> Evidence:
    """`updates` is workers × 2 × coordinates, with three workers or more."""
    # Sums and differences are twice the means and half-differences. Only ratios matter, so halving would be wasted.
    subtracted = updates[:, 0] - updates[:, 1]
    witnesses = _witnesses(subtracted)
    means = Cloud(updates[:, 0] + updates[:, 1], witnesses)
    differences = Cloud(subtracted, witnesses, means.centre)
    empty = (means.lengths == 0) & (median(means.lengths) > 0)
    upper_spread = differences.upper_spread
    twins, copies = differences.twins(means, past.mean_scales(Scales(0, 0, 0, upper_spread)).upper_spread)
    records, noise = past.latest(names), median(differences.lengths)

    def without(suspects: Bools, radius: float = APART**2) -> Evidence:
        of_means, of_noises = (cloud.deviations(suspects, copies, noise, radius) for cloud in (means, differences))
        heterogeneity = _heterogeneity(of_means, of_noises, records["level"])
        scales = Scales(of_means.spread, of_noises.spread, heterogeneity, upper_spread)
        return _weigh(of_means, of_noises, scales, empty, twins, records, settings, past)

    # Attackers drag the centre and widen the spread, so both are estimated again without those found.
    evidence, suspects = _settled(without, records["standing"] < 0, lambda found: found.outlying)
    unexplained = suspects & ~evidence.harmful & ~twins
    if _is_population(unexplained) and evidence.scales.heterogeneity > UNEVEN:
        # The rest is not uniform either. The centre has slid into the larger of two populations, so start again.
        evidence, _ = _settled(partial(without, radius=FAR), suspects & ~unexplained, _few_outlying)
    return evidence


def _settled(
    without: Callable[[Bools], Evidence], suspects: Bools, suspected: Callable[[Evidence], Bools]
) -> tuple[Evidence, Bools]:
    """The evidence once leaving out the suspects, who are a minority, finds no others."""
    for _ in range(_MOST_PASSES):
        evidence = without(suspects)
        found = suspected(evidence) | evidence.harmful
        found &= lowest(np.where(found, -evidence.strict.highest, np.inf), (len(found) - 1) // 2)
        if np.array_equal(found, suspects):
            break
        suspects = found
    return evidence, suspects


def _is_population(workers: Bools) -> bool:
    return int(workers.sum()) > math.ceil(len(workers) / 4)


def _few_outlying(evidence: Evidence) -> Bools:
    few = evidence.outlying & evidence.apart
    return evidence.outlying & (evidence.twins | (few & (not _is_population(few))))


def _weigh(
    means: Deviations,
    noises: Deviations,
    scales: Scales,
    empty: Bools,
    twins: Bools,
    before: Records,
    settings: Detection,
    past: Past,
) -> Evidence:
    spread, noise_spread, heterogeneity, _ = past.mean_scales(scales)
    means, noises = replace(means, spread=spread), replace(noises, spread=noise_spread)
    # A smooth step, so that the trace of heterogeneity that chance gives a uniform federation allows next to nothing.
    uneven = float(np.clip(heterogeneity / UNEVEN, 0, 1))
    lenience = settings.tolerance * uneven**2 * (3 - 2 * uneven)
    # A small site is noisy in every round, and so lies further out.
    own_noise = np.minimum(np.exp(np.nan_to_num(before["noise_level"]), dtype=np.float64), noises.plausible_ratio)

    null, strict, records = score(noises, means), score(means, noises), before.copy()
    least_spread = min(spread, noise_spread)
    records["null_level"] = null.alone * least_spread
    records["null_other"] = np.maximum(null.bloc, null.lag)
    levels = {"level": means.level, "noise_level": noises.level, "excess": np.log(means.distance / noises.typical)}
    for field, level in levels.items():
        records[field] = np.where(np.isnan(before[field]), level, before[field] + NEWEST * (level - before[field]))
    # A model that has settled between the sites leaves each one pulling against the mean of the rest.
    balance = lenience * means.distance / (len(empty) - 1)
    records["lag"] += NEWEST * (
        np.clip((means.lag - balance) / means.lag_spread, -_MOST_LAG, _MOST_LAG) - before["lag"]
    )
    records["trained"] |= ~empty
    lately = np.exp(records["noise_level"], dtype=np.float64)
    uniformity = min(settings.tolerance, 1) * (1 - min(lenience, 1))
    noisiness = np.where((noises.plausible_ratio < lately) & (lately < FAR), lately**uniformity, 1)
    # What the operator adds to the default tolerance holds in a uniform federation too: a tenth of a noise each.
    granted = max(settings.tolerance - 1, 0) / 10
    pool = past.pool(records, least_spread)
    return Evidence(
        means=means,
        noises=noises,
        strict=strict,
        pool=pool,
        named=discoveries(strict.highest, pool, settings.fdr)[0],
        outlying=discoveries(replace(strict, alone=means.level / spread).highest, pool, settings.fdr)[0],
        twins=twins,
        # A site at the distance that the operator grants may lie straight against the mean.
        balance=balance + math.sqrt(granted * noises.typical * means.mean_square),
        lenience=max(lenience, granted / FAR),
        excused=min(settings.tolerance, 1) * np.maximum(own_noise - 1, 0) * noises.typical,
        uniformity=uniformity * float(np.clip(2 - settings.tolerance, 0, 1)),
        noisiness=noisiness,
        scales=scales,
        records=records,
    )


def _heterogeneity(means: Deviations, noises: Deviations, levels: Doubles) -> float:
    """0 in expectation if the core draws from one distribution. It adds up two signs that it does not.

    One is how far the typical distance exceeds the noise. The other is the variance of log distance that lasts from
    round to round, by Gnanadesikan and Kettenring's robust covariance.
    """
    known = means.core & ~np.isnan(levels)
    now, before = means.level[known], levels[known]
    lasting = (median_deviation(now + before) ** 2 - median_deviation(now - before) ** 2) / 4 if known.any() else 0
    return float(np.log(means.typical / noises.typical) + lasting)


def _witnesses(differences: Floats) -> Integers:
    rows = np.arange(len(differences))
    if len(rows) <= WITNESSES:
        return rows
    # Seeded by the round's own numbers: the same on a replay, yet new each round.
    return np.random.default_rng(zlib.crc32((differences[:, :8] / 2).tobytes())).permutation(rows)[:WITNESSES]
