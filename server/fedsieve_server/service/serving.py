"""The gRPC server around a coordinator."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import ConfigError
from fedsieve_common.wire.address import Address
from fedsieve_common.wire.descriptors import allow_many_descriptors
from fedsieve_common.wire.options import METHOD, SERVICE, Options, connection_options, prepare_grpc
from fedsieve_server.rounds.coordinator import Coordinator
from fedsieve_server.service.accounts import Accounts
from fedsieve_server.service.gate import Gate
from fedsieve_server.service.presence import PresenceFile
from fedsieve_server.service.remote_fleet import RemoteFleet
from fedsieve_server.service.roster import Roster
from fedsieve_server.service.sockets import HAS_SOCKET_COUNTS, STRANGER_SECONDS, SocketTable
from fedsieve_server.service.supply import Supply

# Beyond one a worker, since after a restart every worker is a stranger for a moment.
SPARE_CONNECTIONS = 256
_CHORE_SECONDS = 0.5


class Service(NamedTuple):
    fleet: RemoteFleet
    roster: Roster
    listening: Address


@asynccontextmanager
async def serving(coordinator: Coordinator) -> AsyncIterator[Service]:
    config, folder = coordinator.config, coordinator.store.folder
    roster = Roster(folder)
    prepare_grpc()
    allow_many_descriptors()
    server = grpc.aio.server(options=_server_options(config))
    listening = _bind(server, Address.parse(config.network.listen), roster)
    sockets = SocketTable(listening.port, config.workers + SPARE_CONNECTIONS)
    accounts = Accounts(sockets)
    fleet = RemoteFleet(coordinator, roster, accounts)
    gate = Gate(config, roster, fleet, Supply(coordinator), sockets, accounts)
    # No deserializer: a frame that is not protobuf is to be refused by name, not to break the stream.
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(gate.federate)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})])
    health_service = health.aio.HealthServicer()
    await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    await server.start()
    chores = asyncio.create_task(_do_chores(gate, PresenceFile(folder), coordinator))
    try:
        yield Service(fleet, roster, listening)
    finally:
        chores.cancel()
        sockets.close()
        fleet.closed = True
        await server.stop(grace=1)  # handlers that the loop's end cancels would each print a traceback


async def _do_chores(gate: Gate, presence: PresenceFile, coordinator: Coordinator) -> None:
    while True:
        gate.enforce_roster()
        gate.accounts.close_drained(time.monotonic())
        if HAS_SOCKET_COUNTS:
            gate.sockets.sweep(time.monotonic())
        presence.update(sorted(gate.fleet.sessions), coordinator.waiting_for)
        await asyncio.sleep(_CHORE_SECONDS)


def _bind(server: grpc.aio.Server, address: Address, roster: Roster) -> Address:
    credentials = grpc.ssl_server_credentials([roster.identity()])
    try:
        return Address(address.host, server.add_secure_port(str(address), credentials))
    except RuntimeError:
        raise ConfigError(
            f"Cannot listen on {address}: the port is in use, perhaps by another coordinator, "
            "or the host is not an address of this machine. Change network.listen"
        ) from None


def _server_options(config: Config) -> Options:
    return [
        *connection_options(config.network.keepalive),
        ("grpc.so_reuseport", 0),  # or two coordinators would share a port in silence
        ("grpc.max_concurrent_streams", 4),
        ("grpc.server_handshake_timeout_ms", int(STRANGER_SECONDS * 1000)),
        ("grpc.max_connection_idle_ms", int(STRANGER_SECONDS * 1000)),
        ("grpc.max_allowed_incoming_connections", 2 * config.workers + 8 * SPARE_CONNECTIONS),
    ]
