"""One round, from the choice of its cohort to its broadcast. `Rounds` shows all of it."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from statistics import median_low
from typing import IO, NamedTuple

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_common.codecs.interface import Aggregate, Distortion, RoundKey
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import PayloadError, RunError
from fedsieve_common.messages import Job, Step
from fedsieve_common.model.replica import Replica, digest_of
from fedsieve_common.seeds import derive_seed, round_seed
from fedsieve_common.text import name_list
from fedsieve_server.detection.geometry import squares
from fedsieve_server.detection.interface import AggregationRule, Cohort, Screening
from fedsieve_server.rounds.buffer_averaging import average_buffers
from fedsieve_server.rounds.collection import (
    Collector,
    RoundUploads,
    Upload,
    parts_size_limit,
    weighted_uploads,
)
from fedsieve_server.rounds.global_model import GlobalModel, RoundReference, TrustedSamples
from fedsieve_server.rounds.rate_control import RateControl, StepEnergy, agreed_cost
from fedsieve_server.rounds.recorder import Recorder, RoundResult
from fedsieve_server.rounds.widening import screened_by_columns, widened
from fedsieve_server.store.history import RateRecord, RoundRecord, to_line
from fedsieve_server.store.run_store import RunStore
from fedsieve_server.transport.interface import Transport

# A loss that grows this much will not come back, and the model is worth keeping only until then.
_RUNAWAY_LOSS = 1000
# Under `weighting = "samples"`, a site's own count is believed up to this many times the cohort's median.
_MOST_CLAIMED = 4


@dataclass(frozen=True)
class ServerState:
    """All that `aggregate` reads besides the uploads. Only `memos` and `rate` are its own to change."""

    config: Config
    rule: AggregationRule
    replica: Replica
    trusted_samples: TrustedSamples | None
    rate_control: RateControl
    temporary_file: Callable[[], IO[bytes]]
    memos: tuple[bytes, ...]  # what the rule remembers of past rounds, oldest first
    rate: RateRecord | None  # of the last round


class _Retry(NamedTuple):
    """A round is to be played again under this plan, because its noise would have cost too much."""

    plan: bytes
    rate: RateRecord | None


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
        control = model.rate_control
        rate = recorder.totals.last.get("rate") if recorder.totals.last else None
        self._state = ServerState(
            config, model.rule, self._replica, model.trusted_samples, control, store.temporary_file, store.memos, rate
        )
        self.collector = Collector(config, self._replica, transport, clock)

    async def play(self) -> RoundRecord:
        """Plays the next round, and returns its line of history."""
        cohort, state = await self.collector.sample_cohort(self._store.round + 1), self._state
        job = self._next_job(state.rule.parts(len(cohort)) if state.rule.splits(cohort, state.memos) else 1)
        self._recorder.lap("wait")
        outcome = await self._attempt(cohort, job, state)
        if isinstance(outcome, _Retry):
            job = replace(job, key=replace(job.key, plan=outcome.plan), is_retry=True)
            idle = self._transport.idle()
            cohort = [name for name in cohort if name in idle]
            outcome = await self._attempt(cohort, job, replace(state, rate=outcome.rate))
        assert not isinstance(outcome, _Retry)
        return outcome

    async def _attempt(self, cohort: list[str], job: Job, state: ServerState) -> RoundRecord | _Retry:
        transport, recorder, control = self._transport, self._recorder, state.rate_control
        trial_noise = control.trial_noise(job.round, job.key.plan, state.rate)
        job = job if self._model.noise_meter else replace(job, trial_noise=trial_noise)
        # The memo keeps the seed from the workers.
        narrowing_seed = derive_seed(job.key.seed, "narrowing", digest_of(state.memos[-1:]))

        # Each worker runs `fit`, which ends in `uplink.encode`. The collector runs `uplink.decode` on each answer.
        uploads = await self.collector.collect(cohort, job, narrowing_seed)
        traffic = transport.traffic()
        recorder.lap("collect")

        def update_model() -> RoundRecord | _Retry:
            try:
                measure = partial(self._sensitivity, uploads, trial_noise)
                step, screening, after = aggregate(uploads, state, measure, recorder.lap)
                if not job.is_retry and control.needs_retry(job.key.plan, step.next_plan, after.rate):
                    return _Retry(step.next_plan, after.rate)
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
            warning = control.warning(job.key.plan, step.next_plan, after.rate)
            compression = self._replica.codec.rate.describe(job.key.plan), after.rate, warning
            record = recorder.record(result, uploads.attendance, compression, traffic, transport.counted)
            self._store.commit(step, to_line(record), after.memos)
            self._state = after
            recorder.totals.add(record)
            recorder.lap("commit")
            return record

        outcome = await self._store.in_order(update_model)
        if isinstance(outcome, _Retry):
            self.collector.carry_over(uploads.attendance)
        else:
            # The broadcast: each worker runs `downlink.apply`. The others catch up before their next job.
            transport.push(uploads.attendance.valid + uploads.attendance.failed)
        return outcome

    async def evaluate_at_sites(self) -> dict[str, float]:
        """The sites' metrics of the final model. In a round they report on the model that it starts from."""
        cohort = await self.collector.sample_cohort(self._store.round + 1)
        uploads = await self.collector.collect(cohort, self._next_job(parts=0))
        return self._model.named({}, median_metrics(uploads.by_worker.values()))

    def _next_job(self, parts: int) -> Job:
        number = self._store.round + 1
        key = RoundKey(round_seed(self._config.seed, number), self._replica.plan)
        return Job(number, key, 0, parts, evaluate=self._model.sites_evaluate and self._is_evaluated(number - 1))

    def _is_evaluated(self, number: int) -> bool:
        return number % self._config.evaluate_every == 0 or number == self._config.rounds

    def _sensitivity(self, uploads: RoundUploads, trial_noise: float, screening: Screening) -> float | None:
        """The cost of noise of variance 1, if it is measured in this round: here, or else by the accepted sites."""
        if not trial_noise:
            return None
        if uploads.job.trial_noise:
            cost = agreed_cost([upload.update.noise_cost for upload in _accepted(uploads, screening)])
        else:
            cost = self._model.noise_meter.cost(trial_noise, uploads.job.key)
        return None if cost is None else cost / trial_noise

    def _apply(self, step: Step) -> Step:
        """Applies the step to the coordinator's replica, and returns it with the digest that results."""
        self._replica.apply(step)
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(self._replica.weights @ self._replica.weights):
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
    uploads: RoundUploads, state: ServerState, measure: Callable[[Screening], float | None], lap: Callable[[str], None]
) -> tuple[Step, Screening, ServerState]:
    """The coordinator's step of a round: screen the uploads, encode their aggregate, and plan the next rate."""
    config, replica, job, names = state.config, state.replica, uploads.job, list(uploads.by_worker)
    trusted = np.array([name in config.detection.trusted for name in names])
    weights, capped = _weights(uploads, config, trusted)
    reference = RoundReference(state.trusted_samples, job.key, uploads.narrowing) if state.trusted_samples else None
    cohort = Cohort(uploads.coordinates, weights, trusted, names, reference)
    screen = partial(state.rule.screen, memos=state.memos)
    if not uploads.narrowing.projections:
        screening = screen(cohort)
    elif state.rule.by_coordinate:
        screening = screened_by_columns(screen, cohort, uploads, replica.codec.uplink, state.temporary_file())
    else:
        screening = widened(screen(cohort), uploads, replica.codec.uplink)
    lap("screen")

    terms = None if screening.coefficients is None else weighted_uploads(uploads, screening.coefficients)
    payload = replica.codec.downlink.encode(Aggregate(screening.aggregate, terms, screening.remainder), job.key)
    plan, rate = replica.codec.rate.first_plan, None
    if distortion := replica.codec.rate.distortion(job.key.plan):
        energy = step_energy(uploads.coordinates, screening, distortion, replica.optimizer.gain(job.round))
        ratio = 2 * replica.weights.nbytes / (parts_size_limit(replica, job) + len(payload))
        plan, rate = state.rate_control.steer(job.key.plan, energy, measure(screening), state.rate, ratio)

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
    unchanged = replica.unchanged.common(upload.update.unchanged for upload in accepted)
    step = Step(job.round, job.key.seed, payload, buffers, plan, 0, unchanged, job.key.plan if job.is_retry else b"")
    screening = replace(screening, note="; ".join(filter(None, notes)))
    memos = tuple(deque((*state.memos, screening.memo), maxlen=state.rule.memory))
    return step, screening, replace(state, memos=memos, rate=rate)


def step_energy(updates: Floats, screening: Screening, distortion: Distortion, gain: float) -> StepEnergy:
    """Only the updates that went into the step count, each as much as it did there."""
    workers, parts, _ = updates.shape
    terms = total = float(squares(screening.aggregate[None])[0])
    if screening.coefficients is not None:
        lengths = squares(updates.reshape(workers * parts, -1)).reshape(workers, parts).sum(axis=1)
        terms = float((screening.coefficients / parts) ** 2 @ lengths)
    return StepEnergy.of(total, terms, distortion, gain)


def _weights(uploads: RoundUploads, config: Config, trusted: Bools) -> tuple[Doubles, list[str]]:
    """Each worker's weight, and the workers whose claimed size was cut."""
    weights = np.array([config.weights.get(name, 1.0) for name in uploads.by_worker])
    if config.weighting == "equal":
        return weights, []
    claimed = np.array([max(1, upload.update.samples) for upload in uploads.by_worker.values()], np.float64)
    sizes = np.where(trusted, claimed, np.minimum(claimed, _MOST_CLAIMED * np.median(claimed)))
    return weights * sizes, list(compress(uploads.by_worker, sizes < claimed))


def _accepted(uploads: RoundUploads, screening: Screening) -> list[Upload]:
    return list(compress(uploads.by_worker.values(), (each.outcome != "flagged" for each in screening.verdicts)))


def median_metrics(uploads: Iterable[Upload]) -> dict[str, float]:
    """A median of each metric that most sites report, so a minority can neither invent one nor drag it far."""
    reports = [upload.update.metrics for upload in uploads]
    names = sorted({name for report in reports for name in report})
    columns = {name: [report[name] for report in reports if name in report] for name in names}
    return {name: median_low(values) for name, values in columns.items() if 2 * len(values) > len(reports)}


def _diverged(number: int, cause: str) -> RunError:
    return RunError(f"Training diverged in round {number}: {cause}. Try a lower training.lr")
