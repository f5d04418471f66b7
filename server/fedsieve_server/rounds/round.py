"""One round, from the choice of its cohort to its broadcast. `Rounds.play` shows all of it."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import compress
from statistics import median_low

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Aggregate, RoundKey, WeightedUpload
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import PayloadError, RunError
from fedsieve_common.messages import Job, Step
from fedsieve_common.model.buffers import median_change
from fedsieve_common.model.replica import Replica
from fedsieve_common.seeds import derive_seed
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening
from fedsieve_server.rounds.collection import Collector, RoundUploads, Upload
from fedsieve_server.rounds.global_model import GlobalModel, RoundReference, TrustedSamples
from fedsieve_server.rounds.recorder import Recorder, RoundResult
from fedsieve_server.store.history import RoundRecord, to_line
from fedsieve_server.store.run_store import RunStore
from fedsieve_server.transport.interface import Transport

# A loss that grows this much will not come back, and the model is worth keeping only until then.
_RUNAWAY_LOSS = 1000


@dataclass(frozen=True)
class ServerState:
    """All that `aggregate` reads besides the uploads. Only `memos` is its own to change."""

    config: Config
    rule: AggregationRule
    replica: Replica
    trusted_samples: TrustedSamples | None
    memos: tuple[bytes, ...]  # what the rule remembers of past rounds, oldest first


class Rounds:
    """Plays the rounds of a run over any transport."""

    def __init__(
        self,
        config: Config,
        model: GlobalModel,
        store: RunStore,
        recorder: Recorder,
        transport: Transport,
        clock: Callable[[], float],
    ) -> None:
        self._config, self._model, self._store, self._recorder = config, model, store, recorder
        self._transport = transport
        self._replica = model.binding.replica
        self._state = ServerState(config, model.rule, self._replica, model.trusted_samples, store.memos)
        self.collector = Collector(config, self._replica, transport, clock)

    async def play(self) -> RoundRecord:
        """Plays the next round, and returns its line of history."""
        transport, recorder, codec = self._transport, self._recorder, self._replica.codec
        cohort = await self.collector.sample_cohort(self._store.round + 1)
        job = self._next_job(self._state.rule.parts(len(cohort)))
        recorder.lap("wait")

        # Each worker runs `fit`, which ends in `uplink.encode`. The collector runs `uplink.decode` on each answer.
        uploads = await self.collector.collect(cohort, job)
        traffic = transport.traffic()
        recorder.lap("collect")

        def update_model() -> RoundRecord:
            try:
                step, screening, state = aggregate(uploads, self._state, recorder.lap)
                step = self._apply(step)
            except PayloadError as error:
                raise _diverged(job.round, str(error)) from None
            recorder.lap("aggregate")

            metrics = self._evaluate(uploads, screening)
            recorder.lap("evaluate")

            result = RoundResult(step.round, step.digest, step.size, screening.verdicts, screening.note, metrics)
            compression = codec.rate.describe(job.key), codec.rate.warning(job.key)
            record = recorder.record(result, uploads.attendance, compression, traffic, transport.counted)
            self._store.commit(step, to_line(record), state.memos)
            self._state = state
            recorder.totals.add(record)
            recorder.lap("commit")
            return record

        record = await self._store.in_order(update_model)
        # The broadcast: each worker runs `downlink.apply`. Those outside the cohort catch up before their next job.
        transport.push(uploads.attendance.valid + uploads.attendance.failed)
        return record

    async def evaluate_at_sites(self) -> dict[str, float]:
        """The sites' metrics of the final model. In a round they report on the model that it starts from."""
        cohort = await self.collector.sample_cohort(self._store.round + 1)
        uploads = await self.collector.collect(cohort, self._next_job(parts=0))
        return median_metrics(uploads.by_worker.values())

    def _next_job(self, parts: int) -> Job:
        number = self._store.round + 1
        key = RoundKey(derive_seed(self._config.seed, "round", number), self._replica.plan)
        return Job(number, key, 0, parts, evaluate=not self._model.evaluates and self._is_evaluated(number - 1))

    def _is_evaluated(self, number: int) -> bool:
        return number % self._config.evaluate_every == 0 or number == self._config.rounds

    def _apply(self, step: Step) -> Step:
        """Applies the step to the coordinator's replica, and returns it with the digest that results."""
        self._replica.apply(step)
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(self._replica.weights.sum()):
                raise PayloadError("the weights are not finite")
        return replace(step, digest=self._replica.digest())

    def _evaluate(self, uploads: RoundUploads, screening: Screening) -> dict[str, float]:
        """The round's finite metrics. Raises `RunError` if the loss has run away."""
        number = uploads.job.round
        if self._model.evaluates:
            metrics = self._model.evaluate() if self._is_evaluated(number) else {}
        else:
            metrics = median_metrics(_accepted(uploads, screening))
        loss, first = metrics.get("loss", 0), self._recorder.totals.first_loss
        if not math.isfinite(loss):
            raise _diverged(number, f"the test loss is {loss}")
        if first is not None and loss > first + _RUNAWAY_LOSS * max(1, abs(first)):
            raise _diverged(number, f"the test loss rose from {first:.3g} to {loss:.3g}")
        return {name: value for name, value in metrics.items() if math.isfinite(value)}


def aggregate(
    uploads: RoundUploads, state: ServerState, lap: Callable[[str], None]
) -> tuple[Step, Screening, ServerState]:
    """The coordinator's step of a round: screen the uploads, encode their aggregate, and plan the next rate."""
    config, replica, job, names = state.config, state.replica, uploads.job, list(uploads.by_worker)
    cohort = Cohort(
        updates=uploads.coordinates,
        weights=np.array([config.weights.get(name, 1.0) for name in names]),
        trusted=np.array([name in config.detection.trusted for name in names]),
        names=names,
        reference=RoundReference(state.trusted_samples, job.key) if state.trusted_samples else None,
    )
    screening = state.rule.screen(cohort, state.memos)
    lap("screen")

    combined = Aggregate(screening.aggregate, _weighted_uploads(uploads, screening), screening.remainder)
    payload = replica.codec.downlink.encode(combined, job.key)
    counted = counted_updates(uploads.coordinates, screening)
    plan = replica.codec.rate.next_plan(counted, job.key, replica.optimizer.gain(job.round))

    accepted, buffers = _accepted(uploads, screening), b""
    if any(upload.update.buffers for upload in accepted):
        buffers = replica.buffer_codec.encode(median_change([upload.buffers for upload in accepted]))
    memos = tuple(deque((*state.memos, screening.memo), maxlen=state.rule.memory))
    return Step(job.round, job.key.seed, payload, buffers, plan), screening, replace(state, memos=memos)


def _accepted(uploads: RoundUploads, screening: Screening) -> list[Upload]:
    return list(compress(uploads.by_worker.values(), (each.outcome != "flagged" for each in screening.verdicts)))


def _weighted_uploads(uploads: RoundUploads, screening: Screening) -> list[WeightedUpload] | None:
    if screening.coefficients is None:
        return None
    return [
        WeightedUpload(payload, upload.job.upload_key(part), float(coefficient) / upload.job.parts)
        for upload, coefficient in zip(uploads.by_worker.values(), screening.coefficients, strict=True)
        for part, payload in enumerate(upload.update.parts)
        if coefficient
    ]


def counted_updates(updates: Floats, screening: Screening) -> list[Floats]:
    """The updates that may steer the compression rate, each scaled by how much of it counted."""
    return [
        update if verdict.weight == 1 else np.float32(verdict.weight) * update
        for update, verdict in zip(updates, screening.verdicts, strict=True)
        if verdict.outcome != "flagged"
    ]


def median_metrics(uploads: Iterable[Upload]) -> dict[str, float]:
    """A median of each metric that most sites report, so a minority can neither invent one nor drag it far."""
    reports = [upload.update.metrics for upload in uploads]
    names = sorted({name for report in reports for name in report})
    columns = {name: [report[name] for report in reports if name in report] for name in names}
    return {name: median_low(values) for name, values in columns.items() if 2 * len(values) > len(reports)}


def _diverged(number: int, cause: str) -> RunError:
    return RunError(f"Training diverged in round {number}: {cause}. Try a lower training.lr")
