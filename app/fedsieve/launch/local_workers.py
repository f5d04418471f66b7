"""The body of a worker process under `run`."""

import asyncio
import logging
import sys
from collections.abc import Sequence

from fedsieve.run_spec import RunSpec
from fedsieve_client.connection import run_worker
from fedsieve_client.worker import Worker
from fedsieve_common.errors import FedsieveError
from fedsieve_common.model.user_code import user_traceback
from fedsieve_common.wire.invite import Invite


def run_workers(spec: RunSpec, invites: Sequence[Invite]) -> None:
    logging.getLogger("fedsieve").setLevel(logging.ERROR)  # the coordinator logs for everyone
    config, local_updates = spec.config, spec.local_updates()

    async def run_one(invite: Invite) -> None:
        site = invite.site
        worker = Worker(
            spec.task_for,
            site,
            spec.site_folder(site),
            b"",
            config.data.path,
            config.device,
            local_update=local_updates[site],
        )
        try:
            await run_worker(worker, invite, keepalive=config.network.keepalive)
        except FedsieveError as error:
            if traceback := user_traceback(error):
                sys.stderr.write(f"{invite.name}: {traceback}")

    async def run_all() -> None:
        await asyncio.gather(*map(run_one, invites))

    asyncio.run(run_all())
