"""The coordinator's own module, and its losses: on the test samples, under noise, and in a hearing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsieve_common.arrays import Doubles, Floats
from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.codecs.transforms import Space
from fedsieve_common.config.schema import FEWEST_SAMPLES, Config
from fedsieve_common.errors import ConfigError, TaskError
from fedsieve_common.model.binding import Binding
from fedsieve_common.model.objective import NoDefaultLoss, as_metrics, evaluate, noise_cost, task_loss
from fedsieve_common.model.samples import Samples
from fedsieve_common.model.saving import load_weights
from fedsieve_common.model.user_code import build_model, seed_generators, user_code
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Task, with_params
from fedsieve_server.detection.interface import make_rule
from fedsieve_server.rounds.rate_control import RateControl

log = logging.getLogger("fedsieve")

# A task's loss is a mean over a batch, and may compare the batch's samples, so losses are taken by group.
GROUPS, SMALLEST_GROUP = 32, 4
LOCAL_TENSORS_UNTESTED = (
    "The coordinator's test has the local tensors as model() built them, which no site does. "
    "To measure the sites' own models, give the Task validation_data=..."
)
_LOSS = "The loss on the trusted samples (detection.reference_samples = 0 does without them)"


class GlobalModel:
    """The task's module at the coordinator, bound to its replica, with its test and trusted samples."""

    def __init__(self, task: Task, config: Config) -> None:
        self._task = task = with_params(task, config.params)
        self._config = config
        self.rule = make_rule(config.detection)
        self.rule.check_cohort_size(config.cohort_size)
        self.module = build_model(task, config.seed, config.device)
        if config.start_from:
            load_weights(self.module, config.start_from)
        self.binding = Binding(self.module, config.for_workers(), task.local, task.shared)
        if self.rule.by_coordinate and self.binding.replica.codec.uplink.is_sparse:
            raise ConfigError(
                f'detection.method = "{config.detection.method}" compares the workers in each coordinate, but under '
                f'compression.scheme = "{config.compression.scheme}" each sends other coordinates, and the step would '
                'be mostly error. Use the scheme "subspace", or the method "geometric-median"'
            )
        replica = self.binding.replica
        self.rate_control = RateControl(
            replica.codec.rate, self.binding.layout.shapes, replica.weights, config.training
        )
        self.trusted_samples, self._test_samples = load_samples(task, config, self.binding)
        own = self.trusted_samples.samples if self.trusted_samples else self._test_samples
        self.noise_meter = NoiseMeter(task, self.binding, None if task.local else own, config.training.batch_size)
        self.evaluates = task.evaluate is not None or self._test_samples is not None
        self.sites_evaluate = task.validation_data is not None
        # Only the sites can score a model that has local tensors.
        self.sites_lead = not self.evaluates or (self.sites_evaluate and bool(task.local))

    def evaluate(self) -> dict[str, float]:
        """The replica's metrics. Whatever the task's code does to the module meanwhile is undone."""
        binding, task = self.binding, self._task
        binding.load()
        seed_generators(derive_seed(self._config.seed, "evaluation"))
        # An `evaluate` may fold or merge layers in place, and frozen tensors are not in the replica.
        frozen = [tensor.detach().to("cpu", copy=True) for tensor in binding.frozen.values()] if task.evaluate else []
        try:
            with user_code("Evaluation"), torch.no_grad():
                if task.evaluate:
                    return as_metrics(task.evaluate(self.module.eval()), "evaluate()")
                assert self._test_samples is not None
                return evaluate(task, self.module, self._test_samples, self._config.training.batch_size, binding.device)
        finally:
            binding.guard.restore()
            for tensor, before in zip(binding.frozen.values(), frozen, strict=False):
                tensor.detach().copy_(before)

    def named(self, own: dict[str, float], of_sites: dict[str, float]) -> dict[str, float]:
        """The coordinator's metrics and the sites' together. Where there are both, one kind gets a prefix."""
        if self.sites_lead:
            return of_sites | {f"test_{name}": value for name, value in own.items()}
        return own | {f"validation_{name}": value for name, value in of_sites.items() if self.sites_evaluate}


class NoiseMeter:
    """Measures what compression noise costs, on the coordinator's samples. It is false if there are none."""

    def __init__(self, task: Task, binding: Binding, samples: Samples | None, batch_size: int) -> None:
        self._task, self._binding, self._samples, self._batch_size = task, binding, samples, batch_size

    def __bool__(self) -> bool:
        return self._samples is not None

    def cost(self, variance: float, key: RoundKey) -> float | None:
        """The share by which noise of this variance raises the replica's loss, on one batch."""
        if (samples := self._samples) is None:
            return None
        generator = np.random.default_rng(seed := derive_seed(key.seed, "noise"))
        if samples.batch_sampler:
            row = samples.batch_sampler[generator.integers(len(samples.batch_sampler))]
        else:
            size = 1 if samples.ready_made else min(len(samples), samples.batch_size or self._batch_size)
            row = generator.choice(len(samples), size, replace=False)
        self._binding.load()
        seed_generators(seed)
        try:
            with user_code("Evaluation"):
                (batch,) = samples.batches([row], self._binding.device)
            return noise_cost(self._task, self._binding, batch, variance, seed)
        except TaskError:
            # A task with a loop and metrics of its own need not have a loss.
            return None


class TrustedSamples:
    """The coordinator's trusted samples. Each round uses up to `count` of them, grouped anew."""

    def __init__(self, task: Task, binding: Binding, samples: Samples, count: int) -> None:
        self.binding = binding
        self._loss = partial(task_loss, task)
        self.samples, self._count = samples, min(count, len(samples))

    def __len__(self) -> int:
        return len(self.samples)

    def groups(self, seed: int) -> list[Any]:
        rows = np.random.default_rng(seed).choice(len(self.samples), self._count, replace=False)
        groups = np.array_split(rows, min(GROUPS, self._count // SMALLEST_GROUP))
        return list(self.samples.batches(groups, self.binding.device))

    def loss(self, batch: Any) -> Tensor:
        return torch.as_tensor(self._loss(self.binding.model, batch))

    def require_loss(self) -> None:
        """Raises `NoDefaultLoss` if the task has a loop of its own and no loss that fedsieve can compute."""
        self.binding.load()
        self.binding.model.eval()
        with user_code(_LOSS), torch.no_grad():
            self.loss(self.groups(seed=0)[0])
        self.binding.guard.restore()


def load_samples(task: Task, config: Config, binding: Binding) -> tuple[TrustedSamples | None, Samples | None]:
    """The trusted samples, if screening has a use for any, and the test samples. No sample is in both."""
    test, count = None, config.detection.reference_samples
    if task.test_data and not task.evaluate:
        with user_code("test_data()"):
            test = Samples.load(task.test_data, task.collate, "test_data()").for_testing()
    if not (count and make_rule(config.detection).hears(config.cohort_size)):
        return None, test
    if task.local:
        log.info("Screening holds no hearings, since the coordinator lacks the sites' local tensors")
        return None, test
    if task.reference_data:
        with user_code("reference_data()"):
            samples = Samples.load(task.reference_data, task.collate, "reference_data()").for_testing()
        if samples.ready_made or samples.batch_sampler:
            raise TaskError("reference_data() returned ready-made batches; a hearing groups the samples itself")
        if len(samples) < FEWEST_SAMPLES:
            raise TaskError(f"reference_data() returned {len(samples)} samples; a hearing needs {FEWEST_SAMPLES}")
        trusted = TrustedSamples(task, binding, samples, count)
        trusted.require_loss()
        return trusted, test
    if test is None or test.ready_made or test.batch_sampler or len(test) < 2 * FEWEST_SAMPLES:
        return None, test
    taken, left = split_test_samples(test, count, config.seed)
    trusted = TrustedSamples(task, binding, taken, count)
    try:
        trusted.require_loss()
    except NoDefaultLoss:
        return None, test
    log.info("%d of the %d test samples are trusted by screening, and left out of the metrics", len(taken), len(test))
    return trusted, left


def split_test_samples(test: Samples, count: int, seed: int) -> tuple[Samples, Samples]:
    """The samples to trust, up to `count` and at most half, and the rest."""
    order = np.random.default_rng(derive_seed(seed, "trusted samples")).permutation(len(test))
    taken, left = np.split(order, [min(count, len(test) // 2)])
    return test.subset(np.sort(taken)), test.subset(np.sort(left))


class RoundReference:
    """The `Reference` of one round. It touches neither the samples nor the model until it is asked."""

    def __init__(self, samples: TrustedSamples, key: RoundKey, narrowing: Space) -> None:
        self._samples, self._binding = samples, samples.binding
        self._space = Space(self._binding.replica.codec.uplink.space(key).projections + narrowing.projections)
        self._seed = derive_seed(key.seed, "reference")

    def losses(self, step: Floats) -> Doubles:
        with self._after(step) as groups, torch.no_grad():
            return np.array([float(self._samples.loss(batch)) for batch in groups])

    def gradients(self, step: Floats) -> Floats:
        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        with self._after(step) as groups, torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            return np.array([self._space.project(self._gradient(batch)) for batch in groups])

    @cached_property
    def _groups(self) -> list[Any]:
        seed_generators(self._seed)
        return self._samples.groups(self._seed)

    def _gradient(self, batch: Any) -> Floats:
        loss, parameters = self._samples.loss(batch), self._binding.parameters
        if not (loss.requires_grad and loss.isfinite()):
            return np.zeros_like(self._binding.flat)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat([gradient.to_dense().reshape(-1).float() for gradient in gradients]).cpu().numpy()

    @contextmanager
    def _after(self, step: Floats) -> Iterator[list[Any]]:
        """Sets the module, and not the replica, to what the server's optimizer would make of `step`."""
        replica = self._binding.replica
        weights = replica.weights.copy()
        deepcopy(replica.optimizer).step(weights, partial(self._space.add_expansion, step), replica.round + 1)
        self._binding.load(weights)
        self._binding.model.eval()
        # The same draws for every step, so that a random loss or transform does not pass for a difference.
        with user_code(_LOSS):
            groups = self._groups
            seed_generators(self._seed)
            yield groups
        self._binding.guard.restore()
