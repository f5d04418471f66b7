"""Connects a worker to its coordinator, and again whenever the link breaks."""

import asyncio
import logging
import random
import secrets
import time

import grpc

from fedsieve_client.worker import Disconnected, Stream, Worker
from fedsieve_common.errors import RunError
from fedsieve_common.text import printable
from fedsieve_common.wire.channel import INSTANCE_KEY, METHOD, SERVICE, open_channel
from fedsieve_common.wire.invite import Invite

log = logging.getLogger("fedsieve.worker")

Code = grpc.StatusCode

_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 5.0
_REPEAT_NOTICE_SECONDS = 30.0
# The stream of this worker's last life may take a moment to close.
_DUPLICATE_PATIENCE_SECONDS = 3.0


async def run_worker(worker: Worker, invite: Invite, patience: float = 3600, keepalive: float = 30) -> None:
    """Runs a worker until the run has finished. It gives up after `patience` seconds without a coordinator."""
    metadata = (("authorization", f"Bearer {invite.credential}"), (INSTANCE_KEY, secrets.token_hex(8)))
    jitter = random.SystemRandom()  # the shared generator is seeded alike in every worker
    last_contact, last_notice, pause, has_joined = time.monotonic(), None, _FIRST_PAUSE_SECONDS, False
    while True:
        welcomed = False
        try:
            async with open_channel(invite.address, invite.trust_root.encode(), keepalive) as channel:
                stream = Stream(channel.stream_stream(f"/{SERVICE}/{METHOD}")(metadata=metadata))
                welcome = await stream.read()
                welcomed = has_joined = True
                log.info("Joined %s as %s", invite.address, printable(invite.name))
                return await worker.follow_stream(stream, welcome)
        except Disconnected as error:
            now = time.monotonic()
            if welcomed:
                last_contact, last_notice, pause = now, None, _FIRST_PAUSE_SECONDS
            cause = printable(str(error), 300)
            _stop_if_refused(error, invite, now - last_contact, has_joined)
            if now - last_contact >= patience:
                raise RunError(f"Gave up on {invite.address} after {patience:.0f} s: {cause}") from None
            if last_notice is None or now - last_notice >= _REPEAT_NOTICE_SECONDS:
                log.warning("%s %s; retrying (%s)", "Lost" if welcomed else "Cannot reach", invite.address, cause)
                last_notice = now
        await asyncio.sleep(pause * jitter.uniform(0.5, 1))
        pause = min(_LONGEST_PAUSE_SECONDS, pause * 1.5)


def _stop_if_refused(error: Disconnected, invite: Invite, waited: float, has_joined: bool) -> None:
    duplicate = error.code == Code.ALREADY_EXISTS and waited >= _DUPLICATE_PATIENCE_SECONDS
    if duplicate or error.code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED, Code.UNIMPLEMENTED):
        raise RunError(f"The coordinator at {invite.address} refused this worker: {printable(str(error))}")
    # Once the invite has worked, a wrong certificate is more likely a captive portal, and will pass.
    if "CERTIFICATE_VERIFY_FAILED" in str(error) and not has_joined:
        raise RunError(
            f"The server at {invite.address} is not the coordinator that this invite names; nothing was sent"
        )
