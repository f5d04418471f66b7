"""The transport of `serve` and `run`: a gRPC server over TLS, with a session for each connected worker."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import ConfigError
from fedsieve_common.text import printable
from fedsieve_common.wire.address import Address
from fedsieve_common.wire.channel import (
    METHOD,
    SERVICE,
    Options,
    allow_many_descriptors,
    connection_options,
    prepare_grpc,
)
from fedsieve_common.wire.frames import welcome_message
from fedsieve_server.ledger import Counted, Traffic
from fedsieve_server.membership import Roster
from fedsieve_server.transport.admission import AdmissionControl, Refused
from fedsieve_server.transport.interface import ModelLog, Transport
from fedsieve_server.transport.session import Context, Session, StreamStatus
from fedsieve_server.transport.sockets import HAS_SOCKET_COUNTS, UNAUTHENTICATED_SECONDS, ConnectionTable

log = logging.getLogger("fedsieve")

# The unauthenticated connections allowed beyond one a worker; after a restart, every worker's is one for a moment.
SPARE_CONNECTIONS = 256
_MOST_DOWNLOADS = 32  # each holds a few chunks in memory, and a snapshot on disk
_HOUSEKEEPING_SECONDS = 0.5
# At the end, workers get this long to hear of it, and more to fetch the last step at this rate.
_SHUTDOWN_SECONDS = 10.0
_SHUTDOWN_BYTES_PER_SECOND = 10_000
_STOPPING = StreamStatus(grpc.StatusCode.UNAVAILABLE, "the coordinator is stopping")


class GrpcTransport(Transport):
    """It listens from its creation, and serves inside `async with`."""

    counted: Counted = "socket" if HAS_SOCKET_COUNTS else "message"

    def __init__(self, config: Config, model: ModelLog, roster: Roster, last_workers: Collection[str]) -> None:
        """`last_workers` took part before a restart, and are waited for if the run turns out to have ended."""
        super().__init__()
        prepare_grpc()
        allow_many_descriptors()
        self.roster = roster
        self.sessions: dict[str, Session] = {}
        self._server = grpc.aio.server(options=_server_options(config))
        self.address = _bind(self._server, Address.parse(config.network.listen), roster)
        self._model = model
        self._welcome = welcome_message(config.for_workers())
        self._admission = AdmissionControl(config, roster)
        self._table = ConnectionTable(self.address.port, config.workers + SPARE_CONNECTIONS)
        self._downloads = asyncio.Semaphore(_MOST_DOWNLOADS)
        self._changed = asyncio.Event()
        self._not_told_finish = set(last_workers)
        self._finish: str | None = None
        self._closing = self._closed = False

    async def __aenter__(self) -> Self:
        # No deserializer: a frame that is not protobuf is to be refused by name, not to break the stream.
        handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(self._serve_stream)
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})])
        health_service = health.aio.HealthServicer()
        await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, self._server)
        await self._server.start()
        self._housekeeping = asyncio.create_task(self._keep_house())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._housekeeping.cancel()
        self._table.close_all()
        self._closed = True
        await self._server.stop(grace=1)  # handlers that the loop's end cancels would each print a traceback

    def connected(self) -> Collection[str]:
        return self.sessions.keys()

    def ready(self) -> Mapping[str, int]:
        return {name: session.site for name, session in self.sessions.items() if session.is_ready}

    def absent(self) -> list[str]:
        waited_for = [name for name in self.roster.active if name not in self.lost]
        loading = [name for name in waited_for if name in self.sessions and not self.sessions[name].is_ready]
        return [name for name in waited_for if name not in self.sessions] + [f"{name} (loading)" for name in loading]

    def push(self, workers: Collection[str]) -> None:
        for name in workers:
            if name in self.sessions:
                self.sessions[name].push()

    async def wait(self, timeout: float) -> None:
        if timeout and not self._changed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._changed.wait()
        self._changed.clear()

    async def close(self, error: str | None) -> None:
        self._closing, self._finish = True, error
        if error is not None:
            for session in self.sessions.values():
                session.finish(error)
            wanted = any(session.wants_model for session in self.sessions.values())
            due = self._model.snapshot_size if wanted else self._model.last_step_size
            await self._until(
                lambda: not (self._not_told_finish - self.lost.keys()) & self.roster.active.keys(), _SHUTDOWN_SECONDS
            )
            await self._until(lambda: not self.idle(), due / _SHUTDOWN_BYTES_PER_SECOND)
        self._closed = True
        for session in self.sessions.values():
            session.end(_STOPPING)
        await self._until(lambda: not self._table.connections, _SHUTDOWN_SECONDS)

    def traffic(self) -> Mapping[str, Traffic]:
        return self._table.traffic()

    def give_up_on(self, worker: str, cause: str) -> None:
        """Marks a worker as lost. Only a launcher knows that, since it sees its workers exit."""
        self.lost.setdefault(worker, cause)
        self._changed.set()

    async def _serve_stream(self, _requests: object, context: Context) -> None:
        if self._closed:
            await context.abort(*_STOPPING)
        try:
            metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
            admission = self._admission.admit(metadata, context.peer())
        except Refused as refusal:
            await context.abort(*refusal.args)
        session = Session(admission, context, self, self._model, self._downloads, self._changed.set)
        connection = self._table.open(session.name, admission.peer, session.traffic)
        self._add(session)
        status = None
        try:
            status = await session.run(self._welcome)
        finally:
            connection.ended = time.monotonic()
            self._admission.release(admission)
            self._remove(session)
            if not self._closing:
                log.info("%s left%s", session.name, f": {printable(status.reason)}" if status else "")
        if status:
            await context.abort(*status)

    def _add(self, session: Session) -> None:
        if earlier := self.sessions.get(session.name):
            earlier.end(StreamStatus(grpc.StatusCode.ABORTED, "it has connected again"))
        self.sessions[session.name] = session
        self.jobs.reset(session.name)
        self._not_told_finish.add(session.name)
        if self._finish is not None:
            session.finish(self._finish)
        log.log(logging.DEBUG if self.roster.is_local else logging.INFO, "%s joined", session.name)

    def _remove(self, session: Session) -> None:
        name, cause = session.name, session.reader.fatal_cause
        if self.sessions.get(name) is session:
            del self.sessions[name]
            self.jobs.reset(name)
            if session.was_told_finish or cause is not None:
                self._not_told_finish.discard(name)
            if cause is not None and self.roster.is_local:
                self.lost[name] = printable(cause)
        self._changed.set()

    async def _keep_house(self) -> None:
        while True:
            for name in self._admission.revoked():
                self.sessions[name].end(
                    StreamStatus(grpc.StatusCode.PERMISSION_DENIED, f"the invite of {name} was revoked")
                )
            self._table.close_drained()
            self._table.close_unauthenticated()
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            self._table.close_drained()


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
        ("grpc.server_handshake_timeout_ms", int(UNAUTHENTICATED_SECONDS * 1000)),
        ("grpc.max_connection_idle_ms", int(UNAUTHENTICATED_SECONDS * 1000)),
        ("grpc.max_allowed_incoming_connections", 2 * config.workers + 8 * SPARE_CONNECTIONS),
    ]
