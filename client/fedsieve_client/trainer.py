"""Local training from the replica, for whichever site asks."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from fedsieve_client.constraints import confinement, proximal_term
from fedsieve_client.local_loop import learning_rate, take_steps
from fedsieve_client.sampling import draw_rows
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.messages import Job
from fedsieve_common.model.binding import Binding, Delta
from fedsieve_common.model.building import build_model
from fedsieve_common.model.objective import evaluate
from fedsieve_common.model.samples import Batches, Samples
from fedsieve_common.model.user_code import seed_generators, user_code
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Site, Task

# A simulation may visit thousands of sites; this many keep their data loaded.
_LOADED_SITES = 256


class Trainer:
    def __init__(self, task: Task, settings: WorkerSettings, device: str = "cpu") -> None:
        self.task = task
        self.settings = settings
        self.model = build_model(task, settings.seed, device)
        self.binding = Binding(self.model, settings)
        self.layout = self.binding.layout
        self.replica = self.binding.replica
        self.codec = self.replica.codec
        self._samples = lru_cache(_LOADED_SITES)(self._load)

    def data(self, site: Site) -> Any:
        return self._samples("data", site).dataset

    def train(
        self, site: Site, job: Job, alter: Callable[[Any], Any] | None = None, steps: int | None = None
    ) -> Iterator[Delta]:
        """What each part changed. A part starts from the replica, with a fresh optimizer and its own seeds."""
        samples = self._samples("data", site)
        training = self.settings.training.model_copy(update={"steps": steps}) if steps else self.settings.training
        for part, rows in enumerate(draw_rows(len(samples), training, job.parts, derive_seed(job.seed, "samples"))):
            self.binding.load()
            seed_generators(derive_seed(job.seed, "training", part))
            restriction = self.codec.restriction(job.upload_key(part))
            with (
                user_code("Training"),
                proximal_term(self.binding.parameters, training.proximal),
                confinement(self.binding.parameters, restriction, alter) as prepare,
            ):
                lr = learning_rate(self.task, training, job.round, self.settings.rounds)
                batches = Batches(samples, list(rows), self.binding.device, job.round, lr, prepare)
                self.model.train()
                if self.task.train:
                    self.task.train(self.model, batches)
                    for parameter in self.binding.parameters:
                        parameter.grad = None
                else:
                    take_steps(self.task, training, self.binding, batches, job.parts)
            yield self.binding.delta()

    def validate(self, site: Site, job: Job) -> dict[str, float]:
        """The replica's metrics on the site's held-out data, if it has any."""
        if self.task.validation_data is None:
            return {}
        samples = self._samples("validation_data", site)
        self.binding.load()
        seed_generators(derive_seed(job.seed, "validation"))
        with user_code("Evaluation"):
            return evaluate(self.task, self.model, samples, self.settings.training.batch_size, self.binding.device)

    def _load(self, hook: str, site: Site) -> Samples:
        # One seed for both hooks, so that a `random_split` in each yields the same split.
        seed_generators(derive_seed(self.settings.seed, "data", site.index))
        with user_code(f"{hook}(site)"):
            return Samples(getattr(self.task, hook)(site), self.task.collate, f"{hook}(site)")


type Conduct = Callable[[Trainer, Site, Job], Iterable[Delta]]
"""How a worker comes by its update. An honest one's is `Trainer.train`."""
