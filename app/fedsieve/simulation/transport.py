"""The transport of `simulate`: jobs go to an engine, and the bytes are those of the messages that would be sent."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import lru_cache

from fedsieve.run_spec import RunSpec
from fedsieve.simulation.host import Engine, HostLost, HostReply, HostRequest
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import RunError
from fedsieve_common.messages import Failure, Job, ModelVersion, Update
from fedsieve_common.text import name_list
from fedsieve_common.wire.frames import (
    Message,
    answer_message,
    job_message,
    job_overhead,
    snapshot_message,
    step_message,
    welcome_message,
)
from fedsieve_proto import fedsieve_pb2 as pb
from fedsieve_server.ledger import Counted, Traffic
from fedsieve_server.rounds.coordinator import Coordinator
from fedsieve_server.transport.interface import ModelLog, Refusal, Reply, Transport

log = logging.getLogger("fedsieve")

# Hosts that are lost again and again with no work done are being killed by the task itself.
_MOST_LOSSES_PER_HOST = 3


@asynccontextmanager
async def simulated_transport(
    spec: RunSpec, open_engine: Callable[[], AbstractAsyncContextManager[Engine]], coordinator: Coordinator
) -> AsyncIterator[Transport]:
    async with open_engine() as engine:
        transport = SimulatedTransport(spec, coordinator.store, engine)
        await transport.start()
        yield transport


class SimulatedTransport(Transport):
    counted: Counted = "message"

    def __init__(self, spec: RunSpec, model: ModelLog, engine: Engine) -> None:
        super().__init__()
        self._model = model
        self._engine = engine
        self._sites = {name: site for site, name in enumerate(spec.names)}
        self._last_replies: dict[int, HostReply] = {}
        self._tracebacks: dict[str, list[str]] = {}
        self._most_hosts, self._fruitless_losses = 1, 0
        self._counter = _MessageCounter(spec.config.for_workers(), model)

    async def start(self) -> None:
        """Has every worker join with the model that the task builds."""
        initial = None
        while initial is None:
            initial = await self._ask((await self._engine.hosts())[0], HostRequest())
        for name in self._sites:
            self._counter.join(name, initial.version, initial.frozen_digest)

    def connected(self) -> Collection[str]:
        return self._sites.keys()

    def ready(self) -> Mapping[str, int]:
        return self._sites

    def absent(self) -> list[str]:
        return []

    def push(self, workers: Collection[str]) -> None:
        for name in self._sites.keys() & workers:
            self._counter.catch_up(name)

    async def wait(self, timeout: float) -> None:
        """Runs every open job whatever the timeout, so that a simulation never depends on its speed."""
        answers: dict[str, Update | Failure] = {}
        while names := [name for name in self.jobs.current if name not in answers]:
            hosts = (await self._engine.hosts())[: len(names)]
            self._most_hosts = max(self._most_hosts, len(hosts))
            shares = [self._train(host, names[start :: len(hosts)]) for start, host in enumerate(hosts)]
            for share in await asyncio.gather(*shares):
                answers |= share
        self._show_tracebacks()
        for name, open_job in list(self.jobs.current.items()):
            self._deliver(name, open_job.job, answers[name])

    async def close(self, error: str | None) -> None:
        if error is not None:
            for name in self._sites:
                self._counter.finish(name, error)

    def traffic(self) -> Mapping[str, Traffic]:
        return dict(self._counter.traffic)

    def _deliver(self, name: str, job: Job, answer: Update | Failure) -> None:
        self.jobs.close(name)
        self._counter.exchange(name, job, answer)
        self.replies.append(
            Reply(name, answer if isinstance(answer, Update) else Refusal("failed", answer.cause, job.round))
        )
        if isinstance(answer, Failure) and answer.fatal:
            self.lost[name] = answer.cause
            del self._sites[name]

    async def _train(self, host: int, names: Sequence[str]) -> dict[str, Update | Failure]:
        """These workers' answers; none if the host was lost. Any other host can give the same ones."""
        last = self._last_replies.pop(host, None) or await self._ask(host, HostRequest())
        jobs = [(self._sites[name], self.jobs.current[name].job) for name in names]
        reply = last and await self._ask(host, replace(await self._catching_up(last), jobs=jobs))
        if reply is None:
            return {}
        if reply.version != self._model.head:
            raise RunError(f"Host {host} computed another model than the coordinator from the same steps")
        self._last_replies[host], self._fruitless_losses = reply, 0
        for name, (site, _) in zip(names, jobs, strict=True):
            if traceback := reply.tracebacks.get(site):
                self._tracebacks.setdefault(traceback, []).append(name)
        return dict(zip(names, reply.answers, strict=True))

    def _show_tracebacks(self) -> None:
        """Prints each distinct traceback once, since a fault in the task strikes every worker alike."""
        for traceback, names in self._tracebacks.items():
            sys.stderr.write(f"{name_list(sorted(names, key=self._sites.__getitem__))}: {traceback}")
        self._tracebacks.clear()

    async def _ask(self, host: int, request: HostRequest) -> HostReply | None:
        try:
            return await self._engine.work(host, request)
        except HostLost as error:
            log.warning("Host %d was lost (%s); the others take over its work", host, error)
            self._fruitless_losses += 1
            if self._fruitless_losses > _MOST_LOSSES_PER_HOST * self._most_hosts:
                raise RunError(f"Hosts keep dying, the last because: {error}") from None
            return None

    async def _catching_up(self, last: HostReply) -> HostRequest:
        """The request that brings a host's model up to date."""
        model = self._model
        frozen = None if last.frozen_digest == model.frozen_digest else b"".join(model.frozen_tensors())
        if (steps := model.steps_since(last.version.round, last.version.digest)) is not None:
            return HostRequest(frozen, steps=steps)
        async with model.snapshot() as (version, chunks, _):
            return HostRequest(frozen, (version, b"".join(chunks)))


class _MessageCounter:
    """Counts the bytes of the messages that simulated workers would have exchanged with the coordinator."""

    def __init__(self, settings: WorkerSettings, model: ModelLog) -> None:
        self.traffic: dict[str, Traffic] = {}
        self._model = model
        self._welcome = _down(welcome_message(settings))
        self._held: dict[str, ModelVersion] = {}
        self._cost = lru_cache(1024)(self._cost_of_catching_up)

    def join(self, name: str, version: ModelVersion, frozen_digest: int) -> None:
        ready = pb.Ready(digest=version.digest, layout_digest=self._model.layout.digest, frozen_digest=frozen_digest)
        self.traffic[name] = self._welcome + _up(Message(pb.Frame(ready=ready)))
        if frozen_digest != self._model.frozen_digest:
            size = sum(map(len, self._model.frozen_tensors()))
            self.traffic[name] += _down(Message(pb.Frame(frozen=pb.Frozen()), size=size))
        self._held[name] = version
        self.catch_up(name)

    def catch_up(self, name: str) -> None:
        if self._held[name] != (head := self._model.head):
            self.traffic[name] += self._cost(self._held[name], head)
            self._held[name] = head

    def exchange(self, name: str, job: Job, answer: Update | Failure) -> None:
        # After round 1, a job travels in the frame of the step before it.
        asked = Traffic(down=job_overhead(job)) if job.round > 1 and not job.is_retry else _down(job_message(job))
        self.traffic[name] += asked + _up(answer_message(answer))

    def finish(self, name: str, error: str) -> None:
        if name in self.traffic:
            self.traffic[name] += _down(Message(pb.Frame(finish=pb.Finish(error=error))))

    def _cost_of_catching_up(self, held: ModelVersion, head: ModelVersion) -> Traffic:
        steps = self._model.steps_since(held.round, held.digest)
        if steps is None:
            return _down(snapshot_message(head, (), self._model.snapshot_size))
        return sum((_down(step_message(step)) for step in steps), Traffic())


def _down(message: Message) -> Traffic:
    traffic = Traffic()
    traffic.note_sent(message.kind, message.size + message.overhead(), message.size)
    return traffic


def _up(message: Message) -> Traffic:
    return Traffic(up=message.size + message.overhead(), payload_up=message.size)
