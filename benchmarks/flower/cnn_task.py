"""The built-in Fashion-MNIST CNN with a fifth of its test set, so that evaluating does not drown the training."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from fedsieve.tasks.fashion_mnist import build_cnn
from fedsieve_common.config.schema import Config
from fedsieve_common.model.user_code import build_model
from fedsieve_common.task import Site, Task

WORKERS = 8
TEST_IMAGES = 2000


def config_for(seed: int) -> Config:
    return Config(task="fashion-mnist-cnn", rounds=1, workers=WORKERS, seed=seed)


@cache
def task_for(seed: int) -> Task:
    whole = build_cnn(config_for(seed).for_workers(), None)
    return replace(whole, test_data=lambda: TensorDataset(*whole.test_data()[:TEST_IMAGES]))


def export(seed: int, folder: Path) -> None:
    """The same initial model, shards and settings, as files for Flower's side."""
    source = task_for(seed)
    training = config_for(seed).training.model_dump()
    torch.save({"model": build_model(source, seed, "cpu"), "training": training}, folder / "model.pt")
    torch.save([tensor.clone() for tensor in source.test_data().tensors], folder / "test.pt")
    for site in range(WORKERS):
        torch.save(source.data(Site(site, WORKERS)).tensors, folder / f"site-{site}.pt")


task = task_for(int(os.environ.get("CNN_SEED", "0")))
