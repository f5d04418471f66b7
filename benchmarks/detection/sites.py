"""The built-in tasks, and two ways to share out their data that `data.split` does not offer."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from benchmarks.detection import fast_sgd
from benchmarks.detection.federation import Federation
from fedsieve.tasks.loading import find_task
from fedsieve_common.config.schema import Config
from fedsieve_common.task import Site

RARE_CLASSES = (8, 9)


def _sizes(site: Site, labels: Tensor) -> Tensor:
    """From 30 to 3,000 samples, evenly spread on a log scale."""
    return torch.arange(round(30 * 100 ** (site.index / (site.count - 1))))


def _one_skewed(site: Site, labels: Tensor) -> Tensor:
    """Site 0 has the rare classes alone, and nobody else has any of them."""
    return torch.isin(labels, torch.tensor(RARE_CLASSES), invert=site.index != 0)


_CUT_FROM_IID: dict[str, Callable[[Site, Tensor], Tensor]] = {"sizes": _sizes, "one-skewed": _one_skewed}


def make_federation(task_name: str, split: str, path: Path | None = None, **settings: Any) -> Federation:
    cut = _CUT_FROM_IID.get(split)
    source = {"split": "iid" if cut else split, "path": path}
    config = Config.model_validate({"task": task_name, "data": source, **settings})
    task = whole = find_task(task_name, config.data.path)(config.for_workers())
    if cut:

        def data(site: Site) -> TensorDataset:
            inputs, labels = whole.data(site).tensors
            kept = cut(site, labels)
            return TensorDataset(inputs[kept], labels[kept])

        task = replace(task, data=data)
    if task_name == "fashion-mnist":
        task = replace(task, train=fast_sgd.train)
    return Federation(config, task)
