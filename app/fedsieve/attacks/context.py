"""What an attack is, and what it has to work with in one round."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from fedsieve_client.site_state import SiteState
from fedsieve_client.training import Trainer
from fedsieve_common.arrays import Floats
from fedsieve_common.config.schema import Attack
from fedsieve_common.messages import Job
from fedsieve_common.model.batches import BatchTransform
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed, job_seed

# In a larger federation a sample of this many honest sites stands for all of them.
_MOST_HONEST_SITES = 150

type AttackFunction = Callable[[AttackContext], Iterable[Delta]]


@dataclass(frozen=True)
class AttackMethod:
    """An attack's function, and the options that it takes."""

    run: AttackFunction
    strength: float | None
    max_strength: float
    disguisable: bool

    def check_options(self, settings: Attack) -> None:
        """Raises `ValueError` on an option that would have no effect."""
        if settings.disguise and not self.disguisable:
            raise ValueError(f"disguise does not apply to {settings.kind}; remove it")
        if settings.strength is not None and self.strength is None:
            raise ValueError(f"{settings.kind} has no strength; remove it")
        if (settings.strength or 0) > self.max_strength:
            raise ValueError(f"the strength of {settings.kind} is at most {self.max_strength:g}; lower it")


def attack(
    strength: float | None = None, *, max_strength: float = math.inf, disguisable: bool = False
) -> Callable[[AttackFunction], AttackMethod]:
    """Declares an attack: a function from an `AttackContext` to a `Delta` for each of the job's parts.

    Args:
        strength: The default of `attack.strength`, or None if the attack has no strength.
        max_strength: The most that a config may ask for.
        disguisable: Whether it takes `attack.disguise`.
    """
    return lambda function: AttackMethod(function, strength, max_strength, disguisable)


@dataclass(frozen=True)
class HonestUpdates:
    """The honest workers' updates of one round.

    Attributes:
        mean: Their mean, with one honest worker's buffers.
        deviation: The standard deviation of each coordinate between workers.
        noise: The length of the sampling noise in one part.
    """

    mean: Delta
    deviation: Floats
    noise: float

    @property
    def spread(self) -> float:
        """An honest worker's root-mean-square distance from the mean."""
        return float(np.linalg.norm(self.deviation))


class Coalition:
    """What all the attackers know. It follows from the seed and the model, so every process works out the same."""

    def __init__(self, byzantine: frozenset[int], workers: int, seed: int) -> None:
        self.seed = seed
        self.byzantine = sorted(byzantine)
        honest = [index for index in range(workers) if index not in byzantine] or self.byzantine
        self.honest = honest[:: -(-len(honest) // _MOST_HONEST_SITES)]
        self.site_copies: dict[int, SiteState] = {}  # the attackers' own copies of other sites
        self._round: object = None
        self._known: dict[str, Any] = {}

    def once[Known](self, job: Job, topic: str, work_out: Callable[[], Known]) -> Known:
        """Shares a result among the attackers of this process, for the rest of the round."""
        if (this_round := (job.round, job.key, job.parts)) != self._round:
            self._round, self._known = this_round, {}
        if topic not in self._known:
            self._known[topic] = work_out()
        return cast(Known, self._known[topic])


@dataclass(frozen=True)
class AttackContext:
    """One staged attacker in one round.

    Attributes:
        trainer: Its model. `trainer.layout.size` is the length of an update.
        job: Its job, with the `round` and the number of `parts` to send.
        state: Its site and data.
        coalition: What it shares with the other attackers.
        strength: `attack.strength`, or the attack's default.
        disguise: `attack.disguise`.
    """

    trainer: Trainer
    job: Job
    state: SiteState
    coalition: Coalition
    strength: float
    disguise: bool

    def train(self, transform: BatchTransform | None = None, steps: int | None = None) -> Iterator[Delta]:
        """Trains as an honest worker does, on batches that pass through `transform`, and yields each part."""
        return self.trainer.train(self.job, self.state, transform, steps)

    def honest_updates(self) -> HonestUpdates:
        """The mean and spread of this round's honest updates, found by training on the honest sites' data."""
        return self.coalition.once(self.job, "honest updates", self._train_honest_sites)

    def own_noise(self, length: float, part: int = 0) -> Floats:
        """A random vector of this attacker's own, new each round."""
        return random_vector(derive_seed(self.job.seed, "noise", part), self.trainer.layout.size, length)

    def forge(self, update: Floats, *, noise: float | None = None) -> Iterator[Delta]:
        """Yields `update` as every part, plus noise of this length; under `disguise`, as much as an honest part has."""
        honest = self.honest_updates()
        noise = honest.noise if self.disguise else noise
        for part in range(self.job.parts):
            yield replace(honest.mean, weights=update + self.own_noise(noise, part) if noise else update)

    def at_site(self, index: int) -> Self:
        """The context with another site's data and its seeds of this round, but none of its memory."""
        copies = self.coalition.site_copies
        if index not in copies:
            copies[index] = self.trainer.load_site(index, self.state.site.path)
        job = replace(self.job, seed=job_seed(self.coalition.seed, self.job.round, index))
        return replace(self, job=job, state=self.trainer.recall(copies[index]))

    def _train_honest_sites(self) -> HonestUpdates:
        total, squares, noise = np.zeros(self.trainer.layout.size), np.zeros(self.trainer.layout.size), 0.0
        for index in self.coalition.honest:
            parts = [replace(part, weights=part.weights.copy()) for part in self.at_site(index).train()]
            update = (parts[0].weights + parts[-1].weights) / 2
            total += update
            squares += np.square(update, dtype=np.float64)
            noise += float(np.linalg.norm(parts[0].weights - parts[-1].weights)) ** 2 / 2
        count = len(self.coalition.honest)
        mean = total / count
        variance = np.maximum(squares - total * mean, 0) / max(count - 1, 1)
        # A whole update has no second half to show its noise, so the spread between workers stands in.
        noise = noise / count if self.job.parts > 1 else variance.sum()
        # The attackers send one honest worker's buffers.
        typical = replace(parts[0], weights=mean.astype(np.float32))
        return HonestUpdates(typical, np.sqrt(variance).astype(np.float32), float(np.sqrt(noise)))


def random_vector(seed: int, size: int, length: float) -> Floats:
    vector = np.random.default_rng(seed).standard_normal(size, np.float32)
    vector *= np.float32(length / np.linalg.norm(vector))
    return vector


def split_apart(parts: Iterable[Delta], offset: Floats) -> Iterator[Delta]:
    """Adds `offset` to the first half and takes it from the second, which leaves their mean as it is."""
    for sign, part in zip((1, -1), parts, strict=False):
        yield replace(part, weights=part.weights + sign * offset)
