"""A worker's side of the protocol: it keeps its replica in step with the coordinator's, and answers each job."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from pydantic import ValidationError

from fedsieve_client.site_state import SiteFolder, SiteState
from fedsieve_client.training import LocalUpdate, Trainer, fatal_failure, fit_from_store
from fedsieve_common.codecs.interface import warm_up
from fedsieve_common.config.loading import explain
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import FedsieveError, PayloadError, RunError, TaskError
from fedsieve_common.messages import Failure, Job, ModelVersion
from fedsieve_common.model.layout import Layout
from fedsieve_common.model.saving import save_module
from fedsieve_common.task import Task
from fedsieve_common.text import byte_size, printable
from fedsieve_common.wire.frames import Message, answer_message, check_chunk, parse_frame, read_job, read_step
from fedsieve_proto import fedsieve_pb2 as pb

log = logging.getLogger("fedsieve.worker")

_MOST_MISMATCHES_IN_A_ROW = 3
_FAILURE_DELIVERY_SECONDS = 5.0


@dataclass
class Worker:
    """One site's model and state. It outlives connections, so a worker that returns fetches only what it missed."""

    task_for: Callable[[WorkerSettings], Task]
    site_index: int
    store: SiteFolder
    secret: bytes = field(repr=False)
    data_path: Path | None = None
    device: str = "cpu"
    save_to: Path | None = None
    local_update: LocalUpdate = Trainer.train

    def __post_init__(self) -> None:
        self.trainer: Trainer | None = None
        self._state: SiteState | None = None
        self._in_sync = True
        self._mismatches = 0

    async def follow_stream(self, stream: Stream, welcome: pb.Frame) -> None:
        """Takes part until the run has finished. Raises `Disconnected`, or a `FedsieveError` that ends the worker."""
        try:
            trainer = self._prepare(await stream.body(welcome))
            await self._report_ready(stream, trainer)
            while not (frame := await stream.read()).HasField("finish"):
                await self._handle(stream, trainer, frame)
        except FedsieveError as error:
            await stream.send(answer_message(fatal_failure(error)))
            await stream.wait_for_close(_FAILURE_DELIVERY_SECONDS)
            raise
        if frame.finish.error:
            raise RunError(f"The coordinator ended the run: {printable(frame.finish.error, 2000)}")
        log.info("The run has finished")
        self.store.wait_for_disk()
        if self.save_to:
            self._save(trainer, self.save_to)

    async def _handle(self, stream: Stream, trainer: Trainer, frame: pb.Frame) -> None:
        replica = trainer.replica
        match frame.WhichOneof("header"):
            case "step":
                step = read_step(frame.step, await stream.body(frame), trainer.settings.seed)
                if self._in_sync and step.round == replica.round + 1:
                    replica.apply(step)
                    await self._check_digest(stream, trainer, step.digest)
            case "snapshot":
                log.info(
                    "Downloading the model of round %d (%s)",
                    frame.snapshot.round,
                    byte_size(len(frame.body) + frame.remaining),
                )
                offset = 0
                async for chunk in stream.chunks(frame):
                    replica.write_at(offset, chunk)
                    offset += len(chunk)
                replica.adopt(ModelVersion(frame.snapshot.round, frame.snapshot.digest, frame.snapshot.plan))
                self._in_sync = True
            case "frozen":
                trainer.load_frozen(await stream.body(frame))
            case "mismatch":
                difference = trainer.layout.first_difference(Layout.from_json(await stream.body(frame)))
                raise TaskError(f"This worker's model is not the run's: {printable(str(difference))}")
        if frame.HasField("job"):
            await self._answer(stream, trainer, read_job(frame, replica.plan, trainer.settings.seed, self.site_index))

    async def _answer(self, stream: Stream, trainer: Trainer, job: Job) -> None:
        if not (self._in_sync and job.round == trainer.replica.round + 1):
            return
        assert self._state
        reply, self._state = fit_from_store(trainer, job, self._state, self.store, self.local_update)
        await stream.send(answer_message(reply))
        if isinstance(reply, Failure):
            log.warning("Round %d: %s", job.round, reply.cause)
        else:
            log.info("Round %d: sent %s", reply.round, byte_size(reply.size))

    def _prepare(self, body: bytes) -> Trainer:
        try:
            settings = WorkerSettings.model_validate_json(body)
        except ValidationError as error:
            raise PayloadError(
                f"This worker cannot use the coordinator's settings ({explain(error, WorkerSettings)[0]}); "
                "install the same version of fedsieve, and any package that adds its codec"
            ) from None
        if self.trainer and self.trainer.settings.model_copy(update={"rounds": settings.rounds}) == settings:
            self.trainer.settings = settings
        else:
            self.trainer, self._state = Trainer(self.task_for(settings), settings, self.device), None
        # Before saying ready, so that neither loading nor compiling delays a round.
        self._state = self._state or self.trainer.load_site(self.site_index, self.data_path, self.secret)
        warm_up(settings.compression)
        self._in_sync = True
        return self.trainer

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
        self._in_sync = trainer.replica.digest() == digest
        self._mismatches = 0 if self._in_sync else self._mismatches + 1
        if self._mismatches > _MOST_MISMATCHES_IN_A_ROW:
            raise RunError("This machine keeps computing another model than the coordinator from the same steps")
        if not self._in_sync:
            log.warning(
                "The replica differs from the coordinator's after round %d; resynchronising", trainer.replica.round
            )
            await self._report_ready(stream, trainer)

    def _save(self, trainer: Trainer, path: Path) -> None:
        if not self._in_sync:
            raise RunError(f"The final replica differs from the coordinator's, so {path} was not written")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            assert self._state
            trainer.load_as_at(trainer.recall(self._state, self.store.read(trainer.replica.round + 1)))
            save_module(trainer.model, path)
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error.strerror or error}") from None
        log.info("Saved the model of round %d to %s", trainer.replica.round, path)


class Disconnected(Exception):
    """The stream has ended, with this gRPC status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Stream:
    """A worker's end of the gRPC stream."""

    def __init__(self, call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
        self._call = call

    async def send(self, message: Message) -> None:
        # If the stream has ended, the next read says why.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            for raw in message.frames():
                await self._call.write(raw)

    async def read(self) -> pb.Frame:
        with suppress(grpc.aio.AioRpcError):
            if isinstance(raw := await self._call.read(), bytes):
                return parse_frame(raw)
        raise Disconnected(await self._call.code(), await self._call.details() or "the stream ended")

    async def chunks(self, first: pb.Frame) -> AsyncIterator[bytes]:
        yield first.body
        due = first.remaining
        while due:
            chunk = check_chunk(await self.read(), due)
            due -= len(chunk)
            yield chunk

    async def body(self, first: pb.Frame) -> bytes:
        return b"".join([chunk async for chunk in self.chunks(first)])

    async def wait_for_close(self, seconds: float) -> None:
        """Waits for the coordinator to end the stream. Closing at once could discard what was last sent."""
        with suppress(Disconnected, TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await self.read()
