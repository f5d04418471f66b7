"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), with an MLP or a small CNN."""

import gzip
import hashlib
import logging
import math
import os
import urllib.request
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from torch import Tensor, nn

from fedsieve.tasks.classification import Labelled, classification_task, small_cnn
from fedsieve_common.arrays import Octets
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.files import write_durably
from fedsieve_common.task import Task

log = logging.getLogger("fedsieve")

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the unpacked files, which are the same whoever packed them.
SHA256 = {
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
_LARGEST_FILE = 64 << 20


def build_mlp(settings: WorkerSettings, path: Path | None) -> Task:
    return classification_task(settings, mlp, partial(load, path), _standardised)


def build_cnn(settings: WorkerSettings, path: Path | None) -> Task:
    return classification_task(settings, cnn, partial(load, path), _standardised)


def mlp() -> nn.Module:
    """An MLP of 101,770 parameters."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn() -> nn.Module:
    """A CNN of 206,922 parameters."""
    return small_cnn(channels=1, side=28, hidden=128, classes=10)


def _standardised(pixels: Tensor) -> Tensor:
    return pixels.sub_(72.9).div_(90.0).unsqueeze(1)


def load(path: Path | None, training: bool) -> Labelled:
    """The images and labels: from `path`, from Debian's package, or from the cache, which a download fills."""
    prefix = "train" if training else "t10k"
    images, labels = _read(path, f"{prefix}-images-idx3-ubyte"), _read(path, f"{prefix}-labels-idx1-ubyte")
    if images.shape != (len(labels), 28, 28):
        raise TaskError(f"{path} has {prefix} images of shape {images.shape} for {len(labels)} labels")
    return images, labels


def _read(path: Path | None, name: str) -> Octets:
    if path is not None:
        for file in (
            folder / (name + suffix) for folder in (path, path / "FashionMNIST/raw") for suffix in ("", ".gz")
        ):
            if file.is_file():
                return _parse(file)
        raise TaskError(f"{path} holds neither {name} nor {name}.gz; point data.path or --data at Fashion-MNIST")
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedsieve/fashion-mnist" / name
    packaged = DEBIAN_FOLDER / f"{name}.gz"
    if not cached.exists():
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(cached.with_suffix(".lock")):
                if not cached.exists():
                    write_durably(cached, [_unpacked(packaged) if packaged.exists() else _downloaded(name)])
        except OSError as error:
            if packaged.exists():
                return _parse(packaged)
            raise TaskError(
                f"Cannot fetch Fashion-MNIST into {cached.parent} ({error}); "
                "set data.path, or install Debian's dataset-fashion-mnist"
            ) from None
    return _parse(cached)


def _downloaded(name: str) -> bytes:
    log.info("Downloading %s/%s.gz", SOURCE, name)
    with urllib.request.urlopen(f"{SOURCE}/{name}.gz", timeout=60) as response:
        try:
            content = gzip.GzipFile(fileobj=response).read(_LARGEST_FILE)
        except (EOFError, zlib.error) as error:
            raise OSError(f"the download of {name}.gz is broken: {error}") from None
    if hashlib.sha256(content).hexdigest() != SHA256[name]:
        raise OSError(f"the download of {name}.gz has the wrong checksum")
    return content


def _unpacked(file: Path) -> bytes:
    try:
        with gzip.open(file) as packed:
            return packed.read(_LARGEST_FILE)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TaskError(f"{file} is damaged: {error}") from None


def _parse(file: Path) -> Octets:
    """An IDX file of bytes. An unpacked one is mapped, so the workers of a machine share it."""
    try:
        raw = np.frombuffer(_unpacked(file), np.uint8) if file.suffix == ".gz" else np.memmap(file, np.uint8, "r")
        start = 4 + 4 * int(raw[3])
        shape = raw[4:start].view(">u4").tolist()
        if raw[:3].tolist() == [0, 0, 8] and len(raw) == start + math.prod(shape):
            return np.asarray(raw[start:]).reshape(shape)
    except ValueError, IndexError:
        pass
    raise TaskError(f"{file} is not a whole IDX file; delete or replace it")
