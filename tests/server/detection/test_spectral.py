"""The iterative estimates against full decompositions."""

import numpy as np
import pytest

from fedsieve_server.detection.published import filtered_mean, top_direction

SHAPES = [(4, 3), (12, 500), (60, 7), (60, 120), (150, 200)]


def halves(shape, seed):
    first, second = np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
    shifted = slice(shape[0] // 4)
    first[shifted] += 3 * (seed % 2)
    second[shifted] += 3 * (seed % 2)
    return first, second


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES)
def test_the_top_direction_is_the_covariances(shape, seed):
    first, _ = halves(shape, seed)
    exact = np.linalg.eigh(np.cov(first.T)).eigenvectors[:, -1]
    assert abs(top_direction(first) @ exact) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES)
def test_the_filter_gives_the_mean_that_exact_eigenvectors_give(shape, seed):
    first, second = halves(shape, seed)
    noise, weights = (first - second).astype(float) / np.sqrt(2), np.ones(len(first))
    while weights.sum() > 0.76 * len(first) * weights.max():
        shares = weights / weights.sum()
        centred = first - shares @ first
        excess = (centred.T * shares) @ centred - (noise.T * shares) @ noise
        along = (weights > 0) * (centred @ np.linalg.eigh(excess).eigenvectors[:, -1]) ** 2
        weights *= 1 - along / along.max()
    np.testing.assert_allclose(filtered_mean(first, second, 0.24), weights @ first / weights.sum(), atol=1e-3)
