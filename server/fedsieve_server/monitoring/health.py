"""Asks a folder's coordinator whether it is serving."""

import asyncio

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedsieve_common.errors import RunError
from fedsieve_common.wire.channel import SERVICE, open_channel
from fedsieve_server.membership import Announcement, load_identity
from fedsieve_server.store.folder import RunFolder

_TIMEOUT_SECONDS = 10


def check_health(folder: RunFolder) -> None:
    announced = Announcement.read(folder)
    if announced is None or not folder.identity.exists():
        raise RunError(f"No coordinator has served {folder.path} yet")
    asyncio.run(_check(announced.local_address, load_identity(folder).certificate))


async def _check(address: str, certificate: bytes) -> None:
    async with open_channel(address, certificate) as channel:
        request = health_pb2.HealthCheckRequest(service=SERVICE)
        try:
            response = await health_pb2_grpc.HealthStub(channel).Check(request, timeout=_TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise RunError(f"The coordinator at {address} does not answer: {error.details()}") from None
    if response.status != health_pb2.HealthCheckResponse.SERVING:
        raise RunError(f"The coordinator at {address} is not serving")
