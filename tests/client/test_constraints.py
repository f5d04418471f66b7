"""Structured training, FedProx and the correction for Adam's halves, through a real trainer."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedsieve_client.training import Trainer
from fedsieve_common.codecs.interface import Aggregate, RoundKey, WeightedUpload
from fedsieve_common.config.schema import Config
from fedsieve_common.messages import Job
from fedsieve_common.task import Task

JOB = Job(1, RoundKey(5), 6, parts=1)
OPTIMIZERS = {
    "sgd": {},
    "momentum": {"momentum": 0.9, "weight_decay": 0.01},
    "adam": {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.01},
}


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(20, 12), nn.Conv1d(12, 16, 3)
        self.lstm, self.output = nn.LSTM(16, 12, batch_first=True), nn.Linear(12, 20)
        self.output.weight = self.embedding.weight

    def forward(self, tokens):
        features = self.convolution(self.embedding(tokens).transpose(1, 2)).transpose(1, 2)
        return self.output(self.lstm(features)[0][:, -1])


def tokens(site):
    inputs = torch.randint(20, (64, 5), generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, -1])


def own_loop(model, batches):
    for inputs, labels in batches:
        model.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        for parameter in model.parameters():
            parameter.data -= batches.lr * parameter.grad


def trainer_for(compression=None, training=None, model=EveryLayer, **hooks):
    training = {"steps": 6, "batch_size": 64, **(training or {})}
    config = Config(task="test", rounds=1, workers=1, compression=compression or {}, training=training)
    return Trainer(Task(model=model, data=tokens, **hooks), config.for_workers())


def update_of(trainer, job=JOB):
    return next(trainer.train(job, trainer.load_site(0))).weights.copy()


def structured(scheme):
    return {"scheme": scheme, "bits": 32, "broadcast": False, **({"keep": 0.25} if scheme == "mask" else {"rank": 3})}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("scheme", ["mask", "low-rank"])
def test_every_forward_pass_sees_weights_inside_the_space(scheme, optimizer):
    trainer = trainer_for(structured(scheme), OPTIMIZERS[optimizer])
    seen = []
    trainer.model.register_forward_pre_hook(lambda *_: seen.append(trainer.binding.flat - trainer.replica.weights))
    update, key, codec = update_of(trainer), JOB.upload_key(0), trainer.codec
    for change in [*seen, update]:
        payload = codec.uplink.encode(change, key)
        received = codec.downlink.encode(
            Aggregate(codec.uplink.decode(payload, key), [WeightedUpload(payload, key, 1.0)]), key.round
        )
        np.testing.assert_allclose(np.frombuffer(received, np.float32), change, atol=2e-6)
    sizes = [parameter.numel() for parameter in trainer.binding.parameters]
    for parameter, moved in zip(trainer.binding.parameters, np.split(update, np.cumsum(sizes)[:-1]), strict=True):
        assert moved.any()
        if scheme == "low-rank":
            assert np.linalg.matrix_rank(moved.reshape(len(parameter), -1), tol=1e-4) <= 3


def test_adam_under_a_mask_is_adam_on_the_masked_coordinates():
    trainer = trainer_for(structured("mask"), {"optimizer": "adam", "lr": 0.002})
    update = update_of(trainer)
    stretch = np.zeros_like(update)
    trainer.codec.restriction(JOB.upload_key(0))(np.ones_like(update), stretch)
    start, coordinates = torch.from_numpy(trainer.replica.weights.copy()), torch.zeros(update.size, requires_grad=True)
    names, parameters = zip(*trainer.model.named_parameters(), strict=True)
    optimizer, (inputs, labels) = torch.optim.Adam([coordinates], 0.002), tokens(None).tensors
    for _ in range(6):
        pieces = (start + torch.from_numpy(stretch) * coordinates).split([p.numel() for p in parameters])
        weights = {name: piece.view_as(p) for name, piece, p in zip(names, pieces, parameters, strict=True)}
        optimizer.zero_grad()
        nn.functional.cross_entropy(torch.func.functional_call(trainer.model, weights, inputs), labels).backward()
        optimizer.step()
    np.testing.assert_allclose(update, stretch * coordinates.detach().numpy(), atol=3e-4)


@pytest.mark.parametrize("scheme", ["mask", "low-rank"])
def test_a_tasks_own_loop_is_confined_and_pulled_like_the_built_in_one(scheme):
    settings = structured(scheme), {"proximal": 1.0}
    expected = update_of(trainer_for(*settings))
    np.testing.assert_allclose(update_of(trainer_for(*settings, train=own_loop)), expected, atol=1e-5)


def test_a_model_of_another_dtype_is_confined_too():
    update = update_of(trainer_for(structured("mask"), model=lambda: EveryLayer().double()))
    assert 0.2 < np.mean(np.abs(update) > 1e-6) <= 0.251


def test_fedprox_is_the_penalty_added_to_the_loss():
    def penalised(model, batch):
        distance = nn.utils.parameters_to_vector(model.parameters()) - torch.from_numpy(peer.replica.weights)
        return nn.functional.cross_entropy(model(batch[0]), batch[1]) + 3.0 / 2 * distance.square().sum()

    peer, trainer = trainer_for(loss=penalised), trainer_for(training={"proximal": 3.0})
    update_of(trainer)  # its hooks must be gone before the next
    np.testing.assert_allclose(update_of(trainer), update_of(peer), atol=1e-6)
    assert np.linalg.norm(update_of(trainer)) < 0.8 * np.linalg.norm(update_of(trainer_for()))


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("hooks", [{}, {"optimizer": torch.optim.Adam}])
def test_adams_halves_take_steps_root_two_longer(parts, hooks):
    trainer = trainer_for(training={"steps": 1, "optimizer": "adam", "lr": 0.01}, **hooks)
    update = update_of(trainer, Job(1, RoundKey(5), 6, parts))
    assert np.abs(update).max() == pytest.approx(0.01 * parts**0.5, rel=1e-3)
