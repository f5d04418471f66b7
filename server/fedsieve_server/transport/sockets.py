"""The kernel's view of the server's TCP connections, which gRPC does not offer: byte counts, and closing one."""

import ipaddress
import os
import socket
import stat
import struct
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import unquote

from fedsieve_common.wire.address import Address
from fedsieve_server.ledger import Traffic

HAS_SOCKET_COUNTS = sys.platform == "linux"

# What a peer may do before it authenticates. A handshake and a health check take a few kilobytes.
UNAUTHENTICATED_SECONDS = 30.0
UNAUTHENTICATED_BYTES = 64 << 10

# After its stream ends, a connection has this long to close, and those bytes count too.
_DRAIN_SECONDS = 1.0
_TCP_INFO = struct.Struct("B119xQQ")  # tcpi_state, tcpi_bytes_acked, tcpi_bytes_received
_ESTABLISHED = 1


class TcpInfo(NamedTuple):
    open: bool
    sent: int
    received: int


@dataclass(frozen=True)
class Socket:
    """A second descriptor of one of gRPC's sockets, so that its counts outlive gRPC's closing it."""

    handle: socket.socket
    inode: int
    since: float

    def info(self) -> TcpInfo:
        raw = self.handle.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, sent, received = _TCP_INFO.unpack(raw)
        return TcpInfo(state == _ESTABLISHED, sent, received)


@dataclass(eq=False)
class Connection:
    """The connection of a worker's stream. Without a socket, its bytes are those of its messages."""

    worker: str
    peer: Address
    messages: Traffic
    socket: Socket | None = None
    ended: float | None = None

    def traffic(self) -> Traffic:
        if self.socket is None:
            return replace(self.messages)
        _, sent, received = self.socket.info()
        traffic = replace(self.messages, up=received, down=sent)
        if self.ended is not None:
            # What was handed to gRPC but never arrived is not payload.
            traffic.model_down = min(traffic.model_down, sent)
            traffic.payload_down = min(traffic.payload_down, sent - traffic.model_down)
        return traffic


class ConnectionTable:
    """Counts each worker's bytes over all its connections, and closes connections that do not authenticate."""

    def __init__(self, port: int, most_unauthenticated: int) -> None:
        self.connections: set[Connection] = set()
        self._port = port
        self._most_unauthenticated = most_unauthenticated
        self._sockets: dict[int, Socket] = {}  # by inode
        self._unauthenticated: dict[Address, Socket] = {}
        self._closed: dict[str, Traffic] = {}

    def open(self, worker: str, grpc_peer: str, messages: Traffic) -> Connection:
        peer = _canonical(*Address.parse(unquote(grpc_peer.partition(":")[2])))
        if peer not in self._unauthenticated or not self._unauthenticated[peer].info().open:
            self._find_new_sockets()
        connection = Connection(worker, peer, messages, self._unauthenticated.pop(peer, None))
        self.connections.add(connection)
        return connection

    def traffic(self) -> dict[str, Traffic]:
        totals = dict(self._closed)
        for connection in self.connections:
            name, traffic = connection.worker, connection.traffic()
            totals[name] = totals[name] + traffic if name in totals else traffic
        return totals

    def close_drained(self) -> None:
        for connection in list(self.connections):
            found, ended = connection.socket, connection.ended
            if ended is None or (found and found.info().open and time.monotonic() - ended < _DRAIN_SECONDS):
                continue
            self.connections.remove(connection)
            self._closed[connection.worker] = self._closed.get(connection.worker, Traffic()) + connection.traffic()
            if found:
                self._close(found)

    def close_unauthenticated(self) -> None:
        """Closes those that stay too long or send too much, and when there are too many, the most crowded host's."""
        self._find_new_sockets()
        waiting = self._unauthenticated
        for connection in self.connections:
            # A search can miss a socket, for want of a descriptor.
            connection.socket = connection.socket or waiting.pop(connection.peer, None)
        hosts = Counter(peer.host for peer in waiting)
        queue = sorted(waiting, key=lambda peer: (-hosts[peer.host], waiting[peer].since))
        for place, peer in enumerate(queue):
            info, age = waiting[peer].info(), time.monotonic() - waiting[peer].since
            crowded = place < len(queue) - self._most_unauthenticated
            if crowded or not info.open or age > UNAUTHENTICATED_SECONDS or info.received > UNAUTHENTICATED_BYTES:
                self._close(waiting.pop(peer))

    def close_all(self) -> None:
        for found in list(self._sockets.values()):
            self._close(found)

    def _close(self, found: Socket) -> None:
        with suppress(OSError):
            found.handle.shutdown(socket.SHUT_RDWR)
        found.handle.close()
        self._sockets.pop(found.inode, None)

    def _find_new_sockets(self) -> None:
        # The process's own descriptors, since the kernel's table of connections takes milliseconds to read.
        with suppress(OSError):  # out of descriptors, say; the next call tries again
            for descriptor in map(int, os.listdir("/proc/self/fd")) if HAS_SOCKET_COUNTS else ():  # noqa: PTH208
                with suppress(OSError):  # it has closed meanwhile, or it only listens
                    self._adopt(descriptor)

    def _adopt(self, descriptor: int) -> None:
        if not stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode) or status.st_ino in self._sockets:
            return
        # gRPC may have reused the descriptor since it was listed, so the copy itself says what it is.
        with socket.socket(fileno=socket.dup(descriptor)) as copy:
            inode = os.fstat(copy.fileno()).st_ino
            if copy.getsockname()[1:2] == (self._port,) and inode not in self._sockets:
                peer = _canonical(*copy.getpeername()[:2])
                if peer in self._unauthenticated:
                    self._close(self._unauthenticated.pop(peer))
                found = Socket(socket.socket(fileno=copy.detach()), inode, time.monotonic())
                self._sockets[inode] = self._unauthenticated[peer] = found


def _canonical(host: str, port: int) -> Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return Address(str(getattr(address, "ipv4_mapped", None) or address), port)
