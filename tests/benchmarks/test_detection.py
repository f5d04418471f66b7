"""The detection benchmark takes two short cuts; these show that neither changes what it measures."""

import numpy as np
import torch
from torch.utils.data import TensorDataset

import fedsieve
from benchmarks.detection import fast_sgd
from benchmarks.detection.federation import Federation, Screener
from benchmarks.detection.staging import Staging, steer
from fedsieve.tasks.fashion_mnist import mlp
from fedsieve_common.config.schema import Config

SETTINGS = {"rounds": 3, "workers": 5, "seed": 4, "training": {"steps": 3}}


def noise_images(site):
    generator = torch.Generator().manual_seed(site.index)
    return TensorDataset(torch.randn(60, 1, 28, 28, generator=generator), torch.randint(10, (60,), generator=generator))


def make_federation(**hooks):
    return Federation(Config(task="unused", **SETTINGS), fedsieve.Task(model=mlp, data=noise_images, **hooks))


def test_its_federation_trains_the_model_that_simulate_does():
    federation = make_federation()
    steer(federation, Staging(federation, "ipm", 1), Screener(federation.config.detection))
    task = fedsieve.Task(model=mlp, data=noise_images)
    result = fedsieve.simulate(task=task, attack={"kind": "ipm"}, processes=1, progress=False, **SETTINGS)
    weights = torch.nn.utils.parameters_to_vector(result.model.parameters()).detach().numpy()
    np.testing.assert_allclose(federation.trainer.replica.weights, weights, atol=1e-6)


def test_its_written_out_gradient_is_autograds():
    def first_half(federation):
        return next(federation.trainer.train(federation.job(0, parts=2), federation.site(0))).weights

    np.testing.assert_allclose(
        first_half(make_federation(train=fast_sgd.train)), first_half(make_federation()), atol=1e-6
    )
