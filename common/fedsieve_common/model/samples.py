"""Turns a task's dataset into batches."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from fedsieve_common.arrays import Integers
from fedsieve_common.errors import TaskError

# Batches of a TensorDataset are gathered together up to this size: one large gather beats many small ones.
_GATHER_BYTES = 1 << 20
_LOADER_SETTINGS = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "pin_memory")

type BatchTransform = Callable[[Any], Any]


class Samples:
    """A map-style dataset. If the task gives a DataLoader, its samples, collate function and processes are used."""

    def __init__(self, source: Any, collate: Callable[[list[Any]], Any] | None, origin: str) -> None:
        self._loading: dict[str, Any] = {}
        if isinstance(source, DataLoader):
            collate = collate or source.collate_fn
            self._loading = {name: getattr(source, name) for name in _LOADER_SETTINGS}
            if source.num_workers and not source.multiprocessing_context and sys.platform == "linux":
                # Python's default, the fork server, would pickle the dataset, and import torch again, for every half.
                spawns = multiprocessing.get_start_method(allow_none=True) == "spawn"
                self._loading["multiprocessing_context"] = "spawn" if spawns else "fork"
            source = _samples_of(source, origin)
        # A site may be too small to hold any data out, and can train all the same.
        optional = origin.startswith("validation_data")
        self.dataset: Any = _as_dataset([] if source is None and optional else source, origin)
        if len(self.dataset) == 0 and not optional:
            raise TaskError(f"{origin} returned no samples")
        self._collate = collate or default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def subset(self, rows: Integers) -> Self:
        part = copy(self)
        part.dataset = Subset(self.dataset, rows.tolist())
        return part

    def batches(self, rows: Sequence[Integers], device: torch.device) -> Iterator[Any]:
        """A batch for each list of sample numbers."""
        for batch in self._gather(rows):
            yield batch if device.type == "cpu" else _moved(batch, device)

    def _gather(self, rows: Sequence[Integers]) -> Iterator[Any]:
        tensors, subsets = _plain_tensors(self.dataset)
        if tensors is None or self._collate is not default_collate:
            sampler = (row.tolist() for row in rows)
            yield from DataLoader(self.dataset, batch_sampler=sampler, collate_fn=self._collate, **self._loading)
            return
        batch_bytes = len(rows[0]) * sum(tensor.nbytes for tensor in tensors) // len(tensors[0])
        together = max(1, _GATHER_BYTES // max(1, batch_bytes))
        for start in range(0, len(rows), together):
            group = rows[start : start + together]
            index = torch.cat([torch.from_numpy(row) for row in group])
            for subset in subsets:
                index = torch.tensor([int(subset.indices[sample]) for sample in index.tolist()]) % len(subset.dataset)
            columns = [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors]
            sizes = [len(row) for row in group]
            yield from map(list, zip(*(column.unsafe_split_with_sizes(sizes) for column in columns), strict=True))


@dataclass(frozen=True)
class Batches:
    """What a task's own `train` iterates over: this part's batches, already on the device.

    Attributes:
        round: The round, from 1.
        lr: The round's learning rate, after the schedules.
    """

    samples: Samples
    rows: Sequence[Integers]
    device: torch.device
    round: int
    lr: float
    transform: BatchTransform | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        batches = self.samples.batches(self.rows, self.device)
        return map(self.transform, batches) if self.transform else batches


def _samples_of(loader: DataLoader[Any], origin: str) -> Any:
    """A loader's samples. fedsieve draws the batches, so a sampler can say only which samples are the site's."""
    sampler = loader.sampler
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    if type(loader.batch_sampler) is BatchSampler and loader.batch_size is not None:
        if type(sampler) in (SequentialSampler, RandomSampler):
            return loader.dataset
        if isinstance(sampler, SubsetRandomSampler | DistributedSampler | Sequence):
            return Subset(loader.dataset, sorted(map(int, sampler)))
    raise TaskError(
        f"{origin} returned a DataLoader that batches or samples in its own way, but fedsieve draws the batches. "
        "Return the site's samples as a Dataset or a Subset, and weight classes in the loss"
    )


def _as_dataset(source: Any, origin: str) -> Any:
    if isinstance(source, tuple) and source and all(isinstance(part, Tensor | np.ndarray) for part in source):
        if len({part.shape[:1] for part in source}) > 1:
            raise TaskError(f"{origin} returned arrays of different lengths, {[len(part) for part in source]}")
        return TensorDataset(*map(torch.as_tensor, source))
    if isinstance(source, list | tuple) and source and isinstance(source[0], Dataset | DataLoader):
        raise TaskError(f"{origin} returned several datasets; return one, and any held-out one from validation_data")
    indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    # A dict or a data frame is indexed by column.
    if not indexed or isinstance(source, IterableDataset | Mapping | str) or hasattr(source, "iloc"):
        raise TaskError(
            f"{origin} returned a {type(source).__name__}; it should be a Dataset with a length, "
            "a list of samples, or a tuple of arrays such as (inputs, labels)"
        )
    return source


def _plain_tensors(dataset: Any) -> tuple[tuple[Tensor, ...] | None, list[Any]]:
    """The tensors behind a TensorDataset or Subsets of one. Subclasses may transform samples, so they do not count."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return (dataset.tensors if type(dataset) is TensorDataset else None), subsets


def _moved(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [_moved(value, device) for value in batch]
        return batch._make(moved) if hasattr(batch, "_make") else type(batch)(moved)
    return batch
