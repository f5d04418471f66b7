"""Hosts as Ray actors. They come and go with the cluster's nodes, and the model does not depend on which did what."""

import asyncio
import importlib.util
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from typing import Any

from fedsieve.blueprint import Blueprint
from fedsieve.simulation.engine import Engine, HostLost, Order, Report
from fedsieve.simulation.travelling_host import Luggage, TravellingHost, pack
from fedsieve_common.errors import ConfigError, RunError
from fedsieve_common.text import counted, printable

log = logging.getLogger("fedsieve")

_NOTICE_SECONDS = 30.0
_LEAVING_SECONDS = 5.0


@asynccontextmanager
async def ray_engine(blueprint: Blueprint, processes: int | None) -> AsyncIterator[Engine]:
    """A host for each CPU of the cluster, or for each GPU if the device is CUDA, unless `processes` says."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError('The Ray engine needs Ray: `pip install ray`, or the "ray" extra, on Python 3.14')
    luggage = pack(blueprint)
    with _connected(blueprint.cores):
        import ray

        resource = "GPU" if blueprint.config.device.startswith("cuda") else "CPU"
        capacity = int(ray.cluster_resources().get(resource, 0))
        hosts = min(processes or capacity or blueprint.config.cohort_size, blueprint.config.cohort_size)
        nodes = sum(node["Alive"] for node in ray.nodes())
        log.info("Asking Ray for %s on %s", counted(hosts, "host"), counted(nodes, "node"))
        engine = _Actors(luggage, hosts, resource)
        try:
            yield engine
        finally:
            engine.close()


@contextmanager
def _connected(cores: int) -> Iterator[None]:
    """Leaves a connection that the caller made as it is."""
    address = os.environ.get("RAY_ADDRESS")
    if not address and "ray" not in sys.modules:
        # Read when Ray is imported. Despite its name it holds on Linux too, where it keeps a Ray of ours on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    if ray.is_initialized():
        yield
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    local: dict[str, Any] = {} if address else {"num_cpus": cores, "include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.WARNING, **local)
    except (ConnectionError, ValueError) as error:
        problem = f"Cannot reach Ray at {address}; is its head running?" if address else "Cannot start Ray."
        raise RunError(f"{problem} Ray says: {printable(str(error))}") from None
    try:
        yield
    finally:
        ray.shutdown()


class _Actors:
    def __init__(self, luggage: Luggage, hosts: int, resource: str) -> None:
        import ray

        self._luggage = ray.put(luggage)
        self._resource = resource
        self._class: Any = ray.remote(TravellingHost)
        self._numbers = count()
        self._actors: dict[int, Any] = {}
        self._arrivals: dict[int, asyncio.Future[Any]] = {}
        for _ in range(hosts):
            self._request()

    async def hosts(self) -> Sequence[int]:
        """An actor that failed to arrive counts too: its first order tells why."""
        while not (arrived := [number for number, arrival in self._arrivals.items() if arrival.done()]):
            done, _ = await asyncio.wait(
                self._arrivals.values(), timeout=_NOTICE_SECONDS, return_when="FIRST_COMPLETED"
            )
            if not done:
                log.warning("Waiting for Ray to find a free %s", self._resource)
        return arrived

    async def work(self, host: int, order: Order) -> Report:
        import ray

        try:
            report: Report = await self._actors[host].work.remote(order)
        except ray.exceptions.RayTaskError as error:
            sys.stderr.write(f"{error}\n")
            raise RunError(f"A Ray node cannot run the task: {error.cause}") from None
        except ray.exceptions.RayError as error:
            self._release(host)
            self._request()  # it joins in whenever the cluster has room again
            raise HostLost(printable(" ".join(str(error).split()[-40:]), 300)) from None
        return report

    def close(self) -> None:
        import ray

        leaving = [self._actors[number].leave.remote() for number, arrival in self._arrivals.items() if arrival.done()]
        if leaving:
            ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVING_SECONDS)
        for number in list(self._actors):
            self._release(number)

    def _request(self) -> None:
        number = next(self._numbers)
        options = self._class.options(num_cpus=1, num_gpus=int(self._resource == "GPU"), scheduling_strategy="SPREAD")
        actor = self._actors[number] = options.remote(self._luggage)
        self._arrivals[number] = asyncio.gather(actor.arrive.remote(), return_exceptions=True)

    def _release(self, number: int) -> None:
        import ray

        ray.kill(self._actors.pop(number))
        del self._arrivals[number]
