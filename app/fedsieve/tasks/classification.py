"""What the built-in image tasks share."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedsieve.tasks.splits import split_samples
from fedsieve_common.arrays import Integers
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.task import Site, Task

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
