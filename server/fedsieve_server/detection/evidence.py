"""The first question of `bymi-pooled`: who differs from the cohort, and by more than honest sites may?"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Integers
from fedsieve_common.config.schema import Detection
from fedsieve_server.detection.constants import APART, FAR, NEWEST, PLAUSIBLE, TELLING, UNEVEN
from fedsieve_server.detection.geometry import Deviations, Halves, lowest, median, median_deviation, shrinkage
from fedsieve_server.detection.history import COPY, HARMFUL, TWIN, History, Records, Scales

_CANCELLING = 1e4  # the ratio of squared lengths past which a worker's halves count as cancelling
_MOST_PASSES = 4
_MOST_LAG = 2 * PLAUSIBLE  # the most that one round adds to a running mean


@dataclass(frozen=True)
class Evidence:
    """What one round shows of each worker. A property that marks workers has a Boolean for each."""

    means: Deviations
    noises: Deviations
    strict: Scores  # under the hypothesis that every site draws from one distribution
    pool: Doubles  # the null scores of this round and recent ones
    named: Bools  # the strict scores that pass Benjamini-Hochberg
    outlying: Bools  # those that would pass even against the spread between sites
    twins: Bools  # the workers whose update is nearly a copy of another's
    balance: Doubles  # the lag that each site's distance explains
    lenience: float  # the share of the allowances that this federation gets
    uniformity: float  # 1 where sites are all alike, and 0 where the allowances are whole or `tolerance` is 2
    excused: Doubles  # the squared distance that each site's own noise explains
    noisiness: Doubles  # in a uniform federation, by how many times a site is noisier than the rest; otherwise 1
    scales: Scales  # this round's own, for its memo
    records: Records  # each worker's running record; the hearings change it

    @property
    def deviation(self) -> Doubles:
        return np.sqrt(self.means.distance / self.noises.typical)

    @property
    def apart(self) -> Bools:
        """Marks the workers that stand out of the crowd, now or of late."""
        return np.asarray(np.maximum(self.records["level"], self.means.level) > math.log(APART))

    @property
    def lagging(self) -> Bools:
        """Marks those that have of late pulled against the others, by more than chance makes of a running mean."""
        return np.asarray(self.records["lag"] > _chance_lag())

    @property
    def idle(self) -> Bools:
        """Marks those that have only ever sent zeros. An honest site may do so at times, as under Cox's loss."""
        return np.asarray(~self.records["trained"])

    @property
    def cancelling(self) -> Bools:
        """Marks those whose halves are huge and cancel. Their rounding errors would swamp everyone else."""
        return self.noises.distance > _CANCELLING * np.maximum(
            self.means.distance, self.means.typical + self.noises.typical
        )

    @property
    def harmful(self) -> Bools:
        """Marks those shown to raise the loss on the trusted samples. The bar is lower for a far site."""
        bar = np.clip(PLAUSIBLE * np.sqrt(FAR) * np.exp(-self.records["excess"] / 2), TELLING, PLAUSIBLE)
        return np.asarray(self.records["credit"] < -np.where(self.records["standing"] == HARMFUL, TELLING, bar))

    @property
    def suspect(self) -> Bools:
        """Marks those that are due a hearing."""
        return self.named | self.lagging | self.harmful

    def shares(self, trusted: Bools) -> Doubles:
        """The most of its weight that each site may keep: a row each for its distance, its noise and its lag.

        The last two leave nothing to gain by padding the halves to hide a bias, or by a pull too small to be dropped
        for. They apply only among like sites, since the model would drift from a site with data of its own.
        """
        radius = max(max(self.lenience, 1) * APART**2 * self.means.typical, self.lenience * FAR * self.noises.typical)
        by_noise = np.minimum(self.noises.plausible_ratio / self.noisiness, 1)
        by_lag = np.maximum(self.records["lag"] / np.float64(_chance_lag()), 1) ** (-2 * self.uniformity)
        like = [np.where(trusted, 1, by_noise), np.where(trusted | self.apart, 1, by_lag)]
        return np.array([shrinkage(self.means.distance, radius), *like])

    def lenient(self, can_hear: bool) -> Scores:
        """The scores after the allowances for honest differences between sites, which a harmful site loses."""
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
        # A site with few samples among large ones is measured by its own noise, and pays for that with its weight.
        noisiness = np.where(harmful, 1, self.noisiness)
        return Scores(
            alone=alone - np.log(noisiness) / min(means.spread, self.noises.spread),
            bloc=scores.bloc / np.sqrt(noisiness),
            lag=scores.lag / np.sqrt(noisiness) + harm * self.lagging,
        ).at_least(self.records["repeated_scores"][:, 1])

    @property
    def _honest_distance(self) -> Doubles:
        among_sites = min(APART * max(self.means.plausible_ratio, APART), FAR) * self.means.typical
        return self.lenience * max(FAR * self.noises.typical, among_sites) + self.excused


def _chance_lag() -> float:
    return PLAUSIBLE * math.sqrt(NEWEST / (2 - NEWEST))


def examine(halves: Halves, names: Sequence[str], settings: Detection, history: History) -> Evidence:
    """Scores a cohort of three workers or more against the null, with a centre that attackers cannot drag."""
    means, differences = halves
    empty = (means.lengths == 0) & (median(means.lengths) > 0)
    records = history.latest(names)
    if differences is None:
        past = history.split_scales()
        noise = means.typical_square * math.exp(-past.excess)
    else:
        upper_spread, noise = differences.upper_spread, median(differences.lengths)
        likeness = differences.twins(means, history.mean_scales(Scales(0, 0, 0, upper_spread, 0, 0)).upper_spread)
        records["likeness"] = np.sum(likeness, axis=0)
    twins, copies = records["likeness"] >= TWIN, records["likeness"] == COPY

    def without(suspects: Bools, radius: float = APART**2) -> Evidence:
        of_means = means.deviations(suspects, copies, noise, radius)
        if differences is None:
            noises = _remembered_noises(of_means, records, past, history)
        else:
            of_noises = differences.deviations(suspects, copies, noise, radius)
            noises = _measured_noises(of_means, of_noises, records, upper_spread, history)
        return _score_cohort(replace(of_means, spread=noises.means_spread), noises, empty, twins, settings)

    # Attackers drag the centre and widen the spread, so both are estimated again without those found.
    evidence, suspects = _iterate(without, records["standing"] < 0, lambda found: found.outlying)
    unexplained = suspects & ~evidence.harmful & ~twins
    if _is_population(unexplained) and evidence.scales.heterogeneity > UNEVEN:
        # The rest is not uniform either. The centre has slid into the larger of two populations, so start again.
        evidence, _ = _iterate(partial(without, radius=FAR), suspects & ~unexplained, _few_outlying)
    return evidence


class _Noises(NamedTuple):
    """The cohort's sampling noise and the null, from this round's halves or from those of earlier rounds."""

    deviations: Deviations
    means_spread: float  # over the rounds, as are the spread of `deviations` and the heterogeneity
    heterogeneity: float
    scales: Scales  # this round's own
    records: Records  # as they were before this round, but with its null draws
    pool: Doubles


def _measured_noises(
    means: Deviations, noises: Deviations, before: Records, upper_spread: float, history: History
) -> _Noises:
    ratios = math.log(means.typical / noises.typical), math.log(noises.cosine / means.cosine)
    scales = Scales(means.spread, noises.spread, _heterogeneity(means, noises, before["level"]), upper_spread, *ratios)
    usual, records = history.mean_scales(scales), before.copy()
    noises, least_spread = replace(noises, spread=usual.noise_spread), min(usual.spread, usual.noise_spread)
    null = score(noises, replace(means, spread=usual.spread))
    records["null_level"], records["null_other"] = null.alone * least_spread, np.maximum(null.bloc, null.lag)
    records["repeated_scores"] = -np.inf  # new halves speak for themselves
    return _Noises(noises, usual.spread, usual.heterogeneity, scales, records, history.pool(records, least_spread))


def _remembered_noises(means: Deviations, before: Records, past: Scales, history: History) -> _Noises:
    """For whole updates: the noise stands to their distances as it did in split rounds, and the null is theirs.

    Only ratios are carried over, so it holds while the learning rate and the compression change. Whole updates show
    less than halves, so a worker keeps the lower of its last two split rounds' scores, which is seldom high by chance.
    """
    typical, spread = means.typical * math.exp(-past.excess), history.recent_spread(means.spread, len(before))
    noises = replace(
        means,
        distance=typical * np.exp(np.nan_to_num(before["noise_level"]), dtype=np.float64),
        typical=typical,
        spread=spread * past.noise_spread / past.spread,
        cosine=means.cosine * math.exp(past.cosine_ratio),
        is_remembered=True,
    )
    return _Noises(noises, spread, past.heterogeneity, past._replace(spread=means.spread), before, history.past_pool())


def _iterate(
    without: Callable[[Bools], Evidence], suspects: Bools, suspected: Callable[[Evidence], Bools]
) -> tuple[Evidence, Bools]:
    """Estimates again without the suspects, who are a minority, until that finds no others."""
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


def _score_cohort(means: Deviations, known: _Noises, empty: Bools, twins: Bools, settings: Detection) -> Evidence:
    noises, spread, heterogeneity, scales, before, pool = known
    # A smooth step, so that the trace of heterogeneity that chance gives a uniform federation allows next to nothing.
    uneven = float(np.clip(heterogeneity / UNEVEN, 0, 1))
    lenience = settings.tolerance * uneven**2 * (3 - 2 * uneven)
    # A small site is noisy in every round, and so lies further out.
    own_noise = np.minimum(np.exp(np.nan_to_num(before["noise_level"]), dtype=np.float64), noises.plausible_ratio)

    strict, records = score(means, noises).at_least(before["repeated_scores"][:, 0]), before.copy()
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
    return Evidence(
        means=means,
        noises=noises,
        strict=strict,
        pool=pool,
        named=benjamini_hochberg(strict.highest, pool, settings.fdr)[0],
        outlying=benjamini_hochberg(replace(strict, alone=means.level / spread).highest, pool, settings.fdr)[0],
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
    """How unlike the core's sites are: 0 in expectation if they draw from one distribution.

    It is the sum of two signs. One is how far the typical distance exceeds the noise. The other is the variance of log
    distance that lasts from round to round, by Gnanadesikan and Kettenring's robust covariance.
    """
    known = means.core & ~np.isnan(levels)
    now, before = means.level[known], levels[known]
    lasting = (median_deviation(now + before) ** 2 - median_deviation(now - before) ** 2) / 4 if known.any() else 0
    return float(np.log(means.typical / noises.typical) + lasting)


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
        return self.columns.argmax(axis=1)

    @property
    def columns(self) -> Doubles:
        return np.array([self.alone, self.bloc, self.lag]).T

    def at_least(self, floors: Doubles) -> Scores:
        return Scores(*np.maximum(self.columns, floors).T)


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
    noisiness = mirror.distance / mirror.typical
    if mirror.is_remembered:  # only its own distance can show that this round's draw was a noisy one
        noisiness = np.maximum(noisiness, points.distance / points.typical)
    own_noise = np.sqrt(np.clip(noisiness, 1, mirror.plausible_ratio))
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
