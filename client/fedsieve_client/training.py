"""The worker's step of a round, `fit`: train on a site's data from the global model, and encode what changed."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsieve_client.constraints import confinement, proximal_term
from fedsieve_common.arrays import Integers
from fedsieve_common.config.schema import Training, WorkerSettings
from fedsieve_common.errors import FedsieveError, PayloadError, TaskError
from fedsieve_common.messages import Failure, Job, Update
from fedsieve_common.model.binding import Binding, Delta
from fedsieve_common.model.buffers import BufferChange
from fedsieve_common.model.mixed_precision import Stepper
from fedsieve_common.model.objective import default_loss, evaluate
from fedsieve_common.model.samples import Batches, BatchTransform, Samples
from fedsieve_common.model.user_code import build_model, seed_generators, user_code
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Site, Task
from fedsieve_common.text import printable

# BatchNorm cannot train on one sample.
_LEAST_HALF_BATCH = 2
# The optimizers that divide by the gradient's size.
_NORMALISING = {"Adam", "AdamW", "Adamax", "NAdam", "SparseAdam", "RMSprop", "Adagrad"}

# How a worker comes by the parts of its update. An honest one's is `Trainer.train`; an attack is another.
type LocalUpdate = Callable[[Trainer, Job, SiteState], Iterable[Delta]]


@dataclass(frozen=True)
class SiteState:
    """All that belongs to one site and outlives a round. Its owner is the worker, or the simulation's host."""

    site: Site
    samples: Samples
    held_out: Samples | None = None  # loaded when the site is first asked to evaluate


class Trainer:
    """A task's module and the replica that it trains from. It holds nothing of any site, so one can serve many."""

    def __init__(self, task: Task, settings: WorkerSettings, device: str = "cpu") -> None:
        self.task = task
        self.settings = settings
        self.model = build_model(task, settings.seed, device)
        self.binding = Binding(self.model, settings)
        self.layout = self.binding.layout
        self.replica = self.binding.replica
        self.codec = self.replica.codec

    def load_site(self, site: Site) -> SiteState:
        """The state of a site that has not trained yet."""
        return SiteState(site, self._load("data", site))

    def train(
        self, job: Job, state: SiteState, transform: BatchTransform | None = None, steps: int | None = None
    ) -> Iterator[Delta]:
        """Yields what each part changed. A part starts from the replica, with a fresh optimizer and its own seeds."""
        training = self.settings.training.model_copy(update={"steps": steps}) if steps else self.settings.training
        parts = draw_rows(len(state.samples), training, job.parts, derive_seed(job.seed, "samples"))
        for part, rows in enumerate(parts):
            self.binding.load()
            seed_generators(derive_seed(job.seed, "training", part))
            restriction = self.codec.restriction(job.upload_key(part)) if self.codec.restriction else None
            with (
                user_code("Training"),
                proximal_term(self.binding.parameters, training.proximal),
                confinement(self.binding.parameters, restriction, transform) as prepare,
            ):
                batches = Batches(state.samples, list(rows), self.binding.device, job.round, self._lr(job), prepare)
                self.model.train()
                if self.task.train:
                    self.task.train(self.model, batches)
                    self._clear_gradients()
                else:
                    self._take_steps(batches, job.parts)
            yield self.binding.delta()

    def validate(self, job: Job, state: SiteState) -> tuple[dict[str, float], SiteState]:
        """The replica's metrics on the site's held-out data, if it has any."""
        if self.task.validation_data is None:
            return {}, state
        held_out = self._load("validation_data", state.site) if state.held_out is None else state.held_out
        self.binding.load()
        seed_generators(derive_seed(job.seed, "validation"))
        with user_code("Evaluation"):
            metrics = evaluate(self.task, self.model, held_out, self.settings.training.batch_size, self.binding.device)
        return metrics, replace(state, held_out=held_out)

    def _load(self, hook: str, site: Site) -> Samples:
        # One seed for both hooks, so that a `random_split` in each yields the same split.
        seed_generators(derive_seed(self.settings.seed, "data", site.index))
        with user_code(f"{hook}(site)"):
            return Samples(getattr(self.task, hook)(site), self.task.collate, f"{hook}(site)")

    def _lr(self, job: Job) -> float:
        training, rounds = self.settings.training, self.settings.rounds
        own_factor = self.task.schedule(job.round, rounds) if self.task.schedule else 1
        return training.lr * training.lr_factor(job.round, rounds) * own_factor

    def _take_steps(self, batches: Batches, parts: int) -> None:
        """The local loop of a task that has no `train`: one optimizer step a batch."""
        optimizer = self.binding.stepper(lambda parameters: self._optimizer(parameters, batches.lr, parts))
        loss = self.task.loss or default_loss
        for batch in batches:
            loss(self.model, batch).backward()
            optimizer.step()
            self._clear_gradients()

    def _optimizer(self, parameters: list[Any], lr: float, parts: int) -> Stepper:
        training = self.settings.training
        optimizer: Stepper
        if self.task.optimizer:
            optimizer = self.task.optimizer(list(parameters), lr)
        elif training.is_plain_sgd:
            optimizer = PlainSgd(parameters, lr)
        elif training.optimizer == "adam":
            optimizer = torch.optim.AdamW(parameters, lr, weight_decay=training.weight_decay, fused=True)
        else:
            optimizer = torch.optim.SGD(
                parameters, lr, training.momentum, weight_decay=training.weight_decay, foreach=True
            )
        # Adam and its kin divide by the gradient's noise, which is √2 times larger in half a batch.
        if any(kind.__name__ in _NORMALISING for kind in type(optimizer).__mro__):
            for group in getattr(optimizer, "param_groups", ()):
                group["lr"] = group["lr"] * math.sqrt(parts)
        return optimizer

    def _clear_gradients(self) -> None:
        for parameter in self.binding.parameters:
            parameter.grad = None


@dataclass(frozen=True)
class PlainSgd:
    """Stateless SGD, in place of `torch.optim.SGD`, which is slower to start and to step: see docs/architecture.md."""

    parameters: list[Tensor]
    lr: float

    @torch.no_grad()
    def step(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-self.lr)


def fit(
    trainer: Trainer, job: Job, state: SiteState, local_update: LocalUpdate = Trainer.train
) -> tuple[Update | Failure, SiteState]:
    """A site's answer to a job, and its state afterwards.

    Raises `TaskError` if the task fails. Diverging fails only this round, since the next may go better.
    """
    metrics, state = trainer.validate(job, state) if job.evaluate else ({}, state)
    metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    if not job.parts:
        return Update(job.round, (), metrics=metrics), state
    parts, buffers, counters = [], [], []
    try:
        for part, delta in enumerate(local_update(trainer, job, state)):
            parts.append(trainer.codec.uplink.encode(delta.weights, job.upload_key(part)))
            buffers.append(delta.buffers)
            counters.append(delta.counters)
        change = BufferChange(np.add.reduce(buffers) / len(parts), counters[0])
        return Update(job.round, tuple(parts), trainer.replica.buffer_codec.encode(change), metrics), state
    except PayloadError as error:
        return Failure(f"its training diverged ({error}); try a lower training.lr", fatal=False), state


def fatal_failure(error: FedsieveError) -> Failure:
    """The message that tells the coordinator of an error that ends a worker.

    Of an exception in the task's code it gives only the type, because the text may quote the site's data.
    """
    cause = str(error).partition(":")[0] if error.__cause__ else str(error)
    return Failure(printable(cause), fatal=True)


def draw_rows(samples: int, training: Training, parts: int, seed: int) -> list[Integers]:
    """For each part, `steps` rows of sample numbers. Parts share no sample, and a small part repeats its own."""
    if parts > 1 and samples < parts * _LEAST_HALF_BATCH:
        raise TaskError(f"This site has only {samples} of the {parts * _LEAST_HALF_BATCH} samples that screening needs")
    generator = np.random.default_rng(seed)
    sizes = [training.batch_size]
    if parts > 1:
        sizes = [max(_LEAST_HALF_BATCH, (training.batch_size + part) // parts) for part in range(parts)]
    # Drawing only as many as get used keeps a round's cost apart from the size of the site.
    chosen = generator.choice(samples, min(samples, parts * training.steps * max(sizes)), replace=False)
    rows = []
    for part, size in enumerate(sizes):
        pool, needed = chosen[part::parts], training.steps * size
        if len(pool) < needed:
            pool = generator.permuted(np.tile(pool, (-(-needed // len(pool)), 1)), axis=1).reshape(-1)
        rows.append(np.ascontiguousarray(pool[:needed]).reshape(training.steps, size))
    return rows
