"""The rounds of a run, from the first or the last committed one to the end."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import PayloadError, RunError, StoreError
from fedsieve_common.messages import Job, Step
from fedsieve_common.model.saving import save_replica
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Task
from fedsieve_server.detection.registry import check_cohort_size, make_rule
from fedsieve_server.ledger import Traffic
from fedsieve_server.rounds.aggregation import as_cohort, make_step, median_metrics
from fedsieve_server.rounds.collector import Collector, Harvest
from fedsieve_server.rounds.fleet import Fleet
from fedsieve_server.rounds.global_model import GlobalModel
from fedsieve_server.rounds.recorder import Recorder
from fedsieve_server.rounds.trusted_samples import RoundReference
from fedsieve_server.store.entries import Commit
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import Counted, RoundRecord, to_line
from fedsieve_server.store.manifest import Manifest
from fedsieve_server.store.run_store import RunStore

# A loss that grows this much will not come back, and the model is worth keeping only until then.
_RUNAWAY_LOSS = 1000


class Coordinator:
    """The caller holds the folder's lock."""

    def __init__(self, config: Config, task: Task, folder: RunFolder, clock: Callable[[], float] = time.monotonic):
        check_cohort_size(config.detection, config.cohort_size)
        self.config = config
        self.model = GlobalModel(task, config)
        self.model.restore_frozen(folder)
        self.replica = self.model.binding.replica
        self._rule = make_rule(config.detection)
        manifest = Manifest.of(config, self.model.binding.layout, self.model.frozen_digest, self.model.torch_version)
        self.store = RunStore(folder, self.replica, manifest, self._rule.memory)
        self._sites_evaluate = not self.model.evaluates
        self._recorder = Recorder(folder, self.model.binding.layout.dense_bytes, self._sites_evaluate, clock)
        self.tally = self._recorder.tally
        self._clock = clock
        self._collector: Collector | None = None
        self._sites_have_validation = task.validation_data is not None
        self._thread = ThreadPoolExecutor(1, "fedsieve-rounds")

    @property
    def waiting_for(self) -> str:
        return self._collector.notice.text if self._collector else ""

    async def in_turn[**Arguments, Result](
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Whatever touches the replica or the store runs on one thread, so connections stay served meanwhile."""
        return await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))

    async def run(self, fleet: Fleet, on_round: Callable[[RoundRecord], None]) -> None:
        """However it ends, the last committed model is saved and the ledger is settled."""
        collector = self._collector = Collector(self.config, self.replica, fleet, self._clock)
        try:
            unfinished = self.store.round < self.config.rounds
            while self.store.round < self.config.rounds:
                on_round(await self._play_round(fleet, collector))
            if unfinished and self._sites_evaluate and self._sites_have_validation:
                await self._evaluate_at_sites(fleet, collector)
        except BaseException as error:
            with suppress(StoreError):  # the first error is the one to tell
                await self._conclude(fleet, str(error) if isinstance(error, RunError) else None)
            raise
        else:
            await self._conclude(fleet, "")
        finally:
            self._thread.shutdown()

    async def _play_round(self, fleet: Fleet, collector: Collector) -> RoundRecord:
        number = self.store.round + 1
        cohort = await collector.muster(number)
        self._recorder.lap("wait")
        harvest = await collector.collect(cohort, self._job(number, self._rule.parts(len(cohort))))
        self._recorder.lap("collect")
        record = await self.in_turn(self._settle, harvest, fleet.meter(), fleet.counted)
        fleet.broadcast(harvest.uploads.keys() | harvest.failures.keys())
        return record

    def _settle(self, harvest: Harvest, meter: Mapping[str, Traffic], counted: Counted) -> RoundRecord:
        """Screens, aggregates, applies, evaluates and commits."""
        trusted = self.model.trusted_samples
        reference = RoundReference(trusted, harvest.job.key) if trusted else None
        screening = self._rule.screen(as_cohort(harvest, self.config, reference), tuple(self.store.memos))
        self._recorder.lap("screen")
        try:
            step = self._apply(make_step(self.replica, harvest, screening))
        except PayloadError as error:
            raise self._diverged(harvest.job.round, str(error)) from None
        self._recorder.lap("aggregate")
        if self._sites_evaluate:
            verdicts = zip(harvest.uploads.values(), screening.verdicts, strict=True)
            metrics = median_metrics(upload for upload, verdict in verdicts if verdict.outcome != "flagged")
        else:
            metrics = self.model.evaluate() if self._is_evaluated(step.round) else {}
        metrics = self._checked(step.round, metrics)
        self._recorder.lap("evaluate")
        compression = self.replica.codec.describe(harvest.job.key)
        record = self._recorder.record(harvest, screening, step, metrics, compression, meter, counted)
        self.store.commit(Commit(step, to_line(record), screening.memo))
        self.tally.add(record)
        self._recorder.lap("commit")
        return record

    def _job(self, number: int, parts: int) -> Job:
        key = RoundKey(derive_seed(self.config.seed, "round", number), self.replica.plan)
        return Job(number, key, 0, parts, evaluate=self._sites_evaluate and self._is_evaluated(number - 1))

    def _is_evaluated(self, number: int) -> bool:
        return number % self.config.evaluate_every == 0 or number == self.config.rounds

    def _apply(self, step: Step) -> Step:
        self.replica.apply(step)
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(self.replica.weights.sum()):
                raise PayloadError("the weights are not finite")
        return replace(step, digest=self.replica.digest())

    def _checked(self, number: int, metrics: dict[str, float]) -> dict[str, float]:
        loss, first = metrics.get("loss", 0), self.tally.first_loss
        if not math.isfinite(loss):
            raise self._diverged(number, f"the test loss is {loss}")
        if first is not None and loss > first + _RUNAWAY_LOSS * max(1, abs(first)):
            raise self._diverged(number, f"the test loss rose from {first:.3g} to {loss:.3g}")
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    async def _evaluate_at_sites(self, fleet: Fleet, collector: Collector) -> None:
        """Sites report on the model that a round starts from, so the final one takes a pass of its own."""
        number = self.store.round + 1
        harvest = await collector.collect(await collector.muster(number), self._job(number, parts=0))
        fleet.broadcast(())
        self._recorder.final_metrics = median_metrics(harvest.uploads.values())

    def _diverged(self, number: int, cause: str) -> RunError:
        return RunError(f"Training diverged in round {number}: {cause}. Try a lower training.lr")

    async def _conclude(self, fleet: Fleet, error: str | None) -> None:
        try:
            await self.in_turn(self.save_model)
        finally:
            await fleet.dismiss(error)
        record = self._recorder.closing_record(fleet.meter())
        # They differ if the disk failed after a round was committed and before it was tallied.
        if record and record["round"] == self.store.round:
            await self.in_turn(self.store.amend, to_line(record))

    def save_model(self) -> None:
        self.store.roll_back()
        if self.store.round:
            with self.store.folder.writing():
                save_replica(self.model.binding, self.store.folder.model)
