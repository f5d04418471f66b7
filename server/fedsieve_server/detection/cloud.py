"""The geometry of one round's points, a point a worker: the halves' means, or their differences."""

from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats, Integers
from fedsieve_server.detection.constants import FAR, PLAUSIBLE
from fedsieve_server.detection.geometry import (
    MAD_TO_DEVIATION,
    column_medians,
    inner_products,
    median,
    median_deviation,
    pairwise_deviation,
    recentre,
    squares,
)

_LEAST_SPREAD = 1e-6  # keeps a cohort of equal updates from dividing by 0


@dataclass(frozen=True)
class Deviations:
    """How each worker departs from the mean of the core, in squared lengths and inner products."""

    core: Bools
    distance: Doubles  # squared, from the mean of the rest of the core
    typical: float  # the core's median distance
    spread: float  # the core's standard deviation of log distance
    shared: Doubles  # workers × witnesses: the inner product of two deviations, less the core's median
    shared_spread: Doubles  # by witness, the core's standard deviation of that
    gap: Doubles  # workers × witnesses: half the squared distance between the two
    witness_distance: Doubles
    cosine: float  # the standard deviation of the cosine between two of the core's deviations
    lag: Doubles  # the inner product with the reverse of the core's mean, less the core's median
    lag_spread: float
    mean_square: float  # of the core's mean

    @property
    def level(self) -> Doubles:
        return np.log(self.distance / self.typical)

    @property
    def plausible_ratio(self) -> float:
        """The most that chance makes of a squared distance, over the typical one."""
        return float(np.exp(PLAUSIBLE * self.spread))


class Cloud:
    """Takes every inner product that it needs at once, so that a change of core costs nothing in the model's size."""

    def __init__(self, points: Floats, witnesses: Integers, centre: Floats | None = None) -> None:
        """Changes `points`. Each is compared with those of the `witnesses` alone, which keeps the cost linear.

        With a `centre`, the cloud is moved so that its geometric median lies there.
        """
        self.lengths = squares(points)
        # One point, before and after the move to the origin, tells where the geometric median was.
        middling = int(np.argsort(self.lengths)[len(points) // 2])
        before = points[middling].copy()
        _, self._squares = recentre(points, self.lengths)
        self.centre = before - points[middling] if centre is None else centre
        self._along_centre = inner_products(points, self.centre)
        self._centre_square = float(squares(self.centre[None])[0])
        self._witnesses = witnesses
        self._products = inner_products(points, points if len(witnesses) == len(points) else points[witnesses])
        self._gap = (self._squares[:, None] + self._squares[witnesses]) / 2 - self._products
        # Differences below float32's resolution of the points are rounding, not evidence.
        self._resolution = max(1e-12 * median(self.lengths), 1e-60)
        self._levels = np.log(np.maximum(self.lengths, self._resolution))

    @property
    def upper_spread(self) -> float:
        """The standard deviation of log length, from the longer half alone, since forged updates have little noise."""
        levels = np.sort(self._levels)
        return MAD_TO_DEVIATION * (median(levels[len(levels) // 2 :]) - median(levels))

    def twins(self, means: Cloud, spread: float) -> tuple[Bools, Bools]:
        """Of the differences' cloud: whose halves both lie nearer to a witness's than noise of this `spread` allows.

        The second array leaves out the first of each set. Those are the copies, which would make the cohort seem
        tighter than it is, and the sites that differ seem further out.
        """
        levels = self._levels
        nearest = 2 * np.exp(median(levels) - PLAUSIBLE * spread)
        turn = np.full(len(levels), len(levels))
        turn[self._witnesses] = np.arange(len(self._witnesses))
        # Everyone lies near a witness that has no noise, and that makes nobody its twin.
        as_noisy = levels[self._witnesses] >= levels[:, None] - PLAUSIBLE * spread
        pairs, later_by = (self._gap + means._gap < nearest) & as_noisy, turn[:, None] - turn[self._witnesses]
        return np.any(pairs & (later_by != 0), axis=1), np.any(pairs & (later_by > 0), axis=1)

    def deviations(self, suspects: Bools, copies: Bools, noise: float, radius: float) -> Deviations:
        """The core is those near the geometric median but the `suspects` and `copies`, and at least a majority.

        Near is within `radius` times the median squared distance. `noise` is a typical squared sampling noise.
        """
        witnesses = self._witnesses
        # Copies and their original may be a majority, which leaves only the others to show the scale.
        without_copies = min(median(self._squares[~copies]), FAR * noise)
        ratios = self._squares / max(median(self._squares), without_copies, self._resolution)
        core = (ratios <= radius) & ~suspects & ~copies
        order = np.lexsort((ratios[witnesses], copies[witnesses], ratios[witnesses] > FAR, ~core[witnesses]))
        core[witnesses[order[: len(witnesses) // 2 + 1]]] = True
        in_core = core[witnesses]
        count = int(in_core.sum())
        share = np.zeros(len(core))
        share[witnesses[in_core]] = 1 / count
        along = self._products[:, in_core].mean(axis=1)
        offset = float(share @ along)
        from_mean = np.maximum(self._squares - 2 * along + offset, self._resolution)
        # A member pulls the mean towards itself, and an outsider sees the mean's own noise. Undo both.
        distance = from_mean / np.where(share > 0, 1 - share, 1 + 1 / count)
        typical = median(distance[core])

        products = self._products - along[:, None] - along[witnesses] + offset
        products[witnesses, np.arange(len(witnesses))] = np.nan
        among_core = products[witnesses[in_core]]
        middle = column_medians(among_core)
        reach = np.sqrt(typical * distance[witnesses])
        cosines = column_medians(np.abs(among_core))[in_core] / reach[in_core]
        cosine = max(MAD_TO_DEVIATION * median(cosines), _LEAST_SPREAD)

        def steadied(spread: Doubles | float, usual: Doubles | float) -> Doubles:
            """Few workers cannot show the spread along one direction, so that along any counts as two more."""
            return np.asarray(np.sqrt(((count - 1) * np.square(spread) + 2 * np.square(usual)) / (count + 1)))

        along_mean = self._along_centre + along
        lag = (share @ along_mean - along_mean + from_mean * share / (1 - share)) / (1 - share)
        mean_square = max(self._centre_square + 2 * float(share @ self._along_centre) + offset, typical / count)
        return Deviations(
            core=core,
            distance=distance,
            typical=typical,
            # Two workers lie equally far from their mean, and show no spread. That of two dimensions stands in.
            spread=max(pairwise_deviation(np.log(distance[witnesses[in_core]])), _LEAST_SPREAD) if count > 2 else 1.0,
            shared=np.where(np.isnan(products), -np.inf, products - middle),
            shared_spread=steadied(MAD_TO_DEVIATION * column_medians(np.abs(among_core - middle)), cosine * reach),
            gap=self._gap,
            witness_distance=distance[witnesses],
            cosine=cosine,
            mean_square=mean_square,
            lag=lag - median(lag[core]),
            lag_spread=float(steadied(median_deviation(lag[core]), cosine * np.sqrt(typical * mean_square))),
        )
