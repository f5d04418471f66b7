"""Hosts on this machine: a process for each core, or one host in the calling process."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe

import torch

from fedsieve.launch.process_pool import ProcessPool
from fedsieve.run_spec import RunSpec
from fedsieve.simulation.host import Engine, Host, HostReply, HostRequest, InlineEngine
from fedsieve_common.errors import RunError


@asynccontextmanager
async def inline_engine(spec: RunSpec) -> AsyncIterator[Engine]:
    threads = torch.get_num_threads()
    try:
        yield InlineEngine(Host(spec))
    finally:
        torch.set_num_threads(threads)


@asynccontextmanager
async def process_engine(spec: RunSpec, pool: ProcessPool) -> AsyncIterator[Engine]:
    engine = _ProcessEngine(spec, pool)
    try:
        yield engine
    finally:
        engine.waiters.shutdown(wait=False)  # they wake when the pool ends its processes


class _ProcessEngine:
    def __init__(self, spec: RunSpec, pool: ProcessPool) -> None:
        self.waiters = ThreadPoolExecutor(pool.size)
        self._exits: list[Future[str]] = [Future() for _ in range(pool.size)]
        self._pipes, far_ends = zip(*(Pipe() for _ in range(pool.size)), strict=True)
        pool.start(partial(_serve_requests, spec), far_ends, lambda host, cause: self._exits[host].set_result(cause))
        for end in far_ends:
            end.close()

    async def hosts(self) -> Sequence[int]:
        return range(len(self._pipes))

    async def work(self, host: int, request: HostRequest) -> HostReply:
        return await asyncio.wrap_future(self.waiters.submit(self._exchange, host, request))

    def _exchange(self, host: int, request: HostRequest) -> HostReply:
        try:
            self._pipes[host].send(request)
            reply: HostReply = self._pipes[host].recv()
        except EOFError, OSError:
            raise RunError(f"A host of the simulation died: {self._exits[host].result()}") from None
        return reply


def _serve_requests(spec: RunSpec, pipe: Connection) -> None:
    host = Host(spec)
    # The coordinator's end closes, or is reset if it was killed, when there is nothing more to do.
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(host.work(pipe.recv()))
