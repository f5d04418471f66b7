"""Your model and your data. As it stands it learns made-up data, so that it runs anywhere."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsieve

FEATURES, CLASSES = 32, 5


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CLASSES))


def load_site(site: fedsieve.Site) -> TensorDataset:
    """One site's training data: a Dataset, a DataLoader or a stream.

    `site.index` counts from 0 to `site.count - 1`. `site.path` is that worker's `--data`, or `data.path` in the config.
    """
    return made_up_samples(1000, seed=1 + site.index)


def load_test() -> TensorDataset:
    """The coordinator's test data. If it has none, give `validation_data`, a function like `load_site`."""
    return made_up_samples(1000, seed=0)


def made_up_samples(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return TensorDataset(torch.randn(count, FEATURES, generator=generator) + 3 * torch.eye(FEATURES)[labels], labels)


# Batches are (inputs, labels), the loss is cross-entropy and the optimizer is the config's, unless you also give
# collate(samples), loss(model, batch), optimizer(parameters, lr), train(model, batches) or metrics(model, batch).
task = fedsieve.Task(model=make_model, data=load_site, test_data=load_test)
