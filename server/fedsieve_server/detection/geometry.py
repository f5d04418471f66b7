"""Distances, centres and inner products of a cohort's updates, in time linear in their number."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats, Integers
from fedsieve_server.detection.constants import FAR, PLAUSIBLE

MAD_TO_DEVIATION = 1.4826  # for normal values
_GAP_TO_DEVIATION = 1.0484
_LARGEST = float(np.finfo(np.float32).max)
_MAX_STEPS = 100
_LEAST_SPREAD = 1e-6  # keeps a cohort of equal updates from dividing by 0
_MOST_LANDMARKS = 128  # each worker is compared with at most this many others
_CACHED_VALUES = 1 << 17  # float32s that fit in a core's cache


def squares(rows: Floats) -> Doubles:
    """The squared length of each row; finite even where float32 overflows."""
    with np.errstate(over="ignore"):
        return np.asarray(np.minimum(np.vecdot(rows, rows), _LARGEST), np.float64)


def median(values: Doubles) -> float:
    """The median. The overhead of `np.median` would be most of a small round's screening."""
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def median_deviation(values: Doubles) -> float:
    """The standard deviation of normal values, from their median absolute deviation."""
    return MAD_TO_DEVIATION * median(np.abs(values - median(values)))


def column_medians(values: Doubles) -> Doubles:
    """Each column's median without its NaNs, several times as fast as `np.nanmedian`."""
    ordered, columns = np.sort(values, axis=0), np.arange(values.shape[1])
    count = len(values) - np.isnan(values).sum(axis=0)
    return np.asarray((ordered[count // 2, columns] + ordered[(count - 1) // 2, columns]) / 2, np.float64)


def middle_means(rows: Floats, trimmed: int) -> Floats:
    """In each column, the mean without the `trimmed` highest and as many lowest values. Sorts the columns in place.

    NumPy sorts with vector instructions, which makes this several times as fast as `np.median`.
    """
    rows.sort(axis=0)
    return np.asarray(rows[trimmed : len(rows) - trimmed].mean(axis=0), np.float32)


def whole_updates(updates: Floats) -> Floats:
    """A new array with each worker's mean of its one or two parts."""
    if updates.shape[1] == 1:
        return updates[:, 0].copy()
    rows = updates[:, 0] + updates[:, 1]
    rows *= 0.5
    return rows


def lowest(values: Doubles, count: int) -> Bools:
    """Marks the `count` lowest values; the earlier row wins a tie."""
    chosen = np.zeros(len(values), bool)
    chosen[np.argsort(values, kind="stable")[:count]] = True
    return chosen


def combine(updates: Floats, coefficients: Doubles) -> Floats:
    """The sum of the workers' whole updates, each times its coefficient."""
    if updates.shape[1] == 1:
        return coefficients.astype(np.float32) @ updates[:, 0]
    # Each worker's halves are added first: two huge ones that cancel would round the others' updates away. Taking a
    # block of columns at a time keeps those sums in the cache.
    halved, width = (coefficients / 2).astype(np.float32), max(1024, _CACHED_VALUES // len(updates) // 64 * 64)
    blocks = (updates[:, :, start : start + width] for start in range(0, updates.shape[2], width))
    return np.concatenate([halved @ (block[:, 0] + block[:, 1]) for block in blocks])


def shrinkage(distances: Doubles, radius: Doubles | float) -> Doubles:
    """The factor that brings each squared distance within the squared `radius`."""
    return np.sqrt(np.divide(radius, distances, out=np.ones_like(distances), where=distances > radius))


def recentre(
    rows: Floats, lengths: Doubles | None = None, *, smoothing: float = 1.0, precision: float = 0.05
) -> tuple[Doubles, Doubles]:
    """Moves the origin of `rows`, in place, to their geometric median, by Weiszfeld's iteration.

    Rows within `smoothing` times the median distance weigh alike, so that a tight minority cannot capture the centre.
    It stops at a step of `precision` times that distance. Returns each row's share in the centre and its squared
    distance. Subtracting as it goes keeps float32 accurate however far the rows lie from the origin. `lengths` are the
    rows' squares, if those are known already.
    """
    distances = squares(rows) if lengths is None else lengths
    shares = np.zeros(len(rows))
    for _ in range(_MAX_STEPS):
        typical = median(distances)
        weights = shrinkage(distances, smoothing**2 * typical)
        if not weights.any():
            weights = np.ones(len(rows))
        weights /= weights.sum()
        step = weights.astype(np.float32) @ rows
        if shares.any() and squares(step[None])[0] <= precision**2 * typical:
            break
        rows -= step
        shares, distances = weights, squares(rows)
    return shares, distances


def geometric_shares(rows: Floats) -> Doubles:
    """The coefficients that give the point with the least sum of distances to the rows."""
    return recentre(rows.copy(), smoothing=1e-4, precision=1e-4)[0]


def inner_products(rows: Floats, others: Floats) -> Doubles:
    """`rows @ others.T`, finite even where float32 overflows."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(rows @ others.T, copy=False), np.float64)


def pairwise_deviation(values: Doubles) -> float:
    """The standard deviation of normal values, from their median gap (Shamos). Of three or four, it beats the MAD."""
    places = np.arange(len(values))
    return _GAP_TO_DEVIATION * median(np.abs(values - values[:, None])[places > places[:, None]])


@dataclass(frozen=True)
class Deviations:
    """How each worker departs from the mean of the core, in squared lengths and inner products."""

    core: Bools
    distance: Doubles  # squared, from the mean of the rest of the core
    typical: float  # the core's median distance
    spread: float  # the core's standard deviation of log distance
    shared: Doubles  # workers × landmarks: the inner product of two deviations, less the core's median
    shared_spread: Doubles  # by landmark, the core's standard deviation of that
    gap: Doubles  # workers × landmarks: half the squared distance between the two
    landmark_distance: Doubles
    cosine: float  # the standard deviation of the cosine between two of the core's deviations
    lag: Doubles  # the inner product with the reverse of the core's mean, less the core's median
    lag_spread: float
    mean_square: float  # of the core's mean
    is_remembered: bool = False  # from earlier rounds, in place of the halves' differences in this one

    @property
    def level(self) -> Doubles:
        return np.log(self.distance / self.typical)

    @property
    def plausible_ratio(self) -> float:
        """The largest ratio of a squared distance to the typical one that chance explains."""
        return float(np.exp(PLAUSIBLE * self.spread))


class PointSet:
    """A point for each worker. It takes all its inner products at once, so later work is free of the model's size."""

    def __init__(self, points: Floats, landmarks: Integers, centre: Floats | None = None) -> None:
        """Overwrites `points`. Each is compared with the `landmarks` alone, which keeps the cost linear.

        With a `centre`, the points are moved so that their geometric median lies there.
        """
        self.lengths = squares(points)
        # One point, before and after the move to the origin, tells where the geometric median was.
        middling = int(np.argsort(self.lengths)[len(points) // 2])
        before = points[middling].copy()
        _, self._squares = recentre(points, self.lengths)
        self.centre = before - points[middling] if centre is None else centre
        self._along_centre = inner_products(points, self.centre)
        self._centre_square = float(squares(self.centre[None])[0])
        self._landmarks = landmarks
        self._products = inner_products(points, points if len(landmarks) == len(points) else points[landmarks])
        self._gap = (self._squares[:, None] + self._squares[landmarks]) / 2 - self._products
        # Differences below float32's resolution of the points are rounding, not evidence.
        self._resolution = max(1e-12 * median(self.lengths), 1e-60)
        self._levels = np.log(np.maximum(self.lengths, self._resolution))

    @property
    def typical_square(self) -> float:
        """The median squared distance from the geometric median."""
        return median(self._squares)

    @property
    def upper_spread(self) -> float:
        """The standard deviation of log length, from the longer half alone, since forged updates have little noise."""
        levels = np.sort(self._levels)
        return MAD_TO_DEVIATION * (median(levels[len(levels) // 2 :]) - median(levels))

    def twins(self, means: PointSet, spread: float) -> tuple[Bools, Bools]:
        """Marks the workers whose halves both lie nearer to a landmark's than noise of this `spread` allows.

        Call it on the differences. The second array leaves out the first of each set. Those are the copies, which would
        make the cohort seem tighter than it is, and the sites that differ seem further out.
        """
        levels = self._levels
        nearest = 2 * np.exp(median(levels) - PLAUSIBLE * spread)
        turn = np.full(len(levels), len(levels))
        turn[self._landmarks] = np.arange(len(self._landmarks))
        # Everyone lies near a landmark that has no noise, and that makes nobody its twin.
        as_noisy = levels[self._landmarks] >= levels[:, None] - PLAUSIBLE * spread
        pairs, later_by = (self._gap + means._gap < nearest) & as_noisy, turn[:, None] - turn[self._landmarks]
        return np.any(pairs & (later_by != 0), axis=1), np.any(pairs & (later_by > 0), axis=1)

    def deviations(self, suspects: Bools, copies: Bools, noise: float, radius: float) -> Deviations:
        """How each worker departs from the core: a majority near the geometric median, less `suspects` and `copies`.

        Near is within `radius` times the median squared distance. `noise` is a typical squared sampling noise.
        """
        landmarks = self._landmarks
        # Copies and their original may be a majority, which leaves only the others to show the scale.
        without_copies = min(median(self._squares[~copies]), FAR * noise)
        ratios = self._squares / max(median(self._squares), without_copies, self._resolution)
        core = (ratios <= radius) & ~suspects & ~copies
        order = np.lexsort((ratios[landmarks], copies[landmarks], ratios[landmarks] > FAR, ~core[landmarks]))
        core[landmarks[order[: len(landmarks) // 2 + 1]]] = True
        in_core = core[landmarks]
        count = int(in_core.sum())
        share = np.zeros(len(core))
        share[landmarks[in_core]] = 1 / count
        along = self._products[:, in_core].mean(axis=1)
        offset = float(share @ along)
        from_mean = np.maximum(self._squares - 2 * along + offset, self._resolution)
        # A member pulls the mean towards itself, and an outsider sees the mean's own noise. Undo both.
        distance = from_mean / np.where(share > 0, 1 - share, 1 + 1 / count)
        typical = median(distance[core])

        products = self._products - along[:, None] - along[landmarks] + offset
        products[landmarks, np.arange(len(landmarks))] = np.nan
        among_core = products[landmarks[in_core]]
        middle = column_medians(among_core)
        reach = np.sqrt(typical * distance[landmarks])
        cosines = column_medians(np.abs(among_core))[in_core] / reach[in_core]
        cosine = max(MAD_TO_DEVIATION * median(cosines), _LEAST_SPREAD)

        def steadied(spread: Doubles | float, usual: Doubles | float) -> Doubles:
            """A spread, shrunk towards the usual one as if by two more workers, since a few cannot show it."""
            return np.asarray(np.sqrt(((count - 1) * np.square(spread) + 2 * np.square(usual)) / (count + 1)))

        along_mean = self._along_centre + along
        lag = (share @ along_mean - along_mean + from_mean * share / (1 - share)) / (1 - share)
        mean_square = max(self._centre_square + 2 * float(share @ self._along_centre) + offset, typical / count)
        return Deviations(
            core=core,
            distance=distance,
            typical=typical,
            # Two workers lie equally far from their mean, and show no spread. That of two dimensions stands in.
            spread=max(pairwise_deviation(np.log(distance[landmarks[in_core]])), _LEAST_SPREAD) if count > 2 else 1.0,
            shared=np.where(np.isnan(products), -np.inf, products - middle),
            shared_spread=steadied(MAD_TO_DEVIATION * column_medians(np.abs(among_core - middle)), cosine * reach),
            gap=self._gap,
            landmark_distance=distance[landmarks],
            cosine=cosine,
            mean_square=mean_square,
            lag=lag - median(lag[core]),
            lag_spread=float(steadied(median_deviation(lag[core]), cosine * np.sqrt(typical * mean_square))),
        )


class Halves(NamedTuple):
    """The geometry of the means of the workers' halves, and of their differences, which mirror them under the null."""

    means: PointSet
    differences: PointSet | None  # None if the updates are whole

    @classmethod
    def of(cls, updates: Floats) -> Self:
        """From workers × parts × coordinates. Only ratios matter, so the sums and differences are not halved."""
        if updates.shape[1] == 1:
            return cls(PointSet(updates[:, 0].copy(), _landmarks(updates[:, 0])), None)
        differences = updates[:, 0] - updates[:, 1]
        landmarks = _landmarks(differences)
        means = PointSet(updates[:, 0] + updates[:, 1], landmarks)
        return cls(means, PointSet(differences, landmarks, means.centre))


def _landmarks(points: Floats) -> Integers:
    """The rows with which every worker is compared."""
    rows = np.arange(len(points))
    if len(rows) <= _MOST_LANDMARKS:
        return rows
    # Seeded by the round's own numbers: the same on a replay, yet new each round.
    return np.random.default_rng(zlib.crc32((points[:, :8] / 2).tobytes())).permutation(rows)[:_MOST_LANDMARKS]
