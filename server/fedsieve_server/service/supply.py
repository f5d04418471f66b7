"""Gets the global model to a worker by the cheapest way."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from fedsieve_common.wire.frames import (
    CHUNK_BYTES,
    Message,
    snapshot_message,
    step_message,
    welcome_message,
    with_body,
)
from fedsieve_proto import fedsieve_pb2 as pb
from fedsieve_server.rounds.coordinator import Coordinator

# Each download holds a few chunks in memory, and a snapshot on disk.
MOST_DOWNLOADS = 32

type Send = Callable[[Message], Awaitable[None]]


class Holding(NamedTuple):
    """The model that a worker will have once it has read all that was sent."""

    round: int
    digest: int


class Supply:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._downloads = asyncio.Semaphore(MOST_DOWNLOADS)
        self.welcome = welcome_message(coordinator.config.for_workers())

    async def admit(self, ready: pb.Ready, send: Send) -> Holding | None:
        """None if the worker has another model, which it is told."""
        model = self._coordinator.model
        if ready.layout_digest != model.binding.layout.digest:
            await send(with_body(pb.Frame(mismatch=pb.Mismatch()), [model.binding.layout.to_json().encode()]))
            return None
        if ready.frozen_digest != model.frozen_digest:
            async with self._downloads:
                await send(with_body(pb.Frame(frozen=pb.Frozen()), model.binding.frozen_sections()))
        return Holding(ready.round, ready.digest)

    async def catch_up(self, holding: Holding, send: Send) -> Holding:
        """Rounds go on meanwhile, so a worker may be behind again by the end; its next job fetches the rest."""
        store = self._coordinator.store
        steps = store.backlog.since(*holding)
        if steps is None:
            async with self._downloads:
                stamp, file = await self._coordinator.in_turn(store.open_snapshot)
                with file:
                    chunks = iter(partial(file.read, CHUNK_BYTES), b"")
                    await send(snapshot_message(stamp, chunks, store.backlog.snapshot_size))
            return Holding(stamp.round, stamp.digest)
        for step in steps:
            await send(step_message(step))
            holding = Holding(step.round, step.digest)
        return holding
