import numpy as np
import pytest

from fedsieve_client.training import draw_rows
from fedsieve_common.config.schema import Training


@pytest.mark.parametrize("samples", [4, 5, 31, 640, 10**9])
@pytest.mark.parametrize("batch_size", [1, 3, 32, 33])
def test_halves_are_disjoint_fresh_and_together_a_whole_batch(samples, batch_size):
    training = Training(batch_size=batch_size)
    first, second = draw_rows(samples, training, 2, seed=1)
    assert not set(first.flat) & set(second.flat)
    assert len(first) == len(second) == training.steps
    assert min(first.shape[1], second.shape[1]) >= 2
    assert first.shape[1] + second.shape[1] == max(4, batch_size)
    assert not np.array_equal(first, draw_rows(samples, training, 2, seed=2)[0])
