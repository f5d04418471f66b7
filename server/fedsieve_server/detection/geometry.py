"""Distances and centres of float32 rows, in time linear in their number."""

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats

MAD_TO_DEVIATION = 1.4826  # for normal values
_GAP_TO_DEVIATION = 1.0484
_LARGEST = float(np.finfo(np.float32).max)
_MAX_STEPS = 100
_CACHED_VALUES = 1 << 17  # float32s that fit in a core's cache


def squares(rows: Floats) -> Doubles:
    """The squared length of each row; finite even where float32 overflows."""
    with np.errstate(over="ignore"):
        return np.asarray(np.minimum(np.vecdot(rows, rows), _LARGEST), np.float64)


def median(values: Doubles) -> float:
    """As `np.median`, whose overhead would be most of a small round's screening."""
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def median_deviation(values: Doubles) -> float:
    """The standard deviation of normal values, from their median absolute deviation."""
    return MAD_TO_DEVIATION * median(np.abs(values - median(values)))


def column_medians(values: Doubles) -> Doubles:
    """Leaves out NaNs, several times as fast as `np.nanmedian`."""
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


def half_spreads(updates: Floats) -> Doubles:
    """The squared length of half the difference between each worker's halves: its sampling noise."""
    return np.concatenate([squares((first - second)[None]) for first, second in updates]) / 4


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
    """Finite even where float32 overflows."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(rows @ others.T, copy=False), np.float64)


def pairwise_deviation(values: Doubles) -> float:
    """The standard deviation of normal values, from their median gap (Shamos). Of three or four, it beats the MAD."""
    places = np.arange(len(values))
    return _GAP_TO_DEVIATION * median(np.abs(values - values[:, None])[places > places[:, None]])
