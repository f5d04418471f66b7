"""The spectral estimates of `bymi-filter` and `bymi-filter+`, worked out in the span of the rows."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg.lapack import dpstrf
from scipy.sparse.linalg import LinearOperator, eigsh

from fedsieve_common.arrays import Doubles, Floats
from fedsieve_server.detection.geometry import inner_products, median, recentre, shrinkage, squares

# Times the median squared length. Pulling wilder rows in changes no decision, and keeps the others above rounding.
_REACH = 1e4
_PRECISION = 1e-7  # float32's, which is all that the inner products have

type Operator = Callable[[Doubles], Doubles]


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
