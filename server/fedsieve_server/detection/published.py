"""ByMI as published (Qian, Wang, Ren and Zou, ICML 2024): one round's scores, with no history."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Literal

import numpy as np
from scipy.linalg.lapack import dpstrf
from scipy.sparse.linalg import LinearOperator, eigsh

from fedsieve_common.arrays import Doubles, Floats
from fedsieve_common.errors import ConfigError
from fedsieve_server.detection.clipping import Flags, drop_and_clip
from fedsieve_server.detection.evidence import examine
from fedsieve_server.detection.geometry import (
    MAD_TO_DEVIATION,
    Halves,
    geometric_shares,
    inner_products,
    median,
    middle_means,
    recentre,
    shrinkage,
    squares,
)
from fedsieve_server.detection.history import History
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening

Variant = Literal["geom", "filter", "filter+"]

_SAFETY = 1.2  # the paper trims this multiple of the assumed Byzantine share
# Times the median squared length. Pulling wilder rows in changes no decision, and keeps the others above rounding.
_REACH = 1e4
_PRECISION = 1e-7  # float32's, which is all that the inner products have

type Operator = Callable[[Doubles], Doubles]


class _PublishedBymi(AggregationRule):
    variant: ClassVar[Variant]

    def check_cohort_size(self, workers: int) -> None:
        if workers < (fewest := fewest_workers(self.settings.fdr)):
            raise ConfigError(
                f'detection.method = "{self.settings.method}" cannot flag anyone among fewer than 1 / detection.fdr = '
                f'{fewest} workers, and a round has {workers}; use "bymi-pooled", or raise detection.fdr'
            )

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        scores = bymi_scores(cohort.updates[:, 0], cohort.updates[:, 1], self.variant, self.settings.assumed_share)
        threshold = bymi_threshold(scores, self.settings.fdr)
        above = scores >= (np.inf if threshold is None else threshold)
        flag_reasons = ["both halves deviate the same way" if flag else "" for flag in above]
        distances = examine(Halves.of(cohort.updates), cohort.names, self.settings, History([])).deviation ** 2
        return drop_and_clip(cohort, Flags(scores, threshold, flag_reasons, distances))


class BymiGeom(_PublishedBymi):
    variant = "geom"


class BymiFilter(_PublishedBymi):
    variant = "filter"


class BymiFilterPlus(_PublishedBymi):
    variant = "filter+"


def fewest_workers(fdr: float) -> int:
    return math.ceil(1 / fdr - 1e-9)


def bymi_scores(
    first: Floats,
    second: Floats,
    variant: Variant,
    assumed_share: float,
    centre: Doubles | None = None,
    omega: Doubles | None = None,
) -> Doubles:
    """Each worker's W = (first − centre)ᵀ Ω (second − centre).

    `omega` is Ω or its diagonal. The variant estimates whichever of it and `centre` is None.
    """
    trimmed = min(_SAFETY * assumed_share, 0.5)
    if variant == "filter+" and omega is None:
        direction = top_direction(first)
        along = (first @ direction).astype(np.float64), (second @ direction).astype(np.float64)
        middle = _trimmed_mean(along[0], trimmed) if centre is None else float(centre @ direction)
        return (along[0] - middle) * (along[1] - middle)
    if centre is None:
        estimate = _geometric_median(first) if variant == "geom" else filtered_mean(first, second, trimmed)
        centre = estimate.astype(np.float64)
    if omega is None:
        omega = 1 / _coordinate_scales(first, second)
    weigh = np.multiply if omega.ndim == 1 else np.matmul
    return np.array([weigh(one - centre, omega) @ (other - centre) for one, other in zip(first, second, strict=True)])


def bymi_threshold(scores: Doubles, fdr: float) -> float | None:
    """The least t among the |W| with (1 + #{W ≤ −t}) / max(1, #{W ≥ t}) ≤ `fdr`, if there is one."""
    ordered, candidates = np.sort(scores), np.sort(np.abs(scores))
    below = np.searchsorted(ordered, -candidates, side="right")
    above = len(scores) - np.searchsorted(ordered, candidates, side="left")
    passing = candidates[(1 + below) / np.maximum(1, above) <= fdr]
    return float(passing[0]) if len(passing) else None


def _geometric_median(rows: Floats) -> Floats:
    return geometric_shares(rows).astype(np.float32) @ rows


def _coordinate_scales(first: Floats, second: Floats) -> Doubles:
    """Each coordinate's MAD. One on which most workers agree exactly takes the typical scale, so it is still tested."""
    around_median = (len(first) - 1) // 2
    rows = first + second
    rows -= middle_means(rows, around_median)
    scales = MAD_TO_DEVIATION / 2 * middle_means(np.abs(rows, out=rows), around_median)
    varying = scales > 0
    return np.where(varying, scales, np.median(scales[varying]) if varying.any() else 1).astype(np.float64)


def _trimmed_mean(values: Doubles, trimmed: float) -> float:
    """The mean of the values that lie nearest to it, found by iterating from the median."""
    middle, kept = float(np.median(values)), len(values) - int(trimmed * len(values))
    for _ in range(len(values)):
        middle, last = float(values[np.argsort(np.abs(values - middle), kind="stable")[:kept]].mean()), middle
        if middle == last:
            break
    return middle


def filtered_mean(first: Floats, second: Floats, trimmed: float) -> Floats:
    """Down-weights the first halves along the top eigenvector of their excess covariance, until `trimmed` is gone.

    The covariance that honest noise explains comes from the halves' differences, in place of a trusted master's data.
    """
    workers = len(first)
    points = np.concatenate([first, first])
    rows, noise = points[:workers], points[workers:]
    origin = recentre(rows)[0].astype(np.float32) @ first
    noise -= second
    noise *= np.float32(np.sqrt(0.5))
    _pull_in(rows)
    _pull_in(noise)
    coordinates, weights = _span_coordinates(points), np.ones(workers)
    while weights.sum() > (1 - trimmed) * workers * weights.max():
        shares = weights / weights.sum()
        positions = _along_top_eigenvector(coordinates, partial(_excess, shares))[:workers]
        along = np.where(weights > 0, positions - shares @ positions, 0) ** 2
        if not along.max() > along[weights > 0].min():
            break
        weights *= 1 - along / along.max()
    return np.asarray(origin + (weights / weights.sum()).astype(np.float32) @ rows, np.float32)


def top_direction(first: Floats) -> Floats:
    """The unit top eigenvector of the rows' covariance, or zero if they are all alike."""
    rows = first.copy()
    recentre(rows)
    _pull_in(rows)
    rows -= rows.mean(axis=0)
    axis = _along_top_eigenvector(_span_coordinates(rows), lambda positions: positions)
    direction: Floats = (axis / (np.linalg.norm(axis) or 1)).astype(np.float32) @ rows
    return direction / np.float32(np.sqrt(squares(direction[None])[0]) or 1)


def _pull_in(rows: Floats) -> None:
    lengths = squares(rows)
    rows *= shrinkage(lengths, _REACH * median(lengths)).astype(np.float32)[:, None]


def _span_coordinates(points: Floats) -> Doubles:
    """The points in an orthonormal basis of their span, by a pivoted Cholesky factor if that is the smaller."""
    if points.shape[1] <= len(points):
        return points.astype(np.float64)
    factor, pivots, rank, _ = dpstrf(inner_products(points, points), lower=True)
    return np.asarray(np.tril(factor)[np.argsort(pivots), :rank])


def _excess(shares: Doubles, positions: Doubles) -> Doubles:
    """The covariance of the first half of the points, less the second moment of the other half."""
    rows, noise = positions.reshape(2, -1)
    return np.concatenate([shares * (rows - shares @ rows), -shares * noise])


def _along_top_eigenvector(points: Doubles, weigh: Operator) -> Doubles:
    """Where the points X lie along the top eigenvector of Xᵀ M X. `weigh` multiplies by a symmetric M."""
    size = points.shape[1]
    if size < 2 or not points.any():  # which ARPACK refuses
        return np.asarray(points.sum(axis=1))
    operator = LinearOperator((size, size), lambda vector: weigh(points @ vector) @ points, dtype=np.float64)
    return np.asarray(points @ eigsh(operator, 1, which="LA", tol=_PRECISION, rng=0)[1][:, 0])
