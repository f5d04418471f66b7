"""A coordinator and its workers on one event loop, talking over real sockets and TLS, some of them scripted."""

import asyncio
import functools
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from fedsieve.launch.transports import grpc_transport
from fedsieve_client.connection import run_worker
from fedsieve_client.site_state import SiteFolder
from fedsieve_client.training import Trainer, fit
from fedsieve_client.worker import Stream, Worker
from fedsieve_common.config.loading import load_config
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.wire.channel import METHOD, SERVICE, open_channel
from fedsieve_common.wire.frames import Message, answer_message, read_job, read_step
from fedsieve_proto import fedsieve_pb2 as pb
from fedsieve_server.membership import Roster
from fedsieve_server.rounds.coordinator import Coordinator
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import read_history
from tests.support import toy


def asynchronous(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 240))

    return run


async def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.005)


class ScriptedWorker:
    """An invited worker that says what a test tells it to."""

    def __init__(self, invite, task=toy.task):
        self.invite, self.task = invite, task
        self.channel = open_channel(invite.address, invite.trust_root.encode())
        metadata = [("authorization", f"Bearer {invite.credential}")]
        self.call = self.channel.stream_stream(f"/{SERVICE}/{METHOD}")(metadata=metadata)
        self.stream = Stream(self.call)

    async def get_ready(self, digest=None):
        settings = WorkerSettings.model_validate_json(await self.stream.body(await self.stream.read()))
        self.trainer = trainer = Trainer(self.task, settings)
        self.state = trainer.load_site(self.invite.site)
        self.ready = pb.Ready(
            digest=digest or trainer.replica.digest(),
            layout_digest=trainer.layout.digest,
            frozen_digest=trainer.binding.frozen_digest(),
        )
        await self.stream.send(Message(pb.Frame(ready=self.ready)))
        return self

    async def next_update(self):
        """The honest answer to the next job, not yet sent; None when the run has finished."""
        replica = self.trainer.replica
        while not (frame := await self.stream.read()).HasField("finish"):
            body = await self.stream.body(frame)
            if frame.HasField("step"):
                replica.apply(read_step(frame.step, body, self.trainer.settings.seed))
            if frame.HasField("job"):
                return self.answer(frame)
        await self.channel.close()
        return None

    def answer(self, frame):
        job = read_job(frame, self.trainer.replica.plan, self.trainer.settings.seed, self.invite.site)
        return fit(self.trainer, job, self.state)[0]

    async def send(self, update):
        await self.stream.send(answer_message(update))

    async def behave(self):
        while update := await self.next_update():
            await self.send(update)


class Stage:
    def __init__(self, coordinator, transport, task, stack):
        self.coordinator, self.transport, self.task = coordinator, transport, task
        self.replica = coordinator.model.binding.replica
        self.folder = coordinator.store.folder
        self.address = str(transport.address)
        self.workers = {}
        self._stack = stack
        self.run = self.spawn(coordinator.run(transport))

    @property
    def round(self):
        return self.coordinator.store.round

    def spawn(self, work):
        task = asyncio.create_task(work)
        self._stack.push_async_callback(_cancel, task)
        return task

    def invite(self, name):
        with Roster(self.folder).inviting(name, self.address) as invite:
            return invite

    def join(self, invite, task=None, keepalive=30, **options):
        worker = self.workers.get(invite.name) or Worker(
            lambda settings: task or self.task,
            invite.site,
            SiteFolder(self.folder.path.parent / invite.name),
            b"",
            **options,
        )
        self.workers[invite.name] = worker
        return self.spawn(run_worker(worker, invite, keepalive=keepalive))

    def join_honest(self, count):
        return [self.join(self.invite(f"honest-{index}")) for index in range(count)]

    async def scripted(self, name, **options):
        scripted = ScriptedWorker(self.invite(name), self.task)
        self._stack.push_async_callback(scripted.channel.close)
        return await scripted.get_ready(**options)

    def finish_soon(self):
        """For a run that was given more rounds than it needs, so that a test can take its time."""
        self.coordinator.config = self.coordinator.config.model_copy(update={"rounds": self.round + 3})

    async def finished(self):
        await self.run
        return list(read_history(self.folder.history))


async def _cancel(task):
    task.cancel()
    with suppress(asyncio.CancelledError, Exception):
        await task


@asynccontextmanager
async def staged(path, task=toy.task, **settings):
    base = {
        "task": "toy",
        "rounds": 3,
        "training": {"steps": 2},
        "network": {"listen": "127.0.0.1:0", "metrics": "off"},
    }
    folder = RunFolder(path / "out")
    with folder.held():
        coordinator = Coordinator(load_config(None, base, settings), task, folder)
        async with grpc_transport(coordinator) as transport, AsyncExitStack() as stack:
            yield Stage(coordinator, transport, task, stack)
