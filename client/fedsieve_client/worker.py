"""A worker's side of the conversation. It outlives connections, so a returning worker fetches only what it missed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from fedsieve_client.answering import answer, last_words
from fedsieve_client.stream import Stream
from fedsieve_client.trainer import Conduct, Trainer
from fedsieve_common.codecs.registry import warm_up
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import FedsieveError, PayloadError, RunError, TaskError
from fedsieve_common.messages import Failure, Stamp
from fedsieve_common.model.layout import Layout
from fedsieve_common.model.saving import save_replica
from fedsieve_common.task import Site, Task
from fedsieve_common.text import byte_size, printable
from fedsieve_common.wire.frames import Message, answer_message, read_job, read_step
from fedsieve_proto import fedsieve_pb2 as pb

log = logging.getLogger("fedsieve.worker")

_MOST_MISMATCHES_IN_A_ROW = 3
_LAST_WORDS_SECONDS = 5.0


@dataclass
class Worker:
    task_for: Callable[[WorkerSettings], Task]
    site_index: int
    data_path: Path | None = None
    device: str = "cpu"
    save_to: Path | None = None
    conduct: Conduct = Trainer.train

    def __post_init__(self) -> None:
        self.trainer: Trainer | None = None
        self._in_step = True
        self._mismatches = 0

    async def converse(self, stream: Stream, welcome: pb.Frame) -> None:
        """Returns when the run has finished. Raises `Disconnected`, or a `FedsieveError` that ends this worker."""
        try:
            trainer = self._prepare(await stream.body(welcome))
            await self._report_ready(stream, trainer)
            while not (frame := await stream.read()).HasField("finish"):
                await self._handle(stream, trainer, frame)
        except FedsieveError as error:
            await stream.send(answer_message(last_words(error)))
            await stream.await_hang_up(_LAST_WORDS_SECONDS)
            raise
        if frame.finish.error:
            raise RunError(f"The coordinator ended the run: {printable(frame.finish.error, 2000)}")
        log.info("The run has finished")
        if self.save_to:
            self._save(trainer, self.save_to)

    async def _handle(self, stream: Stream, trainer: Trainer, frame: pb.Frame) -> None:
        replica = trainer.replica
        match frame.WhichOneof("header"):
            case "job" if self._in_step and frame.job.round == replica.round + 1:
                reply = answer(trainer, self._site(trainer), read_job(frame.job, replica.plan), self.conduct)
                await stream.send(answer_message(reply))
                if isinstance(reply, Failure):
                    log.warning("Round %d: %s", frame.job.round, reply.cause)
                else:
                    log.info("Round %d: sent %s", reply.round, byte_size(reply.size))
            case "step":
                step = read_step(frame.step, await stream.body(frame))
                if self._in_step and step.round == replica.round + 1:
                    replica.apply(step)
                    await self._check_digest(stream, trainer, step.digest)
            case "snapshot":
                log.info(
                    "Downloading the model of round %d (%s)", frame.snapshot.round, byte_size(replica.snapshot_size)
                )
                offset = 0
                async for chunk in stream.chunks(frame):
                    replica.write_at(offset, chunk)
                    offset += len(chunk)
                replica.adopt(Stamp(frame.snapshot.round, frame.snapshot.digest, frame.snapshot.plan))
                self._in_step = True
            case "frozen":
                trainer.binding.load_frozen(await stream.body(frame))
            case "mismatch":
                difference = trainer.layout.first_difference(Layout.from_json(await stream.body(frame)))
                raise TaskError(f"This worker's model is not the run's: {printable(str(difference))}")

    def _prepare(self, body: bytes) -> Trainer:
        try:
            settings = WorkerSettings.model_validate_json(body)
        except ValidationError:
            raise PayloadError(
                "The coordinator's settings are of another version of fedsieve; install the same"
            ) from None
        if self.trainer and self.trainer.settings.model_copy(update={"rounds": settings.rounds}) == settings:
            self.trainer.settings = settings
        else:
            self.trainer = Trainer(self.task_for(settings), settings, self.device)
        # Before saying ready, so that neither loading nor compiling delays a round.
        self.trainer.data(self._site(self.trainer))
        warm_up(settings.compression)
        self._in_step = True
        return self.trainer

    def _site(self, trainer: Trainer) -> Site:
        return Site(self.site_index, trainer.settings.workers, self.data_path)

    async def _report_ready(self, stream: Stream, trainer: Trainer) -> None:
        ready = pb.Ready(
            round=trainer.replica.round,
            digest=trainer.replica.digest(),
            layout_digest=trainer.layout.digest,
            frozen_digest=trainer.binding.frozen_digest(),
            wants_model=self.save_to is not None,
        )
        await stream.send(Message(pb.Frame(ready=ready)))

    async def _check_digest(self, stream: Stream, trainer: Trainer, digest: int) -> None:
        self._in_step = trainer.replica.digest() == digest
        self._mismatches = 0 if self._in_step else self._mismatches + 1
        if self._mismatches > _MOST_MISMATCHES_IN_A_ROW:
            raise RunError("This machine keeps computing another model than the coordinator from the same steps")
        if not self._in_step:
            log.warning(
                "The replica differs from the coordinator's after round %d; resynchronising", trainer.replica.round
            )
            await self._report_ready(stream, trainer)

    def _save(self, trainer: Trainer, path: Path) -> None:
        if not self._in_step:
            raise RunError(f"The final replica differs from the coordinator's, so {path} was not written")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_replica(trainer.binding, path)
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error.strerror or error}") from None
        log.info("Saved the model of round %d to %s", trainer.replica.round, path)
