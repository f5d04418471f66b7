"""A round's batches: which samples each half trains on, and the `batches` that a task's `train` is given."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, compress, count, cycle, islice, pairwise
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from fedsieve_common.arrays import Bools, Integers
from fedsieve_common.config.schema import Training
from fedsieve_common.errors import TaskError
from fedsieve_common.messages import Job
from fedsieve_common.model.samples import Keys, Samples, on_device, row_keys
from fedsieve_common.model.user_code import generators_restored, seed_generators
from fedsieve_common.task import Site

if TYPE_CHECKING:
    from torch.optim import Optimizer

_LEAST_BATCH = 2  # BatchNorm cannot train on one sample
MOST_UNSIZED = 1 << 20  # what counts as one pass of a sampler that has no length, and perhaps no end

type BatchTransform = Callable[[Any], Any]
type Position = tuple[int, int]


@dataclass(frozen=True)
class Part:
    """The batches of one half of a round, or of a whole one: a row of keys into `samples` for each.

    Under `training.epochs`, a stream is not held in memory: `stream()` yields the items that the rows count off.
    """

    samples: Samples
    rows: Sequence[Keys]
    stream: Callable[[], Iterator[Any]] | None = None

    def batches(self, device: torch.device) -> Iterator[Any]:
        if self.stream is None:
            return self.samples.batches(self.rows, device)
        items = self.stream()
        groups = (list(islice(items, len(row))) for row in self.rows)
        return (on_device(self.samples.collate(group), device) for group in groups if group)


class Optimizers(Protocol):
    def build(self) -> Optimizer: ...

    def keep[Thing](self, thing: Thing) -> Thing: ...


class Batches:
    """What a task's own `train` iterates over: the batches of one half of a round, already on the device.

    It also stands in for a `DataLoader` over this half's samples, with a `dataset`, a `collate_fn` and the rest, for
    libraries such as Opacus that make their own batches.

    Attributes:
        round: The round, from 1.
        lr: The round's learning rate, after the schedules.
        site: The `Site` that is training.
    """

    def __init__(
        self,
        part: Part,
        device: torch.device,
        job: Job,
        lr: float,
        site: Site,
        optimizers: Optimizers,
        transform: BatchTransform | None,
    ) -> None:
        self.round, self.site, self.samples = job.round, site, part.samples
        self.used: set[str] = set()  # which of its members the loop asked for, for `check`
        self._part, self._device, self._lr, self._optimizers, self._transform = part, device, lr, optimizers, transform

    def __len__(self) -> int:
        return len(self._part.rows)

    def __iter__(self) -> Iterator[Any]:
        self.used.add("batches")
        batches = self._part.batches(self._device)
        return map(self._transform, batches) if self._transform else batches

    @property
    def lr(self) -> float:
        self.used.add("lr")
        return self._lr

    @property
    def batch_size(self) -> int:
        """The size of this half's batches."""
        return len(self._part.rows[0])

    @cached_property
    def optimizer(self) -> Optimizer:
        """The task's or the config's optimizer at this round's rate, with the state that it had at this site."""
        self.used |= {"lr", "optimizer"}
        return self._optimizers.build()

    def keep[Thing](self, thing: Thing) -> Thing:
        """Gives a new optimizer, scheduler or `GradScaler` the state that its like had here last time, and returns it.

        An optimizer's learning rate stays the new one, unless a scheduler is kept.
        """
        return self._optimizers.keep(thing)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _LOADER_ATTRIBUTES:
            raise AttributeError(f"batches has no attribute {name!r}")
        self.used.add("dataset")
        return getattr(self._loader, name)

    @cached_property
    def _loader(self) -> DataLoader[Any]:
        """Each of the half's samples is in its dataset once, as a bound on privacy requires."""
        part, transform = self._part, self._transform
        places: dict[Any, int] = {}
        rows = [[places.setdefault(key, len(places)) for key in row_keys(row)] for row in part.rows]
        if len(places) < sum(map(len, rows)):
            self.used.add("repeats")
        dataset: Any = (
            list(islice(part.stream(), len(places))) if part.stream else Subset(part.samples.dataset, list(places))
        )
        if transform is None:
            return DataLoader(dataset, batch_sampler=rows, collate_fn=part.samples.collate, **part.samples.loading)
        return DataLoader(dataset, batch_sampler=rows, collate_fn=lambda items: transform(part.samples.collate(items)))


_LOADER_ATTRIBUTES = frozenset(vars(DataLoader([0]))) | {"multiprocessing_context"}  # type: ignore[arg-type]


def batch_size_for(samples: Samples, training: Training) -> int:
    """The DataLoader's or the config's. Torch's default of 1 gives way to the config; any other conflict is refused."""
    own, is_set = samples.batch_size, "batch_size" in training.model_fields_set
    if samples.ready_made or samples.batch_sampler is not None:
        if is_set:
            raise TaskError(
                f"{samples.origin} returned a DataLoader that makes its own batches; remove training.batch_size"
            )
        return 1
    if own is not None and is_set and own not in (1, training.batch_size):
        raise TaskError(
            f"{samples.origin} returned a DataLoader with batch_size={own}, but the config has "
            f"training.batch_size = {training.batch_size}; remove that, or make them equal"
        )
    return training.batch_size if own is None or is_set else own


def round_steps(samples: Samples, training: Training) -> int:
    """About how many steps a round takes at this site."""
    if not training.epochs:
        return training.steps
    units = next((each for each in (samples.batch_sampler, samples.sampler) if isinstance(each, Sized)), samples)
    return training.epochs * -(-len(units) // batch_size_for(samples, training))


def draw_parts(
    samples: Samples, training: Training, job: Job, seed: int, position: Position
) -> tuple[list[Part], Position]:
    """The parts of a round, and where a stream then stands. Halves share no sample, unless there is only one."""
    size, generator = batch_size_for(samples, training), np.random.default_rng(seed)
    sizes = [max(min(_LEAST_BATCH, size), (size + part) // job.parts) for part in range(job.parts)]
    needed = training.steps * sum(sizes)
    if samples.is_stream and training.epochs:
        return _stream_epochs(samples, training.epochs, size, job, generator), position
    if samples.is_stream:
        found, position = samples.read_stream(position, needed)
        held = samples.holding([item for _, item in found], in_memory=True)
        pools = _Dealer(job.parts, generator).deal((place, index) for index, (place, _) in enumerate(found))
        return [
            Part(held, _cut(pool, [each] * training.steps)) for pool, each in zip(pools, sizes, strict=True)
        ], position
    if samples.sampler is None and samples.batch_sampler is None and not training.epochs:
        return [Part(samples, rows) for rows in draw_rows(len(samples), training.steps, sizes, generator)], position

    # A unit is a sample's key, or a whole row of them from a batch sampler.
    dealer, passes = _Dealer(job.parts, generator), _passes(samples, job.round, generator, needed)
    rows: list[list[Any]] = [[] for _ in sizes]
    if training.epochs:
        for units in islice(passes, training.epochs):
            for own, pool in zip(rows, dealer.deal(units), strict=True):
                own += _cut(pool, _epoch_sizes(len(units), len(pool), size, job.parts, samples.drop_last))
    else:
        # From a random place, or a sampler with a fixed order would never get to its end.
        first = next(passes)
        start = int(generator.integers(len(first)))
        pools = dealer.deal(islice(chain(first[start:], chain.from_iterable(passes)), needed))
        rows = [_cut(pool, [each] * training.steps) for pool, each in zip(pools, sizes, strict=True)]
    whole = samples.batch_sampler is not None
    return [Part(samples, [row[0] for row in own] if whole else own) for own in rows], position


def draw_rows(samples: int, steps: int, sizes: Sequence[int], generator: np.random.Generator) -> list[list[Integers]]:
    """For each part, `steps` rows of sample numbers, drawn at random. A small part repeats its own."""
    # Drawing only as many as get used keeps a round's cost apart from the size of the site.
    chosen = generator.choice(samples, min(samples, len(sizes) * steps * max(sizes)), replace=False)
    rows = []
    for part, size in enumerate(sizes):
        pool, size = (chosen[part :: len(sizes)], size) if samples > 1 else (chosen, min(size, _LEAST_BATCH))
        if len(pool) < steps * size:
            pool = generator.permuted(np.tile(pool, (-(-steps * size // len(pool)), 1)), axis=1).reshape(-1)
        rows.append(list(np.ascontiguousarray(pool[: steps * size]).reshape(steps, size)))
    return rows


class _Dealer:
    """Deals units to the halves by their identities, for good. Of every two new ones, chance sends one each way."""

    def __init__(self, parts: int, generator: np.random.Generator) -> None:
        self._parts = parts
        self._coin = random.Random(generator.bytes(32))
        self._owners: dict[Any, int] = {}
        self._last = 0

    def owner(self, identity: Any) -> int:
        if identity not in self._owners:
            self._last = 1 - self._last if len(self._owners) % 2 else self._coin.getrandbits(1)
            self._owners[identity] = self._last % self._parts
        return self._owners[identity]

    def deal(self, units: Iterable[tuple[Any, Any]]) -> list[list[Any]]:
        pools: list[list[Any]] = [[] for _ in range(self._parts)]
        for identity, unit in units:
            pools[self.owner(identity)].append(unit)
        return [pool or max(pools, key=len) for pool in pools]


def _passes(
    samples: Samples, round_number: int, generator: np.random.Generator, needed: int
) -> Iterator[list[tuple[Any, Any]]]:
    """Pass after pass of a sampler, or of the dataset, as units with their identities."""
    sampler = samples.sampler if samples.batch_sampler is None else samples.batch_sampler
    for number in count():
        if sampler is None:
            keys = range(len(samples)) if samples.in_order else generator.permutation(len(samples)).tolist()
            yield [(key, key) for key in keys]
            continue
        # A sampler's own generator would otherwise carry on from another round, or start again after a restart.
        for each in (sampler, getattr(sampler, "sampler", None)):
            if isinstance(getattr(each, "generator", None), torch.Generator):
                cast(Any, each).generator.manual_seed(int(generator.integers(2**63)))
            if hasattr(each, "set_epoch"):
                cast(Any, each).set_epoch((round_number << 10) + number)
        with generators_restored():
            seed_generators(int.from_bytes(generator.bytes(32)))
            drawn = list(islice(sampler, None if hasattr(sampler, "__len__") else max(needed, MOST_UNSIZED)))
        if not drawn:
            raise TaskError(f"{samples.origin} returned a DataLoader whose sampler yields nothing")
        if samples.batch_sampler is not None:
            yield [(place, list(row)) for place, row in enumerate(drawn)]
        else:
            keys = [key.item() if isinstance(key, Tensor) else key for key in drawn]
            yield list(zip(keys, keys, strict=True))


def _stream_epochs(samples: Samples, epochs: int, size: int, job: Job, generator: np.random.Generator) -> list[Part]:
    """Each half reads the stream itself, and takes the places that are dealt to it."""
    total = len(samples)
    if not total:
        raise TaskError(f"{samples.origin} returned no samples")
    # One pass's order serves all of a round's epochs, so that a sample stays in its half.
    first_of_pair = generator.integers(job.parts, size=(total + 1) // 2, dtype=np.uint8)
    owners = np.column_stack([first_of_pair, (first_of_pair + 1) % job.parts]).ravel()[:total]
    parts = []
    for part in range(job.parts):
        own = (owners == part) | (total == 1)
        sizes = _epoch_sizes(total, int(own.sum()), size, job.parts, samples.drop_last)

        def items(own: Bools = own, wanted: int = sum(sizes)) -> Iterator[Any]:
            for _ in range(epochs):
                passes = (compress(samples.stream_pass(job.round), own) for _ in range(-(-wanted // own.sum())))
                yield from islice(chain.from_iterable(passes), wanted)

        edges = pairwise(accumulate(sizes, initial=0))
        parts.append(Part(samples, [range(start, end) for start, end in edges] * epochs, items))
    return parts


def _epoch_sizes(total: int, own: int, size: int, parts: int, drop_last: bool) -> list[int]:
    """The sizes of a part's batches in one epoch. A half takes as many steps as the whole site would."""
    full, rest = divmod(total, size)
    least = min(_LEAST_BATCH, size)
    if parts == 1:
        sizes = [size] * full + ([rest] if rest and not (drop_last and full) else [])
        return [*sizes[:-2], size + 1] if full and sizes[-1] < least else [max(least, each) for each in sizes]
    steps = max(1, full + (rest >= least and not drop_last))
    used = max(steps * least, own * steps * size // total if drop_last and full else own)
    return [(step + 1) * used // steps - step * used // steps for step in range(steps)]


def _cut(pool: list[Any], sizes: Iterable[int]) -> list[Any]:
    """Rows of these sizes. A pool that is too small starts again."""
    units = cycle(pool)
    return [list(islice(units, size)) for size in sizes]
