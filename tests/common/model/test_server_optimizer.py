import numpy as np
import pytest
import torch

from fedsieve_common.config.schema import Server
from fedsieve_common.errors import PayloadError
from fedsieve_common.model.replica import ServerOptimizer

SIZE = 40_000
PEERS = {
    "sgd": lambda weights: torch.optim.SGD([weights], 0.3),
    "momentum": lambda weights: torch.optim.SGD([weights], 0.3, momentum=0.9),
    "adam": lambda weights: torch.optim.Adam([weights], 0.3, betas=(0.9, 0.99), eps=1e-3),
}


@pytest.mark.parametrize("name", PEERS)
def test_it_steps_as_torch_does_on_the_negated_update(name):
    weights, expected = np.zeros(SIZE, np.float32), torch.zeros(SIZE)
    optimizer, peer = ServerOptimizer(Server(optimizer=name, lr=0.3), SIZE), PEERS[name](expected)
    for number, update in enumerate(np.random.default_rng(0).standard_normal((7, SIZE), np.float32), start=1):
        optimizer.step(weights, lambda target, scale, u=update: np.add(target, scale * u, out=target), number)
        expected.grad = -torch.from_numpy(update)
        peer.step()
    np.testing.assert_allclose(weights, expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("name", PEERS)
def test_a_refused_broadcast_changes_nothing(name):
    def refuse(target, scale):
        raise PayloadError("damaged")

    weights, optimizer = np.ones(5, np.float32), ServerOptimizer(Server(optimizer=name), 5)
    optimizer.state[:] = 1
    with pytest.raises(PayloadError):
        optimizer.step(weights, refuse, 1)
    assert (weights == 1).all()
    assert (optimizer.state == 1).all()


@pytest.mark.parametrize("name", PEERS)
def test_the_gain_is_what_a_steady_update_comes_to_be_multiplied_by(name):
    weights, optimizer = np.zeros(3, np.float32), ServerOptimizer(Server(optimizer=name, lr=0.3), 3)
    for number in range(1, 100):
        weights[:] = 0
        optimizer.step(weights, lambda target, scale: np.add(target, scale * 0.02, out=target), number)
    assert weights[0] / 0.02 == pytest.approx(optimizer.gain(100), rel=1e-3)
