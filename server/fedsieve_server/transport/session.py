"""One worker's gRPC stream at the coordinator: reading its frames, and writing what it is due."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NamedTuple

import grpc

from fedsieve_common.errors import PayloadError
from fedsieve_common.messages import Job, RefusalKind, Update
from fedsieve_common.wire.frames import (
    CHUNK_BYTES,
    GRPC_PREFIX_BYTES,
    Message,
    SpooledBody,
    check_chunk,
    job_message,
    parse_frame,
    read_update,
    snapshot_message,
    step_message,
    with_body,
)
from fedsieve_proto import fedsieve_pb2 as pb
from fedsieve_server.ledger import Traffic
from fedsieve_server.transport.admission import READY_COST, Admission
from fedsieve_server.transport.interface import ModelLog, OpenJobs, Refusal, Reply, Transport

WRITE_TIMEOUT_SECONDS = 300.0  # for one chunk, which makes 3.5 kB/s

type Context = grpc.aio.ServicerContext[Any, Any]


class StreamStatus(NamedTuple):
    """How a stream ends."""

    code: grpc.StatusCode
    reason: str


class Session:
    """The writer works out what to send from the model that the worker holds, so nothing queues for a slow reader."""

    def __init__(
        self,
        admission: Admission,
        context: Context,
        transport: Transport,
        model: ModelLog,
        downloads: asyncio.Semaphore,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the worker has replied, or has become ready."""
        self.name, self.site = admission.member.name, admission.member.site
        self.traffic = Traffic()
        self.is_ready = False
        self.was_told_finish = False
        self.wants_model = False
        self.reader = FrameReader(self.name, transport.jobs, model.temporary_file)
        self._rate_limit = admission.rate_limit
        self._context = context
        self._transport = transport
        self._model = model
        self._downloads = downloads
        self._on_change = on_change
        self._ready: pb.Ready | None = None  # received, and not yet acted upon
        self._held: tuple[int, int] | None = None  # the round and digest of its model, once it has read what was sent
        self._is_behind = False
        self._finish: pb.Finish | None = None
        self._wake = asyncio.Event()
        self._tasks: list[asyncio.Task[StreamStatus | None]] = []
        self._ended: asyncio.Future[StreamStatus | None] = asyncio.get_running_loop().create_future()

    async def run(self, welcome: Message) -> StreamStatus | None:
        """Returns when the stream is to end: with its status, or None if the worker ended it."""
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write(welcome))]
        for task in self._tasks:
            task.add_done_callback(self._task_done)
        try:
            return await self._ended
        finally:
            self.end(None)

    def push(self) -> None:
        self._is_behind = True
        self._wake.set()

    def finish(self, error: str) -> None:
        self._finish = pb.Finish(error=error)
        self._wake.set()

    def end(self, status: StreamStatus | None) -> None:
        for task in self._tasks:
            task.cancel()
        if not self._ended.done():
            self._ended.set_result(status)

    def _task_done(self, task: asyncio.Task[StreamStatus | None]) -> None:
        if task.cancelled():
            return
        if error := task.exception():
            self.end(StreamStatus(grpc.StatusCode.UNAVAILABLE, f"its stream broke ({type(error).__name__}: {error})"))
        else:
            self.end(task.result())

    async def _read(self) -> StreamStatus | None:
        while isinstance(raw := await self._context.read(), bytes):
            content, solicited, payload_bytes = self.reader.feed(raw)
            self.traffic.up += GRPC_PREFIX_BYTES + len(raw)
            self.traffic.payload_up += payload_bytes
            if isinstance(content, pb.Ready):
                self._ready, self.is_ready = content, False
                self._wake.set()
            elif content is not None:
                self._deliver(content)
            if self.reader.fatal_cause is not None:
                return None
            if not solicited and not self._rate_limit.spend(READY_COST if isinstance(content, pb.Ready) else 1):
                reason = "it sent more unasked messages than network.message_rate allows"
                self._deliver(Refusal("unsolicited", reason))
                return StreamStatus(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        return None

    def _deliver(self, content: Update | Refusal) -> None:
        self._transport.replies.append(Reply(self.name, content))
        self._on_change()

    async def _write(self, welcome: Message) -> StreamStatus | None:
        with suppress(TimeoutError):
            await self._send(welcome)
            while True:
                await self._wake.wait()
                self._wake.clear()
                await self._send_what_is_due()
        return StreamStatus(grpc.StatusCode.DEADLINE_EXCEEDED, f"it read nothing for {WRITE_TIMEOUT_SECONDS:.0f} s")

    async def _send_what_is_due(self) -> None:
        if ready := self._ready:
            self._ready, self.wants_model, self._is_behind = None, ready.wants_model, True
            self._held = await self._match_model(ready)
        if self._held and (self._is_behind or (self._finish and self.wants_model)):
            self._is_behind = False
            self._held = await self._catch_up(self._held)
            if not self.is_ready and self._ready is None:
                self.is_ready = True
                self._on_change()
        if self._finish and not self.was_told_finish and (self._held or not self.wants_model):
            self.was_told_finish = True
            await self._send(Message(pb.Frame(finish=self._finish)))
        elif self._held and (job := self._take_job(self._held[0])):
            await self._send(job_message(job))

    def _take_job(self, held_round: int) -> Job | None:
        """The job that a worker with this round's model is due, which then counts as sent."""
        due = self._transport.jobs.get(self.name)
        if not (due and not due.sent and self.is_ready and held_round == due.job.round - 1):
            return None
        due.sent = True
        return due.job

    async def _match_model(self, ready: pb.Ready) -> tuple[int, int] | None:
        """Sends the frozen tensors if the worker's differ. None if its layout differs, which it is told."""
        model = self._model
        if ready.layout_digest != model.layout.digest:
            await self._send(with_body(pb.Frame(mismatch=pb.Mismatch()), [model.layout.to_json().encode()]))
            return None
        if ready.frozen_digest != model.frozen_digest:
            async with self._downloads:
                await self._send(with_body(pb.Frame(frozen=pb.Frozen()), model.frozen_tensors()))
        return ready.round, ready.digest

    async def _catch_up(self, held: tuple[int, int]) -> tuple[int, int]:
        """Sends the missing steps, or a snapshot. Rounds go on meanwhile, so the next job may have to fetch more."""
        steps = self._model.steps_since(*held)
        if steps is None:
            async with self._downloads, self._model.snapshot() as (version, chunks, size):
                await self._send(snapshot_message(version, chunks, size))
            return version.round, version.digest
        for step in steps:
            await self._send(step_message(step, self._take_job(step.round)))
            held = step.round, step.digest
        return held

    async def _send(self, message: Message) -> None:
        unsent = message.size
        for raw in message.frames():
            self.traffic.note_sent(message.kind, GRPC_PREFIX_BYTES + len(raw), min(unsent, CHUNK_BYTES))
            unsent -= CHUNK_BYTES
            async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                await self._context.write(raw)


class Received(NamedTuple):
    """What one frame came to."""

    content: pb.Ready | Update | Refusal | None
    solicited: bool
    payload_bytes: int = 0


class FrameReader:
    """Turns a worker's frames, whatever they hold and in whatever order, into messages or refusals.

    It keeps nothing but the update that was asked for, and no more of that than its limit.
    """

    def __init__(self, worker: str, jobs: OpenJobs, temporary_file: Callable[[], IO[bytes]]) -> None:
        self.fatal_cause: str | None = None  # set once the worker has said that it is exiting
        self._worker = worker
        self._jobs = jobs
        self._temporary_file = temporary_file
        self._last_answered = 0
        self._header: pb.Update | None = None
        self._body: bytes | SpooledBody = b""
        self._due = 0
        self._skipping = False

    def feed(self, raw: bytes) -> Received:
        try:
            return self._take(parse_frame(raw))
        except PayloadError as error:
            return Received(self._refuse_answer("malformed", str(error)), solicited=False)

    def _take(self, frame: pb.Frame) -> Received:
        kind = "job" if frame.HasField("job") else frame.WhichOneof("header")
        if kind is None and self._header is not None:
            return self._extend(frame, self._header)
        if kind is None and self._skipping:
            return Received(None, solicited=False)
        if self._header is not None:
            raise PayloadError(f"it broke off {self._due} bytes before its end")
        self._skipping = False
        match kind:
            case "ready":
                self._jobs.reset(self._worker)
                return Received(frame.ready, solicited=False)
            case "failure":
                solicited = self._jobs.awaited(self._worker) is not None
                self.fatal_cause = frame.failure.cause if frame.failure.fatal else None
                return Received(self._refuse_answer("failed", frame.failure.cause), solicited)
            case "update":
                return self._begin(frame)
        raise PayloadError(f"a worker sends no {kind or 'chunk without a header'}")

    def _begin(self, frame: pb.Frame) -> Received:
        number, size, awaited = frame.update.round, len(frame.body) + frame.remaining, self._jobs.awaited(self._worker)
        if awaited is None or number != awaited.job.round:
            self._skipping = True
            if number == self._last_answered != 0:
                return Received(Refusal("duplicate", f"it had answered round {number} already"), solicited=False)
            if number < (awaited.job.round if awaited else self._last_answered):
                return Received(Refusal("late", f"round {number} had closed"), solicited=False)
            return Received(Refusal("unsolicited", f"it has no job for round {number}"), solicited=False)
        if size > awaited.size_limit:
            reason = f"its update has {size} bytes, and at most {awaited.size_limit} are due"
            return Received(self._refuse_answer("oversized", reason), solicited=False)
        self._header, self._due = frame.update, size
        self._body = SpooledBody(self._temporary_file()) if size > CHUNK_BYTES else b""
        return self._extend(frame, frame.update)

    def _extend(self, frame: pb.Frame, header: pb.Update) -> Received:
        chunk = check_chunk(frame, self._due)
        if isinstance(self._body, SpooledBody):
            self._body.append(chunk)
        else:
            self._body = chunk
        self._due -= len(chunk)
        if self._due:
            return Received(None, True, len(chunk))
        update = read_update(header, self._body)
        self._close_job()
        return Received(update, True, len(chunk))

    def _refuse_answer(self, kind: RefusalKind, reason: str) -> Refusal:
        """A refusal that counts as the answer to the worker's job, so that the round does not wait for another."""
        self._skipping = True
        return Refusal(kind, reason, self._close_job())

    def _close_job(self) -> int | None:
        self._header, self._body = None, b""
        if not (awaited := self._jobs.awaited(self._worker)):
            return None
        self._jobs.close(self._worker)
        self._last_answered = awaited.job.round
        return awaited.job.round
