"""CIFAR-10 (Krizhevsky, 2009) in its binary format, with a small CNN."""

from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from fedsieve.tasks.classification import Labelled, classification_task, small_cnn
from fedsieve_common.arrays import Octets
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.task import Task

_RECORD = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes
_CLASSES = 10


def build(settings: WorkerSettings, path: Path | None) -> Task:
    if path is None:
        raise TaskError("cifar10 needs data.path or --data: the folder of the binary version's data_batch_*.bin")
    return classification_task(settings, _model, partial(_load, path), lambda pixels: pixels.sub_(120.7).div_(64.1))


def _model() -> nn.Module:
    """A CNN of 136,874 parameters."""
    return small_cnn(channels=3, side=32, hidden=64, classes=_CLASSES)


def _load(path: Path, training: bool) -> Labelled:
    pattern = "data_batch_*.bin" if training else "test_batch.bin"
    files = sorted(path.glob(pattern)) or sorted(path.glob(f"cifar-10-batches-bin/{pattern}"))
    if not files:
        raise TaskError(f"{path} holds no {pattern}; unpack CIFAR-10's binary version there, not its Python version")
    records = np.concatenate([_records(file) for file in files])
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]


def _records(file: Path) -> Octets:
    try:
        raw = np.fromfile(file, np.uint8)
    except OSError as error:
        raise TaskError(f"Cannot read {file}: {error.strerror}") from None
    if not raw.size or raw.size % _RECORD or raw[::_RECORD].max() >= _CLASSES:
        raise TaskError(f"{file} is cut short or is not CIFAR-10: records are a label below 10 and 3,072 pixel bytes")
    return raw.reshape(-1, _RECORD)
