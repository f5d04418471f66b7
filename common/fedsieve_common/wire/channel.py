"""The gRPC and connection settings that both ends share."""

import os
import sys

import grpc

from fedsieve_common.wire.address import Address
from fedsieve_common.wire.frames import CHUNK_BYTES, MAX_FRAME_BYTES
from fedsieve_proto import fedsieve_pb2

SERVICE = fedsieve_pb2.DESCRIPTOR.services_by_name["Coordinator"].full_name
METHOD = "Federate"
INSTANCE_KEY = "fedsieve-instance"

# An invite pins the coordinator's own certificate, so the name in it need not follow the address.
COORDINATOR_NAME = "coordinator.fedsieve.invalid"

type Options = list[tuple[str, int | str]]


def connection_options(keepalive: float) -> Options:
    """gRPC's options. Pings keep a silent link open, and find a dead one within 4/3 of `keepalive`."""
    return [
        ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
        ("grpc.keepalive_time_ms", int(keepalive * 1000)),
        ("grpc.keepalive_timeout_ms", int(keepalive * 1000 / 3)),
        ("grpc.http2.ping_timeout_ms", int(keepalive * 1000 / 3)),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        # A fixed window: probing for the best one costs pings each round, and they time out behind a slow download.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2 * CHUNK_BYTES),
        ("grpc.enable_channelz", 0),
    ]


def open_channel(address: str, trust_root: bytes, keepalive: float = 30) -> grpc.aio.Channel:
    prepare_grpc()
    options = [
        *connection_options(keepalive),
        ("grpc.ssl_target_name_override", COORDINATOR_NAME),
        ("grpc.enable_http_proxy", int(not Address.parse(address).is_loopback)),
        # Workers that share a process must not share a connection: its bytes are one worker's.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
    ]
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trust_root), options)


def prepare_grpc() -> None:
    """Sets what gRPC takes from the environment alone. Call it before the first channel or server."""
    # Its fork handlers can hang a DataLoader's worker processes, which never use gRPC.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # Otherwise anyone who can reach the port can fill the log with failed handshakes.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def allow_many_descriptors() -> None:
    """Raises the soft limit on open files, usually 1,024. A connection or a child process takes two."""
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
