"""The spectral estimates of `bymi-filter` and `bymi-filter+`, worked out in the span of the rows."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fedsieve_common.arrays import Doubles, Floats
from fedsieve_server.detection.geometry import inner_products, median, recentre, shrinkage, squares

# Times the median squared length. Pulling wilder rows in changes no decision, and keeps the others above rounding.
_REACH = 1e4
_MOST_LANCZOS_STEPS = 400
_STEPS_BETWEEN_CHECKS = 8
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
    gram, weights = _gram(points), np.ones(workers)
    while weights.sum() > (1 - trimmed) * workers * weights.max():
        shares = weights / weights.sum()
        positions = gram(_top_axis(gram, partial(_excess, shares), len(points)))[:workers]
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
    axis = _top_axis(_gram(rows), lambda positions: positions, len(rows))
    direction: Floats = (axis / (np.linalg.norm(axis) or 1)).astype(np.float32) @ rows
    return direction / np.float32(np.sqrt(squares(direction[None])[0]) or 1)


def _pull_in(rows: Floats) -> None:
    lengths = squares(rows)
    rows *= shrinkage(lengths, _REACH * median(lengths)).astype(np.float32)[:, None]


def _gram(points: Floats) -> Operator:
    """From a combination of the points to each point's inner product with it, by whichever matrix is the smaller."""
    if points.shape[1] > len(points):
        return partial(np.matmul, inner_products(points, points))
    wide = points.astype(np.float64)
    return lambda combination: wide @ (combination @ wide)


def _excess(shares: Doubles, positions: Doubles) -> Doubles:
    """The covariance of the first half of the points, less the second moment of the other half."""
    rows, noise = positions.reshape(2, -1)
    return np.concatenate([shares * (rows - shares @ rows), -shares * noise])


def _top_axis(gram: Operator, weigh: Operator, size: int) -> Doubles:
    """The top eigenvector of Xᵀ M X as a combination of the points X, where `weigh` multiplies by a symmetric M.

    By Lanczos iteration, which takes the square of the cohort where a full decomposition takes its cube.
    """
    basis, positions = np.zeros((2, min(size, _MOST_LANCZOS_STEPS), size))
    projected = np.zeros((len(basis), len(basis)))
    vector = weigh(gram(np.random.default_rng(0).standard_normal(size)))
    axis = np.zeros(size)
    for step in range(len(basis) + 1):
        for _ in range(2):  # the second pass takes out what rounding left of the first
            vector = vector - (positions[:step] @ vector) @ basis[:step]
        image = gram(vector)
        length = np.sqrt(max(float(vector @ image), 0))
        exhausted = step == len(basis) or length <= _PRECISION * np.abs(projected[:step, :step]).max(initial=0)
        if step and (exhausted or step % _STEPS_BETWEEN_CHECKS == 0):
            values, vectors = np.linalg.eigh(projected[:step, :step])
            axis = vectors[:, -1] @ basis[:step]
            exhausted |= length * abs(vectors[-1, -1]) <= _PRECISION * np.abs(values).max()
        if exhausted:
            break
        basis[step], positions[step] = vector / length, image / length
        vector = weigh(positions[step])
        projected[step, : step + 1] = positions[: step + 1] @ vector
    return axis
