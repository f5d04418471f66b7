"""A thousand workers over gRPC, a tenth of which drop out of each round, with their job in hand, and come back."""

import asyncio
import logging
import pickle
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc

from benchmarks.rig.steady import NOISE_TASK, write_config
from benchmarks.rig.watching import FEDSIEVE, Processes
from fedsieve_client.connection import run_worker
from fedsieve_client.site_state import SiteFolder, SiteState
from fedsieve_client.training import Trainer
from fedsieve_client.worker import Disconnected, Worker
from fedsieve_common.messages import Job
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed
from fedsieve_common.wire.invite import Invite
from fedsieve_server.membership import Roster
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import read_history

WORKERS, ROUNDS, PROCESSES, PARAMETERS = 1000, 20, 2, 20_000
ADDRESS = "127.0.0.1:17433"


def drop_out_at_times(trainer: Trainer, job: Job, state: SiteState) -> Iterable[Delta]:
    if derive_seed(job.round, "drop", state.site.index) % 10 == 0:
        raise Disconnected(grpc.StatusCode.CANCELLED, "dropping out")
    return trainer.train(job, state)


async def play(invites: list[Invite]) -> None:
    from benchmarks.rig.noise_task import task

    logging.disable()
    with TemporaryDirectory() as scratch:
        stores = {invite.site: SiteFolder(Path(scratch, invite.name)) for invite in invites}
        workers = [Worker(lambda _: task, *pair, b"", local_update=drop_out_at_times) for pair in stores.items()]
        await asyncio.gather(*map(run_worker, workers, invites, strict=True))


def crowd() -> str:
    with TemporaryDirectory() as scratch, Processes({"NOISE_PARAMETERS": str(PARAMETERS)}) as processes:
        folder, invites = RunFolder(Path(scratch, "out")), []
        for site in range(WORKERS):
            with Roster(folder).inviting(f"site-{site}", ADDRESS) as invite:
                invites.append(invite)
        config = write_config(Path(scratch), NOISE_TASK, ROUNDS, WORKERS, f'network.listen = "{ADDRESS}"')
        processes.start([*FEDSIEVE, "serve", config, "--out", folder.path])
        for start in range(PROCESSES):
            Path(scratch, str(start)).write_bytes(pickle.dumps(invites[start::PROCESSES]))
            processes.start([sys.executable, "-m", "benchmarks.system.crowd", Path(scratch, str(start))])
        readings = [(done.seconds, processes.coordinator_peak()) for done in processes.rounds()]
        records = list(read_history(folder.history))
    answered = [len(record["workers"]) for record in records]
    dropped = [len(record["missing"]) for record in records]
    return (
        f"{len(records)} rounds of {(readings[-1][0] - readings[0][0]) / (ROUNDS - 1):.1f} s; "
        f"{min(answered)} to {max(answered)} answered and {min(dropped)} to {max(dropped)} dropped out of each; "
        f"the coordinator peaked at {readings[-1][1] / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    asyncio.run(play(pickle.loads(Path(sys.argv[1]).read_bytes())))
