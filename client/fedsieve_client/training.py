"""The worker's step of a round, `fit`: train on a site's data from the global model, and encode what changed."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from fedsieve_client.constraints import confinement, proximal_term
from fedsieve_client.optimizers import SiteOptimizers, check_lightning_hooks
from fedsieve_client.site_state import SiteMemory, SiteState, SiteStore, decode_memory, encode_memory, site_seed
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import FedsieveError, PayloadError, TaskError
from fedsieve_common.messages import Failure, Job, Update
from fedsieve_common.model.batches import Batches, BatchTransform, Part, batch_size_for, draw_parts
from fedsieve_common.model.binding import Binding, Delta, raw_bytes
from fedsieve_common.model.buffers import BufferChange, mean_change
from fedsieve_common.model.fates import plain_names, shortest_selectors
from fedsieve_common.model.objective import as_metrics, default_loss, evaluate, is_lightning, noise_cost, training_step
from fedsieve_common.model.replica import digest_of
from fedsieve_common.model.samples import Samples
from fedsieve_common.model.unchanged import intersection
from fedsieve_common.model.user_code import build_model, seed_generators, user_code
from fedsieve_common.task import Site, Task, with_params
from fedsieve_common.text import name_list, printable

log = logging.getLogger("fedsieve.worker")

# Frozen tensors are checked after the first part and the last round, and between them within this share of the time.
_FROZEN_CHECK_SHARE = 0.02

# How a worker comes by the parts of its update. An honest one's is `Trainer.train`; an attack is another.
type LocalUpdate = Callable[[Trainer, Job, SiteState], Iterable[Delta]]


class Trainer:
    """A task's module and the replica that it trains from. It holds nothing of any site, so one can serve many."""

    def __init__(self, task: Task, settings: WorkerSettings, device: str = "cpu") -> None:
        self.task = task = with_params(task, settings.params)
        self.settings = settings
        self.model = build_model(task, settings.seed, device)
        self.binding = Binding(self.model, settings, task.local, task.shared)
        self.layout = self.binding.layout
        self.replica = self.binding.replica
        self.codec = self.replica.codec
        self.last_used: set[str] = set()  # what the task's `train` last asked of its batches
        self._frozen_digests = self._digests_of_frozen()
        self._frozen_check_due = 0.0
        self._has_warned_of_return = False
        self._can_measure = True
        self._is_lightning = is_lightning(self.model)
        if self._is_lightning and not task.train:
            check_lightning_hooks(self.model)

    def load_site(self, index: int, path: Path | None = None, secret: bytes = b"") -> SiteState:
        """The state of a site that has not trained yet."""
        site = Site(index, self.settings.workers, path, deepcopy(self.settings.params))
        samples = self._load("data", site, secret)
        batch_size_for(samples, self.settings.training)
        memory = SiteMemory(own=dict(site.state))
        return SiteState(site, samples, secret, first_memory=encode_memory(memory, self.model, site), memory=memory)

    def recall(self, state: SiteState, encoded: bytes | None = None) -> SiteState:
        """The site with a stored memory, or else with its first one."""
        encoded = state.first_memory if encoded is None else encoded
        return replace(state, memory=decode_memory(encoded, self.model, state.site))

    def load_frozen(self, body: bytes) -> None:
        self.binding.load_frozen(body)
        self._frozen_digests = self._digests_of_frozen()

    def train(
        self, job: Job, state: SiteState, transform: BatchTransform | None = None, steps: int | None = None
    ) -> Iterator[Delta]:
        """Yields what each part changed. Each starts from the replica and the site's memory, which the last updates."""
        training, memory, binding = self.settings.training, state.memory, self.binding
        training = training.model_copy(update={"steps": steps, "epochs": None}) if steps else training
        seed = self._seeds(job, state)
        with self._at_site(state, "Drawing the batches"):
            parts, position = draw_parts(state.samples, training, job, seed("samples"), memory.position)
        cost = self._noise_cost(job, parts[0], state, seed("noise")) if job.trial_noise else None
        local, kept = [], []
        for number, part in enumerate(parts):
            binding.load(local=memory.local)
            binding.guard.set_loose_state(memory.loose)
            seed_generators(seed("training", number))
            with self._at_site(state, "Training"):
                returned, optimizers = self._train_part(job, number, part, state, transform)
                kept.append(optimizers.states())
                trained = returned if self._is_model(returned) and returned is not self.model else None
                trained = self.model if trained is None and binding.guard.is_restructured() else trained
                loose = binding.take_state(trained) if trained is not None else {}
                delta = binding.delta()
                local.append(binding.local_tensors())
                loose |= binding.guard.restore()
            if optimizers.update_scale != 1:
                delta.weights *= optimizers.update_scale
            delta.returned = {} if self._is_model(returned) else self._numbers_in(returned)
            # Opacus bounds what training reveals of the site's data, and this figure would be outside that bound.
            delta.noise_cost = cost = None if optimizers.is_private else cost
            self.check_frozen(now=job.round == self.settings.rounds)
            if number == len(parts) - 1:
                memory.local, memory.loose, memory.position = _mean_tensors(local), loose, position
                memory.kept = memory.kept.after(kept)
            yield delta

    def validate(self, job: Job, state: SiteState) -> tuple[dict[str, float], SiteState]:
        """The metrics of the replica, with the site's local tensors, on its held-out data if it has any."""
        if self.task.validation_data is None:
            return {}, state
        if state.held_out is None:
            with self._at_site(state, "validation_data(site)"):
                held_out = self._load("validation_data", state.site, state.secret).for_testing()
            state = replace(state, held_out=held_out)
        assert state.held_out is not None
        self.load_as_at(state)
        seed_generators(self._seeds(job, state)("validation"))
        with self._at_site(state, "Evaluation"):
            batch_size = self.settings.training.batch_size
            metrics = evaluate(self.task, self.model, state.held_out, batch_size, self.binding.device)
            self.binding.guard.restore()
        return metrics, state

    def load_as_at(self, state: SiteState) -> None:
        """Sets the module to the replica, with what is the site's own."""
        self.binding.load(local=state.memory.local)
        self.binding.guard.set_loose_state(state.memory.loose)

    def check_frozen(self, now: bool) -> None:
        """Raises `TaskError` if a frozen tensor has changed. A change stays in the module, so a late check finds it."""
        if not self._frozen_digests or ((started := time.monotonic()) < self._frozen_check_due and not now):
            return
        changed = [name for name, digest in self._digests_of_frozen().items() if digest != self._frozen_digests[name]]
        if changed:
            names = list(plain_names(self.model, changed).values())
            selectors = json.dumps(
                shortest_selectors(
                    names, plain_names(self.model, [name for name, _ in self.model.named_parameters()]).values()
                )
            )
            raise TaskError(
                f"Training changed {name_list(names, 3)}, which model() left frozen, so the change would be lost. "
                f"To average it, give the Task shared={selectors}; to keep it at each site, local={selectors}"
            )
        self._frozen_check_due = started + (time.monotonic() - started) / _FROZEN_CHECK_SHARE

    @contextmanager
    def _at_site(self, state: SiteState, doing: str) -> Iterator[None]:
        """Lends the site's own memory to `site.state` while the task's code runs."""
        own = state.site.state
        own.clear()
        own.update(state.memory.own)
        try:
            with user_code(doing):
                yield
        except BaseException:
            self.binding.guard.restore()
            raise
        finally:
            state.memory.own = dict(own)
            own.clear()

    def _load(self, hook: str, site: Site, secret: bytes) -> Samples:
        # One seed for both hooks, so that a `random_split` in each yields the same split.
        seed = site_seed(secret, self.settings.seed, "data", site.index)
        seed_generators(seed)
        with user_code(f"{hook}(site)"):
            return Samples.load(partial(getattr(self.task, hook), site), self.task.collate, f"{hook}(site)", seed // 2)

    def _seeds(self, job: Job, state: SiteState) -> Callable[..., int]:
        """The seeds of one job, by label.

        Secret ones also depend on the model and the settings, so that the coordinator cannot have the same noise added
        to two different updates, and subtract it.
        """
        if not state.secret:
            return partial(site_seed, b"", job.seed)
        asked = self.settings.model_dump_json(exclude={"rounds"}), job.round, job.parts, str(self._lr(job))
        return partial(site_seed, state.secret, job.seed, self.replica.digest(), *self._frozen_digests.values(), *asked)

    def _lr(self, job: Job) -> float:
        training, rounds = self.settings.training, self.settings.rounds
        with user_code("schedule()"):
            own_factor = self.task.schedule(job.round, rounds) if self.task.schedule else 1
        return training.lr * training.lr_factor(job.round, rounds) * own_factor

    def _noise_cost(self, job: Job, part: Part, state: SiteState, seed: int) -> float | None:
        """What the job's trial noise costs on the part's first batch. None if the site cannot say."""
        if not self._can_measure:
            return None
        self.load_as_at(state)
        seed_generators(seed)
        try:
            with self._at_site(replace(state, memory=replace(state.memory)), "Drawing a batch"):
                (batch,) = replace(part, rows=part.rows[:1]).batches(self.binding.device)
                return noise_cost(self.task, self.binding, batch, job.trial_noise, seed % 2**64)
        except TaskError as error:
            # A task with a loop of its own need not have a loss. Any other fault shows again in training.
            log.debug("%s", error)
            self._can_measure = False
            return None

    def _train_part(
        self, job: Job, number: int, part: Part, state: SiteState, transform: BatchTransform | None
    ) -> tuple[Any, SiteOptimizers]:
        """Runs the task's loop or the built-in one. Returns what that returned, and its optimizers."""
        training, binding, lr, kept = self.settings.training, self.binding, self._lr(job), state.memory.kept
        optimizers = SiteOptimizers(self.task, training, binding, lr, job.parts, kept.for_part(number, job.parts))
        with ExitStack() as constraints, optimizers.hooks:
            if job.trial_noise or job.parts > 1:
                optimizers.watch_for_opacus()
            if training.proximal:
                constraints.enter_context(proximal_term(binding.parameters, training.proximal))
            if self.codec.restriction:
                restriction = self.codec.restriction(job.upload_key(number))
                transform = constraints.enter_context(confinement(binding.parameters, restriction, transform))
            batches = Batches(part, binding.device, job, lr, state.site, optimizers, transform)
            self.model.train()
            if self.task.train:
                returned = self.task.train(self.model, batches)
            else:
                self._take_steps(batches, optimizers)
                returned = None
        self.last_used = batches.used
        return returned, optimizers

    def _take_steps(self, batches: Batches, optimizers: SiteOptimizers) -> None:
        """The built-in loop: one optimizer step a batch."""
        optimizer = optimizers.stepper()
        epoch = max(1, len(batches) // (self.settings.training.epochs or 1))
        for index, batch in enumerate(batches):
            if self.task.loss or not self._is_lightning:
                loss = (self.task.loss or default_loss)(self.model, batch)
            elif (loss := training_step(self.model, batch, index % epoch)) is None:
                continue
            loss.backward()
            optimizer.step()
            for parameter in self.binding.trainable:
                parameter.grad = None
            if optimizers.scheduler and (optimizers.scheduler_interval == "step" or (index + 1) % epoch == 0):
                optimizers.scheduler.step()

    def _is_model(self, returned: object) -> bool:
        """Whether `train` returned a module or a `state_dict`, and not metrics."""
        if not isinstance(returned, Mapping):
            return isinstance(returned, nn.Module)
        name = self.layout.having("trained")[0].names[0]
        return name in returned or plain_names(self.model, [name])[name] in returned

    def _numbers_in(self, returned: Any) -> dict[str, float]:
        """What `train` returned, by name. A number, or a list of them, is its loss."""
        if returned is None:
            return {}
        named = returned._asdict() if hasattr(returned, "_asdict") else returned
        numbers, others = {}, []
        for name, value in named.items() if isinstance(named, Mapping) else [("train_loss", named)]:
            try:
                numbers[name] = fmean(map(_as_float, value)) if isinstance(value, list) else _as_float(value)
            except TypeError, ValueError, RuntimeError:
                others.append(
                    f"{type(value).__name__} {name!r}" if isinstance(named, Mapping) else type(value).__name__
                )
        if others and not numbers and not self._has_warned_of_return:
            self._has_warned_of_return = True
            log.warning("train() returned a %s, which is not used; return a loss or a dict of numbers", others[0])
        self.last_used = self.last_used | ({"return"} if others and not numbers else set())
        return {name: value for name, value in as_metrics(numbers, "train()").items() if math.isfinite(value)}

    def _digests_of_frozen(self) -> dict[str, int]:
        return {name: digest_of([raw_bytes(tensor)]) for name, tensor in self.binding.frozen.items()}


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
    parts, changes, returned, unchanged = [], [], [], []
    try:
        for part, delta in enumerate(local_update(trainer, job, state)):
            parts.append(trainer.codec.uplink.encode(delta.weights, job.upload_key(part)))
            unchanged.append(trainer.replica.unchanged_by(delta.weights))
            changes.append(BufferChange(delta.buffers, delta.counters, delta.replaced))
            returned.append(delta.returned)
        buffers = trainer.replica.buffer_codec.encode(mean_change(changes)) if trainer.layout.buffers else b""
        if any(tensor.isnan().any() for tensor in state.memory.local.values()):
            raise PayloadError("a local tensor is NaN")
    except PayloadError as error:
        return Failure(f"its training diverged ({error}); try a lower training.lr", fatal=False), state
    with user_code("Counting the samples"):
        samples = len(state.samples) if trainer.settings.sends_size else 0
    means = {name: fmean(each[name] for each in returned if name in each) for name in returned[-1]}
    bits = trainer.replica.unchanged.encode(intersection(unchanged))
    return Update(job.round, tuple(parts), buffers, metrics, bits, samples, means, delta.noise_cost), state


def fit_from_store(
    trainer: Trainer, job: Job, state: SiteState, store: SiteStore, local_update: LocalUpdate
) -> tuple[Update | Failure, SiteState]:
    """`fit`, from the memory that the site had before this round. Unless it diverges, the new one is stored."""
    stored = store.read(job.round)
    answer, state = fit(trainer, job, trainer.recall(state, stored), local_update)
    if job.parts and isinstance(answer, Update):
        encoded = encode_memory(state.memory, trainer.model, state.site)
        if encoded or stored or state.first_memory:
            store.write(job.round, encoded)
    return answer, replace(state, memory=SiteMemory())


def fatal_failure(error: FedsieveError) -> Failure:
    """The message that tells the coordinator of an error that ends a worker.

    Of an exception in the task's code it gives only the type, because the text may quote the site's data.
    """
    cause = str(error).partition(":")[0] if error.__cause__ else str(error)
    return Failure(printable(cause), fatal=True)


def _mean_tensors(halves: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """A site's local tensors: the mean of its halves', as its update is."""
    first, last = halves[0], halves[-1]
    return {
        name: (first[name] / 2 + tensor / 2)
        if tensor.is_floating_point() and tensor.shape == first[name].shape
        else tensor
        for name, tensor in last.items()
    }


def _as_float(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
