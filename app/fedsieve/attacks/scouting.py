"""How omniscient attackers learn the honest updates: they load the honest sites' data and train on it themselves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from fedsieve_client.trainer import Trainer
from fedsieve_common.arrays import Floats
from fedsieve_common.messages import Job
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import job_seed
from fedsieve_common.task import Site

# In a larger federation a sample of this many honest sites stands for all of them.
MOST_SCOUTED = 150


@dataclass(frozen=True)
class Survey:
    """The honest workers' updates of one round."""

    mean: Delta
    deviation: Floats  # the standard deviation of each coordinate between workers
    noise: float  # the length of the sampling noise in one part

    @property
    def spread(self) -> float:
        """An honest worker's root-mean-square distance from the mean."""
        return float(np.linalg.norm(self.deviation))


class Plot:
    """What all the attackers know. It follows from the seed and the model, so every process works out the same."""

    def __init__(self, byzantine: frozenset[int], workers: int, seed: int) -> None:
        self.seed = seed
        self.byzantine = sorted(byzantine)
        honest = [index for index in range(workers) if index not in byzantine] or self.byzantine
        self.honest = honest[:: -(-len(honest) // MOST_SCOUTED)]
        self._moment: object = None
        self._known: dict[str, Any] = {}

    def once[Known](self, job: Job, topic: str, work_out: Callable[[], Known]) -> Known:
        """Shares a result among the attackers of this process, for the rest of the round."""
        if (moment := (job.round, job.key, job.parts)) != self._moment:
            self._moment, self._known = moment, {}
        if topic not in self._known:
            self._known[topic] = work_out()
        return cast(Known, self._known[topic])

    def jobs(self, indices: Sequence[int], site: Site, job: Job) -> Iterator[tuple[Site, Job]]:
        """The sites and jobs that these workers have in the round of `job`."""
        for index in indices:
            yield replace(site, index=index), replace(job, seed=job_seed(self.seed, job.round, index))

    def survey(self, trainer: Trainer, site: Site, job: Job) -> Survey:
        return self.once(job, "survey", lambda: self._survey(trainer, site, job))

    def _survey(self, trainer: Trainer, site: Site, job: Job) -> Survey:
        total, squares, noise = np.zeros(trainer.layout.size), np.zeros(trainer.layout.size), 0.0
        for honest_site, honest_job in self.jobs(self.honest, site, job):
            parts = [replace(part, weights=part.weights.copy()) for part in trainer.train(honest_site, honest_job)]
            update = (parts[0].weights + parts[-1].weights) / 2
            total += update
            squares += np.square(update, dtype=np.float64)
            noise += float(np.linalg.norm(parts[0].weights - parts[-1].weights)) ** 2 / 2
        count = len(self.honest)
        mean = total / count
        variance = np.maximum(squares - total * mean, 0) / max(count - 1, 1)
        # A whole update has no second half to show its noise, so the spread between workers stands in.
        noise = noise / count if job.parts > 1 else variance.sum()
        # One honest worker's buffers do for the attackers': they are combined by median in any case.
        typical = replace(parts[0], weights=mean.astype(np.float32))
        return Survey(typical, np.sqrt(variance).astype(np.float32), float(np.sqrt(noise)))
