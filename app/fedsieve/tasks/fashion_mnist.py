"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), with an MLP or a small CNN."""

from functools import partial
from pathlib import Path

from torch import Tensor, nn

from fedsieve.tasks.classification import classification_task, small_cnn
from fedsieve.tasks.fashion_mnist_files import load
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.task import Task


def build_mlp(settings: WorkerSettings, path: Path | None) -> Task:
    return classification_task(settings, mlp, partial(load, path), _standardised)


def build_cnn(settings: WorkerSettings, path: Path | None) -> Task:
    return classification_task(settings, cnn, partial(load, path), _standardised)


def mlp() -> nn.Module:
    """101,770 parameters."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn() -> nn.Module:
    """206,922 parameters."""
    return small_cnn(channels=1, side=28, hidden=128, classes=10)


def _standardised(pixels: Tensor) -> Tensor:
    return pixels.sub_(72.9).div_(90.0).unsqueeze(1)
