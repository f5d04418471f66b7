"""A task's data as people have it: a dataset, a stream or a DataLoader, and how its samples become batches."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from itertools import islice
from typing import Any, Self, cast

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
from fedsieve_common.model.user_code import generator_states, generators_restored, seed_generators, set_generator_states

MOST_STREAMED = 10_000_000  # items in a stream that has to be counted
MOST_STREAMED_FOR_TESTS = 200_000  # items in a stream of test, validation or trusted samples, which are kept in memory

# Batches of a TensorDataset are gathered together up to this size: one large gather beats many small ones.
_GATHER_BYTES = 1 << 20
_STREAM_CHUNK = 64  # samples read from a stream between two swaps of the random generators
_LOADER_SETTINGS = (
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "pin_memory",
    "persistent_workers",
    "timeout",
)

type Keys = Integers | Sequence[Any]  # the keys of one batch's samples
type Collate = Callable[[list[Any]], Any]


class Samples:
    """What one of a task's data functions returned, taken apart.

    Attributes:
        dataset: An indexed dataset, or a stream.
        collate: Makes a batch from a list of the dataset's items.
        batch_size: The DataLoader's, if there is one.
        sampler: The DataLoader's, if it does more than choose a subset or shuffle.
        batch_sampler: The DataLoader's, if it is not torch's own.
        in_order: Whether the DataLoader does not shuffle.
        drop_last: The DataLoader's.
        ready_made: Whether each item of the dataset is a whole batch.
    """

    def __init__(self, source: Any, collate: Collate | None, origin: str, seed: int = 0) -> None:
        """`seed` is for a stream's own randomness."""
        self.origin, self._seed = origin, seed
        self.collate: Collate = collate or collate_samples
        self.batch_size: int | None = None
        self.sampler: Any = None
        self.batch_sampler: Any = None
        self.in_order = self.drop_last = self.ready_made = False
        self.loading: dict[str, Any] = {}
        self._loader: DataLoader[Any] | None = None
        self._cursor: tuple[int, int, Iterator[Any]] | None = None
        self._counted: int | None = None
        # A site may be too small to hold any data out, and can train all the same.
        optional = origin.startswith("validation_data")
        if isinstance(source, DataLoader):
            source = self._take_apart(source, collate)
        self.dataset: Any = _as_dataset([] if source is None and optional else source, origin)
        if not (optional or self.is_stream or len(self.dataset)):
            raise TaskError(f"{origin} returned no samples")

    @classmethod
    def load(cls, hook: Callable[[], Any], collate: Collate | None, origin: str, seed: int = 0) -> Self:
        """Calls a data function. One that is a generator is a stream, and is called again for each pass."""
        source = hook()
        return cls(_Stream(hook) if isinstance(source, Iterator) else source, collate, origin, seed)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def __len__(self) -> int:
        """A stream is read once in order to count it."""
        if not self.is_stream:
            return len(self.dataset)
        if self._counted is None:
            self._counted = sum(1 for _ in islice(self.stream_pass(0), MOST_STREAMED + 1))
        if self._counted > MOST_STREAMED:
            raise TaskError(
                f"{self.origin} returned a stream of over {MOST_STREAMED:,} items, which cannot be counted for "
                'training.epochs or weighting = "samples"; use training.steps and [weights]'
            )
        return self._counted

    def holding(self, dataset: Any, in_memory: bool = False) -> Self:
        """The same way of making batches, over another indexed dataset."""
        other = copy(self)
        other.dataset, other.sampler, other.batch_sampler, other._loader = dataset, None, None, None
        other.loading = {} if in_memory else self.loading
        return other

    def subset(self, rows: Integers) -> Self:
        return self.holding(Subset(self.dataset, rows.tolist()))

    def for_testing(self) -> Self:
        """The samples of one pass, indexed, so that every evaluation sees the same ones."""
        if self.is_stream:
            items = list(islice(self.stream_pass(0), MOST_STREAMED_FOR_TESTS + 1))
            if len(items) > MOST_STREAMED_FOR_TESTS:
                raise TaskError(
                    f"{self.origin} returned a stream of over {MOST_STREAMED_FOR_TESTS:,} items; cut it short"
                )
            return self.holding(items, in_memory=True)
        if self.batch_sampler is not None:
            fixed = self.holding(self.dataset)
            fixed.batch_sampler = list(map(list, self.batch_sampler))
            return fixed
        return self if self.sampler is None else self.holding(Subset(self.dataset, list(self.sampler)))

    def stream_pass(self, number: int) -> Iterator[Any]:
        """One pass over a stream. It has random generators of its own, so that it can be read again after a restart."""
        chunk_size, source = 1 if self.ready_made else _STREAM_CHUNK, self.dataset
        if hasattr(source, "set_epoch"):
            source.set_epoch(number)
        if self.loading.get("num_workers"):
            settings: dict[str, Any] = self.loading | {"persistent_workers": False, "pin_memory": False}
            source = DataLoader(source, batch_size=None, collate_fn=_as_it_is, **settings)
        with generators_restored():
            seed_generators(self._seed + number * 2**32)
            items, states = iter(source), generator_states()
        while True:
            with generators_restored():
                set_generator_states(states)
                chunk, states = list(islice(items, chunk_size)), generator_states()
            yield from chunk
            if len(chunk) < chunk_size:
                return

    def read_stream(self, position: tuple[int, int], count: int) -> tuple[list[tuple[int, Any]], tuple[int, int]]:
        """The next `count` items after `position`, each with its place in its pass, and the position after them.

        A position is the number of a pass and how many of its items have been read.
        """
        number, offset = position
        cursor, self._cursor = self._cursor, None
        _, read, items = (
            cursor if cursor and cursor[0] == number and cursor[1] <= offset else (0, 0, self.stream_pass(number))
        )
        items = islice(items, offset - read, None) if offset > read else items
        found: list[tuple[int, Any]] = []
        while len(found) < count:
            fresh = list(enumerate(islice(items, count - len(found)), offset))
            if not (fresh or offset):
                again = " on a second pass; its __iter__ should start afresh each time" if number else ""
                raise TaskError(f"{self.origin} returned no samples{again}")
            found += fresh
            offset += len(fresh)
            if len(found) < count:
                number, offset, items = number + 1, 0, self.stream_pass(number + 1)
        self._cursor = number, offset, items
        return found, (number, offset)

    def batches(self, rows: Sequence[Keys], device: torch.device) -> Iterator[Any]:
        """A batch for each row of keys."""
        for batch in self._gather(rows):
            yield on_device(batch, device)

    def _gather(self, rows: Sequence[Keys]) -> Iterator[Any]:
        tensors, subsets = _plain_tensors(self.dataset)
        if self.loading.get("num_workers"):
            yield from self._from_processes(rows)
        elif tensors is None or self.collate not in (collate_samples, default_collate):
            yield from DataLoader(
                self.dataset, batch_sampler=map(row_keys, rows), collate_fn=self.collate, **self.loading
            )
        else:
            batch_bytes = len(rows[0]) * sum(tensor.nbytes for tensor in tensors) // len(tensors[0])
            together = max(1, _GATHER_BYTES // max(1, batch_bytes))
            for start in range(0, len(rows), together):
                group = rows[start : start + together]
                index = torch.from_numpy(np.concatenate(group, dtype=np.int64)) % len(self.dataset)
                for subset in subsets:
                    index = torch.tensor([int(subset.indices[each]) for each in index.tolist()]) % len(subset.dataset)
                columns = [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors]
                sizes = [len(row) for row in group]
                yield from map(list, zip(*(column.unsafe_split_with_sizes(sizes) for column in columns), strict=True))

    def _from_processes(self, rows: Sequence[Keys]) -> Iterator[Any]:
        """One DataLoader serves every call, so that its processes can persist."""
        if self._loader is None:
            self._loader = DataLoader(
                self.dataset, batch_sampler=[], collate_fn=self.collate, generator=torch.Generator(), **self.loading
            )
        seeds = torch.randint(2**62, (len(rows), 4)).numpy()
        upcoming = cast(list[Any], self._loader.batch_sampler)
        upcoming[:] = [
            _SeededKeys(row_keys(row), int.from_bytes(seed.data)) for row, seed in zip(rows, seeds, strict=True)
        ]
        return iter(self._loader)

    def _take_apart(self, loader: DataLoader[Any], collate: Collate | None) -> Any:
        """Notes how a loader makes its batches, and returns its dataset."""
        kind = type(loader)
        if kind.__iter__ is not DataLoader.__iter__ or kind._get_iterator is not DataLoader._get_iterator:
            self.ready_made, self.collate = True, partial(_only_item, _as_it_is)
            return _Stream(lambda: loader)
        self.loading = {name: getattr(loader, name) for name in _LOADER_SETTINGS}
        if loader.num_workers and not loader.multiprocessing_context and sys.platform == "linux":
            # Python's default, the fork server, would pickle the dataset, and import torch again, for every half.
            spawns = multiprocessing.get_start_method(allow_none=True) == "spawn"
            self.loading["multiprocessing_context"] = "spawn" if spawns else "fork"
        batching: Any = loader.batch_sampler
        if batching is None:
            self.ready_made, self.collate = True, partial(_only_item, loader.collate_fn)
            self.batch_sampler = (
                None if isinstance(loader.dataset, IterableDataset) else BatchSampler(loader.sampler, 1, False)
            )
            return loader.dataset
        self.collate = collate or (collate_samples if loader.collate_fn is default_collate else loader.collate_fn)
        if type(batching) is not BatchSampler:
            self.batch_sampler = batching
            return loader.dataset
        self.batch_size, self.drop_last, sampler = batching.batch_size, batching.drop_last, batching.sampler
        if isinstance(loader.dataset, IterableDataset):
            return loader.dataset
        if type(sampler) in (SubsetRandomSampler, DistributedSampler) or isinstance(sampler, Sequence):
            self.in_order = isinstance(sampler, Sequence)
            return Subset(loader.dataset, list(sampler) if self.in_order else sorted(map(int, sampler)))
        self.in_order = type(sampler) is SequentialSampler
        shuffles = type(sampler) is RandomSampler and not sampler.replacement
        if not ((self.in_order or shuffles) and len(cast(Sized, sampler)) == len(cast(Sized, loader.dataset))):
            self.sampler = sampler
        return loader.dataset


def collate_samples(samples: list[Any]) -> Any:
    """Torch's default collation, which is taught dataclasses here."""
    first = samples[0]
    if not is_dataclass(first) or isinstance(first, type):
        return default_collate(samples)
    return _with_fields(first, lambda name: collate_samples([getattr(sample, name) for sample in samples]))


def on_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor) and batch.dtype == torch.float64 and device.type == "mps":  # which has no float64
        return batch.float().to(device)
    if hasattr(batch, "to"):
        return batch.to(device)
    if is_dataclass(batch):
        return _with_fields(batch, lambda name: on_device(getattr(batch, name), device))
    if isinstance(batch, Mapping):
        return {key: on_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [on_device(value, device) for value in batch]
        return batch._make(moved) if hasattr(batch, "_make") else type(batch)(moved)
    return batch


class _Stream(IterableDataset[Any]):
    """The items of a generator, or the batches of a subclass of DataLoader that makes them in its own way."""

    def __init__(self, start: Callable[[], Iterable[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return iter(self._start())


@dataclass(frozen=True)
class _SeededKeys:
    """A batch's keys, which seed the loader's process that unpickles them.

    So its augmentation is the same whichever process fetches it, and however long that process has lived.
    """

    keys: list[Any]
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, (self.keys, self.seed)


def _seeded(keys: list[Any], seed: int) -> list[Any]:
    seed_generators(seed)
    return keys


def row_keys(row: Keys) -> list[Any]:
    return row.tolist() if isinstance(row, np.ndarray) else list(row)


def _only_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


def _as_it_is(item: Any) -> Any:
    return item


def _with_fields(instance: Any, value_of: Callable[[str], Any]) -> Any:
    """A copy of a dataclass, frozen or not, with new values in those of its fields that are not None."""
    other = copy(instance)
    for each in fields(instance):
        if getattr(instance, each.name) is not None:
            object.__setattr__(other, each.name, value_of(each.name))
    return other


def _as_dataset(source: Any, origin: str) -> Any:
    if isinstance(source, tuple) and source and all(isinstance(part, Tensor | np.ndarray) for part in source):
        if len({part.shape[:1] for part in source}) > 1:
            raise TaskError(f"{origin} returned arrays of different lengths, {[len(part) for part in source]}")
        return TensorDataset(*map(torch.as_tensor, source))
    if isinstance(source, list | tuple) and source and isinstance(source[0], Dataset | DataLoader):
        raise TaskError(f"{origin} returned several datasets; return one, and any held-out one from validation_data")
    if isinstance(source, IterableDataset):
        return source
    indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    # A dict or a data frame is indexed by column.
    if not indexed or isinstance(source, Mapping | str) or hasattr(source, "iloc"):
        raise TaskError(
            f"{origin} returned a {type(source).__name__}; it should be a Dataset, an IterableDataset, a DataLoader, "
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
