from dataclasses import replace

import pytest
import torch
from torch import nn

import fedsieve
from tests.support import toy


def shifted_by(shifts, **settings):
    """The model after one uncompressed round in which site i adds shifts[i] to its only weight."""

    def train(model, batches):
        model.weight.data += next(iter(batches))[0]

    def model():
        return nn.Linear(1, 1, bias=False).apply(lambda layer: nn.init.zeros_(layer.weight))

    task = fedsieve.Task(model=model, data=lambda site: [torch.tensor(shifts[site.index])] * 8, train=train)
    plain = {"compression": {"scheme": "none"}, "detection": {"method": "none"}, "processes": 1, "progress": False}
    return fedsieve.simulate(task, rounds=1, workers=len(shifts), **plain | settings).model.weight.item()


def test_with_no_compression_and_no_screening_a_round_is_fedavg():
    assert shifted_by([1.0, 2.0, 6.0]) == pytest.approx(3)


def test_the_operator_may_weight_workers():
    assert shifted_by([1.0, 2.0, 6.0], weights={"worker-2": 3}) == pytest.approx(21 / 5)


def test_a_flagged_worker_reaches_neither_the_weights_nor_the_buffers():
    def data(site):
        inputs, labels = toy.blobs(site.index).tensors
        return list(zip(inputs + (1000 if site.index == 0 else 0), labels, strict=True))

    task = replace(toy.task, model=lambda: nn.Sequential(nn.BatchNorm1d(16), toy.mlp()), data=data)
    attack = {"kind": "sign-flip", "workers": 2}
    result = fedsieve.simulate(task, rounds=8, workers=9, attack=attack, processes=1, progress=False)
    assert set(result.summary["byzantine"]) <= set(result.summary["persistently_flagged"])
    assert result.model[0].running_mean.abs().max() < 5
    assert result.metrics["accuracy"] > 0.9


def test_the_rate_allows_for_what_the_server_optimizer_magnifies():
    def uploaded(optimizer):
        settings = {"server": {"optimizer": optimizer}, "evaluate_every": 10, "processes": 1, "progress": False}
        return fedsieve.simulate(task="digits", rounds=10, workers=2, **settings).summary["bytes"]["payload_up"]

    assert uploaded("momentum") > 1.5 * uploaded("sgd")
