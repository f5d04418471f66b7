"""The gRPC transport as `serve` and `run` open it: for whoever is invited, or for local processes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from fedsieve.launch.local_workers import run_workers
from fedsieve.launch.process_pool import ProcessPool
from fedsieve.run_spec import RunSpec
from fedsieve_server.membership import Roster, announce
from fedsieve_server.monitoring.metrics import exporting_metrics
from fedsieve_server.monitoring.presence import Presence, publish_presence
from fedsieve_server.rounds.coordinator import Coordinator
from fedsieve_server.transport.grpc_server import GrpcTransport
from fedsieve_server.transport.interface import Transport

log = logging.getLogger("fedsieve")


@asynccontextmanager
async def invited_transport(coordinator: Coordinator) -> AsyncIterator[Transport]:
    async with grpc_transport(coordinator) as transport:
        advertised = announce(coordinator.config, coordinator.store.folder, transport.address.port)
        log.info("Listening on %s; invites name %s", transport.address, advertised)
        yield transport


@asynccontextmanager
async def local_transport(spec: RunSpec, pool: ProcessPool, coordinator: Coordinator) -> AsyncIterator[Transport]:
    loop = asyncio.get_running_loop()
    async with grpc_transport(coordinator) as transport:
        sites = {name: site for site, name in enumerate(spec.names)}
        invites = transport.roster.invite_locally(sites, str(transport.address))
        groups = [invites[start :: pool.size] for start in range(pool.size)]

        def on_exit(index: int, cause: str) -> None:
            with suppress(RuntimeError):  # the run is over, and its loop closed
                for invite in groups[index]:
                    loop.call_soon_threadsafe(transport.give_up_on, invite.name, cause)

        pool.start(partial(run_workers, spec), groups, on_exit)
        yield transport


@asynccontextmanager
async def grpc_transport(coordinator: Coordinator) -> AsyncIterator[GrpcTransport]:
    """The gRPC server, with its Prometheus metrics and the file that `status` reads."""
    config, folder, totals = coordinator.config, coordinator.store.folder, coordinator.totals
    last_workers = totals.last["workers"] if totals.last else ()
    async with GrpcTransport(config, coordinator.store, Roster(folder), last_workers) as transport:

        def presence() -> Presence:
            return Presence(connected=sorted(transport.sessions), waiting=coordinator.waiting_for)

        publishing = asyncio.create_task(publish_presence(folder, presence))
        try:
            with exporting_metrics(config.network, totals, lambda: len(transport.sessions)):
                yield transport
        finally:
            publishing.cancel()
