"""The first question of `bymi-pooled`: who differs from the cohort, and who by more than honest sites do?"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats, Integers
from fedsieve_common.config.detection import Detection
from fedsieve_server.detection.cloud import Cloud, Deviations
from fedsieve_server.detection.constants import APART, FAR, NEWEST, PLAUSIBLE, TELLING, UNEVEN
from fedsieve_server.detection.geometry import lowest, median, median_deviation, whole_updates
from fedsieve_server.detection.memos import HARMFUL, Past, Records, Scales
from fedsieve_server.detection.pool import discoveries
from fedsieve_server.detection.scores import Allowances, Scores, score

WITNESSES = 128  # each worker is compared with at most this many others
_MOST_PASSES = 4
_TORN = 1e4  # a ratio of squared lengths
_MOST_LAG = 2 * PLAUSIBLE  # that one round adds to a running mean


@dataclass(frozen=True)
class Evidence:
    means: Deviations
    noises: Deviations
    strict: Scores  # against "its data is like everyone's"
    pool: Doubles
    named: Bools  # the strict scores that pass Benjamini-Hochberg
    outlying: Bools  # those that would pass even against the spread between sites
    twins: Bools  # whose update is all but another's
    balance: Doubles  # the lag that each site's distance explains
    lenience: float  # the share of the allowances that this federation gets
    excused: Doubles  # the squared distance that each site's own noise explains
    scales: Scales  # this round's own, for its memo
    records: Records  # which the hearings go on to change

    @property
    def deviation(self) -> Doubles:
        return np.sqrt(self.means.distance / self.noises.typical)

    @property
    def apart(self) -> Bools:
        """Who stands out of the crowd, now or of late."""
        return np.asarray(np.maximum(self.records["level"], self.means.level) > math.log(APART))

    @property
    def lagging(self) -> Bools:
        """Who has of late pulled against the others, by more than chance makes of a running mean."""
        return np.asarray(self.records["lag"] > PLAUSIBLE * math.sqrt(NEWEST / (2 - NEWEST)))

    @property
    def idle(self) -> Bools:
        """Who has sent nothing but zeros. An honest site may do so at times, as Cox's model does without a death."""
        return np.asarray(~self.records["trained"])

    @property
    def torn(self) -> Bools:
        """Whose halves lie absurdly far apart, and yet cancel. Their rounding errors would swamp everyone else."""
        return self.noises.distance > _TORN * np.maximum(self.means.distance, self.means.typical + self.noises.typical)

    @property
    def harmful(self) -> Bools:
        """Who has been shown to raise the loss on the trusted samples. A far site needs less showing."""
        bar = np.clip(PLAUSIBLE * np.sqrt(FAR) * np.exp(-self.records["excess"] / 2), TELLING, PLAUSIBLE)
        return np.asarray(self.records["credit"] < -np.where(self.records["standing"] == HARMFUL, TELLING, bar))

    @property
    def suspect(self) -> Bools:
        """Who is due a hearing."""
        return self.named | self.lagging | self.harmful

    @property
    def radius(self) -> float:
        """The squared distance to which a site is clipped if it is kept. The operator's tolerance widens it."""
        return max(max(self.lenience, 1) * APART**2 * self.means.typical, self.lenience * FAR * self.noises.typical)

    def lenient(self, can_hear: bool) -> Scores:
        """Against "it differs no more than honest sites here may". A site that does harm loses that allowance."""
        means, harmful = self.means, self.harmful
        lenience = np.where(harmful, 0, self.lenience)

        def most(spread: Doubles | float) -> Doubles:
            return np.maximum(APART * PLAUSIBLE * spread, means.typical)

        shared = lenience[:, None] * most(means.shared_spread)
        if not can_hear:
            # Like sites that were taken for colluders could never be cleared, so they may differ as much as one site.
            shared = np.maximum(shared, (self._honest_distance * ~self.twins)[:, None])
        allowed = Allowances(
            distance=np.where(harmful, self.excused, self._honest_distance),
            shared=shared,
            lag=lenience * most(means.lag_spread) + self.balance,
        )
        scores = score(means, self.noises, allowed)
        # The harm is evidence too, in the same unit. It is not held against one of the crowd, since some site must
        # always be the least like the trusted samples.
        harm = np.where(harmful, -self.records["credit"], 0)
        alone = np.where(self.apart, scores.alone + harm, np.where(harmful & (self.lenience > 0), 0, scores.alone))
        return Scores(alone, scores.bloc, scores.lag + harm * self.lagging)

    @property
    def _honest_distance(self) -> Doubles:
        among_sites = min(APART * max(self.means.plausible_ratio, APART), FAR) * self.means.typical
        return self.lenience * max(FAR * self.noises.typical, among_sites) + self.excused


def examine(updates: Floats, names: Sequence[str], settings: Detection, past: Past) -> Evidence:
    """`updates` is workers × 2 × coordinates, with three workers or more."""
    halved = updates[:, 0] - updates[:, 1]
    halved *= 0.5
    witnesses = _witnesses(halved)
    means = Cloud(whole_updates(updates), witnesses)
    differences = Cloud(halved, witnesses, means.centre)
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
    pool = past.pool(records, least_spread)
    return Evidence(
        means=means,
        noises=noises,
        strict=strict,
        pool=pool,
        named=discoveries(strict.highest, pool, settings.fdr)[0],
        outlying=discoveries(replace(strict, alone=means.level / spread).highest, pool, settings.fdr)[0],
        twins=twins,
        balance=balance,
        # What the operator adds to the default tolerance holds in a uniform federation too: a tenth of a noise each.
        lenience=max(lenience, (settings.tolerance - 1) / (10 * FAR)),
        excused=min(settings.tolerance, 1) * np.maximum(own_noise - 1, 0) * noises.typical,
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
    return np.random.default_rng(zlib.crc32(differences[:, :8].tobytes())).permutation(rows)[:WITNESSES]
