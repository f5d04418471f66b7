"""The mean of the sites' buffers, with a minority that lies."""

import numpy as np
import pytest

from fedsieve_common.config.loading import load_config
from fedsieve_common.errors import RunError
from fedsieve_common.model.buffers import BufferChange
from fedsieve_common.model.layout import Entry, Layout
from fedsieve_common.model.replica import Replica
from fedsieve_server.rounds.buffer_averaging import average_buffers

LAYOUT = Layout(
    [
        Entry(("weight",), (2,), "float32", "trained"),
        Entry(("spread",), (8,), "float32", "buffer"),
        Entry(("steps",), (), "int64", "counter"),
    ]
)


def averaged(changes, screened=True):
    """The change to buffers that were all 1, and the workers that were left out."""
    config = load_config(None, {"task": "toy", "rounds": 1, "workers": 3, "compression": {"scheme": "none"}})
    replica = Replica(LAYOUT, config.for_workers())
    replica.buffers[:], replica.counters[:] = 1, 1
    payloads = {str(site): replica.buffer_codec.encode(change) for site, change in enumerate(changes)}
    return average_buffers(replica, payloads, np.ones(len(changes)), np.full(len(changes), screened))


def change(values, steps=20, **replaced):
    return BufferChange(np.broadcast_to(values, 8).astype(float), np.array([steps]), replaced)


def test_changes_to_different_places_get_their_mean():
    mean, left_out = averaged([change(row) for row in np.eye(8)[:4]])
    assert mean.buffers.tolist() == [0.25] * 4 + [0] * 4 and not left_out


@pytest.mark.parametrize("seed", range(30))
def test_a_minority_moves_the_mean_no_further_than_a_little_over_its_share(seed):
    generator = np.random.default_rng(seed)
    honest = [change(generator.normal(0, 0.1, 8)) for _ in range(generator.integers(2, 8))]
    lie = change(generator.normal(size=8) * 10.0 ** generator.uniform(-1, 15), steps=-(2**50))
    liars = int(generator.integers(1, len(honest)))
    mean, _ = averaged(honest + [lie] * liars)
    assert np.linalg.norm(mean.buffers) <= 1.25 * max(np.linalg.norm(each.buffers) for each in honest)
    assert 0 <= mean.counters[0] <= 20


def test_a_variance_stays_positive_whatever_its_name():
    one_place = np.where(np.arange(8) == 0, -4, 0)
    mean, _ = averaged([change(-0.9), change(-0.9), change(one_place)])
    assert (1 + mean.buffers > 0).all()


def test_a_wild_change_is_left_out_and_its_worker_named():
    mean, left_out = averaged([change(0.5), change(0.5), change(1e6)])
    assert mean.buffers == pytest.approx(0.5) and left_out == ["2"]


def test_a_minority_cannot_give_a_buffer_another_shape():
    mean, left_out = averaged([change(0.5), change(0.5), change(0, spread=np.ones(3))])
    assert not mean.replaced and left_out == ["2"]


def test_shapes_that_do_not_agree_stop_the_run_with_the_line_to_add():
    with pytest.raises(RunError, match=r'local=\["spread"\]'):
        averaged([change(0, spread=np.ones(size)) for size in (2, 3, 4)])
