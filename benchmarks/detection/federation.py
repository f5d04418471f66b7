"""A federation stripped to what detection needs: the product's trainer, codec and replica, without store or ledger."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from fedsieve_client.site_state import SiteState
from fedsieve_client.training import LocalUpdate, Trainer
from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Aggregate, RoundKey
from fedsieve_common.config.schema import Config, Detection
from fedsieve_common.messages import Job, Step
from fedsieve_common.model.batches import BatchTransform
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed, job_seed
from fedsieve_common.task import Task
from fedsieve_server.detection.interface import Cohort, Reference, Screening, make_rule
from fedsieve_server.rounds.global_model import RoundReference, load_samples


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
    """For models without buffers. The seeds are those of `fedsieve simulate`."""

    def __init__(self, config: Config, task: Task) -> None:
        self.config = config
        self.trainer = _RememberingTrainer(task, config.for_workers())
        self.trainer.forget()
        self.site = cache(lambda index: self.trainer.load_site(index))
        self._trusted_samples, _ = load_samples(task, config, self.trainer.binding)

    @property
    def round(self) -> int:
        return self.trainer.replica.round + 1

    def _key(self) -> RoundKey:
        return RoundKey(derive_seed(self.config.seed, "round", self.round), self.trainer.replica.plan)

    def reference(self) -> Reference | None:
        return RoundReference(self._trusted_samples, self._key()) if self._trusted_samples else None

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

    def advance(self, aggregate: Floats, accepted: Sequence[Floats] | Floats) -> None:
        key, codec = self._key(), self.trainer.codec
        payload = codec.downlink.encode(Aggregate(aggregate), key)
        self.trainer.replica.apply(Step(self.round, key.seed, payload, b"", codec.rate.next_plan(accepted, key, 1.0)))
        self.trainer.forget()


class Screener:
    """A rule and its history."""

    def __init__(self, settings: Detection, trusted: Sequence[int] = ()) -> None:
        self.rule = make_rule(settings)
        self._trusted = trusted
        self._memos: list[bytes] = []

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
