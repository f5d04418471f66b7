"""On random modules, an uncompressed and unscreened run is plain FedAvg."""

import random
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fedsieve
from tests.support.fedavg import fedavg
from tests.support.toy import blobs

PLAIN = {"compression": {"scheme": "none"}, "detection": {"method": "none"}, "processes": 1, "progress": False}
OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.05),
    partial(torch.optim.SGD, lr=0.03, momentum=0.9),
    partial(torch.optim.Adam, lr=0.01, eps=1e-3),
]


class Cast(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.to(self.weight.dtype)).float()


class Image(nn.Conv2d):
    def forward(self, inputs):
        return super().forward(inputs.reshape(-1, 4, 2, 2)).flatten(1)


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        self[2].weight = self[0].weight


class Unused(nn.Linear):
    def forward(self, inputs):
        return inputs


class Centred(nn.Module):
    """It puts new tensors in place of its buffers, and has one that is constant and expanded."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("gain", torch.ones(1).expand(16))

    def forward(self, inputs):
        self.centre, self.seen = 0.8 * self.centre + 0.2 * inputs.detach().mean(0), self.seen + 1
        return (inputs - self.centre) * self.gain


LAYERS = [
    lambda: Cast(16, 16),
    lambda: Cast(16, 16).double(),
    lambda: Cast(16, 16).bfloat16(),
    lambda: Cast(16, 16).requires_grad_(False),
    lambda: Image(4, 4, 3, padding=1),
    lambda: Image(4, 4, 3, padding=1).to(memory_format=torch.channels_last),
    lambda: nn.BatchNorm1d(16),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
    lambda: Unused(3, 5),
    Tied,
    Centred,
]


def train(model, optimizer, batches):
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("seed", range(40))
def test_a_random_module_trains_as_under_plain_fedavg(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    start = nn.Sequential(*(make() for make in draw.choices(LAYERS, k=draw.randint(2, 5))), nn.Linear(16, 4))
    sizes = [8 * draw.randint(2, 5) for _ in range(draw.randint(1, 4))]
    loaders = [DataLoader(blobs(site, size), 8) for site, size in enumerate(sizes)]
    make_optimizer, weighting = draw.choice(OPTIMIZERS), draw.choice(["equal", "samples"])
    local = [f"{len(start) - 1}.bias"] * draw.getrandbits(1)
    task = fedsieve.Task(
        model=lambda: deepcopy(start),
        data=lambda site: loaders[site.index],
        optimizer=lambda parameters, _: make_optimizer(parameters),
        train=lambda model, batches: train(model, batches.optimizer, batches),
        local=local,
    )
    result = fedsieve.simulate(task, rounds=3, workers=len(sizes), weighting=weighting, training={"epochs": 1}, **PLAIN)

    reference = deepcopy(start)
    for module in reference.modules():
        if isinstance(module, Centred):
            module.gain = module.gain.clone()  # plain `load_state_dict` cannot write to an expanded tensor
    weights = sizes if weighting == "samples" else [1] * len(sizes)
    models = fedavg(reference, loaders, make_optimizer, train, 3, weights, local)
    # The replica keeps what bfloat16 rounds away between rounds, which moves every later gradient a little.
    is_coarse = any(each.dtype == torch.bfloat16 for each in start.parameters())
    for site, model in enumerate(models):
        ours = result.model.state_dict() | result.local.get(f"worker-{site}", {})
        for name, expected in model.state_dict().items():
            if torch.equal(expected, start.state_dict()[name]):
                assert torch.equal(ours[name], expected), name
            torch.testing.assert_close(ours[name], expected, rtol=0, atol=0.01 if is_coarse else 2e-5, msg=name)
