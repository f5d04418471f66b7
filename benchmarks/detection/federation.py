"""A federation stripped to what detection needs: the product's trainer, codec and replica, without store or ledger."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from fedsieve_client.site_state import SiteState
from fedsieve_client.training import LocalUpdate, Trainer
from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Aggregate, RoundKey
from fedsieve_common.codecs.transforms import Space
from fedsieve_common.config.schema import Config, Detection
from fedsieve_common.messages import Job, Step
from fedsieve_common.model.batches import BatchTransform
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import job_seed, round_seed
from fedsieve_common.task import Task
from fedsieve_server.detection.history import History
from fedsieve_server.detection.interface import Cohort, Reference, Screening, make_rule
from fedsieve_server.rounds.global_model import NoiseMeter, RoundReference, load_samples
from fedsieve_server.rounds.rate_control import RateControl
from fedsieve_server.rounds.round import step_energy
from fedsieve_server.store.history import RateRecord


class _RememberingTrainer(Trainer):
    """Trains each honest update once a round, however many attackers ask for it."""

    def forget(self) -> None:
        self._deltas: dict[tuple[int, int], list[Delta]] = {}

    def train(
        self, job: Job, state: SiteState, transform: BatchTransform | None = None, steps: int | None = None
    ) -> Iterator[Delta]:
        if transform or steps:
            return super().train(job, state, transform, steps)
        if (key := (state.site.index, job.parts)) not in self._deltas:
            self._deltas[key] = list(_copies(super().train(job, state)))
        return _copies(self._deltas[key])


def _copies(deltas: Iterable[Delta]) -> Iterator[Delta]:
    return (replace(delta, weights=delta.weights.copy()) for delta in deltas)


class Federation:
    """For models without buffers. It has the seeds of `fedsieve simulate`, but no retries and no unchanged weights."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config = config
        self.trainer = _RememberingTrainer(task, config.for_workers())
        self.trainer.forget()
        self.site = cache(lambda index: self.trainer.load_site(index))
        trainer, (trusted, test) = self.trainer, load_samples(task, config, self.trainer.binding)
        self._trusted_samples = trusted
        self._meter = NoiseMeter(
            task, trainer.binding, trusted.samples if trusted else test, config.training.batch_size
        )
        self._control = RateControl(trainer.codec.rate, trainer.layout.shapes, trainer.replica.weights, config.training)
        self._rate: RateRecord | None = None

    @property
    def round(self) -> int:
        return self.trainer.replica.round + 1

    def _key(self) -> RoundKey:
        return RoundKey(round_seed(self.config.seed, self.round), self.trainer.replica.plan)

    def reference(self) -> Reference | None:
        return RoundReference(self._trusted_samples, self._key(), Space()) if self._trusted_samples else None

    def job(self, index: int, parts: int) -> Job:
        return Job(self.round, self._key(), job_seed(self.config.seed, self.round, index), parts)

    def upload(self, index: int, parts: int, local_update: LocalUpdate = _RememberingTrainer.train) -> Floats:
        """What the coordinator decodes of one worker's update: parts × coordinates."""
        job = self.job(index, parts)
        codec, keys = self.trainer.codec, map(job.upload_key, range(parts))
        deltas = local_update(self.trainer, job, self.site(index))
        return np.array(
            [codec.uplink.decode(codec.uplink.encode(d.weights, key), key) for d, key in zip(deltas, keys, strict=True)]
        )

    def advance(self, updates: Floats, screening: Screening | None = None) -> None:
        """Applies the aggregate of `screening`, or else the mean of `updates`, and steers the rate."""
        key, codec, replica, count = self._key(), self.trainer.codec, self.trainer.replica, len(updates)
        screening = screening or Screening([], updates.mean(axis=(0, 1)), np.full(count, 1 / count))
        plan = key.plan
        if distortion := codec.rate.distortion(plan):
            noise = self._control.trial_noise(self.round, plan, self._rate)
            cost = self._meter.cost(noise, key) if noise else None
            energy = step_energy(updates, screening, distortion, gain=1.0)
            measured = None if cost is None else cost / noise
            plan, self._rate = self._control.steer(plan, energy, measured, self._rate, distortion.ratio)
        replica.apply(Step(self.round, key.seed, codec.downlink.encode(Aggregate(screening.aggregate), key), b"", plan))
        self.trainer.forget()


class Screener:
    """A rule and its history."""

    def __init__(self, settings: Detection, trusted: Sequence[int] = ()) -> None:
        self.rule = make_rule(settings)
        self._trusted = trusted
        self._memos: list[bytes] = []

    def parts(self, workers: int) -> int:
        """Those of the next round."""
        return self.rule.parts(workers) if self.rule.splits(list(map(str, range(workers))), self._memos) else 1

    @property
    def wants_draws(self) -> bool:
        """Whether the default rule splits the next round for want of null draws."""
        return History(self._memos).wants_draws

    def screen(self, updates: Floats, reference: Reference | None = None) -> Screening:
        rows = np.arange(len(updates))
        cohort = Cohort(updates, np.ones(len(rows)), np.isin(rows, self._trusted), list(map(str, rows)), reference)
        screening = self.rule.screen(cohort, self._memos)
        self._memos.append(screening.memo)
        return screening


def errors(screening: Screening, byzantine: Collection[int]) -> tuple[float, float, float]:
    """The round's false discovery proportion, the share of the attackers dropped, and the share dropped or named."""
    outcomes = [verdict.outcome for verdict in screening.verdicts]
    dropped = sum(outcomes[row] == "flagged" for row in byzantine)
    named = sum(outcomes[row] != "kept" for row in byzantine)
    flags, attackers = outcomes.count("flagged"), max(1, len(byzantine))
    return (flags - dropped) / max(1, flags), dropped / attackers, named / attackers
