"""One round, from the choice of its cohort to its broadcast. `Rounds.play` shows all of it."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import median_low

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_common.codecs.interface import Aggregate, RoundKey, WeightedUpload
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import PayloadError, RunError
from fedsieve_common.messages import Job, Step
from fedsieve_common.model.replica import Replica
from fedsieve_common.seeds import derive_seed
from fedsieve_common.text import name_list
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening
from fedsieve_server.rounds.buffer_averaging import average_buffers
from fedsieve_server.rounds.collection import Collector, RoundUploads, Upload
from fedsieve_server.rounds.global_model import GlobalModel, RoundReference, TrustedSamples
from fedsieve_server.rounds.recorder import Recorder, RoundResult
from fedsieve_server.store.history import RoundRecord, to_line
from fedsieve_server.store.run_store import RunStore
from fedsieve_server.transport.interface import Transport

# A loss that grows this much will not come back, and the model is worth keeping only until then.
_RUNAWAY_LOSS = 1000
# Under `weighting = "samples"`, a site's own count is believed up to this many times the cohort's median.
_MOST_CLAIMED = 4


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

            returned = {name: upload.update.returned for name, upload in uploads.by_worker.items()}
            result = RoundResult(
                step.round, step.digest, step.size, screening.verdicts, screening.note, metrics, returned
            )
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
        return self._model.named({}, median_metrics(uploads.by_worker.values()))

    def _next_job(self, parts: int) -> Job:
        number = self._store.round + 1
        key = RoundKey(derive_seed(self._config.seed, "round", number), self._replica.plan)
        return Job(number, key, 0, parts, evaluate=self._model.sites_evaluate and self._is_evaluated(number - 1))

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
        own = self._model.evaluate() if self._model.evaluates and self._is_evaluated(number) else {}
        metrics = self._model.named(own, median_metrics(_accepted(uploads, screening)))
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
    trusted = np.array([name in config.detection.trusted for name in names])
    weights, capped = _weights(uploads, config, trusted)
    reference = RoundReference(state.trusted_samples, job.key) if state.trusted_samples else None
    cohort = Cohort(uploads.coordinates, weights, trusted, names, reference)
    screening = state.rule.screen(cohort, state.memos)
    lap("screen")

    combined = Aggregate(screening.aggregate, _weighted_uploads(uploads, screening), screening.remainder)
    payload = replica.codec.downlink.encode(combined, job.key)
    counted = counted_updates(uploads.coordinates, screening)
    plan = replica.codec.rate.next_plan(counted, job.key, replica.optimizer.gain(job.round))

    notes, buffers, accepted = [screening.note], b"", _accepted(uploads, screening)
    if capped:
        notes.append(
            f"the size of {name_list(capped)} counted as {_MOST_CLAIMED} times the median; "
            "to count it in full, list the site in detection.trusted"
        )
    if any(upload.update.buffers for upload in accepted):
        kept = np.array([verdict.outcome != "flagged" for verdict in screening.verdicts])
        bounded = ~trusted & state.rule.bounds_buffers(len(names))
        payloads = {name: upload.update.buffers for name, upload in uploads.by_worker.items()}
        change, left_out = average_buffers(replica, payloads, weights * kept, bounded)
        buffers = replica.buffer_codec.encode(change)
        if left_out:
            notes.append(
                f"the buffers of {name_list(left_out)} were left out, since the other sites' change nothing like them; "
                "if that is right for the site, list it in detection.trusted"
            )
    step = Step(job.round, job.key.seed, payload, buffers, plan, unchanged=_unchanged_by_all(accepted))
    screening = replace(screening, note="; ".join(filter(None, notes)))
    memos = tuple(deque((*state.memos, screening.memo), maxlen=state.rule.memory))
    return step, screening, replace(state, memos=memos)


def _weights(uploads: RoundUploads, config: Config, trusted: Bools) -> tuple[Doubles, list[str]]:
    """Each worker's weight, and the workers whose claimed size was cut."""
    weights = np.array([config.weights.get(name, 1.0) for name in uploads.by_worker])
    if config.weighting == "equal":
        return weights, []
    claimed = np.array([max(1, upload.update.samples) for upload in uploads.by_worker.values()], np.float64)
    sizes = np.where(trusted, claimed, np.minimum(claimed, _MOST_CLAIMED * np.median(claimed)))
    return weights * sizes, list(compress(uploads.by_worker, sizes < claimed))


def _unchanged_by_all(accepted: Sequence[Upload]) -> bytes:
    masks = [upload.update.unchanged for upload in accepted]
    if not (masks and all(masks)):
        return b""
    common = np.bitwise_and.reduce([np.frombuffer(mask, np.uint8) for mask in masks])
    return bytes(common) if common.any() else b""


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
