"""One worker's stream."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from fedsieve_common.messages import Job
from fedsieve_common.wire.frames import CHUNK_BYTES, GRPC_PREFIX_BYTES, Message, job_message
from fedsieve_proto import fedsieve_pb2 as pb
from fedsieve_server.ledger import Traffic
from fedsieve_server.rounds.fleet import Refusal, Reply
from fedsieve_server.service.allowance import READY_COST, Allowance
from fedsieve_server.service.inbox import Expectation, Inbox
from fedsieve_server.service.supply import Holding, Supply

# A chunk in this time is 3.5 kB/s.
WRITE_TIMEOUT_SECONDS = 300.0


class Assignment(NamedTuple):
    job: Job
    size_limit: int


class Ending(NamedTuple):
    code: grpc.StatusCode
    reason: str


class Session:
    """The writer works out what to send from where the worker stands, so nothing queues for one that never reads."""

    def __init__(
        self,
        name: str,
        context: grpc.aio.ServicerContext[Any, Any],
        supply: Supply,
        allowance: Allowance,
        assignments: Mapping[str, Assignment],
        report: Callable[[Reply | None], None],
    ) -> None:
        self.name = name
        self.traffic = Traffic()
        self.caught_up = False
        self.dismissed = False
        self.wants_model = False
        self.inbox = Inbox()
        self._context = context
        self._supply = supply
        self._allowance = allowance
        self._assignments = assignments
        self._report = report
        self._ready: pb.Ready | None = None
        self._holding: Holding | None = None
        self._wants_update = False
        self._finish: pb.Finish | None = None
        self._wake = asyncio.Event()
        self._ending: asyncio.Future[Ending | None] = asyncio.get_running_loop().create_future()

    @property
    def idle(self) -> bool:
        return self.caught_up and self.name not in self._assignments and self.inbox.expected is None

    def wake(self) -> None:
        self._wake.set()

    def bring_up_to_date(self) -> None:
        self._wants_update = True
        self._wake.set()

    def finish(self, error: str) -> None:
        self._finish = pb.Finish(error=error)
        self._wake.set()

    def end(self, ending: Ending | None) -> None:
        if not self._ending.done():
            self._ending.set_result(ending)

    async def run(self) -> Ending | None:
        tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        for task in tasks:
            task.add_done_callback(self._task_done)
        try:
            return await self._ending
        finally:
            for task in tasks:
                task.cancel()

    def _task_done(self, task: asyncio.Task[Ending | None]) -> None:
        if task.cancelled():
            return
        if error := task.exception():
            self.end(Ending(grpc.StatusCode.UNAVAILABLE, f"its stream broke ({type(error).__name__}: {error})"))
        else:
            self.end(task.result())

    async def _read(self) -> Ending | None:
        while isinstance(raw := await self._context.read(), bytes):
            content, solicited, payload_bytes = self.inbox.feed(raw)
            self.traffic.up += GRPC_PREFIX_BYTES + len(raw)
            self.traffic.payload_up += payload_bytes
            if isinstance(content, pb.Ready):
                self._ready, self.caught_up = content, False
                self._wake.set()
            elif content is not None:
                self._report(Reply(self.name, content))
            if self.inbox.said_last_words:
                return None
            cost = READY_COST if isinstance(content, pb.Ready) else 1
            if not solicited and not self._allowance.spend(cost, time.monotonic()):
                reason = "it sent more unasked messages than network.message_rate allows"
                self._report(Reply(self.name, Refusal("unsolicited", reason)))
                return Ending(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        return None

    async def _write(self) -> Ending | None:
        with suppress(TimeoutError):
            await self._send(self._supply.welcome)
            while True:
                await self._wake.wait()
                self._wake.clear()
                await self._send_what_is_due()
        return Ending(grpc.StatusCode.DEADLINE_EXCEEDED, f"it read nothing for {WRITE_TIMEOUT_SECONDS:.0f} s")

    async def _send_what_is_due(self) -> None:
        if ready := self._ready:
            self._ready, self.wants_model = None, ready.wants_model
            self._holding = await self._supply.admit(ready, self._send)
            self._wants_update = True
        job_due = self.name in self._assignments and self.inbox.expected is None
        if self._holding and (self._wants_update or job_due or (self._finish and self.wants_model)):
            self._wants_update = False
            self._holding = await self._supply.catch_up(self._holding, self._send)
            if not self.caught_up and self._ready is None:
                self.caught_up = True
                self._report(None)
        if self._finish and not self.dismissed and (self._holding or not self.wants_model):
            self.dismissed = True
            await self._send(Message(pb.Frame(finish=self._finish)))
        elif self.name in self._assignments and self.caught_up and self._holding and self.inbox.expected is None:
            job, size_limit = self._assignments[self.name]
            if self._holding.round == job.round - 1:
                self.inbox.expected = Expectation(job.round, size_limit)
                await self._send(job_message(job))

    async def _send(self, message: Message) -> None:
        unsent = message.size
        for raw in message.frames():
            self.traffic.note_sent(message, GRPC_PREFIX_BYTES + len(raw), min(unsent, CHUNK_BYTES))
            unsent -= CHUNK_BYTES
            async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                await self._context.write(raw)
