"""What a round shows of each worker under `bymi-pooled`, and how far an honest site may differ."""

import math
from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Bools, Doubles
from fedsieve_server.detection.cloud import Deviations
from fedsieve_server.detection.constants import APART, FAR, NEWEST, PLAUSIBLE, TELLING
from fedsieve_server.detection.geometry import shrinkage
from fedsieve_server.detection.memos import HARMFUL, Records, Scales
from fedsieve_server.detection.scores import Allowances, Scores, score

_TORN = 1e4  # a ratio of squared lengths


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
    uniformity: float  # 1 where sites are all alike, and 0 where the allowances are whole or `tolerance` is 2
    excused: Doubles  # the squared distance that each site's own noise explains
    noisiness: Doubles  # in a uniform federation, by how many times a site is noisier than the rest; otherwise 1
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
        return np.asarray(self.records["lag"] > _chance_lag())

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
        # A site with few samples among large ones is measured by its own noise, and pays for that with its weight.
        noisiness = np.where(harmful, 1, self.noisiness)
        return Scores(
            alone=alone - np.log(noisiness) / min(means.spread, self.noises.spread),
            bloc=scores.bloc / np.sqrt(noisiness),
            lag=scores.lag / np.sqrt(noisiness) + harm * self.lagging,
        )

    @property
    def _honest_distance(self) -> Doubles:
        among_sites = min(APART * max(self.means.plausible_ratio, APART), FAR) * self.means.typical
        return self.lenience * max(FAR * self.noises.typical, among_sites) + self.excused


def _chance_lag() -> float:
    return PLAUSIBLE * math.sqrt(NEWEST / (2 - NEWEST))
