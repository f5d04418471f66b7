"""Hosts on this machine: a process for each core, or one host in the calling process."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from multiprocessing.connection import Listener
from typing import Any

import torch

from fedsieve.blueprint import Blueprint
from fedsieve.launch.nursery import Nursery
from fedsieve.simulation.engine import Engine, Order, Report
from fedsieve.simulation.host import Host, serve_orders
from fedsieve_common.errors import RunError


@asynccontextmanager
async def inline_engine(blueprint: Blueprint) -> AsyncIterator[Engine]:
    threads = torch.get_num_threads()
    try:
        yield _Inline(Host(blueprint))
    finally:
        torch.set_num_threads(threads)


@asynccontextmanager
async def process_engine(blueprint: Blueprint, nursery: Nursery, hosts: int) -> AsyncIterator[Engine]:
    key = secrets.token_bytes(32)
    with Listener(authkey=key, backlog=hosts) as listener:
        engine = _Processes(hosts)
        threading.Thread(target=engine.accept_all, args=(listener,), daemon=True).start()
        works = [partial(serve_orders, blueprint, str(listener.address), key, number) for number in range(hosts)]
        nursery.hatch(works, engine.note_exit)
        try:
            yield engine
        finally:
            engine.waiters.shutdown(wait=False)  # they wake when the nursery ends its processes


class _Inline:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def hosts(self) -> Sequence[int]:
        await asyncio.sleep(0)  # `work` never yields, and Ctrl-C arrives as a cancellation
        return [0]

    async def work(self, host: int, order: Order) -> Report:
        return self._host.work(order)


class _Processes:
    def __init__(self, hosts: int) -> None:
        self.waiters = ThreadPoolExecutor(hosts)
        self._connections: list[Future[Any]] = [Future() for _ in range(hosts)]
        self._exits: list[Future[str]] = [Future() for _ in range(hosts)]

    def accept_all(self, listener: Listener) -> None:
        with suppress(OSError, EOFError, InvalidStateError):
            for _ in self._connections:
                connection = listener.accept()
                self._connections[connection.recv()].set_result(connection)

    def note_exit(self, host: int, cause: str) -> None:
        self._exits[host].set_result(cause)
        with suppress(InvalidStateError):
            self._connections[host].set_exception(EOFError())

    async def hosts(self) -> Sequence[int]:
        return range(len(self._connections))

    async def work(self, host: int, order: Order) -> Report:
        return await asyncio.wrap_future(self.waiters.submit(self._exchange, host, order))

    def _exchange(self, host: int, order: Order) -> Report:
        try:
            connection = self._connections[host].result()
            connection.send(order)
            report: Report = connection.recv()
        except EOFError, OSError:
            raise RunError(f"A host of the simulation died: {self._exits[host].result()}") from None
        return report
