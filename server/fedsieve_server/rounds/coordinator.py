"""A run at the coordinator: open or resume its folder, play the rounds that are left, and save the model."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import RunError, StoreError
from fedsieve_common.model.saving import save_module
from fedsieve_common.task import Task
from fedsieve_server.rounds.global_model import LOCAL_TENSORS_UNTESTED, GlobalModel
from fedsieve_server.rounds.recorder import Recorder
from fedsieve_server.rounds.round import Rounds
from fedsieve_server.store.fingerprint import digest_of_task
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.frozen import rebuilt_names, restore_frozen, store_frozen
from fedsieve_server.store.history import RoundRecord, RunTotals, to_line
from fedsieve_server.store.manifest import Manifest
from fedsieve_server.store.run_store import RunStore
from fedsieve_server.transport.interface import Transport

log = logging.getLogger("fedsieve")


class Coordinator:
    """The model, the store and the history of one run. The caller holds the folder's lock."""

    def __init__(self, config: Config, task: Task, folder: RunFolder, clock: Callable[[], float] = time.monotonic):
        self.config = config
        task_digest = digest_of_task(config, task)  # before any of its code runs, and changes what it refers to
        self.model = model = GlobalModel(task, config)
        if task.local and model.evaluates and not model.sites_evaluate:
            log.warning("%s", LOCAL_TENSORS_UNTESTED)
        binding = model.binding
        restore_frozen(folder, binding)
        manifest = Manifest.of(config, task_digest, binding.layout, binding.frozen_digest())
        self.store = RunStore(folder, binding.replica, binding.frozen_sections, manifest, model.rule.memory)
        self._rebuilt = rebuilt_names(task, config, binding)
        store_frozen(folder, binding, self._rebuilt, is_new=not self.store.round)
        self._recorder = Recorder(folder, binding.layout.dense_bytes, model.sites_lead, clock)
        self.totals = self._recorder.totals
        self._clock = clock
        self._rounds: Rounds | None = None

    @property
    def waiting_for(self) -> str:
        return self._rounds.collector.notice.text if self._rounds else ""

    async def run(self, transport: Transport, on_round: Callable[[RoundRecord, RunTotals], None] | None = None) -> None:
        """Plays the remaining rounds. However it ends, the last committed model is saved and the ledger is settled."""
        rounds = self._rounds = Rounds(self.config, self.model, self.store, self._recorder, transport, self._clock)
        try:
            unfinished = self.store.round < self.config.rounds
            while self.store.round < self.config.rounds:
                record = await rounds.play()
                if on_round:
                    on_round(record, self.totals)
            if unfinished and self.model.sites_evaluate:
                self._recorder.final_metrics = await rounds.evaluate_at_sites()
        except BaseException as error:
            with suppress(StoreError):  # the first error is the one to tell
                await self._conclude(transport, str(error) if isinstance(error, RunError) else None)
            raise
        else:
            await self._conclude(transport, "")
        finally:
            self.store.close()

    def save_model(self) -> None:
        self.store.undo_uncommitted()
        if self.store.round:
            binding = self.model.binding
            binding.load()
            # Workers that had to download the frozen tensors show that `model()` does not give them everywhere.
            fetched = self.totals.bytes["model_down"] >= sum(tensor.nbytes for tensor in binding.frozen.values())
            with self.store.folder.writing():
                save_module(binding.model, self.store.folder.model, () if fetched else self._rebuilt)

    async def _conclude(self, transport: Transport, error: str | None) -> None:
        try:
            await self.store.in_order(self.save_model)
        finally:
            await transport.close(error)
        record = self._recorder.closing_record(transport.traffic())
        # They differ if the disk failed after a round was committed and before it was added to the totals.
        if record and record["round"] == self.store.round:
            await self.store.in_order(partial(self.store.amend, to_line(record)))
