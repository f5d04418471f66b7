"""The built-in `digits` task, and what the image tasks share: a small CNN, and dealing a dataset out to sites."""

import importlib.util
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedsieve_common.arrays import Integers
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import ConfigError, TaskError
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Site, Task

# Two halves of two: the least that a screened worker can train on.
_LEAST_SAMPLES = 4
_TEST_EVERY = 5  # of the digits

type Labelled = tuple[NDArray[Any], NDArray[Any]]


def small_cnn(channels: int, side: int, hidden: int, classes: int) -> nn.Module:
    """Two convolutions and two linear layers. Pooling before the ReLU gives the same for a quarter of the work."""
    model = nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (side // 4) ** 2, hidden),
        nn.ReLU(),
        nn.Linear(hidden, classes),
    )
    # Pooling on a CPU is several times faster in this order.
    return model.to(memory_format=torch.channels_last)


def classification_task(
    settings: WorkerSettings,
    model: Callable[[], nn.Module],
    load: Callable[[bool], Labelled],
    scale: Callable[[Tensor], Tensor],
) -> Task:
    """A task that deals images out to sites. `load(training)` gives them all; only a site's own are `scale`d."""
    load = cache(load)

    def dataset(images: NDArray[Any], labels: NDArray[Any]) -> TensorDataset:
        inputs = scale(torch.from_numpy(np.array(images, np.float32)))
        return TensorDataset(inputs, torch.from_numpy(np.array(labels, np.int64)))

    @cache
    def shares(sites: int) -> list[Integers]:
        return split_samples(np.asarray(load(True)[1], np.int64), sites, settings.split, settings.seed)

    def data(site: Site) -> TensorDataset:
        images, labels = load(True)
        share = shares(site.count)[site.index]
        return dataset(images[share], labels[share])

    return Task(model=model, data=data, test_data=lambda: dataset(*load(False)))


def split_samples(labels: Integers, sites: int, split: str, seed: int) -> list[Integers]:
    """Each site's sample numbers. No sample is in two sites."""
    if len(labels) < _LEAST_SAMPLES * sites:
        raise ConfigError(f"workers = {sites} is too many for {len(labels)} samples; each needs {_LEAST_SAMPLES}")
    generator = np.random.default_rng(derive_seed(seed, "split"))
    order = generator.permutation(len(labels))
    kind, _, parameter = split.partition(":")
    owners = np.arange(len(labels)) % sites
    shuffled, classes = labels[order], np.unique(labels)
    if kind == "dirichlet":
        # The first few of each site stay as dealt, so that none ends up empty.
        for label in classes:
            members = np.flatnonzero(shuffled[_LEAST_SAMPLES * sites :] == label) + _LEAST_SAMPLES * sites
            owners[members] = generator.choice(sites, len(members), p=generator.dirichlet([float(parameter)] * sites))
    elif kind == "classes":
        each = int(parameter)
        if not len(classes) / sites <= each <= len(classes):
            least = -(-len(classes) // sites)
            raise ConfigError(f'data.split = "{split}": with {sites} workers, N goes from {least} to {len(classes)}')
        held = generator.permutation(classes)[np.arange(sites * each).reshape(sites, each) % len(classes)]
        for label in classes:
            members, holders = np.flatnonzero(shuffled == label), np.flatnonzero((held == label).any(axis=1))
            owners[members] = np.resize(holders, len(members))
    ends = np.cumsum(np.bincount(owners, minlength=sites))
    return np.split(order[np.argsort(owners, kind="stable")], ends[:-1])


def build_digits(settings: WorkerSettings, _path: Path | None) -> Task:
    """scikit-learn's 8×8 handwritten digits (Alpaydin and Kaynak, 1998), which need no download."""
    return classification_task(settings, _digits_model, _load_digits, lambda pixels: pixels.sub_(5).div_(6))


def _digits_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def _load_digits(training: bool) -> Labelled:
    # Read in place, because importing scikit-learn would cost every worker a second.
    spec = importlib.util.find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise TaskError("The digits come with scikit-learn: `pip install scikit-learn`, or the `demo` extra")
    table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    table = table[(np.arange(len(table)) % _TEST_EVERY != 0) == training]
    return table[:, :-1], table[:, -1]
