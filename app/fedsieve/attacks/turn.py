"""What a staged attacker has to work with in one round."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsieve.attacks.scouting import Plot, Survey
from fedsieve_client.trainer import Trainer
from fedsieve_common.arrays import Floats
from fedsieve_common.messages import Job
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Site


@dataclass(frozen=True)
class Turn:
    trainer: Trainer
    site: Site
    job: Job
    plot: Plot
    strength: float
    disguise: bool

    def train(self, alter: Callable[[Any], Any] | None = None) -> Iterator[Delta]:
        return self.trainer.train(self.site, self.job, alter)

    def survey(self) -> Survey:
        return self.plot.survey(self.trainer, self.site, self.job)

    def own_noise(self, length: float, part: int = 0) -> Floats:
        """A random vector of this attacker's own, new each round."""
        return random_vector(derive_seed(self.job.seed, "noise", part), self.trainer.layout.size, length)

    def forge(self, update: Floats, *, noise: float | None = None) -> Iterator[Delta]:
        """Sends `update` as every part, plus noise of this length; under `disguise`, as much as an honest part has."""
        survey = self.survey()
        noise = survey.noise if self.disguise else noise
        for part in range(self.job.parts):
            yield replace(survey.mean, weights=update + self.own_noise(noise, part) if noise else update)


type Tactic = Callable[[Turn], Iterable[Delta]]


def random_vector(seed: int, size: int, length: float) -> Floats:
    vector = np.random.default_rng(seed).standard_normal(size, np.float32)
    vector *= np.float32(length / np.linalg.norm(vector))
    return vector


def split_apart(parts: Iterable[Delta], offset: Floats) -> Iterator[Delta]:
    """Adds `offset` to the first half and takes it from the second, which leaves their mean as it is."""
    for sign, part in zip((1, -1), parts, strict=False):
        yield replace(part, weights=part.weights + sign * offset)
